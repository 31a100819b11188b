"""Separated text to a Sheet, each row with the line that it starts on."""

import csv
import functools
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from trainkit.data.tables import strays
from trainkit.data.tables.layout import HEAD_ROWS, SEPARATORS, Layout, filled, is_number_like, split
from trainkit.data.tables.sheet import Expected, Reading, Sheet, column_names
from trainkit.errors import Mistake, listing

HEAD_CHARACTERS = 2 << 20
MAX_ROW_BYTES = 4 << 20  # Arrow parses blocks of this size
LINE_END = r"\r\n|\r|\n"
Opener = Callable[[], pa.NativeFile]


@contextmanager
def _long_cells() -> Iterator[None]:
    """The csv module's own limit is small, and holds for the whole process."""
    before = csv.field_size_limit(MAX_ROW_BYTES)
    try:
        yield
    except (csv.Error, pa.ArrowInvalid) as error:
        if not re.search("field larger|straddl", str(error)):
            raise
        raise csv.Error(f"a row has over {MAX_ROW_BYTES >> 20} MiB, the limit. Is a quote left open?") from None
    finally:
        csv.field_size_limit(before)


@_long_cells()
def read_text(
    name: str, opener: Opener, encoding: str, reading: Reading, expected: Expected, grid: bool = False
) -> Sheet:
    """`grid` is for a workbook's cells written as CSV: they are counted in rows, and their quotes are in order."""

    def text() -> io.TextIOWrapper:
        return io.TextIOWrapper(opener(), "utf_8_sig" if encoding == "utf_8" else encoding)

    with text() as file:
        head = file.readlines(HEAD_CHARACTERS)
    if not re.search(r"[^\s,;|]", "".join(head[:HEAD_ROWS])):
        raise Mistake(f"{name} is empty.")
    layouts = (Layout(head, separator, reading, expected) for separator in ("," if grid else SEPARATORS))
    layout = max(layouts, key=lambda layout: layout.quality)
    header, separator = layout.header(name), layout.separator
    names, above = column_names(header.cells, name), header.start + header.rows

    if separator == " " or any(f'{separator} "' in line for line in head[:HEAD_ROWS]):
        # Arrow knows neither runs of spaces nor a space before a quote.
        with text() as file, io.StringIO() as rewritten:
            csv.writer(rewritten, delimiter="\t").writerows(split(file, separator))
            content = rewritten.getvalue().encode()
        opener, encoding, separator = functools.partial(pa.BufferReader, content), "utf_8", "\t"
    table, records, odd = _parse(opener, encoding, separator, len(names))
    broken_cells = {} if grid else _line_breaks(table)
    lines = _first_lines(records, broken_cells, {} if grid else odd, len(table) + len(odd))
    first = int(np.searchsorted(records, above, "right"))
    sheet = Sheet(name, {}, lines[records[first:]], "row" if grid else "line", layout.separator, header.rows)
    table, odd = table.slice(first), {int(lines[record]): text for record, text in odd.items() if record > above}
    strays.refuse_open_quotes(sheet, table, [(row - first, column) for row, column in broken_cells if row >= first])

    named = max((index for index, cell in enumerate(header.cells, 1) if cell.strip()), default=len(names))
    table, titles = _mend(sheet, table, odd, separator, named)
    keep, more_titles = strays.data_rows(sheet, table, layout.rows[header.start : above], expected.labels)
    titles += more_titles + [int(lines[at + 1]) for at, row in enumerate(layout.rows[: header.start]) if filled(row)]
    if not keep.all():
        table, sheet.lines = table.filter(keep), sheet.lines[keep]
    _refuse_or_note(sheet, odd, len(names), separator)
    if titles:
        places = f"{sheet.unit}{'s' * (len(titles) > 1)} {listing(sorted(titles))}"
        sheet.notes.append(f"skipped as titles, headers or totals: {places}")
    sheet.notes += [f"the header has {header.rows} rows"] * (header.rows > 1)
    for cell, column_name, column in zip(header.cells, names, table.columns):
        if cell.strip() or column.null_count < len(column):
            sheet.columns[column_name] = column
    return sheet


def _parse(source: Opener, encoding: str, separator: str, width: int) -> tuple[pa.Table, np.ndarray, dict[int, str]]:
    """All cells as text; each row's number among the file's records; and the records with another number of cells."""
    odd: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        odd[row.number] = row.text
        return "skip"

    names = [str(index) for index in range(width)]
    parsing = arrow_csv.ParseOptions(delimiter=separator, newlines_in_values=True, ignore_empty_lines=False)
    as_text = arrow_csv.ConvertOptions(
        column_types=dict.fromkeys(names, pa.string()),
        null_values=[""],
        strings_can_be_null=True,
        quoted_strings_can_be_null=width > 1,  # in a table of one column, "" is how a gap differs from an empty line
    )
    reading = arrow_csv.ReadOptions(column_names=names, encoding=encoding, block_size=MAX_ROW_BYTES)
    try:
        table = arrow_csv.read_csv(source(), reading, parsing, as_text)
    except pa.ArrowInvalid:  # there are odd records, and Arrow knows their numbers only when it reads on one thread
        reading.use_threads, parsing.invalid_row_handler = False, set_aside
        table = arrow_csv.read_csv(source(), reading, parsing, as_text)
    return table, np.delete(np.arange(1, len(table) + len(odd) + 1), np.array(list(odd), int) - 1), odd


def _line_breaks(table: pa.Table) -> dict[tuple[int, int], int]:
    """How many each cell has, by its row and column, for the cells that have any."""
    found: dict[tuple[int, int], int] = {}
    for index, column in enumerate(table.columns):
        texts = (np.frombuffer(chunk.buffers()[2] or b"", np.uint8) for chunk in column.chunks)
        if any(text.min(initial=255) <= ord("\r") for text in texts):  # far quicker than a search of each cell
            counts = pc.count_substring_regex(column, LINE_END).fill_null(0).to_numpy()
            found |= {(row, index): int(counts[row]) for row in np.flatnonzero(counts).tolist()}
    return found


def _first_lines(
    records: np.ndarray, breaks: dict[tuple[int, int], int], odd: dict[int, str], count: int
) -> np.ndarray:
    """The line on which each record starts, both counted from 1."""
    extra = Counter({record: len(re.findall(LINE_END, text)) for record, text in odd.items()})
    for (row, _), number in breaks.items():
        extra[int(records[row])] += number
    steps = np.ones(count + 2, int)
    steps[np.array(list(extra), int) + 1] += np.array(list(extra.values()), int)
    return np.cumsum(steps) - 1


def _mend(sheet: Sheet, table: pa.Table, odd: dict[int, str], separator: str, named: int) -> tuple[pa.Table, list[int]]:
    """Takes back the odd lines that differ only in empty cells at their end. Returns too which are titles."""
    width, mended, titles = table.num_columns, {}, []
    for line, text in odd.items():
        if "\n" in text.strip() or text.count('"') % 2:
            raise strays.open_quote(sheet, line)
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
