"""An input that is one array of a fixed shape, or an image."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.data.fields.field import Input
from trainkit.data.fields.scaling import Scaling, moments
from trainkit.data.rows import blocks
from trainkit.errors import Mistake


@dataclass
class Array(Input):
    """Each feature is scaled by itself."""

    whole: bool = False  # whether it came as whole numbers, which `usable` may have turned into floats

    @staticmethod
    def of(x: np.ndarray) -> "Array":
        """For a user's array, in which images may have their channels last or left out."""
        shape, dtype = list(x.shape[1:]) or [1], usable(x[:1]).dtype.name
        if len(shape) == 3 and shape[2] <= 4 and shape[0] not in (1, 3):
            return Image([shape[2], *shape[:2]], dtype, channels_last=True)
        if len(shape) == 2 and min(shape) >= 4 and (x.dtype == np.uint8 or shape[0] == shape[1]):
            shape = [1, *shape]  # grey images; any other two axes are left alone, as for a sequence
        return Image(shape, dtype) if len(shape) == 3 else Array(shape, dtype, whole=x.dtype.kind in "iu")

    @property
    def treatment(self) -> str:
        return "passed as indices" if self.whole and not self.center else super().treatment

    def fit(self, values: np.ndarray, rows: np.ndarray) -> None:
        self.center, self.scale = moments(values, rows)

    def as_indices(self) -> "Array":
        return replace(self, center=[], scale=[]) if self.whole else self

    def module(self, dtype: torch.dtype) -> "Standardise":
        return Standardise(self, [-1, *self.raw_shape[1:]], dtype)

    def forms(self) -> dict[tuple[int, ...], bool]:
        """The shapes that a row may come in, each with whether its channels are last."""
        return {tuple(self.raw_shape): False} | ({(): False} if self.raw_shape == [1] else {})

    def read(self, x: Any, what: str) -> np.ndarray:
        """(rows, *raw_shape), from rows or from a single one."""
        x, forms = usable(as_array(x)), self.forms()
        if x.shape[1:] not in forms and x.shape in forms:
            x = x[None]
        if x.ndim == 0 or x.shape[1:] not in forms or not len(x):
            raise Mistake(f"{what} has shape {x.shape}, but rows of shape {' or '.join(map(str, forms))} are needed.")
        x = np.moveaxis(x, 3, 1) if forms[x.shape[1:]] else x.reshape(len(x), *self.raw_shape)
        start, largest = 0, 0.0
        for block in blocks(x) if x.dtype.kind == "f" else ():
            if len(bad := np.flatnonzero(~np.isfinite(block.reshape(len(block), -1)).all(1))):
                raise Mistake(
                    f"{what} has NaN or infinity in row {start + bad[0]} (from 0). Fill it, or use data=table."
                )
            if self.whole and not self.center and (block != np.rint(block)).any():
                raise Mistake(f"{what} has fractions, but this run's inputs are indices.")
            start, largest = start + len(block), max(largest, block.max())
        if self.raw_dtype == "uint8" and max(self.scale, default=0) > 2 and 0 < largest <= 1:
            raise Mistake(
                f"{what} runs from 0 to 1, but this run was trained on values from 0 to 255. Multiply it by 255."
            )
        return x if isinstance(x, np.memmap) else np.require(x, requirements=["C", "W"])

    def examples(self, rows: int, dtype: torch.dtype) -> Tensor:
        scaling = self.module(dtype)
        noise = torch.randn(rows, *self.raw_shape, generator=torch.Generator().manual_seed(rows))
        if self.center:
            return (scaling.center + scaling.scale * noise).to(scaling.center.dtype)
        return noise.clamp(0, 1).to(torch.long if self.whole or "int" in self.raw_dtype else dtype)

    def about(self) -> dict[str, Any]:
        return {"input_shape": self.raw_shape}


@dataclass
class Image(Array):
    """(channels, height, width). Each channel is scaled as a whole."""

    pad: int = 0  # black pixels added around it
    ranges: dict[str, list[float]] = field(default_factory=dict)  # black and white, for each deep pixel type
    channels_last: bool = False  # in the user's arrays

    IS_IMAGE = True

    @property
    def shape(self) -> tuple[int, ...]:
        channels, height, width = self.raw_shape
        return channels, height + 2 * self.pad, width + 2 * self.pad

    @property
    def takes_files(self) -> bool:
        return self.raw_dtype == "uint8" and self.raw_shape[0] in (1, 3)

    def module(self, dtype: torch.dtype) -> "Standardise":
        return Standardise(self, [-1, 1, 1], dtype, self.pad)

    def forms(self) -> dict[tuple[int, ...], bool]:
        channels, *sides = shape = tuple(self.raw_shape)
        last = (*sides, channels)
        return {shape: False, last: shape != last or self.channels_last} | (
            {tuple(sides): False} if channels == 1 else {}
        )

    def read(self, x: Any, what: str) -> np.ndarray:
        if self.pad and (x := as_array(x)).shape[-2:] == self.shape[1:]:  # padded already
            x = x[..., self.pad : -self.pad, self.pad : -self.pad]
        return super().read(x, what)

    def about(self) -> dict[str, Any]:
        from trainkit.data import decode

        return super().about() | ({"image": decode.described(self.raw_shape, self.ranges)} if self.takes_files else {})


class Standardise(Scaling):
    def __init__(self, field: Array, shape: list[int], dtype: torch.dtype, pad: int = 0) -> None:
        super().__init__(field.center, field.scale, shape, dtype)
        self.field, self.pad = field, pad

    def forward(self, x: Tensor) -> Tensor:
        if self.pad:
            x = F.pad(x, [self.pad] * 4)
        if self.field.center:
            x = x.to(self.center.dtype, copy=True).sub_(self.center).div_(self.scale)
        elif self.field.whole:
            return x.long()
        # Whole numbers that a Dataset gives are most likely indices, for an embedding.
        return x.to(self.dtype) if x.is_floating_point() or x.dtype == torch.bool else x


def as_array(value: Any) -> np.ndarray:
    array = value.detach().cpu().numpy() if isinstance(value, Tensor) else np.asanyarray(value)
    return array.astype(str) if array.dtype == object else array


def usable(x: np.ndarray) -> np.ndarray:
    """In a type that torch can index and convert."""
    if x.dtype.kind not in "biuf":
        raise Mistake(f"inputs must be numbers, not {x.dtype}. For text columns, use data=table.")
    plain = x.dtype.isnative and x.dtype.name in ("uint8", "int16", "int32", "int64", "float16", "float32", "float64")
    return x if plain else np.array(x, np.float64 if x.dtype.itemsize > 4 else np.float32)
