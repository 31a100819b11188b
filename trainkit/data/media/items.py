"""A column of texts or of images, as a source has read it."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.errors import Mistake
from trainkit.files import naming
from trainkit.processes import usable_cores

TEXT, IMAGE = "text", "image"
ALONE = "input"  # the name of images that are not a table's column


@dataclass(eq=False)
class Items:
    kind: str
    values: Sequence[Any]  # texts; or paths, Pillow's images, or arrays with their channels first. None is a gap.

    def __len__(self) -> int:
        return len(self.values)

    def take(self, rows: Any) -> list[Any]:
        return [self.values[row] for row in rows]

    @cached_property
    def keys(self) -> list[bytes]:
        """Equal where the contents are."""
        if self.kind == TEXT:
            return list(map(_key, self.values))
        with ThreadPoolExecutor(usable_cores()) as pool:
            parts = np.array_split(np.arange(len(self)), len(self) // 100 + 1)
            return [key for keys in pool.map(lambda rows: list(map(_key, self.take(rows))), parts) for key in keys]

    @property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(self.keys)).hexdigest()


Media = dict[str, Items]  # by column


def _key(value: Any) -> bytes:
    if isinstance(value, Path):
        with naming(value, Mistake), value.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()[:16]
    if value is None or isinstance(value, str):
        return hashlib.sha256((value or "").encode(errors="surrogatepass")).digest()[:16]
    pixels = np.asarray(value)
    return hashlib.sha256(repr((pixels.shape, pixels.dtype)).encode() + pixels.tobytes()).digest()[:16]
