"""An epoch's batches, as a pure function of the seed and the epoch. That is what makes resume exact."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainkit.data.augment import Augment
from trainkit.data.dataset import Pair, Split
from trainkit.data.seeds import derive


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    weight: float  # scales this batch's loss, so that a step's batches on all ranks add up to one large batch


class Chunk(tuple[Tensor, Tensor]):
    """The (x, y) of one or more optimizer steps, fetched together. A step is a list of batches to accumulate."""

    steps: list[list[Batch]]


@dataclass
class Batches:
    split: Split
    prepare: Callable[[Tensor, Tensor], Pair]  # raw rows to what the model and the loss take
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

    def epoch(self, epoch: int, position: int = 0) -> Iterator[Chunk]:
        """The chunks of an epoch, without its first `position` steps."""
        if self._whole is not None:
            yield self._whole
            return
        count, size = len(self.split), self.steps_per_chunk
        random = np.random.default_rng([self.seed, epoch])
        full_batch = count <= self.batch_size
        order = torch.arange(count) if full_batch else torch.from_numpy(random.permutation(count))
        draws = self.augment.draw(random, count) if self.augment else None
        starts = range(position - position % size, len(self.steps), size)
        plans = [[self._mine(step) for step in range(max(s, position), min(s + size, len(self.steps)))] for s in starts]
        indices = [self._rows(order, plan) for plan in plans]
        for plan, index, (x, y) in zip(plans, indices, self.split.read(indices, derive(self.seed, epoch))):
            chunk = Chunk(self.prepare(x if draws is None else self.augment(x, draws[index]), y))
            sizes = [stop - start for step in plan for start, stop, _ in step]
            pieces = zip(chunk[0].split(sizes), chunk[1].split(sizes))
            chunk.steps = [[Batch(*next(pieces), weight) for *_, weight in step] for step in plan]
            if full_batch and draws is None and self.reusable:
                self._whole = chunk
            yield chunk

    def _mine(self, step: int) -> list[tuple[int, int, float]]:
        """This rank's part of each batch in a step: where it starts and stops in the order, and its weight."""
        parts = []
        for start, stop in self.steps[step]:
            rows = stop - start
            # A batch too small to share out runs whole on every rank: averaging equal gradients changes nothing.
            sharers, rank = (self.world, self.rank) if rows >= self.fewest * self.world else (1, 0)
            start, stop = start + rows * rank // sharers, start + rows * (rank + 1) // sharers
            parts.append((start, stop, sharers if self.summed else sharers * (stop - start) / self.step_rows[step]))
        return parts

    def _rows(self, order: Tensor, plan: list[list[tuple[int, int, float]]]) -> Tensor:
        if self.world == 1:
            return order[plan[0][0][0] : plan[-1][-1][1]]
        return torch.cat([order[start:stop] for step in plan for start, stop, _ in step])


@dataclass
class Scoring:
    """A split in order, for evaluation. Each row goes to exactly one rank; every rank gets as many batches."""

    split: Split
    prepare: Callable[[Tensor], Tensor]  # for the inputs alone: targets stay in their own units
    batch_size: int
    rank: int = 0
    world: int = 1
    reusable: bool = False  # whether a split of one batch may be prepared just once

    def __len__(self) -> int:
        return math.ceil(len(self.split) / self.world / self.batch_size)

    def __iter__(self) -> Iterator[Pair]:
        return iter(self._whole) if self.reusable and len(self) == 1 else self._read()

    @cached_property
    def _whole(self) -> list[Pair]:
        return list(self._read())

    def _read(self) -> Iterator[Pair]:
        mine = torch.arange(len(self.split)).tensor_split(self.world)[self.rank]
        indices = [mine[number * self.batch_size :][: self.batch_size] for number in range(len(self))]
        return ((self.prepare(x), y) for x, y in self.split.read(indices))
