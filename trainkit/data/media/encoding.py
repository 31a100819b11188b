"""From rows as their source read them, with their texts and images beside them, to a model's raw inputs."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.data.dataset import Data, Several, Split
from trainkit.data.description import Description
from trainkit.data.fields import Image
from trainkit.data.fields.media import Place
from trainkit.data.media.items import ALONE, IMAGE, Items, Media
from trainkit.data.rows import SideBySide


def media_of(description: Description, x: Any, media: Media) -> Media:
    """Images that came as arrays have no files."""
    if media or not isinstance(description.inputs, Image):
        return media
    return {ALONE: Items(IMAGE, np.asanyarray(x))}


def encoded(description: Description, x: Any, media: Media, place: Place) -> Any:
    """A table's own columns come first, and then each block of features. Each tower gets an array of its own."""
    media = media_of(description.as_read(), x, media)
    found = [(part.IS_TOWER, part.read(media[part.name], place)) for part in description.media]
    if isinstance(description.inputs, Image):
        return _held(found[0][1])
    own = np.asarray(x) if description.source == "table" else np.empty((len(x), 0), np.float32)
    blocks = [own, *(values for is_tower, values in found if not is_tower)]
    dense = all(isinstance(block, np.ndarray) for block in blocks)
    flat = _held(np.concatenate(blocks, 1, dtype=own.dtype) if dense else SideBySide(blocks))
    towers = [_held(values) for is_tower, values in found if is_tower]
    return (flat, *towers) if towers else flat


def _held(values: Any) -> Any:
    return torch.from_numpy(values) if type(values) is np.ndarray else values


def split_of(split: Split, x: Any) -> Split:
    return (Several if isinstance(x, tuple) else Split)(x, split.y, split.rows, edges=split.edges)


def encode(data: Data, description: Description, place: Place) -> Data:
    """Splits that share their rows go on sharing them."""
    done: dict[int, Any] = {}
    splits = dict(data.splits)
    for name, split in splits.items():
        if (key := split.y.data_ptr()) not in done:
            done[key] = encoded(description, split.x, split.media, place)
        splits[name] = split_of(split, done[key])
    return replace(data, description=description, splits=splits)


class Whole(nn.Module):
    """For an export: a task behind its media's modules. It takes the source's own inputs, and then each medium's."""

    def __init__(self, task: nn.Module, description: Description, dtype: torch.dtype) -> None:
        super().__init__()
        self.task, self.parts, self.inputs = task, description.media, description.inputs
        own = description.as_read().inputs
        self.own = [own] * (bool(own.identity) or not self.parts)
        self.before = nn.ModuleList(part.for_export().to(dtype) for part in self.parts)

    def examples(self, rows: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        return (*(own.examples(rows, dtype) for own in self.own), *(part.examples(rows, dtype) for part in self.parts))

    def free_axes(self) -> list[dict[int, str]]:
        """Of each input, with their names."""
        pairs = enumerate(zip(self.examples(3, torch.float32), self.examples(4, torch.float32)))
        return [{0: "batch"} | ({1: f"length_{n}"} if a.shape[1:] != b.shape[1:] else {}) for n, (a, b) in pairs]

    def forward(self, *inputs: Tensor) -> Tensor:
        blocks, towers = list(inputs[: len(self.own)]), list[Tensor]()
        for part, module, x in zip(self.parts, self.before, inputs[len(self.own) :]):
            (towers if part.IS_TOWER else blocks).append(module(x))
        if not self.parts or isinstance(self.inputs, Image):
            return self.task(*blocks, *towers)
        flat = torch.cat([x.to(blocks[0].dtype) for x in blocks], 1) if blocks else torch.zeros(inputs[0].shape[0], 0)
        return self.task((flat, *towers) if towers else flat)
