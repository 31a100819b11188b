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

FAR_BELOW = 5  # standard deviations


@dataclass
class Quantity(Target):
    shape: list[int] = field(default_factory=list)  # one target as the user gave it
    # Of the training rows. The task decides whether they are used.
    center: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)
    span: list[float] = field(default_factory=list)  # the least value and the greatest
    # Each of these is empty unless the run asks for it, and then has a number for each value.
    offset: list[float] = field(default_factory=list)  # `center` and `scale` are of log(value + offset)
    floor: list[float | None] = field(default_factory=list)  # no answer lies below it

    TASK = "regression"

    @property
    def near_unit_scale(self) -> bool:
        return max(abs(middle) + spread for middle, spread in zip(self.center, self.scale)) <= 10 and (
            max(self.scale) >= 0.05
        )

    def fit(self, values: np.ndarray, rows: np.ndarray) -> None:
        if self.offset:
            self._fit_logs(values[rows])
        else:
            self.center, self.scale = moments(values, rows)
        self.span = [float(values.min(1)[rows].min()), float(values.max(1)[rows].max())]

    def _fit_logs(self, values: np.ndarray) -> None:
        """Where there are zeros, the least other value is added, so that counts get log(1 + y)."""
        if (least := values.min(0)).min() < 0:
            name = self.names[least.argmin()]
            raise Mistake(f"data.scale_target=log takes no negative target, but {name} goes down to {least.min():g}.")
        next_least = values.min(0, where=values > 0, initial=np.inf)
        self.offset = np.where(least > 0, 0, np.nan_to_num(next_least, posinf=1)).tolist()
        self.center, self.scale = moments(np.log(values + self.offset), np.arange(len(values)))

    def logs(self, y: Tensor) -> Tensor:
        """A held-out value may have none. It then counts as a very small one."""
        least = (y.new_tensor(self.center) - FAR_BELOW * y.new_tensor(self.scale)).exp()
        shifted = y + y.new_tensor(self.offset)
        return torch.where(shifted > 0, shifted, least).log()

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

    def columns(self, answers: np.ndarray, decided: np.ndarray) -> list[tuple[str, Any]]:
        return list(zip(["prediction"] if self.width == 1 else (f"prediction_{n}" for n in self.names), answers.T))
