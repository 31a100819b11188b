"""Any number of labels for each row, held as (rows, labels) of 0 and 1."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from trainkit.console import cell
from trainkit.data.fields.classes import odds_against
from trainkit.data.fields.field import Target
from trainkit.data.rows import blocks
from trainkit.errors import Mistake, counted, listing
from trainkit.files import as_text


@dataclass
class Labels(Target):
    separator: str | None = None  # if they come joined in one column
    shares: list[float] = field(default_factory=list)  # of the training rows that have each

    TASK = "multilabel"

    def fit(self, values: np.ndarray, rows: np.ndarray) -> None:
        self.shares = (np.sum([block.sum(0, float) for block in blocks(values, rows)], 0) / len(rows)).tolist()

    @property
    def prior_scores(self) -> list[float]:
        return [-math.log(odds) for odds in odds_against(self.shares)]

    def balance(self, against_the_rest: bool) -> list[float]:
        return odds_against(self.shares)

    def encode(self, y: np.ndarray, what: str) -> np.ndarray:
        if y.dtype.kind not in "biuf" or y.size != len(y) * self.width or not np.isin(y, (0, 1)).all():
            raise Mistake(f"{what} needs {self.width} values, each 0 or 1, as each row's target.")
        return np.array(y, np.float32).reshape(len(y), -1)

    def outputs(self) -> str:
        return counted(self.width, "label")

    def summary(self, train: Tensor, held_out: Tensor, split: str, inferred: bool) -> tuple[str, str]:
        shares, share = train.mean(0).tolist(), held_out.mean().item()
        order = sorted(range(self.width), key=lambda index: -shares[index])
        balance = listing((f"{self.classes[index]} {shares[index]:.1%}" for index in order), 6)
        return (
            f"multilabel{' (data.task=regression changes that)' * inferred}, {self.outputs()}: {balance}",
            f"always guessing every label scores {split}/f1 {cell(2 * share / (1 + share))}",
        )

    def decide(self, answers: Tensor, threshold: float) -> Tensor:
        return answers > threshold

    def decode(self, decided: np.ndarray) -> np.ndarray:
        return decided.astype(np.int64)

    def columns(self, answers: np.ndarray, decided: np.ndarray) -> list[tuple[str, Any]]:
        chosen, classes = decided, np.array(self.classes)
        if self.separator:
            guesses: Any = [("prediction", [as_text(self.separator.join(classes[row])) for row in chosen])]
        else:
            guesses = zip((f"prediction_{name}" for name in classes), chosen.T.astype(np.int8))
        return [*guesses, *zip((f"p_{name}" for name in classes), answers.T.astype(np.float32))]
