"""Saving, stopping and pruning. One copy serves trainkit's module and a user's own."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint

from trainkit.errors import Interrupted
from trainkit.processes import Stop
from trainkit.training.reporter import Reporter
from trainkit.training.state import State


class Saver(pl.Callback):
    """Saves before a step and nowhere else: then all that follows from the earlier steps has been done."""

    def __init__(self, state: State, save: Callable[[State], None], stop: Stop) -> None:
        self.state, self.save, self.stop = state, save, stop
        self.next_at = 0.0
        # It is the first of the callbacks, and lends that place out.
        self.between_steps: Callable[[int], bool] = lambda batch: True
        self.at_end: Callable[[], None] = lambda: None

    def on_train_start(self, *_: Any) -> None:
        self.next_at = time.monotonic() + self.state.recipe.save_every

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        if self.between_steps(index):
            self.before_step()

    def on_train_end(self, *_: Any) -> None:
        self.at_end()

    def is_due(self) -> bool:
        return bool(self.stop.signal) or time.monotonic() >= self.next_at

    def before_step(self) -> None:
        due, signal = self.state.recipe.ranks.largest(self.is_due(), self.stop.signal)
        if due or signal:
            self.state.clock.lap()
            self.save(self.state)
            self.on_train_start()
        if signal:
            raise Interrupted(signal)


class Judge(Checkpoint):
    """Ends each epoch, and the run once patience or a sweep says so. As a Checkpoint, it is called after the module."""

    def __init__(self, state: State, reporter: Reporter, prune: Callable[[int, int, float], bool]) -> None:
        self.state, self.reporter, self.prune = state, reporter, prune

    def on_train_epoch_start(self, *_: Any) -> None:
        self.state.clock.start()

    def on_validation_start(self, *_: Any) -> None:
        self.state.clock.lap()

    def on_validation_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if not trainer.sanity_checking:
            if not trainer.is_last_batch:
                self.reporter.within_epoch(self.state.progress)
            self.state.clock.start()

    def on_train_epoch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        progress, recipe = self.state.progress, self.state.recipe
        if not progress.position:
            return
        self.state.clock.lap()
        progress.next_epoch()
        self.reporter.epoch(progress, self.state.shown())
        waited = progress.epoch - max(progress.best_epoch, progress.patience_from)
        if progress.epoch < recipe.epochs and recipe.monitor.name in progress.best:
            progress.pruned = self.prune(progress.epoch, recipe.epochs, progress.best[recipe.monitor.name])
            if progress.pruned or (recipe.patience is not None and waited >= recipe.patience):
                trainer.should_stop = True


@dataclass
class Around:
    """How the job around the training takes part in it."""

    saver: Saver
    judge: Judge
    reporter: Reporter
