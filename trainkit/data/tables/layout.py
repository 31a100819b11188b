"""Judges which lines of a text table are data: finds the separator and the header, and sets the rest aside."""

import csv
import functools
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from trainkit.data.tables.sheet import Sheet, column_names, loosely, tidy
from trainkit.errors import Mistake, listing

SEPARATORS = "\t;|, "  # of two that fit equally well, the earlier wins
HEAD_CHARACTERS, HEAD_ROWS = 2 << 20, 200
NUMBER_LIKE = re.compile(r"\s*[-+(]?[$€£]?[.,]?\d[\d.,:/\-eE+ %)]*")
TOTAL = re.compile(r"(grand |sub)?(total|sum|mean|average)s?:?", re.IGNORECASE)
Rows = list[list[str]]


@dataclass
class Layout:
    separator: str
    rows: Rows  # the first of the file
    width: int  # cells in a usual row
    start: int  # the header's row, or the first of the data
    matches: int  # how many expected names are in that row

    @classmethod
    def fit(cls, head: list[str], separator: str, expected: set[str]) -> "Layout":
        rows = [row for row, _ in zip(split(head, separator), range(HEAD_ROWS))]
        sizes = Counter(len(row) for row in rows if filled(row) > 1)
        width = max(sizes, key=lambda size: (sizes[size], size), default=1)
        full = max((filled(row) for row in rows if abs(len(row) - width) <= 1), default=1)
        # A title has few cells, even where a spreadsheet has padded it with separators.
        candidates = [index for index, row in enumerate(rows) if 2 * filled(row) > full] or [0]
        matches = {index: len(expected & set(map(loosely, rows[index]))) for index in candidates[:30]}
        start = max(matches, key=lambda index: (matches[index], len(rows[index]) == width and matches[index] > 0))
        if not matches[start]:
            start = next((index for index in candidates if len(rows[index]) >= width - 1), start)
        return cls(separator, rows, width, start, matches[start])

    @property
    def quality(self) -> tuple[int, float]:
        # Spaces are in all sorts of text, so they must fit clearly better.
        fitting = sum(len(row) == self.width for row in self.rows) * (0.8 if self.separator == " " else 1)
        used = sum(filled(row) > 0 for row in self.rows)
        return self.matches, fitting if self.width > 1 and 3 * fitting >= used else 0

    def header(self) -> list[str] | None:
        """None if the first row is data: it has a number wherever the rows below it have."""
        first, below = self.rows[self.start], [row for row in self.rows[self.start + 1 :] if len(row) == self.width]
        numeric = [
            index
            for index, cells in enumerate(zip(*below))
            if index < len(first) and first[index].strip() and 2 * sum(map(is_number_like, cells)) > len(cells)
        ]
        if not self.matches and numeric and all(is_number_like(first[index]) for index in numeric):
            return None
        if len(first) == self.width - 1 > 1 and any(row[-1].strip() for row in below):
            return ["", *first]  # row names, as R writes them
        named = max(index for index, cell in enumerate(first, 1) if cell.strip())
        return (first + [""] * self.width)[: max(self.width, named)]


def filled(row: Sequence[str | None]) -> int:
    return sum(bool(cell and cell.strip()) for cell in row)


def is_number_like(cell: str) -> bool:
    return bool(NUMBER_LIKE.fullmatch(cell))


def split(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def read_text(
    name: str, opener: Callable[[], pa.NativeFile], encoding: str, expected: Sequence[str], separators: str = SEPARATORS
) -> Sheet:
    def text() -> io.TextIOWrapper:
        return io.TextIOWrapper(opener(), "utf_8_sig" if encoding == "utf_8" else encoding)

    with text() as file:
        head = file.readlines(HEAD_CHARACTERS)
    if not re.search(r"[^\s,;|]", "".join(head[:HEAD_ROWS])):
        raise Mistake(f"{name} is empty.")
    layouts = []
    for separator in separators:
        try:
            layouts.append(Layout.fit(head, separator, set(map(loosely, expected))))
        except csv.Error:  # a cell grew past the csv module's limit
            continue
    if not layouts:
        raise Mistake(f"{name} has a cell of over {csv.field_size_limit():,} characters. Is a quote left open?")
    layout = max(layouts, key=lambda layout: layout.quality)
    header = layout.header()
    names = column_names(header or [""] * layout.width, name)
    skipped, separator = layout.start + (header is not None), layout.separator

    if separator == " " or any(f'{separator} "' in line for line in head[:HEAD_ROWS]):
        # Arrow knows neither runs of spaces nor a space before a quote.
        with text() as file, io.StringIO() as rewritten:
            csv.writer(rewritten, delimiter="\t").writerows(split(file, separator))
            content = rewritten.getvalue().encode()
        opener, encoding, separator = functools.partial(pa.BufferReader, content), "utf_8", "\t"
    table, lines, odd = _parse(opener, encoding, separator, len(names), skipped)

    sheet = Sheet(name, {}, lines, separator=layout.separator, headed=header is not None)
    named = max((index for index, cell in enumerate(header or names, 1) if cell.strip()), default=0)
    table, titles = _mend(sheet, table, odd, separator, named)
    keep, more_titles = _data_rows(table, sheet.lines, header or [])
    titles += more_titles + [index + 1 for index, row in enumerate(layout.rows[: layout.start]) if filled(row)]
    if not keep.all():
        table, sheet.lines = table.filter(keep), sheet.lines[keep]
    _refuse_or_note(sheet, odd, len(names), separator)
    if titles:
        sheet.notes.append(
            f"skipped as titles, headers or totals: line{'s' * (len(titles) > 1)} {listing(sorted(titles))}"
        )
    for index, (column_name, column) in enumerate(zip(names, table.columns)):
        if (header and header[index].strip()) or column.null_count < len(column):
            sheet.columns[column_name] = column
    return sheet


def _parse(
    source: Callable[[], pa.NativeFile], encoding: str, separator: str, width: int, skipped: int
) -> tuple[pa.Table, np.ndarray, dict[int, str]]:
    """All cells as text, each row's line, and the lines that have another number of cells."""
    odd: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        odd[row.number] = row.text
        return "skip"

    names = [str(index) for index in range(width)]
    parsing = arrow_csv.ParseOptions(delimiter=separator, newlines_in_values=True, ignore_empty_lines=False)
    as_text = arrow_csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
    )
    reading = arrow_csv.ReadOptions(column_names=names, encoding=encoding, block_size=4 << 20)
    try:
        table = arrow_csv.read_csv(source(), reading, parsing, as_text)
    except pa.ArrowInvalid:  # there are odd lines, and Arrow knows their numbers only when it reads on one thread
        reading.use_threads, parsing.invalid_row_handler = False, set_aside
        table = arrow_csv.read_csv(source(), reading, parsing, as_text)
    lines = np.delete(np.arange(1, len(table) + len(odd) + 1), np.array(list(odd), int) - 1)
    above = int(np.searchsorted(lines, skipped, "right"))
    if len(table) and (table.column(width - 1)[-1].as_py() or "").count("\n") > 1:
        odd[int(lines[-1])] = '"\n'  # a quote in the last column has swallowed the rest of the file
    return table.slice(above), lines[above:], {line: text for line, text in odd.items() if line > skipped}


def _mend(sheet: Sheet, table: pa.Table, odd: dict[int, str], separator: str, named: int) -> tuple[pa.Table, list[int]]:
    """Takes back the odd lines that differ only in empty cells at their end. Returns too which are titles."""
    width, mended, titles = table.num_columns, {}, []
    for line, text in odd.items():
        if "\n" in text.strip() or text.count('"') % 2:
            raise Mistake(f"{sheet.name}, line {line}: a quote is opened and not closed.")
        row = next(split([text], separator), [])
        if len(row) >= named and not filled(row[width:]):
            mended[line] = [cell or None for cell in (row + [""] * width)[:width]]
        elif filled(row) > 1 or is_number_like(text):
            sheet.broken.append(line)
        elif filled(row):
            titles.append(line)
    if mended:
        extra = pa.table([pa.array(cells, pa.string()) for cells in zip(*mended.values())], table.column_names)
        lines = np.concatenate([sheet.lines, list(mended)])
        table, sheet.lines = pa.concat_tables([table, extra]).take(np.argsort(lines)), np.sort(lines)
    return table, titles


def _data_rows(table: pa.Table, lines: np.ndarray, header: list[str]) -> tuple[np.ndarray, list[int]]:
    """Which whole rows are data, and the lines of those that are titles, repeated headers or totals."""
    first = pc.utf8_trim_whitespace(table.column(0)).fill_null("")
    lone = np.arange(len(table))  # narrowed, a column at a time, to the rows with nothing after their first cell
    for column in table.columns[1:]:
        if len(lone):
            cells = column if len(lone) == len(table) else column.take(lone)
            lone = lone[pc.utf8_is_space(cells).fill_null(True).to_numpy()]
    lone_cells = dict(zip(lone.tolist(), first.take(lone).to_pylist()))
    empty = {row for row, cell in lone_cells.items() if not cell}

    def cells_of(row: int) -> list[str]:
        return [tidy(column[row].as_py() or "") for column in table.columns]

    strays: set[int] = set()
    if named := next(((index, tidy(cell)) for index, cell in enumerate(header) if cell.strip()), None):
        same = pc.equal(pc.utf8_trim(table.column(named[0]), " \t\ufeff"), named[1]).fill_null(False).to_numpy()
        strays = {row for row in np.flatnonzero(same)[:10_000].tolist() if cells_of(row) == list(map(tidy, header))}
    numeric = 2 * sum(map(is_number_like, first[:HEAD_ROWS].to_pylist())) > min(len(table), HEAD_ROWS)
    for row, cell in lone_cells.items():
        apart = row + 1 in strays or row - 1 in empty or (row - 1 in strays and row - 1 in lone_cells)
        if cell and table.num_columns > 2 and not is_number_like(cell) and (numeric or apart or cell.startswith("#")):
            strays.add(row)
    for row in range(max(len(table) - 5, 0), len(table)):
        label = next(filter(None, cells_of(row)), "")
        if TOTAL.fullmatch(label) and pc.sum(pc.equal(table.column(cells_of(row).index(label)), label)).as_py() <= 1:
            strays.add(row)
    keep = np.ones(len(table), bool)
    keep[list(empty | strays)] = False
    return keep, [int(lines[row]) for row in strays]


def _refuse_or_note(sheet: Sheet, odd: dict[int, str], width: int, separator: str) -> None:
    if not sheet.broken:
        return
    lines = f"line{'s' * (len(sheet.broken) > 1)} {listing(sheet.broken, 5)}"
    if len(sheet.broken) > max(2, len(sheet.lines) // 100) or len(sheet.broken) >= len(sheet.lines):
        found = len(next(split([odd[sheet.broken[0]]], separator)))
        raise Mistake(
            f"{sheet.name}, {lines}: the header has {width} cells, but line {sheet.broken[0]} has {found}. "
            "Give each line a cell for every column, and put quotes around cells that hold the separator."
        )
    sheet.notes.append(f"skipped for not having {width} cells: {lines}")
