"""The engine that takes one step after another from Python."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainkit import devices
from trainkit.data.batches import Batch
from trainkit.data.seeds import derive, seed_globals
from trainkit.engines.average import Average
from trainkit.engines.step import Part, Step
from trainkit.engines.work import Work


class Stepped(NamedTuple):
    """Still on the device: nothing in an engine waits for it."""

    loss: Tensor
    parts: list[Part]


class Engine:
    def __init__(self, work: Work, optimizer: Optimizer) -> None:
        self.work, self.optimizer = work, optimizer
        self.step = Step(work, optimizer)
        self.take: Callable[[Sequence[Batch]], Tensor] = self.step  # a CUDA graph comes in here
        self.schedule: LRScheduler | None = None  # if it advances with every step
        self.average = Average(work.task.learned, work.ema) if work.ema else None
        self.epoch = self.number = 0  # of the step at hand, from 0
        self.rate = 0.0  # of the last step

    def run(
        self, steps: Iterable[Sequence[Batch]], epoch: int, first: int, pause: Callable[[int], bool]
    ) -> list[Stepped]:
        """Takes `steps`, of which the first has that number, until `pause` says that the next one has to wait."""
        work, done, self.epoch, self.number = self.work, [], epoch, first
        seed, device = seed_globals if work.own_code else torch.default_generator.manual_seed, work.task.device
        for batches in steps:
            seed(value := derive(work.seed, self.number, work.ranks.rank))
            devices.seed(device, value)
            done.append(Stepped(self.take(batches), self.step.parts))
            self.number, self.rate = self.number + 1, self.optimizer.param_groups[0]["lr"]
            if self.average:
                self.average.update(self.number)
            if self.schedule:
                self.schedule.step()
            if pause(self.number):
                break
        return done
