"""The inputs of a model that has towers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.data.fields.columns import Columns
from trainkit.data.fields.field import Input
from trainkit.data.fields.media import Medium


@dataclass
class Mixed(Input):
    """A tuple: the table's row, and then an input for each tower. It is made from a Description's other fields."""

    table: Columns = field(default_factory=lambda: Columns([0], "float32"))
    towers: list[Medium] = field(default_factory=list)

    IS_TENSOR = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape

    @property
    def identity(self) -> list[Any]:
        return self.table.identity

    def sizes(self) -> dict[str, Any]:
        towers: list[tuple[int, Callable[[], nn.Module]]] = [(part.width, part.tower) for part in self.towers]
        return self.table.sizes() | {"media_towers": towers}

    def groups(self) -> dict[str, tuple[int, Any]]:
        return self.table.groups() | {part.name: (number, slice(None)) for number, part in enumerate(self.towers, 1)}

    def module(self, dtype: torch.dtype) -> nn.Module:
        return EachItsOwn([self.table.module(dtype), *(part.module(dtype) for part in self.towers)])


class EachItsOwn(nn.ModuleList):
    def forward(self, x: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(module(part) for module, part in zip(self, x))
