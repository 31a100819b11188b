"""Decoded images on disk, so that a folder is decoded once."""

import hashlib
import io
import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import filelock
import numpy as np

from trainkit.data import decode, depth
from trainkit.data.rows import IN_MEMORY_BYTES
from trainkit.errors import Mistake, RunFailed
from trainkit.files import cache_folder, replacing

MAX_SIDE = 1024  # of data.size
VERSION = 2  # part of the key
KINDS = list(depth.TYPES.values())
Content = tuple[tuple[int, ...], str, Iterable[np.ndarray]]  # a shape, a dtype, and the rows in blocks


class ImageCache:
    """Its files are written again whenever an image changes, or they are damaged. Where it cannot write, it decodes."""

    def __init__(self, paths: Sequence[Path], roots: Sequence[Path], size: int | None) -> None:
        if size and size > MAX_SIDE:
            raise Mistake(f"data.size={size} is above the limit, {MAX_SIDE}.")
        stats = [(str(path), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path in paths for s in [path.stat()]]
        self.paths, self.size, self.key = paths, size, _digest([VERSION, stats])
        self.slot = cache_folder() / "images" / _digest([*map(str, roots), size])

    def extremes(self) -> list[depth.Extremes | None]:
        """For each image; None for one of 8 bits."""

        def survey() -> Content:
            rows = [(KINDS.index(e.type), e.low, e.high) if e else (-1, 0, 0) for e in decode.extremes(self.paths)]
            return (len(rows), 3), "<f8", [np.array(rows, "<f8")]

        rows = self._array("extremes", survey).tolist()
        return [depth.Extremes(KINDS[int(kind)], low, high) if kind >= 0 else None for kind, low, high in rows]

    def pixels(self, ranges: depth.Ranges) -> np.ndarray:
        def images() -> Content:
            shape = decode.natural_shape(self.paths, self.size)
            return (len(self.paths), *shape), "|u1", decode.decode(self.paths, shape, ranges)

        return self._array(_digest(ranges), images)

    def _array(self, name: str, make: Callable[[], Content]) -> np.ndarray:
        file = self.slot / f"{self.key}-{name}.npy"
        with suppress(OSError, RunFailed):
            self.slot.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.slot / ".lock"):  # a sweep's workers all arrive at once
                if not _is_whole(file):
                    for stale in [*self.slot.glob("*.npy"), *self.slot.glob(".*.partial")]:
                        if not stale.name.startswith(self.key):
                            stale.unlink()
                    _write(file, *make())
                return np.load(file, mmap_mode="r" if file.stat().st_size > IN_MEMORY_BYTES else None)
        return decode.gathered(*make())


def _write(file: Path, shape: tuple[int, ...], dtype: str, blocks: Iterable[np.ndarray]) -> None:
    """An .npy file with a checksum after it."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    checksum = 0
    with replacing(file) as out:
        for block in chain([header.getbuffer()], (block.data for block in blocks)):
            checksum = zlib.crc32(block, checksum)
            out.write(block)
        out.write(checksum.to_bytes(4, "little"))


def _is_whole(file: Path) -> bool:
    checksum = 0
    with suppress(FileNotFoundError), file.open("rb") as stream:
        while block := stream.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum == zlib.crc32(bytes(4))  # what any bytes give that end in their own checksum


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
