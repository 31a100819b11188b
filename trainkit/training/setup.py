"""All that a run is made of, as plain typed values: config stops above this."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from pytorch_lightning import Callback
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from trainkit.data.augment import Augment
from trainkit.data.batches import Batches, Scoring
from trainkit.data.dataset import Data
from trainkit.training.devices import Ranks
from trainkit.training.predictor import Predictor

# Trainer options that mean what they say only if each of Lightning's batches is one step.
COUNT_BATCHES = {"limit_train_batches", "max_steps", "min_steps", "val_check_interval", "fast_dev_run", "max_time"}
CHUNK_VALUES = 1 << 19  # input values fetched together: enough to hide Lightning's hooks, few enough to stay in cache
MOST_STEPS_IN_CHUNK = 256
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass
class Setup:
    data: Data
    predictor: Predictor
    make_optimizer: Callable[..., Optimizer]  # (parameters, **options)
    make_schedule: Callable[..., LRScheduler]  # (optimizer, total_steps, steps_per_epoch)
    schedule_by_step: bool
    epochs: int
    batch_size: int
    monitor: str
    seed: int = 0
    accumulate: int = 1
    clip_norm: float | None = None
    clip_value: float | None = None
    patience: int | None = None
    augment: Augment = field(default_factory=Augment)
    fast: bool = True
    compile: bool = False
    threads: int | None = None
    save_every: float = 30
    log_every: int | None = None
    report_every: int | None = None
    callbacks: list[Callback] = field(default_factory=list)
    trainer: dict[str, Any] = field(default_factory=dict)
    own_code: bool = False  # whether any part is the user's, and so may draw on any random generator
    processes: int = 1  # that train the run. The one that only starts them is not among its `ranks`.
    ranks: Ranks = field(default_factory=Ranks)
    speed: dict[str, Any] = field(default_factory=dict)  # the speed-ups that were chosen
    notes: list[str] = field(default_factory=list)  # more lines for the header

    @property
    def model(self) -> nn.Module:
        return self.predictor.model

    @property
    def device(self) -> torch.device:
        return self.predictor.device

    @property
    def step_by_step(self) -> bool:
        """Whether Lightning has to see every step."""
        return not self.fast or bool(self.callbacks) or self.ranks.world > 1 or bool(COUNT_BATCHES & set(self.trainer))

    @property
    def reuses_batches(self) -> bool:
        """Not where a batch might be changed in place."""
        in_place = any(getattr(module, "inplace", False) for module in self.model.modules())
        return self.fast and not (self.own_code or self.callbacks or in_place)

    def scoring(self, split: str) -> Scoring:
        scoring = self.predictor.scoring(self.data.splits[split], self.ranks.rank, self.ranks.world)
        rows = self.batch_size if "limit_val_batches" in self.trainer else scoring.batch_size
        return replace(scoring, batch_size=rows, reusable=self.reuses_batches)

    def batches(self) -> Batches:
        values = self.batch_size * self.accumulate * self.data.description.sizes()["in_features"]
        split = self.data.splits["train"]
        return Batches(
            split,
            self.predictor.prepare,
            self.batch_size,
            self.seed,
            self.accumulate,
            self.augment,
            fewest=2 if any(isinstance(module, BATCH_NORMS) for module in self.model.modules()) else 1,
            summed=self.predictor.objective.summed,
            steps_per_chunk=1 if self.step_by_step else min(max(CHUNK_VALUES // values, 1), MOST_STEPS_IN_CHUNK),
            reusable=self.reuses_batches,
            rank=self.ranks.rank,
            world=self.ranks.world,
        )
