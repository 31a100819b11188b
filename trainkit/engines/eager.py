"""The engine that takes one step after another from Python."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainkit import devices
from trainkit.data.batches import Batch, Chunk
from trainkit.data.seeds import derive, seed_globals
from trainkit.engines.average import Average
from trainkit.engines.step import Part, Step
from trainkit.engines.work import Work


class Place(NamedTuple):
    """Of a step, each counted from 0."""

    epoch: int
    position: int  # in its epoch
    step: int  # in the run


class Point(NamedTuple):
    """What is logged of every so many steps, besides the loss."""

    after: int  # so many of a call's steps
    rate: Any
    norm: Any  # of the gradient, before it was clipped by norm


class Done(NamedTuple):
    """Still on the device: nothing in an engine waits for it."""

    losses: Tensor  # one for each step
    parts: list[list[Part]]  # likewise, if the task reports any
    points: list[Point]


class Engine:
    def __init__(self, work: Work, optimizer: Optimizer) -> None:
        self.work, self.optimizer = work, optimizer
        self.step = Step(work, optimizer)
        self.take: Callable[[Sequence[Batch]], Tensor] = self.step  # a CUDA graph comes in here
        self.schedule: LRScheduler | None = None  # if it advances with every step
        self.average = Average(work.task.learned, work.ema) if work.ema else None
        self.steps_per_chunk = work.batches.steps_per_chunk
        self.epoch = self.number = 0  # of the step at hand, from 0
        self.every = sys.maxsize  # steps from one Point to the next
        self.is_self_contained = False  # whether it can run on a thread beside others: it draws on no global generator

    def chunks(self, epoch: int, position: int) -> Iterator[Chunk]:
        return self.work.batches.epoch(epoch, position)

    def chunks_without_rows(self, position: int) -> Iterator[Chunk]:
        """For an engine that fetches its own."""
        count, size = len(self.work.batches.steps), self.steps_per_chunk
        return (Chunk((), min(size, count - start)) for start in range(position, count, size))

    def run(self, steps: Iterator[Sequence[Batch]], most: int, at: Place, pause: Callable[[], bool]) -> Done:
        """Takes from one to `most` of a chunk's `steps`. It stops early if `pause` says that the next has to wait."""
        losses, parts, points, self.epoch, self.number = [], [], [], at.epoch, at.step
        for batches in itertools.islice(steps, most):
            self.seed(self.number)
            losses.append(self.take(batches))
            parts += [self.step.parts] * bool(self.step.parts)
            self.number += 1
            if self.number % self.every == 0:
                points.append(
                    Point(len(losses), float(self.optimizer.param_groups[0]["lr"]), self.step.gradient_norm())
                )
            if self.average:
                self.average.update(self.number)
            if self.schedule:
                self.schedule.step()
            if points or pause():  # a point shows a loss that is no longer finite, and is logged without delay
                break
        return Done(torch.stack(losses), parts, points)

    def seed(self, number: int) -> None:
        work = self.work
        value = derive(work.seed, number, work.ranks.rank)
        (seed_globals if work.own_code else torch.default_generator.manual_seed)(value)
        devices.seed(self.step.task.device, value)
