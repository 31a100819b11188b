"""From arrays to a data set: split them, then fit the scaling on the training rows."""

from collections.abc import Container
from dataclasses import replace
from itertools import chain

import numpy as np

from trainkit.data.dataset import Data, Split, blocks, fingerprint
from trainkit.data.description import Description
from trainkit.data.preprocess import moments
from trainkit.data.splits import Splitter, twins

Arrays = tuple[np.ndarray, np.ndarray]


def missing_splits(given: Container[str]) -> tuple[str, ...]:
    """The splits to cut from train. Someone who made their own validation split and no test split wants none."""
    return () if "val" in given else ("val",) if "test" in given else ("val", "test")


def assemble(name: str, description: Description, given: dict[str, Arrays], splitter: Splitter) -> Data:
    """`given` holds train, and the other splits where the source has its own."""
    x, y = given["train"]
    held_out = missing_splits(given)
    groups, notes = twins([row_hashes(x), row_hashes(y)]) if held_out else (None, [])
    rows = splitter.split(len(y), held_out, y if description.classes else None, groups)
    description.center, description.scale = moments(x, rows["train"])
    return replace(with_splits(name, description, given, rows), report=notes)


def row_hashes(x: np.ndarray) -> np.ndarray:
    """Good for telling equal rows in this process, and for nothing else."""
    rows = (block.reshape(len(block), -1).view(f"V{x[:1].nbytes}").ravel().tolist() for block in blocks(x))
    return np.fromiter(map(hash, chain.from_iterable(rows)), np.int64, len(x))


def with_splits(name: str, description: Description, given: dict[str, Arrays], rows: dict[str, np.ndarray]) -> Data:
    """Fits the target's scaling, and puts the source's own splits beside the `rows` that were cut from its train."""
    x, y = given["train"]
    if not description.classes:
        description.target_center, description.target_scale = moments(y, rows["train"])
    splits = {split: Split.of(x, y, index) for split, index in rows.items()}
    splits |= {split: Split.of(*pair) for split, pair in given.items() if split != "train"}
    arrays = [array for split in sorted(given) for array in given[split]]
    content = fingerprint(description.classes, description.columns, *arrays, *rows.values())
    return Data(
        name, description, {split: splits[split] for split in ("train", "val", "test") if split in splits}, content
    )
