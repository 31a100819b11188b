"""A new table in the raw form of a run's own, from what that run stored."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.data.dataset import Inputs
from trainkit.data.description import Description
from trainkit.data.tables.columns import LABELS, Column, Reader, by_rows, side_by_side
from trainkit.data.tables.files import from_memory, read_file
from trainkit.data.tables.sheet import Reading, Sheet
from trainkit.errors import Mistake, counted, listing


def encode(description: Description, source: Any, labelled: bool) -> Inputs:
    """`source` is a path or a table in memory. Its columns may be in any order, and there may be more."""
    stored, columns = description.reading, [Column(**column) for column in description.columns]
    reading = Reading(**{field.name: stored[field.name] for field in fields(Reading)})
    names = [column.name for column in columns]
    sheet = read_file(source, reading, names) if isinstance(source, Path) else from_memory(source)
    _name_by_position(sheet, stored["headless"], description.targets)
    if not len(sheet.lines):
        raise Mistake(f"{sheet.name} has no rows.")
    separator, habit = stored["habit"]
    reader, notes = Reader(sheet, reading, habit if separator == sheet.separator else None), list(sheet.notes)

    def read(column: Column) -> list[np.ndarray]:
        name = sheet.require(column.name)
        return [reader.codes(column, name)] if column.type in LABELS else list(reader.values(column, name).values())

    found = side_by_side(read, columns)
    for column, (codes, *_) in zip(columns, found):
        if column.type in LABELS and (unseen := int(np.sum(codes < 0))):
            notes.append(f"{column.name}: {unseen:,} of {len(codes):,} rows have a value that training did not see")
    x = by_rows([values for inputs in found for values in inputs], description.raw_dtype)

    if labelled:
        y = _targets(description, reader)
        kept = y >= 0 if description.classes else ~np.isnan(y).any(1)
        if not kept.any():
            raise Mistake(f"{sheet.name} has no row with a target.")
        notes += [f"dropped {counted(int(np.sum(~kept)), 'row')} with no target"] * (not kept.all())
        return Inputs(x[kept], y[kept], notes=notes)
    result = Inputs(x, notes=notes)
    # A line that could not be read keeps its place, so that the answers still line up with the input.
    result.blanks = np.searchsorted(sheet.lines, sheet.broken).tolist()
    if id_name := stored["id"] and sheet.find(stored["id"]):
        result.id_name, result.ids = id_name, pc.utf8_trim_whitespace(sheet.columns[id_name].cast(pa.string()))
    return result


def _name_by_position(sheet: Sheet, trained_on: list[str] | None, targets: list[str]) -> None:
    """With no header in either file, one that is short of just the targets is taken to lack them."""
    others = [name for name in trained_on or () if name not in targets]
    if not sheet.headed and len(others) == len(sheet.columns):
        sheet.columns = dict(zip(others, sheet.columns.values()))


def _targets(description: Description, reader: Reader) -> np.ndarray:
    names = [reader.sheet.require(name, "the target") for name in description.targets]
    if not description.classes:
        return np.stack([reader.numbers(name) for name in names], 1)
    column = Column(**description.reading["target"])
    column.levels = ["", *column.levels]
    codes = reader.codes(column, names[0])
    if len(unknown := np.flatnonzero(codes < 0)):
        label = str(reader.sheet.columns[names[0]][int(unknown[0])]).strip()
        raise Mistake(
            f"{reader.sheet.where(unknown[0])}: the label '{label}' is not one of the classes "
            f"({listing(description.classes)}). Rename it, or remove such rows ({len(unknown):,} in all)."
        )
    return codes - 1
