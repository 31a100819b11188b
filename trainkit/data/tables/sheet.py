"""A table's cells by column, not yet typed."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from trainkit.errors import Mistake, suggest

MAX_COLUMNS = 10_000


@dataclass(frozen=True)
class Reading:
    """What the user has said about how a file is written."""

    missing: Sequence[str] = ()
    encoding: str | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    sheet: str | None = None


@dataclass
class Sheet:
    name: str
    columns: dict[str, pa.ChunkedArray]  # each of text, or of numbers where the format has types
    lines: np.ndarray  # where each row is in the file
    unit: str = "line"
    separator: str = ""
    headed: bool = True
    notes: list[str] = field(default_factory=list)
    broken: list[int] = field(default_factory=list)  # lines that look like data, but have the wrong number of cells

    def where(self, row: int) -> str:
        return f"{self.name}, {self.unit} {self.lines[row]}"

    def find(self, name: str) -> str | None:
        """The column of this name, in any letter case or spacing."""
        if name in self.columns:
            return name
        return next((column for column in self.columns if loosely(column) == loosely(name)), None)

    def require(self, name: str, key: str = "") -> str:
        column = self.find(name)
        if column is None:
            headless = "" if self.headed else "It seems to have no header, so its columns are numbered. "
            raise Mistake(
                f"{self.name} has no column '{name}'{key and f' ({key})'}. {headless}{suggest(name, self.columns)}"
            )
        return column


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "").split())


def loosely(name: str) -> str:
    return tidy(name.replace("_", " ")).casefold()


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
