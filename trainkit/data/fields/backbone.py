"""A column of texts or of images that goes through a pretrained backbone."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit import devices
from trainkit.data.fields.media import Centred, Medium, Place
from trainkit.data.media import hub
from trainkit.data.media.items import TEXT, Items
from trainkit.errors import Mistake

TEXTS_AT_ONCE = 256
LENGTH = 4.0  # of a backbone's centred features, as they reach the head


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
