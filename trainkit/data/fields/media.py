"""A column of texts or of images. Each kind gives a block of features, or else the input of a tower in the model."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from trainkit import devices
from trainkit.data.fields.array import Image
from trainkit.data.fields.columns import Columns
from trainkit.data.fields.field import Field, Input
from trainkit.data.media import hub, ngrams
from trainkit.data.media.items import TEXT, Items
from trainkit.errors import Mistake, counted

TEXTS_AT_ONCE = 256
LENGTH = 4.0  # of a backbone's centred features, as they reach the head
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


@dataclass
class Frozen(Medium):
    """A backbone's features, centred and scaled. A gap's are zeros."""

    source: str = ""  # a folder, or a name on the hub
    revision: str | None = None
    digest: str = ""
    center: list[float] = field(default_factory=list)
    scale: float = 1.0

    @functools.cached_property
    def files(self) -> hub.Files:
        files = hub.locate(self.source, f"model.{self.kind}", self.revision)
        if self.digest not in ("", files.digest):
            which = f", of revision {self.revision}" * bool(self.revision)
            raise Mistake(
                f"model.{self.kind}={self.source} has other files than the run was trained with. "
                f"Set model.{self.kind} to a folder that has those{which}."
            )
        return files

    @functools.cached_property
    def cut(self) -> dict[int, tuple[int, int]]:
        """For each column that it has read: how many texts were too long, and how many there were."""
        return {}

    @functools.cached_property
    def reader(self) -> Any:
        from trainkit.data.media import backbones

        return (backbones.Tokenizer if self.kind == TEXT else backbones.Resizer)(self.files)

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    def learn(self, items: Items, rows: np.ndarray, place: Place) -> None:
        self.revision, self.digest = self.files.revision, self.files.digest
        found = self._features(items, place)[rows[:: len(rows) // 20_000 + 1]]
        found = found[found.any(1)].astype(np.float64)
        if not len(found):
            raise Mistake(f"column '{self.name}' has nothing in its training rows. Leave it out with data.ignore.")
        self.width, self.center = found.shape[1], found.mean(0).round(6).tolist()
        self.scale = float(f"{np.sqrt(found.var(0).sum()) / LENGTH:.6g}") or 1.0

    def read(self, items: Items, place: Place) -> np.ndarray:
        found = torch.from_numpy(self._features(items, place))
        for block in found.split(10_000):
            block.copy_(Centred(self.center, self.scale)(block))
        return found.numpy()

    def _features(self, items: Items, place: Place) -> np.ndarray:
        from trainkit.data.media import cache

        slot, label = (
            f"{self.files.digest[:32]}-{self.kind}-{place.precision}",
            f"features of {len(items):,} {self.kind}s",
        )
        found = cache.features(
            items, slot, functools.partial(self._compute, items, place), None if place.quiet else label
        )
        self.cut[id(items)] = int(found[:, -1].sum()), len(found)
        return found[:, :-1]

    def _compute(self, items: Items, place: Place, rows: list[int]) -> Iterator[tuple[Sequence[int], np.ndarray]]:
        """After each one's features comes whether it was cut."""
        low = devices.autocast_dtype(place.precision)
        backbone = self._backbone().eval().to(place.device, devices.weight_dtype(place.precision))
        if self.kind == TEXT:
            rows = sorted(rows, key=lambda row: -len(items.values[row] or ""))
            parts = (rows[start : start + TEXTS_AT_ONCE] for start in range(0, len(rows), TEXTS_AT_ONCE))
            blocks = (self.reader(items.take(part)) for part in parts)
        else:
            blocks = ((pixels, np.zeros(len(pixels))) for pixels in self.reader(items.take(rows)))
        done = 0
        for x, cut in blocks:
            with torch.inference_mode(), torch.autocast(place.device.type, low, enabled=bool(low)):
                found = backbone(torch.from_numpy(x).to(place.device)).float().cpu().numpy()
            if not np.isfinite(found).all():
                raise Mistake(f"model.{self.kind}={self.source} gives NaN or infinity at precision={place.precision}.")
            yield rows[done : done + len(x)], np.column_stack([found, cut]).astype(np.float32)
            done += len(x)

    def _backbone(self) -> nn.Module:
        from trainkit.data.media import backbones

        return (
            backbones.TextBackbone(self.files)
            if self.kind == TEXT
            else backbones.ImageBackbone(self.files, self.reader)
        )

    def report(self) -> str:
        source = self.source + f" at {self.revision}"[:12] * bool(self.revision)
        return f"{self.width:,} features from {source}, {'fine-tuned' if self.IS_TOWER else 'frozen'}"

    def notes(self) -> list[str]:
        cut, rows = map(sum, zip((0, 0), *vars(self).pop("cut", {}).values()))
        return [f"{self.name}: {cut:,} of {rows:,} texts are cut at {self.files.longest:,} tokens"] if cut else []

    def tower(self) -> nn.Module:
        return nn.Sequential(self._backbone(), Centred(self.center, self.scale))

    def for_export(self) -> nn.Module:
        return self.tower()

    def examples(self, rows: int, dtype: torch.dtype) -> Tensor:
        if self.kind == TEXT:
            return torch.from_numpy(self.reader([" ".join("abcdefg"[: row + 1]) for row in range(rows)])[0]).long()
        return torch.randint(256, (rows, *self.reader.shape), generator=torch.Generator().manual_seed(rows)).to(dtype)

    def about(self) -> dict[str, Any]:
        found = self.reader.about()
        return {"backbone": self.source, "revision": self.revision} | (found if self.kind == TEXT else {"image": found})


@dataclass
class Tuned(Frozen):
    """The backbone is in the model, and gets tokens or bytes."""

    IS_TOWER = True

    def read(self, items: Items, place: Place) -> np.ndarray:
        from trainkit.data import decode
        from trainkit.data.media.backbones import PADDING

        if self.kind != TEXT:
            return decode.gathered((len(items), *self.reader.shape), "u1", self.reader(items.values))
        starts = range(0, len(items), TEXTS_AT_ONCE)
        blocks, cut = zip(*(self.reader(items.values[start : start + TEXTS_AT_ONCE]) for start in starts))
        self.cut[id(items)] = int(sum(map(np.sum, cut))), len(items)
        found = np.full((len(items), max(block.shape[1] for block in blocks)), PADDING, np.int32)
        for start, block in zip(starts, blocks):
            found[start : start + len(block), : block.shape[1]] = block
        return found

    def for_export(self) -> nn.Module:
        return nn.Identity()


class Centred(nn.Module):
    center: Tensor

    def __init__(self, center: list[float], scale: float) -> None:
        super().__init__()
        self.scale = scale
        self.register_buffer("center", torch.tensor(center))

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x.abs().amax(1, keepdim=True) > 0, (x - self.center) / self.scale, 0)


@dataclass
class Mixed(Input):
    """A tuple: the table's row, and then an input for each tower. It is made from a Description's other fields."""

    table: Columns = field(default_factory=lambda: Columns([0], "float32"))
    towers: list[Medium] = field(default_factory=list)

    IS_TENSOR = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.table.shape

    @property
    def identity(self) -> list[Any]:
        return self.table.identity

    def sizes(self) -> dict[str, Any]:
        towers: list[tuple[int, Callable[[], nn.Module]]] = [(part.width, part.tower) for part in self.towers]
        return self.table.sizes() | {"media_towers": towers}

    def groups(self) -> dict[str, tuple[int, Any]]:
        return self.table.groups() | {part.name: (number, slice(None)) for number, part in enumerate(self.towers, 1)}

    def module(self, dtype: torch.dtype) -> nn.Module:
        return EachItsOwn([self.table.module(dtype), *(part.module(dtype) for part in self.towers)])


class EachItsOwn(nn.ModuleList):
    def forward(self, x: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(module(part) for module, part in zip(self, x))
