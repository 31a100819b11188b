"""Inputs and targets that trainkit hands on without looking into them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.data.fields.field import Input, Target
from trainkit.data.nested import leaves, mapped
from trainkit.errors import Mistake


@dataclass
class Anything(Input):
    """Tensors in tuples and dicts, of any shapes. `raw_shape` is that of the largest one in a first batch."""

    untouched: bool = False  # else floats get the model's type

    IS_TENSOR = False

    @staticmethod
    def of(batch: Any, untouched: bool) -> "Anything":
        largest = max(leaves(batch), key=Tensor.numel, default=torch.empty(0))
        shape = list(largest.shape[1:]) or [1]
        return Anything(shape, str(largest.dtype).removeprefix("torch."), untouched=untouched)

    def sizes(self) -> dict[str, Any]:
        return super().sizes() if self.raw_shape else {}

    def module(self, dtype: torch.dtype) -> nn.Module:
        return nn.Identity() if self.untouched and dtype != torch.float64 else Cast(dtype)

    def read(self, x: Any, what: str) -> Any:
        x = mapped(x, torch.tensor, _is_array)
        if len({leaf.shape[:1] for leaf in leaves(x)} - {()}) != 1:
            raise Mistake(f"{what} must be arrays of equally many rows, in a tuple or a dict as in a training batch.")
        return x


def _is_array(value: Any) -> bool:
    numbers = isinstance(value, list) and all(isinstance(item, int | float) for item in value)
    return numbers or isinstance(value, np.ndarray)


class Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Any) -> Any:
        return mapped(x, lambda leaf: leaf.to(self.dtype) if leaf.is_floating_point() else leaf)


@dataclass
class Unread(Target):
    """Only the user's own code knows which part of a batch is a target, if any is."""

    def sizes(self) -> dict[str, Any]:
        return {}

    def outputs(self) -> str:
        return ""
