"""What a table's inputs go through before the layers of an MLP.

Each step is one function that torch's modes see whole, so that the compiled engine can give it one piece.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

MOST_RAMPS, MOST_FEATURES = 4096, 1024  # over all numbers, so that a very wide table gets fewer for each
NARROWEST = 0.02
MIX_START = 0.3  # a feature's spread
# The mix and the gates act on values so many times as large, and so learn faster than the layers. Much more,
# and SGD would diverge.
RAMP_HEIGHT, GATE_SPEED = 2.0, 3.0
VECTOR, HALF_TRUSTED = 8, 50  # a level with so many rows has half of a common one's say


@wrap_torch_function(lambda x, *_: (x,))
def mixed_ramps(x: Tensor, slope: Tensor, shift: Tensor, mix: Tensor) -> Tensor:
    """Each of the first inputs becomes a few learned, piecewise-linear functions of itself."""
    ramps = torch.addcmul(shift, x[:, : len(mix), None], slope).clamp(-RAMP_HEIGHT, RAMP_HEIGHT)  # (n, numbers, ramps)
    return torch.cat([torch.einsum("nir,ifr->nif", ramps, mix).flatten(1), x[:, len(mix) :]], 1)


@wrap_torch_function(lambda x, *_: (x,))
def looked_up(x: Tensor, vectors: Tensor, trust: Tensor, columns: int) -> Tensor:
    """Each of the last inputs is a row's number, and becomes that row."""
    rows = x[:, -columns:].long().clamp(0, len(vectors) - 1)
    return torch.cat([x[:, :-columns], (F.embedding(rows, vectors) * F.embedding(rows, trust)).flatten(1)], 1)


@wrap_torch_function(lambda x, *_: (x,))
def gated(x: Tensor, gate: Tensor) -> Tensor:
    return x * (gate * GATE_SPEED)


def ramps_between(quantiles: Sequence[Sequence[float]], count: int, rise: float) -> tuple[Tensor, Tensor]:
    """The slope and shift, each (numbers, ramps), of lines that `rise` across their own stretch of values."""
    count = max(min(count, MOST_RAMPS // len(quantiles)), 1)
    edges = F.interpolate(torch.tensor(quantiles)[None], count + 1, mode="linear", align_corners=True)[0]
    slope = rise / edges.diff().clamp(min=NARROWEST)
    return slope, -slope * (edges[:, 1:] + edges[:, :-1]) / 2


class TableEmbedding(nn.Module):
    """Gives a net two habits of decision trees: thresholds on numbers, and ignoring columns that do not help.

    The first inputs, one for each row of `quantiles`, get the piecewise-linear embedding that TabM uses. The last are
    levels of large categories, which get a learned vector. `seen` says how many rows each such level has, by column.
    All is then scaled by learned gates, as in RealMLP.
    """

    slope: Tensor
    shift: Tensor
    trust: Tensor

    def __init__(
        self,
        width: int,
        quantiles: Sequence[Sequence[float]],
        ramps: int,
        features: int,
        seen: Sequence[Sequence[int]] = (),
    ) -> None:
        super().__init__()
        self.numbers, self.columns = len(quantiles) * bool(ramps), len(seen)
        if self.numbers:
            for name, values in zip(("slope", "shift"), ramps_between(quantiles, ramps, 2 * RAMP_HEIGHT)):
                self.register_buffer(name, values)
            features, ramps = max(min(features, MOST_FEATURES // self.numbers), 1), self.slope.shape[1]
            self.mix = nn.Parameter(torch.randn(self.numbers, features, ramps) * MIX_START / RAMP_HEIGHT / ramps**0.5)
            width += self.numbers * (features - 1)
        if self.columns:
            # Row 0 is for unseen levels. Adam would let a rare level's vector learn its few rows by heart.
            rows = torch.tensor([0.0, *(count for column in seen for count in column)])[:, None]
            self.register_buffer("trust", rows / (rows + HALF_TRUSTED))
            self.vectors = nn.Parameter(torch.zeros(len(rows), VECTOR))
            width += self.columns * (VECTOR - 1)
        self.out_features, self.gate = width, nn.Parameter(torch.full((width,), 1 / GATE_SPEED))

    def forward(self, x: Tensor) -> Tensor:
        x = mixed_ramps(x, self.slope, self.shift, self.mix) if self.numbers else x
        x = looked_up(x, self.vectors, self.trust, self.columns) if self.columns else x
        return gated(x, self.gate)


class SoftSteps(nn.Module):
    """The embedding of stored runs of format 1: each number becomes itself and some gated tanh steps."""

    slope: Tensor
    shift: Tensor

    def __init__(self, width: int, quantiles: Sequence[Sequence[float]], steps: int) -> None:
        super().__init__()
        for name, values in zip(("slope", "shift"), ramps_between(quantiles, steps, 3)):
            self.register_buffer(name, values)
        self.numbers, self.out_features = len(quantiles), width + self.slope.numel()
        self.gate = nn.Parameter(torch.full((width,), 0.1 / 20))

    def forward(self, x: Tensor) -> Tensor:
        gate = self.gate * 20.0
        steps = torch.addcmul(self.shift, x[:, : self.numbers, None], self.slope).tanh() * gate[: self.numbers, None]
        return torch.cat([x * gate, steps.flatten(1)], 1)
