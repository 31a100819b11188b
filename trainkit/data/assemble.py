"""From arrays to a data set: split them, then fit the scaling on the training rows."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from trainkit.data import copies
from trainkit.data.dataset import Data, Split, fingerprint
from trainkit.data.description import Description
from trainkit.data.preprocess import moments
from trainkit.data.splits import Rows, Splitter

Arrays = tuple[np.ndarray, np.ndarray]


def missing_splits(given: Container[str]) -> tuple[str, ...]:
    """The splits to cut from train. Someone who made their own validation split and no test split wants none."""
    return () if "val" in given else ("val",) if "test" in given else ("val", "test")


def assemble(name: str, description: Description, given: dict[str, Arrays], splitter: Splitter) -> Data:
    """`given` holds train, and the other splits where the source has its own."""
    return scaled(name, description, given, *cut(description, given, splitter))


def cut(description: Description, given: dict[str, Arrays], splitter: Splitter) -> tuple[Rows, list[str]]:
    """The rows of each split that is cut from train, and what to tell the user."""
    (x, y), held_out = given["train"], missing_splits(given)
    if splitter.kept:
        return splitter.kept.cut(len(y), held_out), []
    found = copies.of_arrays(x, y, description.is_image) if held_out else None
    return splitter.at_random(len(y), held_out, y if description.classes else None, found)


def scaled(name: str, description: Description, given: dict[str, Arrays], rows: Rows, notes: list[str]) -> Data:
    description.center, description.scale = moments(given["train"][0], rows["train"])
    return replace(with_splits(name, description, given, rows), report=notes)


def with_splits(name: str, description: Description, given: dict[str, Arrays], rows: Rows) -> Data:
    """Fits the target's scaling, and puts the source's own splits beside the `rows` that were cut from its train."""
    x, y = given["train"]
    if not description.classes:
        description.target_center, description.target_scale = moments(y, rows["train"])
    splits = {split: Split.of(x, y, index) for split, index in rows.items()}
    splits |= {split: Split.of(*pair) for split, pair in given.items() if split != "train"}
    splits = {split: splits[split] for split in ("train", "val", "test") if split in splits}
    return Data(name, description, splits, fingerprint_of(description, given, rows))


def fingerprint_of(description: Description, given: dict[str, Arrays], rows: Rows) -> str:
    arrays = [array for split in sorted(given) for array in given[split]]
    return fingerprint(description.classes, description.columns, *arrays, *rows.values())
