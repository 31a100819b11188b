"""All that a run is made of, as plain typed values: config stops above this."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainkit.data.augment import Augment
from trainkit.data.batches import Batches, Scoring
from trainkit.data.dataset import Data, Split
from trainkit.devices import Ranks, room_for_data
from trainkit.engines.work import Work
from trainkit.tasks import Task
from trainkit.training.monitor import Monitor

# Trainer options that mean what they say only if each of Lightning's batches is one step.
COUNT_BATCHES = {"limit_train_batches", "max_steps", "min_steps", "val_check_interval", "fast_dev_run", "max_time"}
COUNT_BATCHES |= {"profiler"}
CHUNK_VALUES = 1 << 19  # input values fetched together: enough to hide Lightning's hooks, few enough to stay in cache
MOST_STEPS_IN_CHUNK = 256
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What every run has. A field that a config key names is that key's value."""

    data: Data
    task: Task
    monitor: Monitor
    epochs: int
    seed: int
    accumulate: int
    clip_norm: float | None
    clip_value: float | None
    patience: int | None
    fast: bool
    compile: bool
    save_every: float
    log_every: int | None
    report_every: int | None
    augment: Augment
    callbacks: list[Callback]
    trainer: dict[str, Any]
    processes: int  # that train the run. The one that only starts them is not among its `ranks`.
    ranks: Ranks
    cores: int = 1  # that this process may use
    speed: dict[str, Any] = field(default_factory=dict)  # the speed-ups that were chosen
    notes: tuple[str, ...] = ()  # more lines for the header

    @property
    def model(self) -> nn.Module:
        return self.task.model

    @property
    def device(self) -> torch.device:
        return self.task.device

    @property
    def batch_size(self) -> int:
        return self.task.terms.batch_size

    @property
    def most_steps(self) -> int | None:
        return steps if (steps := self.trainer.get("max_steps", -1)) > 0 else None

    @cached_property
    def splits(self) -> dict[str, Split]:
        """The data's; or with `overfit_batches`, those rows alone, the same ones in every epoch."""
        if not (wanted := self.trainer.get("overfit_batches")) or not self.data.splits:
            return self.data.splits
        train = self.data.splits["train"]
        rows = max(round(wanted * len(train)), 1) if wanted < 1 else int(wanted) * self.batch_size
        chosen = np.random.default_rng(self.seed).permutation(len(train))[:rows]
        return {"train": replace(train, rows=train.rows[torch.from_numpy(chosen).to(train.rows.device)])}

    @property
    def step_by_step(self) -> bool:
        """Whether Lightning has to see every step."""
        return True

    @property
    def reuses_batches(self) -> bool:
        """Not where a batch might be changed in place."""
        in_place = any(getattr(module, "inplace", False) for module in self.model.modules())
        return self.fast and not (self.task.terms.own_code or self.callbacks or in_place)

    def on_device(self) -> "Recipe":
        """With as much of the data there as has room."""
        return replace(self, data=self.data.to(self.device, room_for_data(self.device)))

    def batches(self) -> Batches:
        values = self.batch_size * self.accumulate * max(self.data.description.sizes()["in_features"], 1)
        return Batches(
            self.splits["train"],
            self.task.prepare,
            self.batch_size,
            self.seed,
            self.accumulate,
            self.augment,
            fewest=2 if any(isinstance(module, BATCH_NORMS) for module in self.model.modules()) else 1,
            summed=self.task.summed,
            steps_per_chunk=1 if self.step_by_step else min(max(CHUNK_VALUES // values, 1), MOST_STEPS_IN_CHUNK),
            reusable=self.reuses_batches,
            rank=self.ranks.rank,
            world=self.ranks.world,
        )


@dataclass(frozen=True, kw_only=True)
class TaskRecipe(Recipe):
    """trainkit's own module trains the task."""

    make_optimizer: Callable[..., Optimizer]  # (parameters, **options)
    groups: Callable[[], Any]  # the parameters, in their groups
    make_schedule: Callable[..., LRScheduler]  # (optimizer, total_steps, steps_per_epoch)
    schedule_by_step: bool
    ema: float | None

    @property
    def step_by_step(self) -> bool:
        return not self.fast or bool(self.callbacks) or self.ranks.world > 1 or bool(COUNT_BATCHES & set(self.trainer))

    def scoring(self, split: str) -> Scoring:
        scoring = self.task.scoring(self.splits[split], self.ranks)
        rows = self.batch_size if "limit_val_batches" in self.trainer else scoring.batch_size
        return replace(scoring, batch_size=rows, reusable=self.reuses_batches)

    def work(self) -> Work:
        same = "epochs seed accumulate clip_norm clip_value ema fast compile cores step_by_step processes ranks speed"
        return Work(
            self.task,
            self.make_optimizer,
            self.batches(),
            validates="val" in self.splits,
            callbacks=bool(self.callbacks),
            sees_loss=any(is_overridden("on_before_backward", callback) for callback in self.callbacks),
            undisturbed=not (self.step_by_step or self.trainer) and type(self.splits["train"]) is Split,
            **{name: getattr(self, name) for name in same.split()},
        )


@dataclass(frozen=True, kw_only=True)
class FoldRecipe(Recipe):
    """The model is an ensemble, and the data has all that its members train on. The first has the most steps."""

    members: list[TaskRecipe]

    @property
    def step_by_step(self) -> bool:
        return self.members[0].step_by_step

    def on_device(self) -> Recipe:
        data = super().on_device().data
        own = (replace(each.data, splits=data.splits_of(number)) for number, each in enumerate(self.members))
        return replace(self, data=data, members=[replace(each, data=its) for each, its in zip(self.members, own)])


@dataclass(frozen=True, kw_only=True)
class ModuleRecipe(Recipe):
    """The model is the user's own LightningModule. The task only prepares batches, where the data is trainkit's."""

    generators: dict[str, Any]  # as building the module left them
    initial: dict[str, Any] | None = None  # the weights that init= gave

    @property
    def module(self) -> LightningModule:
        assert isinstance(self.model, LightningModule)
        return self.model
