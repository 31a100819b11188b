"""Columns that name their rows, or tell of them in prose, and so are no categories."""

import re

import numpy as np
import pyarrow.compute as pc

from trainkit.data.tables.cells import Cells, is_whole
from trainkit.data.tables.columns import Column
from trainkit.data.tables.sheet import Sheet
from trainkit.data.targets import FEW

ID, FREE_TEXT, CATEGORY = "id", "free text", "category"
ID_NAME = re.compile(r"(^|[^a-zA-Z])(?i:id|uuid|guid|index|rowid|row ?number|serial)$|[a-z](Id|ID)$|^(?i:id)[^a-zA-Z]")
MEASURE_NAME = re.compile(r"(?i).[ _]?index$")  # a heat index
UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]"
)  # a word is about two of these
SAVED_INDEX = re.compile(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__|level_0")  # pandas' names for it


def is_category(distinct: int, rows: int) -> bool:
    """Whether the things that an id names, such as stores, each have enough rows to learn them from."""
    return (distinct <= 200 and rows >= 3 * distinct) or (distinct <= 10_000 and rows >= 10 * distinct)


def of_text(name: str, cells: Cells) -> str:
    """What a column of text is: ID, FREE_TEXT or CATEGORY."""
    if len(set(cells.sample.to_pylist())) <= min(FEW, len(cells.sample) / 8):
        return CATEGORY
    present = cells.text().drop_null()
    distinct = pc.count_distinct(present).as_py()
    words = np.mean([len(text.split()) + len(UNSPACED.findall(text)) // 2 for text in cells.sample.to_pylist()])
    if words > 3 and distinct > max(5, len(present) / 8):
        return FREE_TEXT
    if distinct > max(FEW if distinct < len(present) else 5, len(present) / 2):
        return FREE_TEXT if words > 1.5 else ID
    return ID if ID_NAME.search(name) and distinct > FEW and not is_category(distinct, len(present)) else CATEGORY


def of_numbers(name: str, values: np.ndarray, is_index: bool) -> str | None:
    """ID or CATEGORY for numbers that only count or name something. None for a quantity."""
    if len(values) < 10 or not is_whole(values):
        return None
    counting = np.mean(np.diff(values) == 1) > 0.8
    span, named = np.ptp(values) + 1, ID_NAME.search(name) and not MEASURE_NAME.search(name)
    if not (counting or named or is_index or span == len(values)):
        return None
    distinct = len(np.unique(values))
    if is_index and distinct > min(FEW, len(values) / 2):
        return ID
    if named:
        return CATEGORY if distinct <= min(FEW, len(values) - 1) or is_category(distinct, len(values)) else ID
    # Days of a month and hours of a day count up too, but never get far.
    return ID if distinct == len(values) == span or (counting and distinct > max(60, 0.3 * len(values))) else None


def is_saved_index(sheet: Sheet, name: str) -> bool:
    unnamed_first = (
        name == "column1" == next(iter(sheet.columns)) and sheet.header_rows > 0 and "column2" not in sheet.columns
    )
    return unnamed_first or bool(SAVED_INDEX.fullmatch(name))


def names_copies(column: Column, observations: int) -> bool:
    """Whether an id passed for a category only because its rows are in the table several times."""
    return bool(ID_NAME.search(column.name)) and len(column.levels) - 1 > max(FEW, observations / 2)


def best_id(sheet: Sheet, names: list[str]) -> str | None:
    """The one to label predictions with."""

    def flaws(name: str) -> tuple[bool, bool]:
        first = sheet.columns[name][:5000]
        return pc.count_distinct(first).as_py() < len(first), is_saved_index(sheet, name)

    return min(names, key=flaws, default=None)
