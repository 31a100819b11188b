"""An epoch's batches, as a pure function of the seed and the epoch. That is what makes resume exact."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainkit.data.augment import Augment
from trainkit.data.dataset import Pair, Split
from trainkit.data.seeds import derive

Span = tuple[int, int, float]  # where a batch starts and stops in the epoch's order, and its share


class Batch(NamedTuple):
    x: Any
    y: Any  # None where `x` is all that the user's Dataset gave
    rows: int
    share: float = 1  # scales this batch's loss, so that a step's batches on all ranks add up to one large batch
    member: int | None = None  # the only one of an ensemble that has not been trained on these rows

    @property
    def items(self) -> Any:
        """As the user's own code sees it."""
        return self.x if self.y is None else (self.x, self.y)


NO_ROWS = Batch(None, None, 0)


class Chunk(NamedTuple):
    """One or more optimizer steps. A step is a list of batches to accumulate."""

    steps: Iterable[list[Batch]]
    size: int
    items: Any = None  # for callbacks, which see chunks of one step alone


@dataclass
class Batches:
    split: Split
    prepare: Callable[[Any, Any], Pair]  # raw rows to what the model and the loss take
    batch_size: int
    seed: int = 0
    accumulate: int = 1
    augment: Augment = field(default_factory=Augment)
    fewest: int = 1  # a last batch with fewer rows joins the one before it
    summed: bool = False  # whether the loss adds its rows up instead of averaging them
    steps_per_chunk: int = 1
    reusable: bool = False  # whether nothing changes a batch in place, so that it may serve again
    rank: int = 0
    world: int = 1

    def __post_init__(self) -> None:
        edges = [*range(0, len(self.split), self.batch_size), len(self.split)]
        if len(edges) > 2 and edges[-1] - edges[-2] < self.fewest:
            del edges[-2]
        spans = list(pairwise(edges))
        self.steps = [spans[start : start + self.accumulate] for start in range(0, len(spans), self.accumulate)]
        self.step_rows = [step[-1][1] - step[0][0] for step in self.steps]
        self._whole: Chunk | None = None

    def __len__(self) -> int:
        return math.ceil(len(self.steps) / self.steps_per_chunk)

    @cached_property
    def varies(self) -> bool:
        """From one epoch to the next."""
        return len(self.split) > self.batch_size or bool(self.augment)

    def order(self, epoch: int) -> tuple[Tensor, Tensor | None]:
        """An epoch's rows, by their places in the split; and for each place, how it is augmented."""
        count, random = len(self.split), np.random.default_rng([self.seed, epoch])
        order = torch.arange(count) if count <= self.batch_size else torch.from_numpy(random.permutation(count))
        return order, self.augment.draw(random, count) if self.augment else None

    def prepared(self, index: Tensor, draws: Tensor | None, raw: Pair | None = None) -> Pair:
        """The rows at `index`, which are read unless they are given."""
        x, y = raw or next(self.split.read([index]))
        return self.prepare(x if draws is None else self.augment(x, draws[index]), y)

    def epoch(self, epoch: int, position: int = 0) -> Iterator[Chunk]:
        """The chunks of an epoch, without its first `position` steps."""
        if self._whole is not None:
            yield self._whole
            return
        size, seed, (order, draws) = self.steps_per_chunk, derive(self.seed, epoch), self.order(epoch)
        starts = range(position - position % size, len(self.steps), size)
        plans = [[self._mine(step) for step in range(max(s, position), min(s + size, len(self.steps)))] for s in starts]
        if not self.split.JOINS:
            yield from self._one_by_one(order, plans, seed)
            return
        indices = [self._rows(order, plan) for plan in plans]
        for plan, index, raw in zip(plans, indices, self.split.read(indices, seed)):
            x, y = self.prepared(index, draws, raw)
            sizes = [stop - start for step in plan for start, stop, _ in step]
            pieces = zip(x.split(sizes), y.split(sizes), sizes)
            steps = [[Batch(*next(pieces), share) for *_, share in step] for step in plan]
            if not self.varies and self.reusable:
                self._whole = Chunk(steps, len(plan), (x, y))
            yield Chunk(steps if self.reusable else map(_with_own_inputs, steps), len(plan), (x, y))

    def _one_by_one(self, order: Tensor, plans: list[list[list[Span]]], seed: int) -> Iterator[Chunk]:
        """Each batch is fetched when its step asks for it, while the loader's processes make the next ones."""
        stream = self.split.read(
            [order[start:stop] for plan in plans for step in plan for start, stop, _ in step], seed
        )
        for plan in plans:
            steps = ([Batch(*self.prepare(*next(stream)), b - a, share) for a, b, share in step] for step in plan)
            if self.steps_per_chunk > 1:
                yield Chunk(steps, len(plan))
            else:
                step = next(steps)
                yield Chunk([step], 1, step[0].items if self.accumulate == 1 else [batch.items for batch in step])

    def _mine(self, step: int) -> list[Span]:
        """This rank's part of each batch in a step."""
        parts = []
        for start, stop in self.steps[step]:
            rows = stop - start
            # A batch too small to share out runs whole on every rank: averaging equal gradients changes nothing.
            sharers, rank = (self.world, self.rank) if rows >= self.fewest * self.world else (1, 0)
            start, stop = start + rows * rank // sharers, start + rows * (rank + 1) // sharers
            parts.append((start, stop, sharers if self.summed else sharers * (stop - start) / self.step_rows[step]))
        return parts

    def _rows(self, order: Tensor, plan: list[list[Span]]) -> Tensor:
        if self.world == 1:
            return order[plan[0][0][0] : plan[-1][-1][1]]
        return torch.cat([order[start:stop] for step in plan for start, stop, _ in step])


def _with_own_inputs(step: list[Batch]) -> list[Batch]:
    """Views of one tensor do not allow a user's `x += self.position`."""
    return [batch._replace(x=batch.x.clone()) for batch in step]


@dataclass
class Scoring:
    """A split in order, for evaluation. Each row goes to exactly one rank; every rank gets as many batches."""

    split: Split
    prepare: Callable[[Any], Any]  # for the inputs alone: targets stay in their own units
    batch_size: int
    rank: int = 0
    world: int = 1
    reusable: bool = False  # whether a split of one batch may be prepared just once

    def __len__(self) -> int:
        return sum(math.ceil((stop - start) / self.world / self.batch_size) for start, stop in self._spans)

    @property
    def _spans(self) -> list[tuple[int, int]]:
        return list(pairwise(self.split.edges or (0, len(self.split))))

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._whole or self._read())

    @cached_property
    def _whole(self) -> list[Batch] | None:
        return list(self._read()) if self.reusable and len(self) == 1 else None

    def _read(self) -> Iterator[Batch]:
        mine = [torch.arange(*span).tensor_split(self.world)[self.rank] for span in self._spans]
        parts = [(fold, index) for fold, rows in enumerate(mine) if len(rows) for index in rows.split(self.batch_size)]
        for (fold, index), (x, y) in zip(parts, self.split.read([index for _, index in parts])):
            yield Batch(self.prepare(x), y, len(index), member=fold if self.split.edges else None)
        yield from [NO_ROWS] * (len(self) - len(parts))
