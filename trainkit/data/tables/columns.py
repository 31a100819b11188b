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

from trainkit.data.tables import dates, labels
from trainkit.data.tables.cells import GAP_SPELLINGS, Cells
from trainkit.data.tables.sheet import Reading, Sheet, tidy
from trainkit.data.targets import FEW
from trainkit.errors import Mistake, Problems, listing
from trainkit.processes import usable_cores

T = TypeVar("T")
R = TypeVar("R")
MAX_CATEGORIES = 100_000
LABELS = ("category", "boolean")
EMPTY = "empty"


@dataclass
class Column:
    """How a column is read. Plain data, which a run stores."""

    name: str
    type: str
    percent: bool = False  # whether numbers were written with %
    parts: list[str] = field(default_factory=list)  # of a date
    dayfirst: bool | None = None
    yearfirst: bool | None = None
    last_year: int | None = None  # of the hundred that two digits stand for
    zone: int | None = None  # seconds ahead of UTC, of the clock that other zones are brought to
    exact: bool = False  # whether letter case and trailing zeros matter
    kept: list[str] = field(default_factory=list)  # usual codes for a gap that are labels here
    levels: list[str] = field(default_factory=list)  # a category's vocabulary; "" stands for a missing cell
    aliases: dict[str, str] = field(default_factory=dict)  # more names for its levels

    @property
    def inputs(self) -> list[str]:
        return [f"{self.name}.{part}" for part in self.parts] or [self.name]


class Reader:
    """Reads a sheet's columns. `usual_mark` is the decimal mark of the file that the run was trained on."""

    def __init__(self, sheet: Sheet, reading: Reading, usual_mark: str | None = None) -> None:
        self.sheet, self.reading, self.usual_mark = sheet, reading, usual_mark
        self.cells = {name: Cells(column, reading.missing) for name, column in sheet.columns.items()}
        self.notes: dict[str, str] = {}  # on how a column was read

    @cached_property
    def decimal(self) -> str | None:
        """The file's decimal mark, for the columns that do not show theirs."""
        marks = Counter(cells.mark for cells in self.cells.values() if cells.mark and self._numeric_share(cells) > 0.5)
        if len(marks) == 1:
            return next(iter(marks))
        return self.usual_mark or ("point" if self.sheet.separator in (",", "") else None)

    @staticmethod
    def _numeric_share(cells: Cells) -> float:
        return float((cells.readable["point"] | cells.readable["comma"]).mean()) if len(cells.sample) else 0.0

    def infer(self, name: str) -> str:
        """A column's type, or why it is of no use."""
        cells = self.cells[name]
        sample = cells.sample.to_pylist()
        if not sample:
            return EMPTY
        if len(set(sample)) >= 5 and pc.all(pc.match_substring_regex(cells.sample, dates.COMPACT)).as_py():
            return "date"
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
        if np.isfinite(np.fmin(found.day_first, found.month_first)).mean() >= 0.9 and not found.versions:
            return "date"
        return "time" if np.isfinite(dates.read_times(text)[0]).mean() >= 0.9 else "category"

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

    def seconds(self, column: Column, name: str, learn: bool = False) -> np.ndarray:
        """With `learn`, this file settles the column's century and zone."""
        codes, texts = self.cells[name].distinct()
        found = dates.read_dates(texts, column.last_year, column.yearfirst)
        orders = (self.reading.dayfirst, found.order(), column.dayfirst)
        dayfirst = next((order for order in orders if order is not None), None)
        if dayfirst is None and len(found.ambiguous):
            row = int(np.argmax(codes == found.ambiguous[0]))
            raise Mistake(
                f"{self.sheet.where(row)}: '{texts[found.ambiguous[0]]}' in column '{name}' could have the day or "
                "the month first. Set data.dayfirst=true or data.dayfirst=false."
            )
        if self.reading.dayfirst is None and column.dayfirst not in (None, dayfirst) and len(found.ambiguous):
            telling = found.only(bool(dayfirst))
            if 4 * len(telling) < len(found.ambiguous):  # in another order, most dates would show it
                row = int(np.argmax(codes == telling[0]))
                raise Mistake(
                    f"{self.sheet.where(row)}: '{texts[telling[0]]}' in column '{name}' has its day and month the "
                    "other way round from the training file. Correct it, or set data.dayfirst."
                )
            self.notes[name] = f"{name}: read with the {'day' if dayfirst else 'month'} first, unlike the training file"
        if learn:
            column.dayfirst, column.last_year, column.yearfirst = dayfirst, found.last_year, found.yearfirst
            if len(years := found.short_years):
                self.notes[name] = f"{name}: two-digit years are read as {years.min():.0f} to {years.max():.0f}"
        clock = found.day_first if dayfirst else found.month_first
        return self._spread(name, clock + self._to_zone(column, found.zones, learn), codes, "a date")

    def _to_zone(self, column: Column, zones: np.ndarray, learn: bool) -> np.ndarray | int:
        """Seconds to add, so that equal moments are equal, by the clock that most of the training rows use."""
        given, counts = np.unique(zones[~np.isnan(zones)], return_counts=True)
        if learn and len(given):
            column.zone = int(given[counts.argmax()])
        if column.zone is not None:
            return np.nan_to_num(column.zone - zones)
        if len(given):
            self.notes[column.name] = f"{column.name}: training had no time zones, so the clock is read as written"
        return 0

    def values(self, column: Column, name: str, learn: bool = False) -> dict[str, np.ndarray]:
        """The inputs that a number, time or date gives, by name. `name` is the column's in this file."""
        if column.type == "number":
            column.percent = self.cells[name].percent if learn else column.percent
            return {column.name: self.numbers(name)}
        if column.type == "time":
            codes, texts = self.cells[name].distinct()
            clock, zones = dates.read_times(texts)
            shift = self._to_zone(column, zones, learn)
            hours = np.where(shift, (clock + shift) % dates.DAY, clock) / 3600
            return {column.name: self._spread(name, hours, codes, "a time of day")}
        parts = dates.date_parts(self.seconds(column, name, learn))
        column.parts = list(parts) if learn else column.parts
        return {f"{column.name}.{part}": parts[part] for part in column.parts}

    def label_column(
        self, name: str, boolean: bool = False, limit: int = MAX_CATEGORIES
    ) -> tuple[Column, np.ndarray, list[str]]:
        """A new column of labels, with each row's index into its `levels`, and each level's usual spelling."""
        counts = self.cells[name].counts()
        gaps = {code: counts.pop(code) for code in GAP_SPELLINGS if code in counts}
        if len(counts) > limit:
            raise Mistake(
                f"column '{name}' has {len(counts):,} categories, and the limit is {limit:,}. "
                "Leave it out with data.ignore."
            )
        named = set(map(str.lower, self.reading.not_missing))
        kept = [code for code in GAP_SPELLINGS[1:] if code.lower() in named]
        kept = sorted({*kept, *labels.gaps_that_are_labels(counts, gaps)})
        counts |= {code: count for code, count in gaps.items() if code in kept}
        spellings = [tidy(text) for text in sorted(counts, key=counts.__getitem__)]
        kind, exact = ("boolean", False) if boolean else labels.label_style(spellings)
        alike: dict[str, list[str]] = {}
        for spelling in spellings:
            alike.setdefault(labels.label_key(spelling, kind, exact), []).append(spelling)
        if merged := next((sorted(set(same)) for same in alike.values() if len(set(same)) > 1), None):
            self.notes[name] = f"{name}: spellings such as {listing(map(repr, merged), 3)} are one label"
        column = Column(name, kind, exact=exact, kept=kept, levels=sorted({"", *alike}, key=labels.by_value))
        return column, self.codes(column, name), [alike.get(level, [""])[-1] for level in column.levels]

    def codes(self, column: Column, name: str) -> np.ndarray:
        """Each row's index into the column's levels, or -1."""
        codes, texts = self.cells[name].distinct(column.kept)
        keys = [*(labels.label_key(tidy(text), column.type, column.exact) for text in texts.to_pylist()), ""]
        return np.array(labels.find_levels(keys, column.levels, column.aliases))[codes]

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


def by_rows(columns: list[np.ndarray], dtype: str, rows: int) -> np.ndarray:
    """(rows, columns), put together a cache-sized block at a time."""
    x = np.empty((rows, len(columns)), dtype)

    @np.errstate(over="ignore")  # beyond float32 is as far out as preprocessing lets any value count
    def fill(start: int) -> None:
        x[start : start + 8000] = np.array([column[start : start + 8000] for column in columns], dtype).T

    side_by_side(fill, range(0, rows if columns else 0, 8000))
    return x
