"""A class for each position: a mask's pixels, or a sequence's tokens. They are indices, held as the user gave them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.data.fields.field import Target
from trainkit.errors import Mistake


@dataclass
class Positions(Target):
    count: int = 2  # of classes
    axes: int = 1  # of one target, without those of length 1
    ignored: int | None = None
    one_hot: bool = False  # whether the user's have an axis of classes, after the rows

    TASK = "classification"

    @property
    def width(self) -> int:
        return self.count

    def encode(self, y: np.ndarray, what: str) -> np.ndarray:
        if y.dtype.kind not in "biuf" or y.ndim < 2:
            raise Mistake(f"{what} has targets of shape {y.shape}, but needs a class index for each position.")
        y = y.argmax(1) if self.one_hot else y
        wrong = ((y < 0) | (y >= self.count)) & (y != self.ignored)
        if y.dtype.kind == "f":
            wrong |= y != np.rint(y)
        if wrong.any():
            raise Mistake(
                f"{what} has the label {y[wrong][0]}, but its classes run from 0 to {self.count - 1:,}. "
                "If it is a class, give the model more outputs. "
                f"If it marks positions to leave out, set loss=cross_entropy +loss.ignore_index={y[wrong][0]}."
            )
        plain = y.dtype.isnative and y.dtype.name not in ("uint16", "uint32", "uint64")  # torch cannot index those
        return np.require(y, None if plain else np.int64, ["C", "W", "E"])

    def as_given(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        return F.one_hot(y, self.count).movedim(-1, 1).to(dtype) if self.one_hot else super().as_given(y, dtype)

    def outputs(self) -> str:
        return f"{self.count:,} classes at each position"

    def decide(self, answers: Tensor, threshold: float) -> Tensor:
        return answers.argmax(-1)

    def columns(self, answers: np.ndarray, decided: np.ndarray) -> list[tuple[str, Any]]:
        raise Mistake("this run gives a class for each position, which no table holds. In Python, use run.predict(x).")

    def about(self) -> dict[str, Any]:
        return {"task": self.TASK, "classes": list(map(str, range(self.count)))}
