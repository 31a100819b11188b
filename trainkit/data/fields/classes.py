"""One class for each row, held as its index."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.console import cell
from trainkit.data.fields.field import Target
from trainkit.errors import Mistake, listing
from trainkit.files import as_text

MAX_CLASSES = 250_000
WHOLE = re.compile(r"(0|-?[1-9]\d{0,17})(\.0+)?")
RARE = 0.4
NEGATIVE = re.compile(r"(?i)'?(0|0\.0+|-1|n|no|f|false|neg|negative)'?")


def labels_in(y: np.ndarray) -> np.ndarray | None:
    """One label for each row, also from one-hot rows; None if `y` cannot be that."""
    if y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():
        return y.argmax(1)
    if y.size != len(y):
        return None
    whole = y.dtype.kind == "f" and np.isfinite(y).all() and (y == np.rint(y)).all()
    return y.ravel().astype(np.int64) if whole else y.ravel()


def odds_against(shares: list[float]) -> list[float]:
    return [(1 - share) / share if 0 < share < 1 else 1.0 for share in shares]


@dataclass
class Classes(Target):
    ignored: int | None = None
    by_number: bool = False  # whether a file may give an index for a name, as Fashion-MNIST's own files do
    # One target as the user's array or Dataset had it, if it was numbers.
    shape: list[int] = field(default_factory=list)
    dtype: str | None = None
    shares: list[float] = field(default_factory=list)  # of the training rows

    TASK = "classification"

    def fit(self, values: np.ndarray, rows: np.ndarray) -> None:
        counts = self.counts(torch.from_numpy(values[rows])).double()
        self.shares = (counts / counts.sum().clamp(min=1)).tolist()

    @property
    def positive(self) -> int:
        """Which of two classes is the one to find. It is the second, unless the first is rare and not a plain no."""
        return int(not self.shares or self.shares[0] >= RARE or bool(NEGATIVE.fullmatch(self.classes[0])))

    @property
    def prior_scores(self) -> list[float]:
        return [math.log(max(share * self.width, 1e-4)) for share in self.shares]

    def balance(self, against_the_rest: bool) -> list[float]:
        if against_the_rest:
            return odds_against(self.shares)
        present = sum(map(bool, self.shares))
        return [1 / (present * share) if share else 1.0 for share in self.shares]

    def encode(self, y: np.ndarray, what: str) -> np.ndarray:
        labels = labels_in(y)
        if labels is None:
            raise Mistake(f"{what} has targets of shape {y.shape}, but needs one label for each row.")
        values, codes = np.unique(labels, return_inverse=True)
        names, index = values.astype(str), self._index()
        if self.by_number and values.dtype.kind in "iu" and not set(names) <= index.keys():
            index = {str(number): number for number in index.values()}
        if unknown := [name for name in names if name not in index]:
            raise Mistake(
                f"{what} has labels that are not among the classes ({listing(self.classes)}): {listing(unknown)}."
            )
        return np.array([index[name] for name in names], np.int64)[codes]

    def _index(self) -> dict[str, int]:
        if vars(self).get("_indexed") is not self.classes:  # a Dataset's labels are looked up for every batch
            ignored = {} if self.ignored is None else {str(self.ignored): self.ignored}
            self._found = {name: number for number, name in enumerate(self.classes)} | ignored
            self._indexed = self.classes
        return self._found

    def as_given(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        if self.dtype is None:
            return y
        if math.prod(self.shape) > 1:
            y = F.one_hot(y, self.width)
        elif not self.are_indices:
            known = y != self.ignored if self.ignored is not None else torch.ones_like(y, dtype=torch.bool)
            y = torch.where(known, y.new_tensor(list(map(int, self.classes)))[y * known], y)
        return y.reshape(len(y), *self.shape).to(dtype if "float" in self.dtype else torch.long)

    @property
    def are_indices(self) -> bool:
        return self.classes[0] == "0" and self.classes[-1] == str(self.width - 1)

    def strata(self, y: np.ndarray) -> np.ndarray:
        return y if self.ignored is None else np.where(y == self.ignored, self.width, y)

    def counts(self, y: Tensor) -> Tensor:
        return torch.bincount(y if self.ignored is None else y[y != self.ignored], minlength=self.width)

    def outputs(self) -> str:
        return f"{self.width:,} classes"

    def summary(self, train: Tensor, held_out: Tensor, split: str, inferred: bool) -> tuple[str, str]:
        counts, others = self.counts(train), self.counts(held_out)
        order = counts.argsort(descending=True, stable=True).tolist()
        shares = (counts / counts.sum()).tolist()
        balance = listing((f"{self.classes[index]} {shares[index]:.1%}" for index in order), 6)
        balance += f"; {self.classes[self.positive]} is the positive one" * (self.width == 2)
        return (
            f"classification{' (data.task=regression changes that)' * inferred}, {self.outputs()}: {balance}",
            f"always guessing the majority scores {split}/accuracy {cell((others[order[0]] / others.sum()).item())}",
        )

    def decide(self, answers: Tensor, threshold: float) -> Tensor:
        if self.width > 2:
            return answers.argmax(1)
        return torch.where(answers[:, self.positive] > threshold, self.positive, 1 - self.positive)

    def decode(self, decided: np.ndarray) -> np.ndarray:
        """Classes that were whole numbers or booleans come back as those, so that they compare equal to the labels."""
        classes = self.classes
        if len(set(wholes := [int(n.partition(".")[0]) for n in classes if WHOLE.fullmatch(n)])) == len(classes):
            return np.array(wholes)[decided]
        if sorted(name.lower() for name in classes) == ["false", "true"]:
            return np.array([name.lower() == "true" for name in classes])[decided]
        return np.array(classes)[decided]

    def columns(self, answers: np.ndarray, decided: np.ndarray) -> list[tuple[str, Any]]:
        import pyarrow as pa

        chosen = pa.array(map(as_text, self.classes)).take(decided)
        return [("prediction", chosen), *zip((f"p_{name}" for name in self.classes), answers.T.astype(np.float32))]

    def about(self) -> dict[str, Any]:
        return super().about() | ({"positive": self.classes[self.positive]} if self.width == 2 else {})
