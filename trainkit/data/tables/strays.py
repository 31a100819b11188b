"""Rows that are not what they seem: titles, repeated headers and totals among the data, and data inside a quote."""

import functools
import re
from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.data.tables.layout import HEAD_ROWS, Rows, is_gap, is_number_like, mostly_numbers
from trainkit.data.tables.sheet import Sheet, tidy
from trainkit.data.tables.totals import Totals
from trainkit.errors import Mistake


def _cells(table: pa.Table, row: int) -> list[str]:
    return [tidy(column[row].as_py() or "") for column in table.columns]


def data_rows(sheet: Sheet, table: pa.Table, header: Rows, labels: Collection[str]) -> tuple[np.ndarray, list[int]]:
    """Which whole rows are data, and the lines of those that are titles, repeated headers or totals."""
    first = pc.utf8_trim_whitespace(table.column(0))
    lone = np.arange(len(table))  # narrowed, a column at a time, to the rows with nothing after their first cell
    for column in table.columns[1:]:
        if len(lone):
            cells = column if len(lone) == len(table) else column.take(lone)
            lone = lone[pc.utf8_is_space(cells).fill_null(True).to_numpy()]
    lone_cells = dict(zip(lone.tolist(), first.take(lone).to_pylist()))
    empty = {row for row, cell in lone_cells.items() if not cell and table.column(0)[row].as_py() != ""}
    strays = {row for names in header for row in _repeats(table, names)}

    usual = [
        c or "" for row, c in enumerate(first[:HEAD_ROWS].to_pylist()) if row not in lone_cells and row not in strays
    ]
    numeric, shapes = mostly_numbers(usual), set(map(_shape, usual))
    for row, cell in lone_cells.items():
        if cell and table.num_columns > 2 and not is_number_like(cell):
            apart = row + 1 in strays or row - 1 in empty or (row - 1 in strays and row - 1 in lone_cells)
            like_data = cell.casefold() in labels or _shape(cell) in shapes
            if numeric or ((apart or cell.startswith("#")) and not like_data):
                strays.add(row)

    keep = np.ones(len(table), bool)
    keep[list(empty | strays)] = False
    kept = np.flatnonzero(keep)
    totals = Totals(table if keep.all() else table.filter(keep), labels)
    totals.find()
    keep[kept[totals.rows]] = False
    for row, label in totals.doubtful.items():
        sheet.notes.append(f"{sheet.unit} {sheet.lines[kept[row]]} starts with '{label}', but adds nothing up: kept")
    return keep, sheet.lines[[*strays, *kept[totals.rows]]].tolist()


def _shape(cell: str) -> str:
    """The same for ids of one kind, such as C0012 and C97."""
    return re.sub(r"\d+", "0", cell.casefold())


def _repeats(table: pa.Table, header: list[str]) -> list[int]:
    header = [*map(tidy, header + [""] * table.num_columns)][: table.num_columns]
    name = next(filter(None, header), None)
    if name is None:
        return []
    same = pc.equal(pc.utf8_trim(table.column(header.index(name)), " \t\ufeff"), name).fill_null(False).to_numpy()
    return [row for row in np.flatnonzero(same)[:10_000].tolist() if _cells(table, row) == header]


def open_quote(sheet: Sheet, line: int) -> Mistake:
    return Mistake(
        f"{sheet.name}, line {line}: a quote is opened and not closed, so the lines after it would be read as one "
        "cell. Close it, or remove it."
    )


def refuse_open_quotes(sheet: Sheet, table: pa.Table, broken_cells: list[tuple[int, int]]) -> None:
    """A cell may have several lines. One whose lines would each be a row of this table has swallowed those rows."""
    separator = None if sheet.separator == " " else sheet.separator
    broken_rows = {row for row, _ in broken_cells}

    @functools.cache
    def tests() -> list[Callable[[str], bool] | None]:
        whole = [row for row in range(min(len(table), 10 * HEAD_ROWS)) if row not in broken_rows]
        return [_fits(column.take(pa.array(whole, pa.int64())).to_pylist()) for column in table.columns]

    def is_row(cells: list[str], quoted: int) -> bool:
        checks = (fits(cell) for index, (fits, cell) in enumerate(zip(tests(), cells)) if fits and index != quoted)
        return len(cells) == table.num_columns and all(checks)

    for row, column in sorted(broken_cells):
        first, *others = re.split(r"\r\n|\r|\n", table.column(column)[row].as_py())
        # The closing quote, as a ditto mark, may be all that there is of its cell.
        others = [line for line in others[:-1] if line.strip()] + others[-1:] * bool(others[-1] or not column)
        lines = [line.split(separator) or [""] for line in (first, *others)]
        if len(lines) < 2 or column + len(lines[0]) != table.num_columns:
            continue
        cells = _cells(table, row)
        lines[0], lines[-1] = cells[:column] + lines[0], lines[-1] + cells[column + 1 :]
        # Without a column to test, two lines of prose with a comma in each would pass for rows.
        tested = any(tests()[:column] + tests()[column + 1 :])
        telling = table.num_columns > 1 and (tested or len(lines) * table.num_columns > 4)
        if (
            telling
            and is_row(lines[0], column)
            and sum(is_row(line, column) for line in lines) > max(1, 0.8 * len(lines))
        ):
            raise open_quote(sheet, sheet.lines[row])


def _fits(column: list[str | None]) -> Callable[[str], bool] | None:
    """A test of whether a cell belongs in a column of numbers or of labels. None for any other column."""
    if mostly_numbers(column):
        return lambda cell: is_number_like(cell.strip('"')) or is_gap(cell)
    known = {tidy(cell or "") for cell in column}
    return (lambda cell: tidy(cell).strip('"') in known) if 0 < 4 * len(known) <= len(column) else None
