import math
from collections.abc import Sequence

from torch import Tensor, nn

WIDEST = 512


class SLNN(nn.Module):
    """One hidden layer with tanh. `SLNN(n)` is Linear(n, n), tanh, Linear(n, n)."""

    def __init__(
        self, in_shape: int | Sequence[int], out_features: int | None = None, hidden: int | None = None
    ) -> None:
        super().__init__()
        width = in_shape if isinstance(in_shape, int) else math.prod(in_shape)
        out_features = out_features or width
        hidden = hidden or (width if width == out_features else min(width, WIDEST))
        self.dense1 = nn.Linear(width, hidden)
        self.dense2 = nn.Linear(hidden, out_features)

    def forward(self, x: Tensor) -> Tensor:
        return self.dense2(self.dense1(x.flatten(1)).tanh())
