"""The top of a text table: its separator, its titles and its header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from trainkit.data.tables.cells import GAPS
from trainkit.data.tables.sheet import Expected, Reading, loosely, tidy
from trainkit.errors import Mistake

SEPARATORS = "\t;|, "  # of two that fit equally well, the earlier wins
HEAD_ROWS = 200
NUMBER_LIKE = re.compile(r"\s*[-+(]?[$€£]?[.,]?\d[\d.,:/\-eE+ %)]*")
Rows = list[list[str]]


def filled(row: Sequence[str | None]) -> int:
    return sum(bool(cell and cell.strip()) for cell in row)


def is_number_like(cell: str) -> bool:
    return bool(NUMBER_LIKE.fullmatch(cell))


def is_gap(cell: str | None) -> bool:
    return (cell or "").strip().lower() in GAPS


def mostly_numbers(cells: Iterable[str | None]) -> bool:
    present = [cell for cell in cells if cell and not is_gap(cell)]
    return 2 * sum(map(is_number_like, present)) > len(present)


def split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


@dataclass
class Header:
    start: int  # the rows above it are titles
    rows: int
    cells: list[str]  # one for each column, empty where it has no name


class Layout:
    """The first rows of a file, as one separator splits them."""

    def __init__(self, head: list[str], separator: str, reading: Reading, expected: Expected) -> None:
        self.separator, self.reading, self.expected = separator, reading, expected
        self.names, self.gaps = set(map(loosely, expected.names)), GAPS | {code.lower() for code in reading.missing}
        rows = self.rows = [row for row, _ in zip(split(head, separator), range(HEAD_ROWS))]
        sizes = Counter(len(row) for row in rows if filled(row) > 1)
        width = self.width = max(sizes, key=lambda size: (sizes[size], size), default=1)
        full = max((filled(row) for row in rows if abs(len(row) - width) <= 1), default=1)
        # A title has few cells, even where a spreadsheet has padded it with separators.
        candidates = [index for index, row in enumerate(rows) if 2 * filled(row) > full] or [0]
        self.start = next((index for index in candidates if len(rows[index]) >= width - 1), candidates[0])
        matches = {index: self._matches(rows[index]) for index in candidates[:30] if reading.header != 0}
        named = [i for i in matches if matches[i] and (i <= self.start or not self._is_data(i, named=True))]
        self.start = max(named, key=lambda index: (matches[index], len(rows[index]) == width), default=self.start)
        self.matches = matches[self.start] if named else 0

    @property
    def quality(self) -> tuple[int, float]:
        # Spaces are in all sorts of text, so they must fit clearly better.
        fitting = sum(len(row) == self.width for row in self.rows) * (0.8 if self.separator == " " else 1)
        used = sum(filled(row) > 0 for row in self.rows)
        return self.matches, fitting if self.width > 1 and 3 * fitting >= used else 0

    def header(self, source: str) -> Header:
        count, start = self.reading.header, self.start
        if not isinstance(count, int):
            count = self._header_rows(source)
        if count:
            return self._header_of(count)
        while start and len(self.rows[start - 1]) == self.width and self._is_data(start - 1):
            start -= 1  # too empty to be taken for a header, but data all the same
        return Header(start, 0, [""] * self.width)

    def _header_rows(self, source: str) -> int:
        usual, is_data = self.expected.header_rows, self._is_data(self.start, named=bool(self.matches))
        if is_data or (is_data is None and not usual and not self.matches):
            return 0
        continues = self._continues_header(self.start + 1)
        if usual > 1:
            more = self._matches(self._header_of(usual).cells) - self.matches
            return usual if more > 0 or continues else 1
        if continues and not _names_each_column(self.rows[self.start]):
            return 2
        if continues:
            raise Mistake(
                f"{source} has words over its numbers in row {self.start + 2}, as a header of two rows does. "
                "If it is one, set data.header=2. If that row is data, set data.header=1."
            )
        return 1

    def _header_of(self, count: int) -> Header:
        start, end = self.start, self.start + 1
        while end - start < count:
            above = start and filled(self.rows[start - 1]) > (not any(map(mostly_numbers, self._columns(end - 1))))
            start, end = (start - 1, end) if above and not self._continues_header(end) else (start, end + 1)
        first, *others = self.rows[start:end]
        if others and not _names_each_column(first):  # else the others hold units or remarks
            first = _joined([(row + [""] * self.width)[: self.width] for row in (first, *others)])
        if len(first) == self.width - 1 > 1 and any(map(str.strip, [*self._columns(end - 1), ()][self.width - 1])):
            return Header(start, count, ["", *first])  # row names, as R writes them
        named = max((index for index, cell in enumerate(first, 1) if cell.strip()), default=0)
        return Header(start, count, (first + [""] * self.width)[: max(self.width, named)])

    def _matches(self, row: list[str]) -> int:
        return len(self.names & set(map(loosely, row)))

    def _columns(self, index: int) -> list[tuple[str, ...]]:
        """The cells below a row, without any repeats of that row."""
        below = [row for row in self.rows[index + 1 :] if len(row) == self.width]
        first = list(map(loosely, self.rows[index])) if below else []
        others = (row for row in below if any(loosely(cell) != name for cell, name in zip(row, first)))
        return list(zip(*others)) or [()] * self.width

    def _is_data(self, index: int, named: bool = False) -> bool | None:
        """Whether a row is like those below it, or None if they cannot tell. It takes more if it is `named`."""
        numbers, gaps, recurring = 0, 0, []
        for cell, column in zip(map(str.strip, self.rows[index]), self._columns(index)):
            if not cell:
                continue
            if not mostly_numbers(column):
                recurring.append(cell in map(str.strip, column))
            elif is_number_like(cell):
                numbers += 1
            elif cell.lower() in self.gaps:
                gaps += 1
            else:
                return False
        if named:
            return all(recurring) and bool(recurring or (gaps and numbers))
        return True if numbers or 2 * sum(recurring) > len(recurring) or (gaps and not recurring) else None

    def _continues_header(self, index: int) -> bool:
        """Whether a row has words, and no number, over most columns of numbers."""
        if index >= len(self.rows):
            return False
        cells = []
        for cell, column in zip(map(str.strip, self.rows[index]), self._columns(index)):
            if is_number_like(cell):
                return False
            if mostly_numbers(column):
                cells.append(cell.lower() not in self.gaps and cell not in column)
        return sum(cells) > 1 and 2 * sum(cells) >= len(cells)


def _names_each_column(row: list[str]) -> bool:
    """As against heading groups of them. The first may have no name, as a saved index does not."""
    names = [*map(tidy, row)]
    while names and not names[-1]:
        names.pop()
    return all(names[1:]) and len(set(names)) == len(names) and 2 * len(names) > len(row) + 1


def _joined(rows: Rows) -> list[str]:
    """One name for each column of a header of several rows. A group's name also heads the unnamed columns after it."""
    *upper, lowest = ([*map(tidy, row)] for row in rows)
    counts = Counter(lowest)
    for row in upper:
        for index in range(1, len(row)):
            if not row[index] and lowest[index] and counts[lowest[index]] > 1:
                row[index] = row[index - 1]
    return [" ".join(filter(None, dict.fromkeys(parts))) for parts in zip(*upper, lowest)]
