import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOST_STEPS = 4096  # over all columns, so that a very wide table gets fewer for each
SHARPNESS = 3.0  # a step's tanh runs from minus half of this to plus half, across its own stretch of values
NARROWEST = 0.02
GATE_START, GATE_SPEED = 0.1, 20.0  # inputs start small, and their gates move faster than the other weights do


class TableEmbedding(nn.Module):
    """Gives a net two habits of decision trees: thresholds on numbers, and ignoring columns that do not help.

    Each number becomes itself and some soft steps between its quantiles, a smooth form of the piecewise-linear
    embedding that TabM uses. Each input then is scaled by a learned gate, as in RealMLP.
    `quantiles` has a row for each number; the numbers come first among the `width` inputs.
    """

    slope: Tensor
    shift: Tensor

    def __init__(self, width: int, quantiles: Sequence[Sequence[float]], steps: int) -> None:
        super().__init__()
        self.numbers, steps = len(quantiles), max(min(steps, MOST_STEPS // len(quantiles)), 1)
        edges = F.interpolate(torch.tensor(quantiles)[None], steps + 1, mode="linear", align_corners=True)[0]
        self.register_buffer("slope", SHARPNESS / edges.diff().clamp(min=NARROWEST))  # (numbers, steps)
        self.register_buffer("shift", -self.slope * (edges[:, 1:] + edges[:, :-1]) / 2)
        self.out_features = width + self.slope.numel()
        self.gate = nn.Parameter(torch.full((width,), GATE_START / GATE_SPEED))

    def forward(self, x: Tensor) -> Tensor:  # (n, width) to (n, width + numbers x steps)
        gate = self.gate * GATE_SPEED  # broadcast, never gathered: on a GPU, a gather's gradient adds in any order
        steps = torch.addcmul(self.shift, x[:, : self.numbers, None], self.slope).tanh() * gate[: self.numbers, None]
        return torch.cat([x * gate, steps.flatten(1)], 1)


class MLP(nn.Module):
    """Linear, ReLU and dropout for each of `hidden`, then a linear output. A table's numbers are embedded first."""

    def __init__(
        self,
        in_shape: Sequence[int],
        out_features: int,
        hidden: int | Sequence[int] = (128, 128),
        dropout: float = 0.0,
        embedding: int = 16,
        quantiles: Sequence[Sequence[float]] = (),
    ) -> None:
        super().__init__()
        width = math.prod(in_shape)
        self.embedding = TableEmbedding(width, quantiles, embedding) if embedding and quantiles else nn.Flatten()
        width = self.embedding.out_features if isinstance(self.embedding, TableEmbedding) else width
        self.layers = nn.Sequential()
        for size in [hidden] if isinstance(hidden, int) else hidden:
            self.layers.extend([nn.Linear(width, size), nn.ReLU(), nn.Dropout(dropout)])
            width = size
        self.layers.append(nn.Linear(width, out_features))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(self.embedding(x))
