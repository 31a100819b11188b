"""An IterableDataset read once into a temporary file, so that it can be split, shuffled and resumed."""

import array
import os
import pickle
import tempfile
from collections.abc import Iterable
from typing import Any

from trainkit.data.idx import MAX_UNPACKED_BYTES
from trainkit.data.nested import packed
from trainkit.errors import Mistake

MAX_STREAM_ROWS = 10_000_000


class Spooled:
    def __init__(self, dataset: Iterable[Any], name: str) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.ends = array.array("q", [0])
        for item in dataset:
            if self.ends[-1] > MAX_UNPACKED_BYTES or len(self) >= MAX_STREAM_ROWS:
                raise Mistake(
                    f"{name} gives over {MAX_STREAM_ROWS:,} items or {MAX_UNPACKED_BYTES >> 30} GiB. Make it map-style."
                )
            self.ends.append(self.ends[-1] + self.file.write(packed(item)))
        self.file.flush()

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, row: int) -> Any:
        start, end = self.ends[row : row + 2]
        return pickle.loads(os.pread(self.file.fileno(), end - start, start))

    def __del__(self) -> None:
        self.file.close()
