"""Image files to pixels, and the cache that makes it happen once."""

import hashlib
import itertools
import json
import math
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import numpy as np
from PIL import Image, ImageOps

from trainkit.data.dataset import IN_MEMORY_BYTES
from trainkit.errors import Mistake, Problems
from trainkit.files import cache_folder, naming, replacing, shown
from trainkit.processes import usable_cores

MAX_PIXELS = 150_000_000  # in one file; a 100-megapixel camera is within it
MAX_SIDE = 1024  # of data.size
SMALLEST, LARGEST = 16, 64  # of the size chosen by default
GREY_MODES = ("1", "L", "LA", "I", "F")
DECODER_VERSION = 1  # part of the cache's key


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise Mistake(f"{shown(path)} has more pixels than an image may have, {MAX_PIXELS:,}.") from None
    except (OSError, ValueError, SyntaxError) as error:
        reason = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise Mistake(f"cannot read {shown(path)}: {reason}. Replace or remove it.") from None


def pixels(image: Image.Image, shape: Sequence[int]) -> np.ndarray:
    """(channels, height, width) bytes: upright, on white where transparent, and stretched to `shape`."""
    channels, height, width = shape
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # convert() would clip these to white
        values = np.asarray(image, np.float32)
        top = (
            65535
            if image.mode.startswith("I;16") or values.max() > 255
            else 1
            if image.mode == "F" and values.max() <= 1
            else 255
        )
        image = Image.fromarray(np.rint(np.nan_to_num(values / top).clip(0, 1) * 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def decode(paths: Sequence[Path], shape: Sequence[int]) -> Iterator[np.ndarray]:
    """The images in order, a block at a time. Every unreadable file is named, not only the first."""
    problems = Problems()

    def block(some: Sequence[Path]) -> np.ndarray:
        images = np.zeros((len(some), *shape), np.uint8)
        for index, path in enumerate(some):
            with problems.collect(), _opened(path) as image:
                image.draft(None, (2 * max(shape), 2 * max(shape)))  # a JPEG decodes much faster when scaled down
                images[index] = pixels(image, shape)
        return images

    workers = usable_cores()
    with ThreadPoolExecutor(workers) as pool:
        size = min(32, max(1, len(paths) // (4 * workers)))
        blocks = (paths[start : start + size] for start in range(0, len(paths), size))
        while len(problems) < 10 and (batch := list(itertools.islice(blocks, 8 * workers))):  # keeps memory flat
            yield from pool.map(block, batch)
    Problems(sorted(problems)[:10]).report()


def decode_all(paths: Sequence[Path], shape: Sequence[int]) -> np.ndarray:
    """In memory, or in a temporary file when there are too many for that."""
    if len(paths) * math.prod(shape) <= IN_MEMORY_BYTES:
        return np.concatenate(list(decode(paths, shape)))
    with tempfile.TemporaryFile() as file:
        file.writelines(images.data for images in decode(paths, shape))
        file.flush()
        return np.memmap(file, np.uint8, "r", shape=(len(paths), *shape))


def natural_shape(paths: Sequence[Path], size: int | None) -> tuple[int, int, int]:
    """Grey if every image is, and about as large as most are."""
    sides, grey = [], True
    for index, path in enumerate(paths):
        if grey or index % (len(paths) // 200 + 1) == 0:
            with suppress(Mistake), _opened(path) as image:  # decoding names every bad file
                sides.append(min(image.size))
                grey = grey and image.mode.partition(";")[0] in GREY_MODES
    side = size or min(max(int(statistics.median(sides or [0])), SMALLEST), LARGEST)
    return 1 if grey else 3, side, side


def cached(paths: Sequence[Path], roots: Sequence[Path], size: int | None) -> np.ndarray:
    """All of `paths` as one array, from a file that is written again whenever any of them changes."""
    if size and size > MAX_SIDE:
        raise Mistake(f"data.size={size} is above the limit, {MAX_SIDE}.")
    stats = [(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in paths for stat in [path.stat()]]
    slot = cache_folder() / "images" / _digest([*map(str, roots), size])
    file = slot / f"{_digest([DECODER_VERSION, stats])}.npy"
    with naming(slot, Mistake):
        slot.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(slot / ".lock"):  # a sweep's workers all arrive at once
        if not _is_whole(file):
            shape = natural_shape(paths, size)
            for stale in [*slot.glob("*.npy"), *slot.glob(".*.partial")]:
                stale.unlink()
            with replacing(file) as out:
                header = {"descr": "|u1", "fortran_order": False, "shape": (len(paths), *shape)}
                np.lib.format.write_array_header_1_0(out, header)
                for images in decode(paths, shape):
                    out.write(images.data)
        return np.load(file, mmap_mode="r" if file.stat().st_size > IN_MEMORY_BYTES else None)


def _is_whole(file: Path) -> bool:
    try:
        np.load(file, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return False
    return True


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]
