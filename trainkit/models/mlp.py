import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainkit.models.table import SoftSteps, TableEmbedding

MOST_DROPPED = 0.1  # of a table's embedded inputs
TABLE_GAIN = 2  # on torch's first weights, which would shrink the signal from one ReLU layer to the next


class MLP(nn.Module):
    """Linear, ReLU and dropout for each of `hidden`, then a linear output. A table is embedded first.

    A `dropout` of None drops some of a table's embedded inputs, and nothing else. `seen_levels` is None unless it is
    a table that was prepared for `features`. Its outputs start at `prior_scores`, to be calibrated early on.
    """

    def __init__(
        self,
        in_shape: Sequence[int],
        out_features: int,
        hidden: int | Sequence[int] = (128, 128),
        dropout: float | None = None,
        embedding: int = 16,
        features: int | None = None,
        quantiles: Sequence[Sequence[float]] = (),
        seen_levels: Sequence[Sequence[int]] | None = None,
        prior_scores: Sequence[float] = (),
    ) -> None:
        super().__init__()
        width, gain = math.prod(in_shape), 1
        self.embedding: nn.Module = nn.Flatten()
        if features and seen_levels is not None:
            self.embedding = table = TableEmbedding(width, quantiles, embedding, features, seen_levels)
            self.drop = nn.Dropout(MOST_DROPPED if dropout is None else min(dropout, MOST_DROPPED))
            width, gain = table.out_features, TABLE_GAIN
        else:
            self.drop = nn.Dropout(0)
            if embedding and quantiles:
                self.embedding = steps = SoftSteps(width, quantiles, embedding)
                width = steps.out_features
        self.layers = nn.Sequential()
        for size in [hidden] if isinstance(hidden, int) else hidden:
            self.layers.extend([linear := nn.Linear(width, size), nn.ReLU(), nn.Dropout(dropout or 0)])
            with torch.no_grad():
                linear.weight *= gain
            width = size
        self.layers.append(nn.Linear(width, out_features))
        if isinstance(self.embedding, TableEmbedding) and len(prior_scores) == out_features:
            self.layers[-1].bias = nn.Parameter(torch.tensor(prior_scores))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(self.drop(self.embedding(x)))
