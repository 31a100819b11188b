"""A data set that is ready to train on: its description and its splits."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from trainkit.data.description import Description
from trainkit.data.fields import Target
from trainkit.data.folds import FOLD
from trainkit.data.media.items import Media
from trainkit.data.nested import leaves, mapped
from trainkit.data.rows import take

Pair = tuple[Any, Any]  # inputs, and their targets or None
Origin = list[tuple[str, Any]]  # where some rows come from, and what they hold there: names, each with a cell for each


def numbered(rows: np.ndarray) -> Origin:
    return [("row", (rows + 1).tolist())]


def has_target(y: np.ndarray) -> np.ndarray:
    """A table's row may lack one: its class is then -1, or a value NaN."""
    return y != -1 if y.ndim == 1 else ~np.isnan(y.reshape(len(y), -1)).any(1)


@dataclass
class Split:
    """Some `rows` of raw inputs and of their targets, as their field has encoded them."""

    x: Any  # a tensor, a memory map, or tensors in a tuple or a dict
    y: Any  # a tensor, or None
    rows: Tensor
    # In an ensemble's validation split: where each member's own fold starts, and where the last ends.
    edges: tuple[int, ...] = field(default=(), kw_only=True)
    media: Media = field(default_factory=dict, kw_only=True)  # texts and images, beside all of `x`'s rows

    JOINS: ClassVar[bool] = True  # whether several batches can be read as one, and cut apart

    @classmethod
    def of(cls, x: Any, y: np.ndarray | None, rows: np.ndarray | None = None) -> "Split":
        """By default, of all the rows that have a target."""
        inputs = torch.from_numpy(x) if type(x) is np.ndarray else x
        if y is None:
            return cls(inputs, None, torch.arange(len(x if isinstance(x, np.ndarray) else leaves(x)[0])))
        return cls(
            inputs, torch.from_numpy(y), torch.from_numpy(np.flatnonzero(has_target(y)) if rows is None else rows)
        )

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def targets(self) -> Tensor:
        return self.y[self.rows.to(self.y.device)]

    def read(self, indices: Iterable[Tensor], seed: int = 0) -> Iterator[Pair]:
        """The raw inputs and targets at each of `indices`. `seed` is for splits that draw random numbers."""
        for index in indices:
            rows = self.rows.index_select(0, index.to(self.rows.device))
            yield _chosen(self.x, rows), _chosen(self.y, rows)

    def first(self, count: int) -> Pair:
        return next(self.read([torch.arange(min(count, len(self)))]))

    def of_rows(self, rows: Tensor) -> "Split":
        return replace(self, rows=rows, edges=())

    def folds(self) -> list[Tensor]:
        return [self.rows[start:stop] for start, stop in itertools.pairwise(self.edges)]

    def fitted(self, target: Target) -> Target:
        """A copy that has learned from these rows."""
        target = replace(target)
        if self.y is not None:
            target.fit(self.y.numpy(), self.rows.numpy())
        return target

    def relabelled(self, target: Target, codes: Tensor | None) -> "Split":
        """For another field. `codes` has its index for each of the present classes."""
        if codes is None:
            return self
        known = (self.y >= 0) & (self.y < len(codes))
        return replace(self, y=torch.where(known, codes[self.y * known], self.y))


class Several(Split):
    """`x` is a tuple."""

    JOINS = False


def in_order(splits: dict[str, Split]) -> dict[str, Split]:
    """Train, val and test, where there are any. Folds are joined into val."""
    if folds := [split for name, split in splits.items() if name.startswith(FOLD)]:
        edges = (0, *itertools.accumulate(map(len, folds)))
        splits = splits | {"val": replace(folds[0], rows=torch.cat([fold.rows for fold in folds]), edges=edges)}
    return {name: splits[name] for name in ("train", "val", "test") if name in splits}


def _chosen(values: Any, rows: Tensor) -> Any:
    def of(leaf: Any) -> Tensor:
        return leaf.index_select(0, rows) if isinstance(leaf, Tensor) else torch.from_numpy(take(leaf, rows.numpy()))

    return mapped(values, of, lambda value: hasattr(value, "shape"))


@dataclass
class Data:
    name: str
    description: Description
    splits: dict[str, Split]  # train, and val and test where there are any
    fingerprint: str
    report: list[str] = field(default_factory=list)
    loaders: Any = None  # in place of splits: what a user's own LightningModule is given
    origin: Callable[[str, np.ndarray], Origin] = lambda split, rows: numbered(rows)

    def to(self, device: torch.device, room: int) -> "Data":
        """Moves the splits whose inputs fit in `room` bytes. Those that share their arrays go on sharing them."""
        moved: dict[tuple[int, torch.Size], Pair] = {}
        splits = dict(self.splits)
        for name, split in ((name, split) for name, split in self.splits.items() if isinstance(split.x, Tensor)):
            key = split.x.data_ptr(), split.x.shape
            if key not in moved and split.x.nbytes <= room:
                moved[key], room = (split.x.to(device), split.y.to(device)), room - split.x.nbytes
            if key in moved:
                splits[name] = Split(*moved[key], split.rows.to(device), edges=split.edges)
        return replace(self, splits=splits)

    def with_media(self, by_source: dict[str, Media]) -> "Data":
        """For train, and for the source's other splits."""
        own = {name: by_source.get(name, by_source["train"]) for name in self.splits}
        return replace(self, splits={name: replace(split, media=own[name]) for name, split in self.splits.items()})

    def splits_of(self, member: int) -> dict[str, Split]:
        """Of an ensemble's member."""
        splits = {name: split.of_rows(split.rows) for name, split in self.splits.items() if name != "test"}
        if folds := self.splits["val"].folds() if "val" in splits else []:
            splits["val"] = splits["val"].of_rows(folds.pop(member))
            splits["train"] = splits["train"].of_rows(torch.cat(folds))
        return splits

    def member(self, number: int) -> "Data":
        """With the target fitted on that member's training rows alone."""
        splits = self.splits_of(number)
        description = replace(self.description, target=splits["train"].fitted(self.description.target), members=[])
        return replace(self, description=description, splits=splits)

    def described(self, description: Description) -> "Data":
        """As a model wants it. Its classes may be more than the present ones."""
        before, now, codes = self.description.target.classes, description.target.classes, None
        if before != now:
            index = {name: number for number, name in enumerate(now)}
            codes = torch.tensor([index[name] for name in before])
        splits = {name: split.relabelled(description.target, codes) for name, split in self.splits.items()}
        if codes is not None:
            description = replace(description, target=splits["train"].fitted(description.target))
        return replace(self, description=description, splits=splits)

    def summary(self, name: str, inferred: bool) -> list[str]:
        """The target in two lines. `inferred` says that it is numbers, which could as well have meant another task."""
        split, train = "val" if "val" in self.splits else "train", self.splits["train"]
        if train.y is None:
            return []
        found = self.description.target.summary(train.targets, self.splits[split].targets, split, inferred)
        return [f"target {name}: {found[0]}", found[1]] if found else []


@dataclass
class Inputs:
    """New rows for a trained model, in the raw form of its own data."""

    x: Any
    y: np.ndarray | None = None
    ids: Any = None  # a name for each row; with none, they are numbered
    id_name: str = "row"
    blanks: list[int] = field(default_factory=list)  # before which rows a line could not be read
    notes: list[str] = field(default_factory=list)
    origin: Callable[[np.ndarray], Origin] = numbered
    media: Media = field(default_factory=dict)

    def split(self) -> Split:
        return Split.of(self.x, self.y)
