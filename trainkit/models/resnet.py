from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn


def conv_norm(channels: int, out: int, kernel: int, stride: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(channels, out, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(out))


class Block(nn.Module):
    def __init__(self, channels: int, out: int, stride: int) -> None:
        super().__init__()
        self.first = conv_norm(channels, out, 3, stride)
        self.second = conv_norm(out, out, 3, 1)
        self.skip = nn.Identity() if stride == 1 and channels == out else conv_norm(channels, out, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.second(F.relu(self.first(x))) + self.skip(x))


class ResNet(nn.Module):
    """A small residual net with batch norm. Each stage after the first halves the image and doubles the channels."""

    def __init__(
        self, in_shape: Sequence[int], out_features: int, width: int = 16, blocks: Sequence[int] = (1, 1, 1)
    ) -> None:
        super().__init__()
        if len(in_shape) != 3:
            raise ValueError(f"it needs images, but each input is {tuple(in_shape)}. Try model=mlp")
        # The stem brings a large image down to about 32 pixels, the size that the stages are made for.
        stride = max(1, min(in_shape[1:]) // 32)
        self.stem = conv_norm(in_shape[0], width, 2 * stride + 1, stride)
        layers, channels = [], width
        for stage, count in enumerate(blocks):
            for index in range(count):
                layers.append(Block(channels, width << stage, 2 if stage and not index else 1))
                channels = width << stage
        self.blocks = nn.Sequential(*layers)
        self.head = nn.Linear(channels, out_features)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(F.relu(self.stem(x))).mean((2, 3)))
