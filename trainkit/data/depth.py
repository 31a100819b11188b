"""Images of more than 8 bits: which of their values is black, and which white."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainkit.errors import Mistake

TYPES = {"I;16": "uint16", "I": "int32", "F": "float32"}  # by Pillow's mode
FEW_VALUES = 8  # as in a mask, where every value matters
FULL_RANGE = [0.0, 65535.0]
# For each pixel type: black, then white. With several whites, an image takes the first that holds it.
Ranges = Mapping[str, Sequence[float]]


class Extremes(NamedTuple):
    type: str
    low: float
    high: float


def pixel_type(image: Image.Image) -> str | None:
    return TYPES.get(image.mode[:4]) or TYPES.get(image.mode[:1])


def extremes(image: Image.Image) -> Extremes | None:
    if not (kind := pixel_type(image)):
        return None
    values = np.asarray(image)
    values = np.unique(values[np.isfinite(values)]).astype(np.float64)
    if len(values) <= FEW_VALUES:
        return Extremes(kind, *(values[[0, -1]].tolist() if len(values) else (0.0, 0.0)))
    return Extremes(kind, -_before_a_leap(-values[::-1]), _before_a_leap(values))


def _before_a_leap(values: np.ndarray) -> float:
    """The highest of an image's rising, distinct values, without a hot pixel or a code for no data far beyond them."""
    upper, start = values[len(values) // 2 :], values[len(values) // 4]
    leaps = np.flatnonzero(np.diff(upper) > 10 * (upper[:-1] - start))
    return float(upper[leaps[0] if len(leaps) else -1])


def fit(found: Iterable[Extremes | None]) -> dict[str, list[float]]:
    """One range for each pixel type, so that a value is the same grey in every image."""
    images, ranges = [each for each in found if each], {}
    for kind in sorted({each.type for each in images}):
        lows, highs = np.array([(each.low, each.high) for each in images if each.type == kind]).T
        # A few odd images must not leave the rest without contrast.
        usual_low, usual_high = np.quantile(lows, 0.05, method="higher"), np.quantile(highs, 0.95, method="lower")
        reach = 3 * (usual_high - usual_low) or np.inf
        low, high = float(lows[lows >= usual_low - reach].min()), float(highs[highs <= usual_high + reach].max())
        if 0 <= low <= high / 2:  # else the values lie far from 0, as temperatures do
            low, high = 0.0, high if kind == "float32" else float(2 ** int(high).bit_length() - 1)
        ranges[kind] = [low, high if high > low else low + 1]
    return ranges


def to_bytes(image: Image.Image, ranges: Ranges) -> Image.Image:
    """Pillow's own convert() would clip a deep image to white."""
    if not (kind := pixel_type(image)):
        return image
    if kind not in ranges and kind != "uint16":
        raise Mistake(f"its pixels are {kind}, and no training image's were, so their scale is unknown")
    values, (low, *highs) = np.asarray(image, np.float32), ranges.get(kind, FULL_RANGE)
    high = next((high for high in highs[:-1] if values.max() <= high), highs[-1])
    shares = np.nan_to_num((values - low) / (high - low)).clip(0, 1)
    return Image.fromarray(np.rint(shares * 255).astype(np.uint8))
