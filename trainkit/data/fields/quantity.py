"""Numbers to predict, held as (rows, values) in their own units."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.console import cell
from trainkit.data.fields.field import Target
from trainkit.data.fields.scaling import moments
from trainkit.errors import Mistake, counted


@dataclass
class Quantity(Target):
    shape: list[int] = field(default_factory=list)  # one target as the user gave it
    # Of the training rows. The task decides whether they are used.
    center: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)
    span: list[float] = field(default_factory=list)  # the least value and the greatest

    TASK = "regression"

    @property
    def near_unit_scale(self) -> bool:
        return max(abs(middle) + spread for middle, spread in zip(self.center, self.scale)) <= 10 and (
            max(self.scale) >= 0.05
        )

    def fit(self, values: np.ndarray, rows: np.ndarray) -> None:
        self.center, self.scale = moments(values, rows)
        self.span = [float(values.min(1)[rows].min()), float(values.max(1)[rows].max())]

    def encode(self, y: np.ndarray, what: str) -> np.ndarray:
        if y.dtype.kind not in "biuf" or y.size != len(y) * self.width or not np.isfinite(y).all():
            raise Mistake(f"{what} needs {self.width} finite numbers as each row's target.")
        return np.array(y, np.float64).reshape(len(y), -1)

    def as_given(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        return y.reshape(len(y), *self.shape).to(dtype)

    def outputs(self) -> str:
        return counted(self.width, "value")

    def summary(self, train: Tensor, held_out: Tensor, split: str, inferred: bool) -> tuple[str, str]:
        rmse = (held_out - train.mean(0)).square().mean().sqrt().item()
        other = " (data.task=classification changes that)" * inferred
        return (
            f"regression{other}, from {cell(self.span[0])} to {cell(self.span[1])}",
            f"always guessing the mean scores {split}/rmse {cell(rmse)}",
        )

    def decode(self, decided: np.ndarray) -> np.ndarray:
        return decided[:, 0] if self.width == 1 else decided

    def columns(self, answers: np.ndarray) -> list[tuple[str, Any]]:
        return list(zip(["prediction"] if self.width == 1 else (f"prediction_{n}" for n in self.names), answers.T))
