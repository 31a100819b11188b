"""The compiled engine. It works on the plain model's and optimizer's own state, so any step may be an eager one."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from trainkit.data.batches import Batch, Chunk
from trainkit.engines.eager import Done, Engine, Place, Point
from trainkit.engines.fast.compiled.pace import Pace
from trainkit.engines.fast.compiled.proved import ProvedSteps
from trainkit.engines.fast.compiled.stepper import MOST_STEPS
from trainkit.engines.fast.native.optimizers import SGD
from trainkit.engines.fast.operations import Unproved
from trainkit.engines.fast.paths import epochs_run_no_own_code
from trainkit.engines.work import Work

SEEDING = threading.Lock()  # an eager step seeds the generators that all threads share


class Compiled(Engine):
    def __init__(self, work: Work, optimizer: Optimizer, proved: ProvedSteps, note: Callable[[str], None]) -> None:
        super().__init__(work, optimizer)
        self.proved, self.stepper, self.note = proved, proved.stepper, note
        self.first_step: int = work.speed["compiled_from_step"]
        batches = work.batches
        self.steps_per_chunk = 1 if work.step_by_step else len(batches.steps)
        self.edges = np.array([0, *itertools.accumulate(batches.step_rows)], np.int64)
        self.pace = Pace(self.stepper.threads)
        self.joined_in: int | None = None  # an epoch
        self.calm = self.told = False
        self.is_self_contained = not work.own_code
        self.usual = self.last = False  # whether the proof holds on an epoch's usual steps, and on its last
        self.norms = self.stepper.norms.numpy()
        self.eager: tuple[tuple[int, int], Iterator[Sequence[Batch]]] | None = None  # where it stands

    def chunks(self, epoch: int, position: int) -> Iterator[Chunk]:
        return self.chunks_without_rows(position)

    def run(self, steps: Iterator[Sequence[Batch]], most: int, at: Place, pause: Callable[[], bool]) -> Done:
        """One native call, which is short enough to need no `pause`."""
        stepper, pace, count = self.stepper, self.pace, min(most, self._native_steps(at))
        if not count:
            return self._run_eagerly(at, pause)
        count = int(min(count, pace.most_steps(), stepper.feed.most_steps(), MOST_STEPS))
        stepper.feed.turn_to(stepper.program, at.epoch, self.edges, spare_core=pace.best < self.work.cores)
        settings, began = self._settings(count), time.perf_counter()
        cut_short, count = len(settings) < count, len(settings)
        self.epoch, self.number = at.epoch, at.step + count
        stepper.run(at.position, at.step, settings, pace.threads, self.every)
        rows = self.work.batches.step_rows
        pace.note(count - 1 + rows[at.position + count - 1] / rows[0], time.perf_counter() - began)
        if self.work.own_code:
            self.seed(self.number - 1)
            stepper.show_gradients(count - 1)
        if self.schedule and not cut_short:
            self.schedule.step()
        places = range(self.every - 1 - at.step % self.every, count, self.every)
        return Done(stepper.losses[:count], [], [Point(n + 1, settings[n, 0, 0], self.norms[n]) for n in places])

    def _native_steps(self, at: Place) -> int:
        """How many it can take from here. It looks again whenever the user's code may have run."""
        if at.step < self.first_step:
            return 0
        own, last = self.work.own_code, len(self.work.batches.steps) - 1
        disturbed = own and not (self.calm and self.joined_in == at.epoch)
        if self.joined_in is None or disturbed or not self._has_its_rule():
            self.calm = not own or epochs_run_no_own_code(self)
            try:
                self.usual, self.last = self.proved.holds()
                self.stepper.join(self.optimizer, self.average, at.step)
                self.joined_in = at.epoch
            except Unproved as reason:
                if not self.told:
                    self.note(f"step {at.step}, and any later one like it, is not compiled, because {reason}")
                self.told = True
                return 0
        end = 0 if at.position < last and not self.usual else last + self.last
        return max(min(end - at.position, end if self.calm else 1), 0)

    def _run_eagerly(self, at: Place, pause: Callable[[], bool]) -> Done:
        if self.eager is None or self.eager[0] != at[:2]:
            chunks = self.work.batches.epoch(at.epoch, at.position)
            self.eager = at[:2], (step for chunk in chunks for step in chunk.steps)
        self.eager, self.joined_in = ((at.epoch, at.position + 1), self.eager[1]), None
        with SEEDING:
            return super().run(self.eager[1], 1, at, pause)

    def _has_its_rule(self) -> bool:
        """A schedule that takes SGD's momentum to 0, or from it, makes it another optimizer."""
        rule = self.stepper.plan.rule
        return type(rule) is not SGD or all(rule.of(group) == rule for group in self.optimizer.param_groups)

    def _settings(self, count: int) -> np.ndarray:
        """Of the optimizer, for each step. The schedule is left at the last; or, if there are fewer, just after it."""
        rule, groups, schedule = self.stepper.plan.rule, self.optimizer.param_groups, self.schedule
        table = np.empty((count, len(groups), self.stepper.plan.settings))
        table[:] = [rule.settings(group) for group in groups]
        if type(schedule) is LambdaLR:  # its `step` takes longer than a small model's
            later = range(schedule.last_epoch + 1, schedule.last_epoch + count)
            for place, (base, factor) in enumerate(zip(schedule.base_lrs, schedule.lr_lambdas)):
                table[1:, place, 0] = [base * factor(step) for step in later]
            schedule.last_epoch += count - 1
        elif schedule:
            for step in range(1, count):
                schedule.step()
                if not self._has_its_rule():
                    return table[:step]
                table[step] = [rule.settings(group) for group in groups]
        return table
