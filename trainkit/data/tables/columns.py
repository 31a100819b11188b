"""What each column is, and its values as that."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow.compute as pc

from trainkit.data.description import FEW
from trainkit.data.tables import dates
from trainkit.data.tables.cells import Cells, label_key, label_style
from trainkit.data.tables.sheet import Reading, Sheet
from trainkit.errors import Mistake, Problems
from trainkit.processes import usable_cores

T = TypeVar("T")
R = TypeVar("R")
MAX_CATEGORIES = 100_000
LABELS = ("category", "boolean")
ID, FREE_TEXT, EMPTY = "id", "free text", "empty"
ID_NAME = re.compile(r"(^|[^a-zA-Z])(?i:id|uuid|guid|index|rowid|row ?number|serial)$|[a-z](Id|ID)$|^(?i:id)[^a-zA-Z]")


@dataclass
class Column:
    """How a column is read. Plain data, which a run stores."""

    name: str
    type: str
    parts: list[str] = field(default_factory=list)  # of a date
    dayfirst: bool | None = None
    exact: bool = False  # whether letter case matters
    keep_na: bool = False
    levels: list[str] = field(default_factory=list)  # a category's vocabulary; "" stands for a missing cell

    @property
    def inputs(self) -> list[str]:
        return [f"{self.name}.{part}" for part in self.parts] or [self.name]


class Reader:
    """Reads a sheet's columns. `habit` is the decimal mark of the file that the run was trained on."""

    def __init__(self, sheet: Sheet, reading: Reading, habit: str | None = None) -> None:
        self.sheet, self.reading, self.habit = sheet, reading, habit
        self.cells = {name: Cells(column, reading.missing) for name, column in sheet.columns.items()}

    @cached_property
    def decimal(self) -> str | None:
        """The file's decimal mark, for the columns that do not show theirs."""
        marks = Counter(cells.mark for cells in self.cells.values() if cells.mark and self._numeric_share(cells) > 0.5)
        if len(marks) == 1:
            return next(iter(marks))
        return self.habit or ("point" if self.sheet.separator in (",", "") else None)

    @staticmethod
    def _numeric_share(cells: Cells) -> float:
        return float((cells.readable["point"] | cells.readable["comma"]).mean()) if len(cells.sample) else 0.0

    def infer(self, name: str) -> str:
        """A column's type, or why it is of no use."""
        cells = self.cells[name]
        sample = cells.sample.to_pylist()
        if not sample:
            return EMPTY
        if cells.typed:
            return "number"
        numeric = cells.readable["point"] | cells.readable["comma"]
        others = Counter(text for text, number in zip(sample, numeric) if not number)
        distinct = len(set(sample))
        # A few odd cells among numbers are faults to name. 0, 1, 2 and a frequent 3+ is a category.
        if distinct <= FEW and others.total() >= max(3, len(sample) / 50):
            is_number = False
        else:
            is_number = numeric.mean() >= 0.9 or (len(others) <= 3 and distinct > 2 * len(others) + 2)
        if is_number:
            return "number"
        text = cells.sample.combine_chunks()
        found = dates.read_dates(text)
        if np.isfinite(np.fmin(found.day_first, found.month_first)).mean() >= 0.9:
            return "date"
        return "time" if np.isfinite(dates.read_times(text)).mean() >= 0.9 else "category"

    def useless_text(self, name: str) -> str | None:
        cells = self.cells[name]
        if len(set(cells.sample.to_pylist())) <= min(FEW, len(cells.sample) / 8):
            return None
        present = cells.text().drop_null()
        distinct = pc.count_distinct(present).as_py()
        words = np.mean([len(text.split()) for text in cells.sample.to_pylist()])
        if words > 3 and distinct > max(5, len(present) / 8):
            return FREE_TEXT
        if distinct > max(FEW if distinct < len(present) else 5, len(present) / 2):
            return FREE_TEXT if words > 1.5 else ID
        return ID if distinct > max(FEW, len(present) / 10) and ID_NAME.search(name) else None

    def numbers(self, name: str) -> np.ndarray:
        cells = self.cells[name]
        mark = self.reading.decimal or cells.mark
        if mark is None and (marked := [text for text in cells.sample.to_pylist() if re.search(r"\d[.,]\d", text)]):
            # 1.234 is plain enough, except in a file whose semicolons suggest another country's habits.
            mark = self.decimal or ("point" if "." in marked[0] and self.sheet.separator != ";" else None)
            if mark is None:
                row = pc.index(cells.text(), marked[0]).as_py()
                raise Mistake(
                    f"{self.sheet.where(row)}: '{marked[0]}' in column '{name}' could have a decimal mark or a "
                    "thousands mark. Set data.decimal=point or data.decimal=comma."
                )
        values, unreadable = cells.numbers("point" if cells.typed else mark or self.decimal or "point")
        self._refuse(name, unreadable, "a finite number")
        return values

    def seconds(self, column: Column, name: str) -> np.ndarray:
        """Learns the column's order of day and month, where it has none yet."""
        codes, texts = self.cells[name].distinct()
        found = dates.read_dates(texts)
        orders = (self.reading.dayfirst, found.order(), column.dayfirst)
        dayfirst = next((order for order in orders if order is not None), None)
        if dayfirst is None and len(found.ambiguous):
            row = int(np.argmax(codes == found.ambiguous[0]))
            raise Mistake(
                f"{self.sheet.where(row)}: '{texts[found.ambiguous[0]]}' in column '{name}' could have the day or "
                "the month first. Set data.dayfirst=true or data.dayfirst=false."
            )
        column.dayfirst = dayfirst if column.dayfirst is None else column.dayfirst
        return self._spread(name, found.day_first if dayfirst else found.month_first, codes, "a date")

    def values(self, column: Column, name: str | None = None) -> dict[str, np.ndarray]:
        """The inputs that a number, time or date gives, by name. `name` is the column's in this file."""
        name = name or column.name
        if column.type == "number":
            return {column.name: self.numbers(name)}
        if column.type == "time":
            codes, texts = self.cells[name].distinct()
            return {column.name: self._spread(name, dates.read_times(texts), codes, "a time of day")}
        parts = dates.date_parts(self.seconds(column, name))
        return {f"{column.name}.{part}": parts[part] for part in column.parts or parts}

    def label_column(
        self, name: str, boolean: bool = False, limit: int = MAX_CATEGORIES
    ) -> tuple[Column, np.ndarray, list[str]]:
        """A new column of labels, with each row's index into its `levels`, and each level's usual spelling."""
        cells = self.cells[name]
        labels = cells.labels(cells.na_is_a_value)
        if len(labels.spellings) > limit:
            raise Mistake(
                f"column '{name}' has {len(labels.spellings):,} categories, and the limit is {limit:,}. "
                "Leave it out with data.ignore."
            )
        kind, exact = ("boolean", False) if boolean else label_style(labels.spellings)
        keys = [label_key(spelling, kind, exact) for spelling in labels.spellings]
        column = Column(name, kind, exact=exact, keep_na=cells.na_is_a_value, levels=sorted({"", *keys}, key=_by_value))
        index = {key: number for number, key in enumerate(column.levels)}
        counts = np.bincount(labels.codes + 1, minlength=len(keys) + 1)[1:]
        usual = {keys[code]: labels.spellings[code] for code in np.argsort(counts, kind="stable")}
        codes = np.array([*(index[key] for key in keys), index[""]])[labels.codes]
        return column, codes, [usual.get(level, "") for level in column.levels]

    def codes(self, column: Column, name: str) -> np.ndarray:
        """Each row's index into the column's levels, or -1."""
        labels = self.cells[name].labels(column.keep_na)
        index = {key: number for number, key in enumerate(column.levels)}
        keys = [*(label_key(spelling, column.type, column.exact) for spelling in labels.spellings), ""]
        return np.array([index.get(key, -1) for key in keys])[labels.codes]

    def _spread(self, name: str, distinct: np.ndarray, codes: np.ndarray, what: str) -> np.ndarray:
        values = np.append(distinct, np.nan)[codes]
        self._refuse(name, np.flatnonzero(np.isnan(values) & (codes >= 0)), what)
        return values

    def _refuse(self, name: str, rows: np.ndarray, what: str) -> None:
        if len(rows):
            cell = str(self.sheet.columns[name][int(rows[0])]).strip()[:40]
            more = f" (nor are {len(rows) - 1:,} more)" if len(rows) > 1 else ""
            raise Mistake(
                f"{self.sheet.where(rows[0])}: '{cell}' in column '{name}' is not {what}{more}. Correct it, "
                f"add it to data.missing if it stands for a missing value, or set the column's type in data.types."
            )


def side_by_side(work: Callable[[T], R], parts: Iterable[T]) -> list[R]:
    """On threads, since Arrow and NumPy let go of the GIL. Reports the first few mistakes together."""
    problems, results = Problems(), []
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        for future in [pool.submit(work, part) for part in parts]:
            with problems.collect():
                results.append(future.result())
    Problems(problems[:5]).report()
    return results


def by_rows(columns: list[np.ndarray], dtype: str) -> np.ndarray:
    """(rows, columns), put together a cache-sized block at a time."""
    x = np.empty((len(columns[0]) if columns else 0, len(columns)), dtype)

    @np.errstate(over="ignore")  # beyond float32 is as far out as preprocessing lets any value count
    def fill(start: int) -> None:
        x[start : start + 8000] = np.array([column[start : start + 8000] for column in columns], dtype).T

    side_by_side(fill, range(0, len(x), 8000))
    return x


def _by_value(key: str) -> tuple[int, float, str]:
    """The missing level first, then numbers by size, then text."""
    return (1, float(key), key) if re.fullmatch(r"-?\d+(\.\d+)?", key) else (2 * bool(key), 0, key)


def is_whole(values: np.ndarray) -> bool:
    return all(bool((np.isnan(part) | (part == np.rint(part))).all()) for part in (values[:100], values))


def is_id(name: str, values: np.ndarray) -> bool:
    """Whether a column of numbers only counts or names its rows."""
    if len(values) < 10 or not is_whole(values):
        return False
    counting = np.mean(np.diff(values) == 1) > 0.8
    span = np.ptp(values) + 1
    if not (counting or ID_NAME.search(name) or span == len(values)):
        return False
    distinct = len(np.unique(values))
    if ID_NAME.search(name) and not re.search(r"(?i).[ _]?index$", name):  # a heat index is a measure
        return distinct > min(max(FEW, len(values) / 10), len(values) - 1)
    # Days of a month and hours of a day count up too, but never get far.
    return bool(distinct == len(values) == span or (counting and distinct > max(60, 0.3 * len(values))))
