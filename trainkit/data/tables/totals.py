"""Rows that total other rows. A name alone makes none: a grade may be Average, and a firm Total."""

import re
from collections import defaultdict
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainkit.data.tables.cells import Cells
from trainkit.data.tables.layout import HEAD_ROWS, is_number_like, mostly_numbers
from trainkit.data.tables.sheet import tidy

WORDS = "totals?|subtotals?|sums?|means?|averages?|all|overall|gesamt|summe|totaal|totale"
NAME = re.compile(rf"(?i)(grand )?({WORDS}|合计|总计|合計):?")
IN_A_NAME = rf"(?i)^\s*({WORDS})\b|\b({WORDS}):?\s*$|合计|总计|合計"  # as in North Total
LAST_ROWS, MOST_NAMED = 5, 5000
FEWEST_ROWS = 10  # that a row with no such name must add up


class Totals:
    """`table` holds the rows that may be data."""

    def __init__(self, table: pa.Table, labels: Collection[str]) -> None:
        self.table, self.labels = table, labels
        self.heads = [[(cell or "").strip() for cell in column[:HEAD_ROWS].to_pylist()] for column in table.columns]
        self.numeric = [index for index, cells in enumerate(self.heads) if mostly_numbers(cells)]
        usual = slice(1, max(len(table) - LAST_ROWS, 0))
        self.largest = {index: max(map(_size, self.heads[index][usual]), default=0) for index in self.numeric[:100]}
        self.rows: list[int] = []
        self.doubtful: dict[int, str] = {}  # closing rows that are named as totals, and are not
        self.columns: dict[int, tuple[np.ndarray, np.ndarray, np.ndarray, str]] = {}

    def find(self) -> None:
        count, by_label, data = len(self.table), defaultdict(list), set(self.labels)
        matches = (pc.match_substring_regex(column, IN_A_NAME).fill_null(False) for column in self.table.columns[:2])
        named = np.flatnonzero(np.logical_or.reduce([match.to_numpy() for match in matches]))[:MOST_NAMED].tolist()
        ends = {*range(min(count, 1)), *range(max(count - LAST_ROWS, 0), count)}
        for row in sorted({*named, *ends}):
            cells = (tidy(column[row].as_py() or "") for column in self.table.columns)
            place, label = next(((index, cell) for index, cell in enumerate(cells) if cell), (0, ""))
            label = "" if is_number_like(label) else label.casefold()
            if not re.search(IN_A_NAME, label):
                self.rows += [row] * (row in ends and self._towers(row) and self._adds_up(row, FEWEST_ROWS))
            elif label not in data:
                closing = row >= count - LAST_ROWS and bool(NAME.fullmatch(label))
                if self._adds_up(row, 1 if self.rows else 2, means=True) or (closing and self._is_no_row(row, place)):
                    self.rows.append(row)
                    by_label[label].append(row)
                else:  # then so are the others of its name
                    data.add(label)
                    self.rows = [other for other in self.rows if other not in by_label[label]]
                    self.doubtful |= {row: self._cell(row, place)} if closing and not by_label[label] else {}

    def _cell(self, row: int, index: int) -> str:
        return tidy(self.table.column(index)[row].as_py() or "")

    def _is_no_row(self, row: int, label: int) -> bool:
        """Whether its name stands among numbers, or it lacks all the text that other rows have."""
        others = (index for index in range(len(self.heads)) if index != label and index not in self.numeric)
        usual = [index for index in others if all(self.heads[index][: max(row - len(self.rows), 1)])]
        return label in self.numeric or (row > 1 and bool(usual) and not any(self._cell(row, i) for i in usual))

    def _towers(self, row: int) -> bool:
        """A quick look, so that an ordinary file's columns are not all read twice."""
        return any(
            _size(self._cell(row, index)) > 3 * largest > 0 and self._matches(row, index, FEWEST_ROWS, means=False)
            for index, largest in self.largest.items()
        )

    def _adds_up(self, row: int, fewest: int, means: bool = False) -> bool:
        """Whether its numbers are totals: all of them, or at least two that make up half."""
        filled = [index for index in self.numeric if is_number_like(self._cell(row, index))]
        hits = sum(self._matches(row, index, fewest, means) for index in filled)
        return bool(filled) and hits >= min(len(filled), max(2, len(filled) / 2))

    def _matches(self, row: int, index: int, fewest: int, means: bool) -> bool:
        """To the digits that it shows: of all rows above it, of those since the last total, or of all below."""
        values, sums, counts, mark = self._column(index)
        start, earlier = self.rows[-1] + 1 if self.rows else 0, values[self.rows]
        spans = [
            (sums[row] - np.nansum(earlier), counts[row] - np.isfinite(earlier).sum()),
            (sums[row] - sums[start], counts[row] - counts[start]),
            (sums[-1] - sums[1], (counts[-1] - counts[1]) * (row == 0)),
        ]
        decimals = re.search(rf"[{mark}](\d+)", self._cell(row, index))
        rounding = 0.501 * 10.0 ** -len(decimals[1] if decimals else "") + 1e-6 * abs(values[row])
        totals = (total / by for total, count in spans if count >= fewest for by in (1, *[count] * means))
        return any(abs(total - values[row]) <= rounding for total in totals)

    def _column(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, str]:
        """Its values, their sum and count before each row, and its decimal mark."""
        if index not in self.columns:
            values, mark = _numbers(self.table.column(index))
            sums, counts = np.nancumsum(np.append(0, values)), np.cumsum(np.append(0, np.isfinite(values)))
            self.columns[index] = values, sums, counts, mark
        return self.columns[index]


def _size(cell: str) -> float:
    """Roughly: the digits before any decimals."""
    return float(re.sub(r"[.,](\d{1,2}|\d{4,})\D*$|\D", "", cell)[:30] or 0)


def _numbers(column: pa.ChunkedArray) -> tuple[np.ndarray, str]:
    cells = Cells(column, ())
    mark = cells.mark or "point"
    return cells.numbers(mark)[0], "." if mark == "point" else ","
