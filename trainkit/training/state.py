"""All that changes as a run trains, and its form in a checkpoint."""

import math
from dataclasses import asdict
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.data.nested import mapped
from trainkit.engines.average import STATISTICS
from trainkit.errors import RunFailed
from trainkit.training.board import Board
from trainkit.training.progress import Clock, Progress, is_validation
from trainkit.training.recipe import Recipe


class State:
    """What trainkit's module and a user's own share. A subclass trains and tests."""

    def __init__(self, recipe: Recipe, checkpoint: dict[str, Any] | None = None) -> None:
        self.recipe, self.checkpoint = recipe, checkpoint
        self.progress = Progress(**checkpoint["progress"]) if checkpoint else Progress(recipe.epochs, recipe.most_steps)
        self.clock = Clock(progress := self.progress)
        # In memory, so that a new best costs no write.
        self.best: dict[str, Any] | None = checkpoint["best"] if checkpoint else None
        self.best_of_loss: dict[str, Any] = {}
        self.best_is_saved = False
        self.extended = progress.epochs != recipe.epochs or progress.most_steps not in (None, recipe.most_steps)
        if self.extended:
            progress.epochs, progress.patience_from = recipe.epochs, progress.epoch
            progress.done = progress.pruned = False
        progress.most_steps = recipe.most_steps

    @property
    def next_point(self) -> int:
        """The first step at which this process may log."""
        return self.progress.step + bool(self.progress.step)

    def fit(self, around: Any, folder: Path) -> None:
        """Trains from where it stands to the end, or raises Interrupted after saving."""
        raise NotImplementedError

    def test(self, board: Board | None, folder: Path) -> dict[str, float]:
        """Of the model as it stands. All ranks take part."""
        raise NotImplementedError

    def figures(self) -> dict[str, Any]:
        return {}

    def example(self) -> Any:
        """Inputs with which to draw the model's graph, if that can be done."""

    def shown(self) -> nn.Module:
        """The model whose graph and weights TensorBoard gets."""
        return self.recipe.model

    def weights(self) -> dict[str, Any]:
        """Those that are being scored."""
        return self.recipe.model.state_dict()

    def load_best(self) -> None:
        assert self.best is not None
        self.recipe.task.load({"state_dict": self.best, "loss": self.best_of_loss, "metrics": self.progress.best})

    def consider(self, scores: dict[str, float]) -> None:
        """Keeps the present weights if `scores` are the best so far."""
        progress, monitor = self.progress, self.recipe.monitor
        progress.latest |= scores
        for name, value in scores.items():
            if not math.isfinite(value):
                if "loss" in name:
                    raise progress.diverged(f"{name} became {value}")
                del progress.latest[name]  # JSON cannot hold it, and it is never the best
        if monitor.name in scores and monitor.name in progress.latest:
            progress.scored_step = progress.step
            if monitor.name not in progress.best or monitor.key(scores) < monitor.key(progress.best):
                self.keep_best()

    def keep_best(self) -> None:
        progress = self.progress
        progress.best_epoch = progress.epoch + (progress.position > 0)
        # While validating, the training scores are still the last epoch's.
        every = not is_validation(self.recipe.monitor.name)
        progress.best = {name: value for name, value in progress.latest.items() if every or is_validation(name)}
        self.best, self.best_is_saved = cloned(self.weights()), False

    def best_checkpoint(self) -> dict[str, Any] | None:
        if self.best is None:
            return None
        return {"state_dict": self.finite(self.best), "epoch": self.progress.best_epoch, "metrics": self.progress.best}

    def last_checkpoint(self) -> dict[str, Any]:
        """Holds the best weights too, so that a kill between writing the two files leaves nothing out of step."""
        return {
            "state_dict": self.finite(self.recipe.model.state_dict()),
            "epoch": self.progress.epoch,
            "global_step": self.progress.step,
            "best": plain(self.best),
            "progress": asdict(self.progress),
            # A callback may have changed these, once and for all.
            "frozen": [name for name, p in self.recipe.model.named_parameters() if not p.requires_grad],
            "eval": [name for name, module in self.recipe.model.named_modules() if not module.training],
        }

    def restore_modes(self, checkpoint: dict[str, Any]) -> None:
        if "frozen" in checkpoint:
            for name, parameter in self.recipe.model.named_parameters():
                parameter.requires_grad_(name not in checkpoint["frozen"])
            for name, module in self.recipe.model.named_modules():
                module.training = name not in checkpoint["eval"]

    def finite(self, weights: dict[str, Any]) -> dict[str, Any]:
        trained = {name for name, _ in self.recipe.model.named_parameters()}
        for name, value in weights.items():
            if (name in trained or name.endswith(STATISTICS)) and not value.isfinite().all():
                raise self.progress.diverged(f"the weights of {name} stopped being finite")
        return plain(weights)


def cloned(values: dict[str, Any]) -> dict[str, Any]:
    return mapped(values, Tensor.clone)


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
    if value is None or type(value) in (bool, int, float, str, bytes, torch.dtype, torch.device):
        return value
    raise RunFailed(
        f"a checkpoint cannot hold a {type(value).__name__}. A state_dict must be tensors and plain values."
    )
