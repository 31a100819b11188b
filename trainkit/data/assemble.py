"""From arrays to a data set: split them, then fit the fields on the training rows."""

from collections.abc import Container
from dataclasses import replace

import numpy as np

from trainkit.data import copies
from trainkit.data.dataset import Data, Split, in_order
from trainkit.data.description import Description
from trainkit.data.rows import fingerprint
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
    found = copies.of_arrays(x, y, description.inputs.IS_IMAGE) if held_out else None
    rows, notes = splitter.at_random(len(y), held_out, description.target.strata(y), found)
    rows, more = splitter.as_inherited(rows, y)
    return rows, notes + more


def scaled(name: str, description: Description, given: dict[str, Arrays], rows: Rows, notes: list[str]) -> Data:
    description.inputs.fit(given["train"][0], rows["train"])
    return replace(with_splits(name, description, given, rows), report=notes)


def with_splits(name: str, description: Description, given: dict[str, Arrays], rows: Rows) -> Data:
    """Fits the target, and puts the source's own splits beside the `rows` that were cut from its train."""
    x, y = given["train"]
    description.target.fit(y, rows["train"])
    splits = {split: Split.of(x, y, index) for split, index in rows.items()}
    splits |= {split: Split.of(*pair) for split, pair in given.items() if split != "train"}
    return Data(name, description, in_order(splits), fingerprint_of(description, given, rows))


def fingerprint_of(description: Description, given: dict[str, Arrays], rows: Rows) -> str:
    arrays = [array for split in sorted(given) for array in given[split]]
    return fingerprint(description.target.classes, description.inputs.identity, *arrays, *rows.values())
