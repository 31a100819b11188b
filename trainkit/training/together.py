"""An ensemble's members, stepping side by side."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from trainkit.data.batches import Batch, Chunk
from trainkit.engines.eager import Done, Engine, Place
from trainkit.training.task_state import Each, TaskState

STRIDE = 0.1  # seconds: for as long as members go on by themselves, which is also how long a stop may have to wait


class Together(Engine):
    """Its steps are those of the first member, whose epochs are the longest. Each other one sits out their ends.

    So every member trains just as it would alone, on its own rows and with its own schedule.
    """

    def __init__(self, members: Sequence[TaskState], each: Each) -> None:
        lead = members[0].engine
        super().__init__(replace(lead.work, ema=None), lead.optimizer)
        self.members, self.each, self.stride = members, each, 1
        self.steps_per_chunk = 1 if lead.work.step_by_step else len(lead.work.batches.steps)
        self.feeds = {member: Feed(member) for member in members}

    def chunks(self, epoch: int, position: int) -> Iterator[Chunk]:
        return self.chunks_without_rows(position)

    def run(self, steps: Iterator[Sequence[Batch]], most: int, at: Place, pause: Callable[[], bool]) -> Done:
        count, began = min(most, self.stride), time.perf_counter()
        self.members[0].engine.every = self.every
        lead, *others = self.each(functools.partial(self._advance, at.position + count))
        self.stride = max(min(int(STRIDE * count / (time.perf_counter() - began)), 8 * self.stride), 1)
        total, members = lead.losses.clone(), torch.ones(count)
        for done in others:
            total[: len(done.losses)] += done.losses
            members[: len(done.losses)] += 1
        return lead._replace(losses=total / members)

    def _advance(self, position: int, member: TaskState) -> Done:
        progress, batches, feed = member.progress, member.engine.work.batches, self.feeds[member]
        position, losses, parts, points = min(position, len(batches.steps)), list[float](), [], []
        while progress.position < position:
            done = feed.run(position - progress.position)
            points += [point._replace(after=point.after + len(losses)) for point in done.points]
            parts += done.parts
            losses += (taken := done.losses.tolist())
            progress.add(taken, [1] * len(taken))
        progress.window = []
        return Done(torch.tensor(losses, dtype=torch.float64), parts, points)


class Feed:
    """Takes one member through its own chunks."""

    def __init__(self, member: TaskState) -> None:
        self.member, self.epoch, self.left = member, -1, 0

    def run(self, most: int) -> Done:
        engine, progress = self.member.engine, self.member.progress
        if self.epoch != progress.epoch:
            self.epoch, self.chunks, self.left = progress.epoch, engine.chunks(progress.epoch, progress.position), 0
        if not self.left:
            chunk = next(self.chunks)
            self.steps, self.left = iter(chunk.steps), chunk.size
        done = engine.run(self.steps, min(most, self.left), progress.place, lambda: False)
        self.left -= len(done.losses)
        return done
