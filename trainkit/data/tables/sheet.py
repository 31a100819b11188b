"""A table's cells by column, not yet typed."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.errors import Mistake, suggest

MAX_COLUMNS = 10_000
AUTO = "auto"


@dataclass(frozen=True)
class Reading:
    """How a file is written, as far as the user has said."""

    missing: Sequence[str] = ()
    encoding: str | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    sheet: str | None = None
    header: int | str = AUTO
    not_missing: Sequence[str] = ()
    durations_in_seconds: bool = True  # or else in whatever unit the file has them
    image_root: str | None = None


@dataclass(frozen=True)
class Expected:
    """What is known of a file before it is read, and so helps to tell its header and its data from the rest."""

    names: Collection[str] = ()
    header_rows: int = 1  # where the file itself does not show it
    labels: Collection[str] = ()  # in lower case. A row that starts with one is data.


@dataclass
class Sheet:
    name: str
    columns: dict[str, pa.ChunkedArray]  # each of text, or of numbers where the format has types
    lines: np.ndarray  # where each row starts in the file
    unit: str = "line"
    separator: str = ""
    header_rows: int = 1
    notes: list[str] = field(default_factory=list)
    broken: list[int] = field(default_factory=list)  # lines that look like data, but have the wrong number of cells
    trained_on: Collection[str] = ()  # the columns of the run's own table: none of them stands in for another
    lists: dict[str, pa.ChunkedArray] = field(default_factory=dict)  # columns that serve only as a target's labels
    folder: Path = field(default_factory=Path.cwd)  # that its paths start from

    def with_target(self, names: Collection[str]) -> "Sheet":
        for name in [name for name in self.lists if name.casefold() in map(str.casefold, names)]:
            with suppress(pa.ArrowException):  # lists of more than labels
                self.columns[name] = pc.binary_join(self.lists[name].cast(pa.list_(pa.string())), "|")
                self.notes = [note for note in self.notes if not note.startswith(f"left out: {name} (")]
        return self

    def where(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.lines[row]}"

    def origin(self, rows: np.ndarray) -> list[tuple[str, Any]]:
        cells = ((name, column.take(rows).to_pylist()) for name, column in self.columns.items())
        return [("line", self.lines[rows].tolist()), *cells]

    @cached_property
    def _unpaired(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """The names that only this table has, and those that only the run's has, by their loose form."""
        ours, theirs = set(self.columns), set(self.trained_on)
        return _by_loose_name(ours - theirs), _by_loose_name(theirs - ours)

    def find(self, name: str) -> str | None:
        """The column of this name; or in another letter case or spacing, where that leaves no doubt."""
        if name in self.columns:
            return name
        offered, wanted = (names[loosely(name)] for names in self._unpaired)
        return offered[0] if len(offered) == 1 and len(wanted) <= 1 else None

    def require(self, name: str, key: str = "") -> str:
        column = self.find(name)
        if column is None:
            headless = "It seems to have no header, so its columns are numbered; data.header=1 says that it has one. "
            if self.header_rows:
                numbered = name.removeprefix("column").isdigit() and self.separator
                headless = "If it has no header, set data.header=0. " if numbered else ""
            others = [other for other in self.columns if other not in self.trained_on]
            advice = headless + (suggest(name, others) if others else "")
            raise Mistake(f"{self.name} has no column '{name}'{key and f' ({key})'}. {advice}".strip())
        return column


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "").split())


def loosely(name: str) -> str:
    return tidy(name.replace("_", " ")).casefold()


def _by_loose_name(names: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        found[loosely(name)].append(name)
    return found


def column_names(header: Sequence[str], source: str) -> list[str]:
    """A distinct name for each column."""
    if len(header) > MAX_COLUMNS:
        raise Mistake(f"{source} has {len(header):,} columns, and the limit is {MAX_COLUMNS:,}. Use data=arrays.")
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = tidy(cell) or f"column{number}"
        while name in names:
            name = f"{name}_{number}"
        names[name] = None
    return list(names)
