"""The rows of a format-1 run, which stored none: found again by its own rules, and checked by its fingerprint."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.data import copies
from trainkit.data.assemble import Arrays, fingerprint_of, missing_splits
from trainkit.data.dataset import Data, has_target
from trainkit.data.splits import Kept, Splitter
from trainkit.data.tables import dates, encode
from trainkit.data.tables.build import as_list
from trainkit.data.tables.columns import LABELS, Column, Reader
from trainkit.data.tables.splitting import groups_by
from trainkit.errors import Mistake
from trainkit.runs import migration

FEWEST_DISTINCT_ROWS = 30


def with_rows(kept: Kept, splitter: Splitter, settings: dict[str, Any], load: Callable[[Kept], Data]) -> Kept:
    """`kept` lacks its rows. `settings` are the config's `data`, and `load` reads that."""
    if kept.description.source == "table":
        return _of_table(kept, splitter, settings)
    splits = load(kept).splits  # nothing is cut from train yet
    x, y = splits["train"].x, splits["train"].y.numpy()
    held_out, groups = () if kept.description.source == "curve" else missing_splits(splits), None
    if held_out and kept.description.source != "custom":
        groups = _twins([copies.row_hashes(np.asanyarray(x)), copies.row_hashes(y)])
    return replace(kept, rows=splitter.split(len(y), held_out, kept.description.target.strata(y), groups))


def _twins(columns: list[np.ndarray]) -> np.ndarray | None:
    """All equal rows stayed together, unless very few rows differed."""
    groups = copies.equal_rows(columns)
    distinct = 0 if groups is None else len(np.unique(groups))
    return None if distinct < FEWEST_DISTINCT_ROWS and 2 * distinct < len(columns[0]) else groups


def _of_table(kept: Kept, splitter: Splitter, settings: dict[str, Any]) -> Kept:
    description, test_path = kept.description, settings["test_path"]
    reader = encode.own_table(description, Path(settings["path"]))
    read = {"train": encode.read(description, reader, labelled=True)}
    read |= {"test": encode.encode(description, Path(test_path), labelled=True)} if test_path else {}
    given: dict[str, Arrays] = {split: (each.x, np.asarray(each.y)) for split, each in read.items()}
    # Rows with no target were dropped before any was numbered.
    labelled = {split: (x[has_target(y)], y[has_target(y)]) for split, (x, y) in given.items()}
    places, y = np.flatnonzero(has_target(given["train"][1])), labelled["train"][1]
    inputs = encode.columns_of(description)
    old = replace(description, inputs=replace(inputs, columns=list(map(migration.old_column, inputs.columns))))
    held_out, labels = missing_splits(given), description.target.strata(y)
    columns = [Column(**column) for column in inputs.columns]
    for groups in _groupings(reader, columns, settings, places, y):
        rows = splitter.split(len(y), held_out, labels, groups, in_order=settings["split"] == "time")
        if fingerprint_of(old, labelled, rows) == kept.fingerprint:
            rows = {split: places[index] for split, index in rows.items()}
            return replace(kept, rows=rows, fingerprint=fingerprint_of(description, given, rows))
    raise Mistake(kept.refusal)


def _groupings(
    reader: Reader, columns: list[Column], settings: dict[str, Any], places: np.ndarray, y: np.ndarray
) -> Iterator[np.ndarray | None]:
    """Each way in which the rows may have been grouped."""
    sheet = reader.sheet
    if settings["split"] != "random":
        by = sheet.require(settings["split_by"] or next(column.name for column in columns if column.type == "date"))
        yield groups_by(
            reader, settings["split"], by, places, Column(by, "date", yearfirst=False, last_year=migration.LAST_YEAR)
        )
        return
    compared = list(y.reshape(len(y), -1).T)
    for column in columns:
        if column.type in LABELS:  # values beyond the vocabulary still told rows apart
            codes = reader.codes(column, column.name)
            compared.append(np.where(codes < 0, -1 - reader.label_column(column.name)[1], codes)[places])
        else:
            found = reader.values(replace(column, parts=list(dates.PARTS)), column.name)
            compared += [values[places] for values in found.values()]
    yield _twins(compared)
    # So did a column that was then left out for being constant in the training rows.
    known = {column.name for column in columns} | set(map(sheet.find, as_list(settings["ignore"])))
    others = (reader.cells[name].distinct()[0][places] + 1 for name in sheet.columns if name not in known)
    yield _twins(compared + [codes for codes in others if np.bincount(codes).max() > len(codes) / 2])
