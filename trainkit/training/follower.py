"""Keeps a run's progress in step with Lightning's loop over a user's own module, and resumes that loop."""

import math
from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import BaseFinetuning, Checkpoint

from trainkit.data.nested import leaves
from trainkit.training import generators
from trainkit.training.module_trials import logged
from trainkit.training.progress import is_validation
from trainkit.training.reporter import Reporter
from trainkit.training.state import State

CHECK_EVERY = 50  # steps between looks at the loss, each of which waits for the device


class Follower(Checkpoint):
    """As a Checkpoint, it is called after the module."""

    def __init__(self, state: State, reporter: Reporter, saved: dict[str, Any], initial: dict[str, Any] | None) -> None:
        self.state, self.progress, self.reporter, self.saved, self.initial = (
            state,
            state.progress,
            reporter,
            saved,
            initial,
        )
        self.at_epoch_start: dict[str, Any] | None = None  # the generators
        self.now: dict[str, Any] | None = None  # generators that wait for the first batch
        self.fresh_groups: list[list[dict[str, Any]]] = []
        schedules = saved.get("lr_schedulers", [])
        # A longer run has its schedules laid out again, unless one follows a score.
        self.lays_out = state.extended and bool(schedules) and not any("num_bad_epochs" in each for each in schedules)

    def to_load(self) -> dict[str, Any]:
        return self.saved | ({"lr_schedulers": []} if self.lays_out else {})

    def on_fit_start(self, trainer: pl.Trainer, module: Any) -> None:
        self.trainer = trainer
        self.fresh_groups = [[dict(group) for group in optimizer.param_groups] for optimizer in trainer.optimizers]
        if self.initial:  # only now, since `setup` may make the layers anew
            module.load_state_dict(self.initial, strict=False)

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        loop, batches = trainer.fit_loop.epoch_loop, trainer.num_training_batches
        total = math.ceil(batches / trainer.accumulate_grad_batches) * self.progress.epochs if batches < math.inf else 0
        self.reporter.begin(self.progress, min(total, self.state.recipe.most_steps or total) or None)
        if total:
            vars(trainer)["log_every_n_steps"] = self.reporter.log_every
        if self.saved:
            self._resume(trainer)
        original = loop.on_run_start

        def begin_epoch(fetcher: Any) -> None:
            """A loader draws its order here. With the same generators it draws the same, and is wound forward."""
            saved, self.saved, device = self.saved, {}, self.state.recipe.device
            if saved:
                generators.restore(saved["generators"]["start"], device)
            self.at_epoch_start = generators.states(device)
            original(fetcher)
            if saved:
                for _ in range(self.progress.position):
                    next(fetcher)
                loop.batch_progress.increment_by(self.progress.position)
                self.now = saved["generators"]["now"]

        loop.on_run_start = begin_epoch  # type: ignore[method-assign, assignment]

    def _resume(self, trainer: pl.Trainer) -> None:
        self.state.restore_modes(self.saved)
        counter = trainer.fit_loop.epoch_loop.batch_progress.total
        counter.load_state_dict(dict.fromkeys(counter.state_dict(), self.saved["batches"] - self.progress.position))
        if self.lays_out:
            for optimizer, groups in zip(trainer.optimizers, self.fresh_groups):
                for group, fresh in zip(optimizer.param_groups, groups):
                    group |= fresh
            for config, saved in zip(trainer.lr_scheduler_configs, self.saved["lr_schedulers"]):
                for _ in range(saved.get("last_epoch", 0)):
                    config.scheduler.step()  # type: ignore[call-arg]
        for callback in vars(trainer)["callbacks"] if self.saved["generators"]["now"] else ():
            if isinstance(callback, BaseFinetuning):  # it has had this epoch's start, and would raise a rate again
                own = vars(callback)
                own["on_train_epoch_start"] = lambda *_, own=own: own.pop("on_train_epoch_start")

    def between_steps(self, index: int) -> bool:
        """Called before any other hook of a batch. Gradients that are being accumulated cannot be saved."""
        if self.now:
            generators.restore(self.now, self.state.recipe.device)
            self.now = None
        return index % self.trainer.accumulate_grad_batches == 0

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        progress = self.progress
        progress.position = index + 1
        progress.step = trainer.fit_loop.epoch_loop._batches_that_stepped + (not trainer.fit_loop._should_accumulate())
        progress.samples += next((len(leaf) for leaf in leaves(batch) if leaf.ndim), 0) * trainer.world_size
        if index % CHECK_EVERY == 0 and isinstance(outputs, Mapping) and "loss" in outputs:
            if not math.isfinite(loss := float(outputs["loss"].detach())):
                raise progress.diverged(f"the loss became {loss}")
            progress.window = [loss]
        self.reporter.tick(progress)

    def on_validation_end(self, trainer: pl.Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            self._consider(trainer, is_validation(self.state.recipe.monitor.name))

    def on_train_epoch_end(self, trainer: pl.Trainer, module: Any) -> None:
        # A score that came after validation, or without one.
        self._consider(trainer, self.progress.scored_step != self.progress.step and self._is_new(trainer))

    def _is_new(self, trainer: pl.Trainer) -> bool:
        name = self.state.recipe.monitor.name
        return not is_validation(name) or logged(trainer).get(name) != self.progress.latest.get(name)

    def _consider(self, trainer: pl.Trainer, monitored: bool) -> None:
        scores, name = self.state.recipe.ranks.from_first(logged(trainer)), self.state.recipe.monitor.name
        self.state.consider({key: value for key, value in scores.items() if monitored or key != name})
