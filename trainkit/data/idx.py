"""The idx format of MNIST and its relatives."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from trainkit.errors import Mistake

MAX_UNPACKED_BYTES = 8 << 30
DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
NAME = re.compile(r"(?P<stem>.*?)[-_.]?(?P<part>images|labels)[-_.]idx\d[-_.]\w+(\.gz)?", re.IGNORECASE)


def read_idx(path: Path) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            zeros, kind, dimensions = struct.unpack(">HBB", file.read(4))
            if zeros or kind not in DTYPES:
                raise ValueError("it does not start as an idx file does")
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            dtype = np.dtype(DTYPES[kind])
            size = math.prod(shape) * dtype.itemsize
            if size > MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to {size >> 30} GiB, and the limit is {MAX_UNPACKED_BYTES >> 30}")
            content = file.read(size)
            if len(content) < size:
                raise ValueError("it is cut short")
            return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="))
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise Mistake(f"cannot read {path}: {error}.") from None


def idx_pairs(folder: Path) -> dict[str, dict[str, Path]]:
    """The idx files in a folder, by the start of their names: {"t10k": {"images": ..., "labels": ...}}."""
    pairs: dict[str, dict[str, Path]] = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and not path.name.startswith(".") and (match := NAME.fullmatch(path.name)):
            pairs.setdefault(match["stem"].lower(), {}).setdefault(match["part"].lower(), path)
    return pairs
