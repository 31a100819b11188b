import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from trainkit.models.table import SoftSteps, TableEmbedding

MOST_DROPPED = 0.1  # of a table's embedded inputs
TABLE_GAIN = 2  # on torch's first weights, which would shrink the signal from one ReLU layer to the next


class MLP(nn.Module):
    """Linear, ReLU and dropout for each of `hidden`, then a linear output. A table is embedded first.

    A `dropout` of None drops some of a table's embedded inputs, and nothing else. `seen_levels` is None unless it is
    a table that was prepared for `features`. Its outputs start at `prior_scores`, to be calibrated early on.

    `media_width` of the inputs are features of texts or images. Each of `media_towers` is a width, and makes a module
    that gives so many more, from a further argument of `forward`.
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
        media_width: int = 0,
        media_towers: Sequence[tuple[int, Callable[[], nn.Module]]] = (),
    ) -> None:
        super().__init__()
        width, gain = math.prod(in_shape), 1
        self.last, most = len(seen_levels or ()), MOST_DROPPED if width > media_width else 1
        if media_towers:
            self.backbone = nn.ModuleList(make() for _, make in media_towers)
        width += sum(more for more, _ in media_towers)
        self.embedding: nn.Module = nn.Flatten()
        if features and seen_levels is not None:
            self.embedding = table = TableEmbedding(width, quantiles, embedding, features, seen_levels)
            self.drop = nn.Dropout(MOST_DROPPED if dropout is None else min(dropout, most))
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

    def forward(self, x: Tensor, *media: Tensor) -> Tensor:
        if media:  # the levels of large categories stay last
            features, end = [tower(each) for tower, each in zip(self.backbone, media)], x.shape[1] - self.last
            x = torch.cat([x[:, :end], *features, x[:, end:]], 1)
        return self.layers(self.drop(self.embedding(x)))


class Pretrained(MLP):
    """The head on pretrained backbones. A frozen one is no part of it: its features come with the inputs."""
