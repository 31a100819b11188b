"""Which rows are copies of one observation. Split apart, they would let a model be tested on what it has seen.

Each function gives every row the number of its first copy, or None if there are no copies.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from trainkit.data.rows import blocks

BY_CHANCE = 0.01  # a match is a copy if fewer other rows than this would be expected to match by chance


def firsts(keys: np.ndarray) -> np.ndarray | None:
    if np.diff(np.sort(keys)).all():
        return None
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


def _bits(column: np.ndarray) -> np.ndarray:
    """Equal where the values are, also for NaN and for minus zero."""
    return (np.asarray(column, np.float64) + 0.0).view(np.uint64)


def equal_rows(columns: Sequence[np.ndarray]) -> np.ndarray | None:
    digest = np.zeros(1, np.uint64)
    for count, column in enumerate(columns, 1):
        digest = (digest ^ _bits(column)) * np.uint64(0x9E3779B97F4A7C15)
        digest ^= digest >> np.uint64(29)
        if count == 4 and np.diff(np.sort(digest)).all():  # a few columns often tell all rows apart
            return None
    return firsts(digest)


def row_hashes(x: np.ndarray) -> np.ndarray:
    """Good for telling equal rows in this process, and for nothing else."""
    rows = (block.reshape(len(block), -1).view(f"V{x[:1].nbytes}").ravel().tolist() for block in blocks(x))
    return np.fromiter(map(hash, chain.from_iterable(rows)), np.int64, len(x))


def improbable(equal: np.ndarray | None, columns: Iterable[np.ndarray]) -> np.ndarray | None:
    """Those of the `equal` rows that chance does not explain, given how common each of their values is."""
    if equal is None:
        return None
    sizes = np.bincount(equal, minlength=len(equal))
    doubtful = np.flatnonzero(sizes > 1)
    expected = np.full(len(doubtful), float(len(equal)))
    for column in columns:
        bits = _bits(column)
        ordered, values, others = np.sort(bits), bits[doubtful], sizes[doubtful] - 1
        count = np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values)
        expected *= (count - others) / (len(equal) - others)  # its own copies do not make a value common
        doubtful, expected = doubtful[expected >= BY_CHANCE], expected[expected >= BY_CHANCE]
        if not len(doubtful):
            break
    return np.where(np.isin(equal, doubtful), np.arange(len(equal)), equal)


def of_arrays(x: np.ndarray, y: np.ndarray, images: bool) -> np.ndarray | None:
    equal = firsts(row_hashes(x))
    if images or equal is None:
        return equal
    targets = y.reshape(len(y), -1).T
    features = (x[(slice(None), *place)] for place in np.ndindex(x.shape[1:]))
    return improbable(equal_rows([equal, *targets]), chain(features, targets))


def joined(*groupings: np.ndarray | None) -> np.ndarray | None:
    """Rows that any of the groupings puts together, at any remove."""
    found = [groups for groups in groupings if groups is not None]
    if len(found) < 2:
        return found[0] if found else None
    merged, before = found[0], np.empty(0)
    while not np.array_equal(merged, before):
        before = merged
        for groups in found:
            lowest = merged.copy()
            np.minimum.at(lowest, groups, merged)
            merged = lowest[lowest[groups]]
    return merged
