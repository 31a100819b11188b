"""A table's inputs. A raw row is its numbers, then a code for each category column."""

import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainkit.data.fields.field import Input
from trainkit.data.fields.scaling import Scaling

CLIP = 5.0  # scaled numbers approach this bound smoothly, so that one wild cell cannot swamp a row


def soft_clip(z: Any) -> Any:
    """For an array or a tensor."""
    return z / (1 + (z / CLIP) ** 2) ** 0.5


@dataclass
class Columns(Input):
    columns: list[dict[str, Any]] = field(default_factory=list)  # how each is read
    gaps: list[int] = field(default_factory=list)  # numbers that get an "is missing" input
    quantiles: list[list[float]] = field(default_factory=list)  # of each number's distinct values, once scaled
    levels: list[int] = field(default_factory=list)  # one-hot width of each category column

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.center) + len(self.gaps) + sum(self.levels),)

    @property
    def treatment(self) -> str:
        return "scaled and one-hot"

    @property
    def identity(self) -> list[Any]:
        return self.columns

    def sizes(self) -> dict[str, Any]:
        return super().sizes() | {"quantiles": self.quantiles}

    def groups(self) -> dict[str, list[int]]:
        places = itertools.count()
        return {each["name"]: list(itertools.islice(places, len(each["parts"]) or 1)) for each in self.columns}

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
    gaps: Tensor
    hot_column: Tensor
    hot_code: Tensor

    def __init__(self, field: Columns, dtype: torch.dtype) -> None:
        super().__init__(field.center, field.scale, [-1], dtype)
        self.field = field
        hot = [(column, code) for column, width in enumerate(field.levels) for code in range(width)]
        self.register_buffer("gaps", torch.tensor(field.gaps, dtype=torch.long))
        self.register_buffer("hot_column", torch.tensor([len(field.center) + column for column, _ in hot]).long())
        self.register_buffer("hot_code", torch.tensor([code for _, code in hot], dtype=self.center.dtype))

    def forward(self, x: Tensor) -> Tensor:
        x, parts = x.to(self.center.dtype), []
        if self.field.center:
            numbers = x[:, : len(self.field.center)]
            z = ((numbers - self.center) / self.scale).clamp(-1e6, 1e6)
            parts.append(torch.where(numbers.isnan(), 0, soft_clip(z)))
        if self.field.gaps:
            parts.append(x.index_select(1, self.gaps).isnan())
        if self.field.levels:
            # An unseen category has no code, and so lights none of its column's inputs.
            parts.append(x.index_select(1, self.hot_column) == self.hot_code)
        return torch.cat([part.to(self.dtype) for part in parts], 1)
