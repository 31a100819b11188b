"""A table's inputs. A raw row is its numbers, then a code for each category column."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.data.fields.field import Input
from trainkit.data.fields.scaling import Scaling

CLIP = 5.0  # scaled numbers approach this bound smoothly, so that one wild cell cannot swamp a row
FARTHEST = 10.0  # standard deviations, up to which the built-in model can follow a number in a straight line
MOST_ONE_HOT = 200  # levels of one column. Any others come after these, and are the rarest.
QUANTILES = 33
FIT_ROWS = 50_000  # scaling is taken from at most this many training rows


def soft_clip(z: Any) -> Any:
    """For an array or a tensor."""
    return z / (1 + (z / CLIP) ** 2) ** 0.5


@dataclass
class Columns(Input):
    columns: list[dict[str, Any]] = field(default_factory=list)  # how each is read
    gaps: list[int] = field(default_factory=list)  # numbers that get an "is missing" input
    quantiles: list[list[float]] = field(default_factory=list)  # of each number's distinct values, once scaled
    levels: list[int] = field(default_factory=list)  # one-hot width of each category column
    media: list[dict[str, Any]] = field(default_factory=list)  # columns of text or images: `name`, `type` and `root`
    blocks: dict[str, int] = field(default_factory=dict)  # their features, which end a raw row, and pass unchanged
    # For the built-in model alone. It gets each number once more, not bent; and a large category as one number.
    edges: list[list[float]] = field(default_factory=list)  # its own `quantiles`
    lines: list[list[float]] = field(default_factory=list)  # the slope and shift that standardise each scaled number
    seen: list[list[int]] | None = None  # for each large category, each level's training rows

    @property
    def large(self) -> list[int]:
        """The category columns that have more levels than one-hot takes, counted among all of those."""
        sizes = (len(column["levels"]) for column in self.columns if column["levels"])
        return [place for place, size in enumerate(sizes) if size > MOST_ONE_HOT]

    @property
    def embedded(self) -> list[tuple[str, str]]:
        """The column and the label of each learned vector."""
        large = (column for column in self.columns if len(column["levels"]) > MOST_ONE_HOT)
        return [(column["name"], label) for column in large for label in column["levels"]]

    @property
    def hot(self) -> list[int]:
        large = self.large if self.seen else ()
        return [0 if place in large else width for place, width in enumerate(self.levels)]

    @property
    def shape(self) -> tuple[int, ...]:
        own = len(self.center) + len(self.lines) + len(self.gaps) + sum(self.hot) + len(self.seen or ())
        return (own + self.in_blocks,)

    @property
    def in_blocks(self) -> int:
        return sum(self.blocks.values())

    def for_the_built_in_model(self, x: np.ndarray, train: np.ndarray) -> "Columns":
        numbers, labels = len(self.center), [column["levels"] for column in self.columns if column["levels"]]
        z = (x[train[:: len(train) // FIT_ROWS + 1], :numbers].astype(float) - self.center) / self.scale
        z = np.nan_to_num(z.clip(-1e6, 1e6))
        spread = np.where(z.std(0) > 0, z.std(0), 1)
        codes = {place: x[train, numbers + place].astype(int) for place in self.large}
        seen = [np.bincount(own[own >= 0], minlength=len(labels[place])).tolist() for place, own in codes.items()]
        # With the distinct values counted again, a column that is mostly 0 still has thresholds among the rest.
        edges = [np.quantile(np.append(own, np.unique(own)), np.linspace(0, 1, QUANTILES)) for own in z.T]
        lines = np.stack([1 / spread, -z.mean(0) / spread], 1).tolist()
        return replace(self, edges=[soft_clip(own).round(5).tolist() for own in edges], lines=lines, seen=seen)

    def for_other_models(self) -> "Columns":
        return replace(self, edges=[], lines=[], seen=None)

    @property
    def treatment(self) -> str:
        return "scaled and one-hot"

    @property
    def identity(self) -> list[Any]:
        return self.columns

    def sizes(self) -> dict[str, Any]:
        own = {"quantiles": self.edges or self.quantiles, "seen_levels": self.seen, "media_width": self.in_blocks}
        return super().sizes() | own

    def groups(self) -> dict[str, tuple[int, Any]]:
        places, widths = itertools.count(), {each["name"]: len(each["parts"]) or 1 for each in self.columns}
        return {name: (0, list(itertools.islice(places, width))) for name, width in (widths | self.blocks).items()}

    def module(self, dtype: torch.dtype) -> "Encode":
        return Encode(self, dtype)

    def examples(self, rows: int, dtype: torch.dtype) -> Tensor:
        """With gaps and unseen categories."""
        random, scaling = torch.Generator().manual_seed(rows), self.module(dtype)
        numbers = scaling.center + scaling.scale * torch.randn(rows, len(self.center), generator=random)
        numbers[2:3] = torch.nan
        codes = [torch.randint(-1, width, (rows, 1), generator=random) for width in self.levels]
        return torch.cat([numbers, *codes], 1).to(scaling.center.dtype)

    def about(self) -> dict[str, Any]:
        return {"input_shape": self.raw_shape}


class Encode(Scaling):
    lines: Tensor
    gaps: Tensor
    hot_column: Tensor
    hot_code: Tensor
    large: Tensor
    starts: Tensor

    def __init__(self, field: Columns, dtype: torch.dtype) -> None:
        super().__init__(field.center, field.scale, [-1], dtype)
        self.field, numbers, exact = field, len(field.center), self.center.dtype
        hot = [(numbers + column, code) for column, width in enumerate(field.hot) for code in range(width)]
        self.register_buffer("lines", torch.tensor(field.lines, dtype=exact))
        self.register_buffer("gaps", torch.tensor(field.gaps, dtype=torch.long))
        self.register_buffer("hot_column", torch.tensor([column for column, _ in hot]).long())
        self.register_buffer("hot_code", torch.tensor([code for _, code in hot], dtype=exact))
        self.register_buffer("large", numbers + torch.tensor(field.large if field.seen else []).long())
        # The levels of all large categories are numbered together, from 1.
        self.register_buffer("starts", torch.tensor([1, *map(len, field.seen or ())], dtype=exact).cumsum(0))

    def forward(self, x: Tensor) -> Tensor:
        x, parts = x.to(self.center.dtype), []
        if self.field.center:
            numbers = x[:, : len(self.field.center)]
            z = torch.where(numbers.isnan(), 0, ((numbers - self.center) / self.scale).clamp(-1e6, 1e6))
            parts.append(soft_clip(z))
        if self.field.lines:
            parts.append((z * self.lines[:, 0] + self.lines[:, 1]).clamp(-FARTHEST, FARTHEST))
        if self.field.gaps:
            parts.append(x.index_select(1, self.gaps).isnan())
        if len(self.hot_code):
            # An unseen category has no code, and so lights none of its column's inputs.
            parts.append(x.index_select(1, self.hot_column) == self.hot_code)
        if self.field.blocks or not (parts or self.field.seen):
            parts.append(x[:, self.field.raw_shape[0] - self.field.in_blocks :])
        if self.field.seen:
            rows = (codes := x.index_select(1, self.large)) + self.starts[:-1]
            parts.append(torch.where((codes >= 0) & (rows < self.starts[1:]), rows, 0))
        return torch.cat([part.to(self.dtype) for part in parts], 1)
