"""A table in the raw form of a run's own, from what that run stored."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.data.dataset import Inputs, has_target
from trainkit.data.description import Description
from trainkit.data.fields import Columns
from trainkit.data.tables import media, report, target
from trainkit.data.tables.cells import is_whole
from trainkit.data.tables.columns import LABELS, Column, Reader, by_rows, side_by_side
from trainkit.data.tables.files import from_memory, read_file
from trainkit.data.tables.sheet import Expected, Reading
from trainkit.errors import Mistake


def columns_of(description: Description) -> Columns:
    assert isinstance(description.inputs, Columns)
    return description.inputs


def encode(description: Description, source: Any, labelled: bool) -> Inputs:
    """`source` is a path or a table in memory. Its columns may be in any order, and there may be more."""
    stored, reading = description.reading, _reading(description)
    if isinstance(source, Path):
        labels = {level.casefold() for column in columns_of(description).columns for level in column["levels"]}
        labels |= set(map(str.casefold, description.target.classes))
        names = [column["name"] for column in (*columns_of(description).columns, *columns_of(description).media)]
        sheet = read_file(source, reading, Expected(names, stored["header_rows"], labels))
    else:
        sheet = from_memory(source, reading)
    sheet = sheet.with_target(description.target.names)
    # With no header in either file, one that is short of just the targets is taken to lack them.
    others = [name for name in stored["names"] if name not in description.target.names]
    if not sheet.header_rows and not stored["header_rows"] and len(others) == len(sheet.columns):
        sheet.columns = dict(zip(others, sheet.columns.values()))
    sheet.trained_on, (separator, mark) = set(stored["names"]), stored["notation"]
    return read(description, Reader(sheet, reading, mark if separator == sheet.separator else None), labelled)


def own_table(description: Description, path: Path, image_root: str | None = None) -> Reader:
    """The run's own file, opened just as it was the first time."""
    reading = replace(_reading(description), header=description.reading["header_rows"], image_root=image_root)
    names = description.target.names
    return Reader(read_file(path, reading, Expected(names)).with_target(names), reading)


def _reading(description: Description) -> Reading:
    return Reading(**{field.name: description.reading[field.name] for field in fields(Reading)})


def read(description: Description, reader: Reader, labelled: bool, own: bool = False) -> Inputs:
    sheet, columns = reader.sheet, [Column(**column) for column in columns_of(description).columns]
    if not len(sheet.lines):
        raise Mistake(f"{sheet.name} has no rows.")

    def values(column: Column) -> list[np.ndarray]:
        name = sheet.require(column.name)
        return [reader.codes(column, name)] if column.type in LABELS else list(reader.values(column, name).values())

    found = side_by_side(values, columns)
    _refuse_other_percentages(description, reader, columns, found)
    result = Inputs(
        by_rows([each for inputs in found for each in inputs], description.inputs.raw_dtype, len(sheet.lines))
    )
    for each in columns_of(description).media:
        name = sheet.require(each["name"])
        result.media[each["name"]] = media.read(reader, name, each["type"], each["root"], own)[0]
    result.notes = [*sheet.notes, *sorted(reader.notes.values())]
    for column, (codes, *_) in zip(columns, found):
        if column.type in LABELS and (unseen := int(np.sum(codes < 0))):
            result.notes.append(
                f"{column.name}: {unseen:,} of {len(codes):,} rows have a value that training did not see"
            )
    if labelled:
        try:
            names = [sheet.require(name, "the target") for name in description.target.names]
        except Mistake as mistake:
            mistake.add_note("Rows with no target cannot be scored. To get their answers: trainkit predict RUN FILE")
            raise
        result.y = target.read(reader, names, description.target, description.reading["target"])
        if not has_target(result.y).any():
            raise Mistake(f"{sheet.name} has no row with a target.")
        result.notes += report.dropped(reader, names[0], result.y)
        return replace(result, origin=sheet.origin)
    # A line that could not be read keeps its place, so that the answers still line up with the input.
    result.blanks = np.searchsorted(sheet.lines, sheet.broken).tolist()
    if id_name := description.reading["id"] and sheet.find(description.reading["id"]):
        result.id_name, result.ids = id_name, pc.utf8_trim_whitespace(sheet.columns[id_name].cast(pa.string()))
    return result


def _refuse_other_percentages(
    description: Description, reader: Reader, columns: list[Column], found: list[list[np.ndarray]]
) -> None:
    """79% is read as 79 from text, but a spreadsheet stores it as 0.79."""
    inputs = ((column, values) for column, each in zip(columns, found) for values in each)
    for (column, values), center, scale in zip(inputs, description.inputs.center, description.inputs.scale):
        name, usual = reader.sheet.require(column.name), abs(center) + scale
        if column.type == "number" and (column.percent or usual < 1.5):
            percent, largest = reader.cells[name].percent, np.fmax.reduce(np.abs(values), initial=0)
            as_fractions = column.percent and not percent and usual > 5 and largest <= 1.5 and not is_whole(values)
            if as_fractions or (percent and not column.percent and largest > 10 * max(usual, 0.5)):
                ours, theirs = ("fractions", "percentages") if as_fractions else ("percentages", "fractions")
                raise Mistake(
                    f"column '{name}' of {reader.sheet.name} holds {ours}, but the run was trained on {theirs}: "
                    "79% is read as 79 from text, and as 0.79 from a workbook. Write it as it was for training."
                )
