"""A column of texts or of images. Each kind gives a block of features, or else the input of a tower in the model."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.data.fields.array import Image
from trainkit.data.fields.field import Field
from trainkit.data.media import ngrams
from trainkit.data.media.items import Items
from trainkit.errors import counted

OF_PIXELS = 64  # features


@dataclass(frozen=True)
class Place:
    """Where and how a backbone computes."""

    device: torch.device
    precision: str
    quiet: bool = False


@dataclass
class Medium(Field):
    name: str
    kind: str
    width: int = 0  # of its features

    IS_TOWER: ClassVar[bool] = False  # whether the model makes those as it trains

    def learn(self, items: Items, rows: np.ndarray, place: Place) -> None:
        """From the training `rows`."""
        raise NotImplementedError

    def read(self, items: Items, place: Place) -> Any:
        """A row for each item."""
        raise NotImplementedError

    def report(self) -> str:
        raise NotImplementedError

    def notes(self) -> list[str]:
        """On all that it has read since it was last asked."""
        return []

    def tower(self) -> nn.Module:
        raise NotImplementedError

    def module(self, dtype: torch.dtype) -> nn.Module:
        """What a tower's input goes through first."""
        return nn.Identity()

    def for_export(self) -> nn.Module:
        """From its input in an export, to what `read` gives."""
        return nn.Identity()

    def examples(self, rows: int, dtype: torch.dtype) -> Tensor:
        """Of that input. An axis that may have any length has another for each number of rows."""
        raise NotImplementedError


@dataclass
class Ngrams(Medium):
    vocabularies: list[ngrams.Vocabulary] = field(default_factory=list)
    scale: float = 1.0  # that its features are divided by

    def learn(self, items: Items, rows: np.ndarray, place: Place) -> None:
        """`width` is the most that it may have."""
        self.vocabularies = ngrams.fit(items.take(rows))
        self.width = max(min(self.width, sum(len(each["terms"]) for each in self.vocabularies)), 1)

    def read(self, items: Items, place: Place) -> Any:
        return ngrams.transform(self.vocabularies, items.values, self.width) / np.float32(self.scale)

    def report(self) -> str:
        return f"{counted(sum(len(each['terms']) for each in self.vocabularies), 'n-gram')} of words and characters"

    def for_export(self) -> nn.Module:
        return Centred([0.0], self.scale)

    def examples(self, rows: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(rows, self.width, generator=torch.Generator().manual_seed(rows)).to(dtype) / self.width**0.5

    def about(self) -> dict[str, Any]:
        return {"width": self.width, "ngrams": self.vocabularies}


@dataclass
class Pixels(Medium):
    stored_image: dict[str, Any] = field(default_factory=dict)

    IS_TOWER = True

    @property
    def image(self) -> Image:
        return Field.restored(self.stored_image)

    def learn(self, items: Items, rows: np.ndarray, place: Place) -> None:
        from trainkit.data import decode, depth

        paths = [path for path in items.take(rows) if path]
        ranges, shape = depth.fit(decode.extremes(paths)), decode.natural_shape(paths, None)
        image, some = Image(list(shape), "uint8", ranges=ranges), paths[:: len(paths) // 500 + 1]
        image.fit(decode.decode_all(some, shape, ranges), np.arange(len(some)))
        self.width, self.stored_image = OF_PIXELS, image.stored()

    def read(self, items: Items, place: Place) -> np.ndarray:
        from trainkit.data import decode

        return decode.decode_all(items.values, self.image.raw_shape, self.image.ranges)

    def report(self) -> str:
        return f"{'x'.join(map(str, self.image.raw_shape))} pixels, learned from scratch"

    def tower(self) -> nn.Module:
        from trainkit.models import ResNet

        return ResNet(self.image.shape, self.width)

    def module(self, dtype: torch.dtype) -> nn.Module:
        return self.image.module(dtype)

    def examples(self, rows: int, dtype: torch.dtype) -> Tensor:
        return self.image.examples(rows, dtype)

    def about(self) -> dict[str, Any]:
        return {"image": {"shape": self.image.raw_shape, **self.image.about()["image"]}}


class Centred(nn.Module):
    center: Tensor

    def __init__(self, center: list[float], scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.register_buffer("center", torch.tensor(center))

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x.abs().amax(1, keepdim=True) > 0, (x - self.center) / self.scale, 0)
