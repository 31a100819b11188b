"""Rows of an array of any size, which may lie on disk."""

import hashlib
import json
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

IN_MEMORY_BYTES = 256 << 20  # an array file above this stays on disk


class SideBySide:
    """Blocks of columns, some of them sparse, which become one array a few rows at a time."""

    def __init__(self, blocks: list[Any]) -> None:
        self.blocks, self.shape = blocks, (blocks[0].shape[0], sum(block.shape[1] for block in blocks))

    def __getitem__(self, rows: Any) -> np.ndarray:
        parts = (block[rows] if isinstance(block, np.ndarray) else block[rows].toarray() for block in self.blocks)
        return np.concatenate(list(parts), 1, dtype=self.blocks[0].dtype)


def take(x: Any, index: np.ndarray | slice) -> np.ndarray:
    """A copy of some rows. A memory map lets go of its pages afterwards, so that it never adds up to the whole file."""
    rows = np.array(x[index], order="C", copy=None if isinstance(x, SideBySide) else True)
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
