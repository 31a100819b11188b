"""A data set that is ready to train on: its description and its splits."""

import hashlib
import json
import mmap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.data.description import Description

IN_MEMORY_BYTES = 256 << 20  # an array file above this stays on disk
Pair = tuple[Tensor, Tensor]


def take(x: np.ndarray, index: np.ndarray | slice) -> np.ndarray:
    """A copy of some rows. A memory map lets go of its pages afterwards, so that it never adds up to the whole file."""
    rows = np.array(x[index], order="C")
    pages = getattr(x, "_mmap", None)
    if pages is not None and hasattr(mmap, "MADV_DONTNEED"):
        pages.madvise(mmap.MADV_DONTNEED)
    return rows


def blocks(x: np.ndarray, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """The rows of an array of any size, some megabytes at a time."""
    size = max(1, (1 << 20) // max(1, x[:1].size))
    for start in range(0, len(x if rows is None else rows), size):
        yield take(x, slice(start, start + size) if rows is None else rows[start : start + size])


def fingerprint(*parts: Any) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            for block in blocks(part):
                digest.update(block.data)
        else:
            digest.update(json.dumps(part).encode())
    return digest.hexdigest()


def has_target(y: np.ndarray) -> np.ndarray:
    """A table's row may lack one: its class is then -1, or a value NaN."""
    return y >= 0 if y.ndim == 1 else ~np.isnan(y).any(1)


@dataclass
class Split:
    """Some `rows` of raw inputs and their targets: class indices (n,), or values in their own units (n, targets)."""

    x: Any  # a tensor, or a memory map
    y: Tensor
    rows: Tensor

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, rows: np.ndarray | None = None) -> "Split":
        """By default, of all the rows that have a target."""
        inputs = x if isinstance(x, np.memmap) else torch.from_numpy(x)
        rows = np.flatnonzero(has_target(y)) if rows is None else rows
        return cls(inputs, torch.from_numpy(y), torch.from_numpy(rows))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def targets(self) -> Tensor:
        return self.y[self.rows.to(self.y.device)]

    def read(self, indices: Iterable[Tensor], seed: int = 0) -> Iterator[Pair]:
        """The raw inputs and targets at each of `indices`. `seed` is for splits that draw random numbers."""
        for index in indices:
            rows = self.rows.index_select(0, index.to(self.rows.device))
            resident = isinstance(self.x, Tensor)
            x = self.x.index_select(0, rows) if resident else torch.from_numpy(take(self.x, rows.numpy()))
            yield x, self.y.index_select(0, rows)


@dataclass
class Data:
    name: str
    description: Description
    splits: dict[str, Split]  # train, and val and test where there are any
    fingerprint: str
    report: list[str] = field(default_factory=list)

    def to(self, device: torch.device, room: int) -> "Data":
        """Moves the splits whose inputs fit in `room` bytes. Those that share their arrays go on sharing them."""
        moved: dict[tuple[int, torch.Size], Pair] = {}
        splits = dict(self.splits)
        for name, split in ((name, split) for name, split in self.splits.items() if isinstance(split.x, Tensor)):
            key = split.x.data_ptr(), split.x.shape
            if key not in moved and split.x.nbytes <= room:
                moved[key], room = (split.x.to(device), split.y.to(device)), room - split.x.nbytes
            if key in moved:
                splits[name] = Split(*moved[key], split.rows.to(device))
        return replace(self, splits=splits)


@dataclass
class Inputs:
    """New rows for a trained model, in the raw form of its own data."""

    x: np.ndarray
    y: np.ndarray | None = None
    ids: Any = None  # a name for each row; with none, they are numbered
    id_name: str = "row"
    blanks: list[int] = field(default_factory=list)  # before which rows a line could not be read
    notes: list[str] = field(default_factory=list)

    def split(self) -> Split:
        return Split.of(self.x, np.zeros(len(self.x), np.int64) if self.y is None else self.y)
