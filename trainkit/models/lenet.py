from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn


class LeNet(nn.Module):
    """Two convolutions, each with ReLU and max-pool, then three linear layers.

    >>> sum(p.numel() for p in LeNet((1, 32, 32), 10).parameters())
    61706
    """

    def __init__(self, in_shape: Sequence[int] = (1, 32, 32), out_features: int = 10) -> None:
        super().__init__()
        if len(in_shape) != 3 or min(in_shape[1:]) < 4:
            raise ValueError(f"it needs images of 4x4 or more, but each input is {tuple(in_shape)}. Try model=mlp")
        channels, *sides = in_shape
        padding = 0 if min(sides) >= 16 else 2  # without it, nothing would be left of a smaller image
        for _ in range(2):
            sides = [(side + 2 * padding - 4) // 2 for side in sides]
        self.conv1 = nn.Conv2d(channels, 6, 5, padding=padding)
        self.conv2 = nn.Conv2d(6, 16, 5, padding=padding)
        self.fc1 = nn.Linear(16 * sides[0] * sides[1], 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, out_features)

    def forward(self, x: Tensor) -> Tensor:  # (n, 1, 32, 32)
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)  # (n, 6, 14, 14)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)  # (n, 16, 5, 5)
        x = F.relu(self.fc1(x.flatten(1)))
        return self.fc3(F.relu(self.fc2(x)))
