"""All that changes as a run trains, and its form in a checkpoint."""

from dataclasses import asdict
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainkit.errors import RunFailed
from trainkit.training.progress import Progress
from trainkit.training.setup import Setup
from trainkit.training.step import Step

# How an optimizer computes depends on the device, so a resume keeps its own choice of these.
IMPLEMENTATION = ("fused", "foreach", "capturable")


class State:
    def __init__(self, setup: Setup, checkpoint: dict[str, Any] | None = None) -> None:
        self.setup, self.checkpoint = setup, checkpoint
        self.optimizer = setup.make_optimizer(setup.model.parameters(), **setup.speed.get("optimizer", {}))
        self.step = Step(setup.predictor, self.optimizer, setup.clip_norm, setup.clip_value, setup.ranks)
        self.schedule: LRScheduler | None = None
        self.progress = Progress(setup.epochs)
        self.best: dict[str, Any] | None = None  # in memory, so that a new best costs no write
        self.best_is_saved = False
        self.extended = False
        if checkpoint:
            setup.model.load_state_dict(checkpoint["state_dict"])
            self.best = checkpoint["best"]
            progress = self.progress = Progress(**checkpoint["progress"])
            self.extended = progress.epochs != setup.epochs
            if self.extended:
                progress.epochs, progress.patience_from = setup.epochs, progress.epoch
                progress.done = progress.pruned = False

    def lay_out(self, total_steps: int, steps_per_epoch: int) -> None:
        """Lays the schedule out over the run, and brings it and the optimizer to where the run stands."""
        self.schedule = self.setup.make_schedule(self.optimizer, total_steps, steps_per_epoch)
        checkpoint, self.checkpoint = self.checkpoint, None
        if not checkpoint or not self.progress.step:
            return
        if "frozen" in checkpoint:
            for name, parameter in self.setup.model.named_parameters():
                parameter.requires_grad_(name not in checkpoint["frozen"])
            for name, module in self.setup.model.named_modules():
                module.training = name not in checkpoint["eval"]
        plateau = isinstance(self.schedule, ReduceLROnPlateau)
        if plateau:
            self.schedule.load_state_dict(checkpoint["schedule"])
        else:
            # Replaying works for any scheduler, and for a new total as well as for the old one.
            for _ in range(self.progress.step if self.setup.schedule_by_step else self.progress.epoch):
                self.schedule.step()
        groups = self.optimizer.state_dict()["param_groups"]
        if plateau or not self.extended:
            for group, saved in zip(groups, checkpoint["optimizer"]["param_groups"]):
                group |= {key: value for key, value in saved.items() if key not in IMPLEMENTATION}
        self.optimizer.load_state_dict({"state": checkpoint["optimizer"]["state"], "param_groups": groups})
        if self.step.scaler and checkpoint["scaler"]:
            self.step.scaler.load_state_dict(checkpoint["scaler"])
        for callback in self.setup.callbacks:
            if saved := checkpoint["callbacks"].get(callback.state_key):
                callback.load_state_dict(saved)

    def advance_schedule(self, epoch_ended: bool) -> None:
        assert self.schedule
        if isinstance(self.schedule, ReduceLROnPlateau):
            if epoch_ended and self.progress.scored_step == self.progress.step:
                self.schedule.step(self.progress.latest[self.setup.monitor])
        elif epoch_ended != self.setup.schedule_by_step:
            self.schedule.step()

    def keep_best(self) -> None:
        progress = self.progress
        progress.best_epoch = progress.epoch + (progress.position > 0)
        # While validating, train/loss is still the last epoch's.
        by_train = self.setup.monitor.startswith("train/")
        progress.best = {key: value for key, value in progress.latest.items() if by_train or key.startswith("val/")}
        self.best_is_saved = False
        weights = self.setup.model.state_dict()
        self.best = {key: value.clone() if isinstance(value, Tensor) else value for key, value in weights.items()}

    def best_checkpoint(self) -> dict[str, Any] | None:
        if self.best is None:
            return None
        return {"state_dict": self._finite(self.best), "epoch": self.progress.best_epoch, "metrics": self.progress.best}

    def last_checkpoint(self) -> dict[str, Any]:
        """Holds the best weights too, so that a kill between writing the two files leaves nothing out of step."""
        plateau = self.schedule if isinstance(self.schedule, ReduceLROnPlateau) else None
        return {
            "state_dict": self._finite(self.setup.model.state_dict()),
            "epoch": self.progress.epoch,
            "global_step": self.progress.step,
            "best": plain(self.best),
            "progress": asdict(self.progress),
            "optimizer": plain(self.optimizer.state_dict()),
            "schedule": plain(plateau and plateau.state_dict()),
            # A callback may have changed these, once and for all.
            "frozen": [name for name, p in self.setup.model.named_parameters() if not p.requires_grad],
            "eval": [name for name, module in self.setup.model.named_modules() if not module.training],
            "scaler": self.step.scaler and self.step.scaler.state_dict(),
            "callbacks": {callback.state_key: plain(callback.state_dict()) for callback in self.setup.callbacks},
        }

    def _finite(self, weights: dict[str, Any]) -> dict[str, Any]:
        # Other buffers may hold infinity on purpose, as attention masks do.
        trained = {name for name, _ in self.setup.model.named_parameters()}
        for name, value in weights.items():
            if (name in trained or name.endswith(("running_mean", "running_var"))) and not value.isfinite().all():
                raise self.progress.diverged(f"the weights of {name} stopped being finite")
        return plain(weights)


def plain(value: Any) -> Any:
    """Only what loads with weights_only=True, on the CPU. Anything else would save well and then never open."""
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return next(kind for kind in (list, tuple, set) if isinstance(value, kind))(map(plain, value))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if isinstance(value, PurePath):
        return str(value)
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    raise RunFailed(
        f"a checkpoint cannot hold a {type(value).__name__}. A state_dict must be tensors and plain values."
    )
