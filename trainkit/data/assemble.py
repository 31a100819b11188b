"""From arrays to a data set: split them, then fit the scaling on the training rows."""

from collections.abc import Container

import numpy as np

from trainkit.data.dataset import Data, Split, fingerprint
from trainkit.data.description import Description
from trainkit.data.preprocess import moments
from trainkit.data.splits import Splitter

Arrays = tuple[np.ndarray, np.ndarray]


def missing_splits(given: Container[str]) -> tuple[str, ...]:
    """The splits to cut from train. Someone who made their own validation split and no test split wants none."""
    return () if "val" in given else ("val",) if "test" in given else ("val", "test")


def assemble(name: str, description: Description, given: dict[str, Arrays], splitter: Splitter) -> Data:
    """`given` holds train, and the other splits where the source has its own."""
    x, y = given["train"]
    rows = splitter.split(len(y), missing_splits(given), labels=y if description.classes else None)
    description.center, description.scale = moments(x, rows["train"])
    return with_splits(name, description, given, rows)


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
