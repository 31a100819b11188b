"""Image files to pixels."""

import itertools
import math
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from trainkit.data import depth
from trainkit.data.rows import IN_MEMORY_BYTES
from trainkit.errors import Mistake, Problems
from trainkit.files import shown
from trainkit.processes import usable_cores

MAX_PIXELS = 150_000_000  # in one file; a 100-megapixel camera is within it
SMALLEST, LARGEST = 16, 64  # of the size chosen by default
GREY_MODES = ("1", "L", "LA", "I", "F")
FILTER = Image.Resampling.BILINEAR


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise Mistake(f"{shown(path)} has more pixels than an image may have, {MAX_PIXELS:,}.") from None
    except (OSError, ValueError, SyntaxError, Mistake) as error:
        reason = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise Mistake(f"cannot read {shown(path)}: {reason}. Replace or remove it.") from None


def flattened(image: Image.Image, ranges: depth.Ranges, mode: str) -> Image.Image:
    """Upright, in bytes, and on white where transparent."""
    image = depth.to_bytes(ImageOps.exif_transpose(image), ranges)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def pixels(image: Image.Image, shape: Sequence[int], ranges: depth.Ranges) -> np.ndarray:
    """(channels, height, width) bytes, stretched to `shape`."""
    channels, height, width = shape
    image = flattened(image, ranges, "L" if channels == 1 else "RGB").resize((width, height), FILTER)
    return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def described(shape: Sequence[int], ranges: depth.Ranges) -> dict[str, Any]:
    """What `decode` does, for an export's metadata."""
    return {
        "mode": "L" if shape[0] == 1 else "RGB",
        "draft": draft_side(shape),
        "upright": True,
        "ranges": {"uint16": depth.FULL_RANGE, **ranges},
        "background": "white",
        "resample": FILTER.name,
    }


def decode(paths: Sequence[Path], shape: Sequence[int], ranges: depth.Ranges) -> Iterator[np.ndarray]:
    return each(paths, shape, lambda image: pixels(image, shape, ranges))


def each(
    sources: Sequence[Any], shape: Sequence[int], convert: Callable[[Image.Image], np.ndarray]
) -> Iterator[np.ndarray]:
    """Files, Pillow's images or arrays, in order and a block at a time. None is black.

    Every unreadable file is named, not only the first. No block comes after one.
    """
    problems = Problems()

    def block(some: Sequence[Any]) -> np.ndarray:
        images = np.zeros((len(some), *shape), np.uint8)
        for index, source in enumerate(some):
            if isinstance(source, Path):
                with problems.collect(), _opened(source) as image:
                    image.draft(None, (draft_side(shape),) * 2)
                    images[index] = convert(image)
            elif isinstance(source, np.ndarray):
                channels = source.clip(0, 255).astype(np.uint8).transpose(1, 2, 0)
                images[index] = convert(Image.fromarray(channels[..., 0] if len(source) == 1 else channels))
            elif source is not None:
                images[index] = convert(source)
        return images

    workers = usable_cores()
    with ThreadPoolExecutor(workers) as pool:
        size = min(32, max(1, len(sources) // (4 * workers)))
        blocks = (sources[start : start + size] for start in range(0, len(sources), size))
        while len(problems) < 10 and (batch := list(itertools.islice(blocks, 8 * workers))):  # keeps memory flat
            yield from (images for images in pool.map(block, batch) if not problems)
    Problems(sorted(problems)[:10]).report()


def decode_all(paths: Sequence[Path], shape: Sequence[int], ranges: depth.Ranges) -> np.ndarray:
    return gathered((len(paths), *shape), "u1", decode(paths, shape, ranges))


def gathered(shape: tuple[int, ...], dtype: str, blocks: Iterable[np.ndarray]) -> np.ndarray:
    """In memory, or in a temporary file when there is too much for that."""
    if math.prod(shape) <= IN_MEMORY_BYTES:
        return np.concatenate(list(blocks))
    with tempfile.TemporaryFile() as file:
        file.writelines(block.data for block in blocks)
        file.flush()
        return np.memmap(file, dtype, "r", shape=shape)


def extremes(paths: Sequence[Path]) -> list[depth.Extremes | None]:
    def of(path: Path) -> depth.Extremes | None:
        with suppress(Mistake), _opened(path) as image:  # decoding names every bad file
            return depth.extremes(image)
        return None

    maybe_deep = [path for path in paths if path.suffix.lower() not in (".jpg", ".jpeg")]
    with ThreadPoolExecutor(usable_cores()) as pool:
        found = dict(zip(maybe_deep, pool.map(of, maybe_deep)))
    return [found.get(path) for path in paths]


def draft_side(shape: Sequence[int]) -> int:
    """A JPEG decodes much faster when scaled down on the way, to no less than this."""
    return 2 * max(shape)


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
