"""A model's answers, as an array or as CSV."""

import csv
import io
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import torch

from trainkit.data.dataset import Inputs
from trainkit.data.fields import Target
from trainkit.errors import Mistake, suggest
from trainkit.files import as_text

ROWS_AT_ONCE = 200_000


@dataclass
class Predictions:
    target: Target
    inputs: Inputs
    answers: np.ndarray  # for each row: probabilities or values; or for `values`, what was decided from them
    threshold: float

    def values(self) -> np.ndarray:
        values = self.target.decode(self.answers)
        if self.inputs.blanks and values.dtype.kind != "f":
            return self._in_place(values.astype(object), None)
        return self._in_place(values)

    def probabilities(self) -> np.ndarray:
        return self._in_place(self.answers)

    def _in_place(self, rows: np.ndarray, blank: float | None = np.nan) -> np.ndarray:
        """With a blank for each line that could not be read."""
        return np.insert(rows, self.inputs.blanks, blank, 0) if self.inputs.blanks else rows  # type: ignore[arg-type]

    def _columns(self, only: str | None) -> list[tuple[str, Any]]:
        """`only` that one, and then under the target's own name."""
        decided = self.target.decide(torch.from_numpy(self.answers), self.threshold).numpy()
        columns = self.target.columns(self.answers, decided)
        if only is None:
            return columns
        if only not in (named := dict(columns)):
            raise Mistake(f"these predictions have no column '{only}'. {suggest(only, named)}")
        return [(only if self.target.names[1:] else self.target.names[0], named[only])]

    def write_csv(self, file: BinaryIO, only: str | None = None) -> None:
        import pyarrow as pa
        import pyarrow.compute as pc
        from pyarrow import csv as arrow_csv

        inputs, (names, columns) = self.inputs, map(list, zip(*self._columns(only)))
        if inputs.ids is not None:
            ids = pa.array(inputs.ids) if isinstance(inputs.ids, list) else inputs.ids
            if pc.any(pc.match_substring_regex(ids, r"^\s*[-=+@]|^[\t\r]")).as_py():
                ids = pa.array([name and as_text(name) for name in ids.to_pylist()])
            columns.insert(0, ids)
        table = pa.table(columns, [str(index) for index in range(len(columns))])
        if inputs.blanks:
            source = self._in_place(np.arange(len(table)), -1)
            table = table.take(pa.array(source, mask=source < 0))
        if inputs.ids is None:
            table = table.add_column(0, "row", pa.array(np.arange(1, len(table) + 1)))

        header = io.StringIO()
        csv.writer(header, lineterminator="\n").writerow(map(as_text, [inputs.id_name, *names]))
        file.write(header.getvalue().encode())
        # Arrow quotes all text or none.
        texts = [column for column in table.columns if pa.types.is_string(column.type)]
        quoted = any(pc.any(pc.match_substring_regex(text, '[,"\r\n]')).as_py() for text in texts)
        options = arrow_csv.WriteOptions(include_header=False, quoting_style="needed" if quoted else "none")
        for batch in table.to_batches(ROWS_AT_ONCE):
            sink = pa.BufferOutputStream()
            arrow_csv.write_csv(batch, sink, options)
            file.write(sink.getvalue())
