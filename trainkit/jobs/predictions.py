"""A model's answers, as an array or as CSV."""

import csv
import io
import re
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from trainkit.data.dataset import Inputs
from trainkit.data.description import Description
from trainkit.files import as_text

ROWS_AT_ONCE = 200_000
WHOLE = re.compile(r"(0|-?[1-9]\d{0,17})(\.0+)?")


@dataclass
class Predictions:
    description: Description
    inputs: Inputs
    answers: np.ndarray  # (rows, classes or targets): probabilities, or values in their own units

    def values(self) -> np.ndarray:
        """Classes that were whole numbers or booleans come back as those, so that they compare equal to the labels."""
        classes = self.description.classes
        if not classes:
            values = self.answers[:, 0] if self.answers.shape[1] == 1 else self.answers
        elif len(set(wholes := [int(n.partition(".")[0]) for n in classes if WHOLE.fullmatch(n)])) == len(classes):
            values = np.array(wholes)[self.answers.argmax(1)]
        elif sorted(name.lower() for name in classes) == ["false", "true"]:
            values = np.array([name.lower() == "true" for name in classes])[self.answers.argmax(1)]
        else:
            values = np.array(classes)[self.answers.argmax(1)]
        return self._in_place(values.astype(object), None) if classes and self.inputs.blanks else self._in_place(values)

    def probabilities(self) -> np.ndarray:
        return self._in_place(self.answers)

    def _in_place(self, rows: np.ndarray, blank: float | None = np.nan) -> np.ndarray:
        """With a blank for each line that could not be read."""
        return np.insert(rows, self.inputs.blanks, blank, 0) if self.inputs.blanks else rows  # type: ignore[arg-type]

    def write_csv(self, file: BinaryIO) -> None:
        import pyarrow as pa
        import pyarrow.compute as pc
        from pyarrow import csv as arrow_csv

        classes, targets, inputs = self.description.classes, self.description.targets, self.inputs
        if classes:
            names = ["prediction", *(f"p_{name}" for name in classes)]
            columns = [pa.array(map(as_text, classes)).take(self.answers.argmax(1)), *self.answers.T.astype(np.float32)]
        else:
            names = ["prediction"] if len(targets) == 1 else [f"prediction_{name}" for name in targets]
            columns = list(self.answers.T)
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
