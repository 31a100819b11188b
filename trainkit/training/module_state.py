"""The state of a run of the user's own LightningModule. Lightning runs its steps, optimizers and `self.log`.

Its random numbers are one stream from the seed, as under stock Lightning. So a checkpoint holds the generators.
"""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging

from trainkit.training import fit, generators
from trainkit.training.board import Board
from trainkit.training.callbacks import Around
from trainkit.training.follower import Follower
from trainkit.training.module_trials import Muted, dump, loaders, score
from trainkit.training.recipe import ModuleRecipe
from trainkit.training.state import State, cloned, plain

# Of Lightning's checkpoint. All else, such as the module's arguments and what its own hook adds, goes with the weights.
FOR_RESUMING = ("state_dict", "epoch", "global_step", "callbacks", "optimizer_states", "lr_schedulers")


class ModuleState(State):
    recipe: ModuleRecipe

    def __init__(self, recipe: ModuleRecipe, checkpoint: dict[str, Any] | None = None) -> None:
        super().__init__(recipe, checkpoint)
        self.trainer: pl.Trainer | None = None
        self.with_best: dict[str, Any] = (checkpoint or {}).get("with_best", {})
        self.follower: Follower | None = None
        self.final: dict[str, Any] | None = None

    def fit(self, around: Around, folder: Path) -> None:
        recipe, progress, checkpoint = self.recipe, self.progress, self.checkpoint or {}
        saved = checkpoint if "optimizer_states" in checkpoint else {}  # else it has the weights of init= alone
        self.follower = Follower(
            self, around.reporter, saved, None if saved else checkpoint.get("state_dict", recipe.initial)
        )
        trainer = self.trainer = fit.make_trainer(recipe, [self.follower], around, folder)
        around.saver.between_steps, around.saver.at_end = self.follower.between_steps, self._before_averaging
        trainer._checkpoint_connector._loaded_checkpoint = self.follower.to_load()
        generators.restore(recipe.generators, recipe.device)
        module: Any = torch.compile(recipe.module) if recipe.compile else recipe.module
        fit.run(trainer, self, saved.get("global_step", 0), module, **loaders(recipe, "train", "val"))
        self.follower.at_epoch_start = generators.states(recipe.device)
        if self._has(StochasticWeightAveraging):  # its average exists only now, and it may have added an epoch
            progress.epoch = min(progress.epoch, progress.epochs)
            progress.latest |= score(recipe, dump(trainer), "val", None, folder)
        if self.best is None or not recipe.monitor.name or self._has(StochasticWeightAveraging):
            self.keep_best()

    def _has(self, kind: type) -> bool:
        return any(isinstance(callback, kind) for callback in vars(self.trainer)["callbacks"])

    def _before_averaging(self) -> None:
        """That callback ends by overwriting the weights from which a longer run would go on."""
        if self.trainer and self._has(WeightAveraging):
            self.final = cloned(dump(self.trainer))

    def test(self, board: Board | None, folder: Path) -> dict[str, float]:
        return score(self.recipe, self.best_checkpoint() or {}, "test", board and Muted(board), folder)

    def load_best(self) -> None:
        """Lightning does that for a test."""

    def weights(self) -> dict[str, Any]:
        """A callback that averages weights puts those into Lightning's checkpoint."""
        assert self.trainer
        found = dump(self.trainer)
        left_out = (*FOR_RESUMING, "current_model_state", "averaging_state")
        self.with_best = cloned(plain({key: value for key, value in found.items() if key not in left_out}))
        return found["state_dict"]

    @property
    def next_point(self) -> int:
        return self.progress.step  # Lightning numbers a step by those before it

    def best_checkpoint(self) -> dict[str, Any] | None:
        best = super().best_checkpoint()
        return best and self.with_best | best

    def last_checkpoint(self) -> dict[str, Any]:
        ours = super().last_checkpoint() | {"with_best": self.with_best}
        if not self.trainer or not self.follower:
            return self.checkpoint | {"progress": ours["progress"]} if self.checkpoint else ours
        now = None if self.progress.done else generators.states(self.recipe.device)
        where = {"epoch": self.progress.epoch, "generators": {"start": self.follower.at_epoch_start, "now": now}}
        where["batches"] = self.trainer.fit_loop.epoch_loop.batch_progress.total.completed
        return ours | plain(self.final or dump(self.trainer)) | where
