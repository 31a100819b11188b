"""The state of a run of the user's own LightningModule. Lightning runs its steps, optimizers and `self.log`.

Its random numbers are one stream from the seed, as under stock Lightning. So a checkpoint holds the generators.
"""

import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.loggers.logger import DummyLogger, Logger
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainkit.data.batches import Scoring
from trainkit.data.nested import leaves
from trainkit.devices import Ranks
from trainkit.errors import RunFailed
from trainkit.training import fit, generators
from trainkit.training.board import Board
from trainkit.training.callbacks import Around
from trainkit.training.progress import is_validation
from trainkit.training.recipe import ModuleRecipe
from trainkit.training.state import State, plain

ABOUT = ("pytorch-lightning_version", "hparams_name", "hyper_parameters")  # what load_from_checkpoint needs
CHECK_EVERY = 50  # steps between looks at the loss, each of which waits for the device


class ModuleState(State):
    recipe: ModuleRecipe

    def __init__(self, recipe: ModuleRecipe, checkpoint: dict[str, Any] | None = None) -> None:
        super().__init__(recipe, checkpoint)
        self.trainer: pl.Trainer | None = None
        self.about = {key: value for key, value in (checkpoint or {}).items() if key in ABOUT}
        self.at_epoch_start: dict[str, Any] | None = None
        if checkpoint and "optimizer_states" not in checkpoint:  # it holds the weights of init= alone
            recipe.model.load_state_dict(checkpoint["state_dict"])

    def fit(self, around: Around, folder: Path) -> None:
        recipe, saved = self.recipe, self.checkpoint if "optimizer_states" in (self.checkpoint or {}) else None
        follower = Follower(self, around, saved)
        trainer = self.trainer = fit.make_trainer(recipe, [follower], around, folder)
        around.saver.between_steps = follower.between_steps
        trainer._checkpoint_connector._loaded_checkpoint = dict(saved or {})
        generators.restore(recipe.generators, recipe.device)
        module: Any = torch.compile(recipe.module) if recipe.compile else recipe.module
        fit.run(trainer, self, saved["global_step"] if saved else 0, module, **loaders(recipe, "train", "val"))
        self.at_epoch_start = generators.states(recipe.device)
        if self.best is None or not recipe.monitor.name:
            self.keep_best()

    def test(self, board: Board | None, folder: Path) -> dict[str, float]:
        # A DataModule that splits at random in `setup` must find the rows that it found for training.
        generators.restore(self.recipe.generators, self.recipe.device)
        return score(self.recipe, "test", board and Muted(board), folder)

    def weights(self) -> dict[str, Any]:
        """A callback that averages weights puts those into Lightning's checkpoint."""
        return self._dump()["state_dict"]

    @property
    def next_point(self) -> int:
        return self.progress.step  # Lightning numbers a step by those before it

    def best_checkpoint(self) -> dict[str, Any] | None:
        best = super().best_checkpoint()
        return best and self.about | best

    def last_checkpoint(self) -> dict[str, Any]:
        ours = super().last_checkpoint()
        if not self.trainer:
            return self.checkpoint | {"progress": ours["progress"]} if self.checkpoint else ours
        random = {
            "start": self.at_epoch_start,
            "now": None if self.progress.done else generators.states(self.recipe.device),
        }
        batches = self.trainer.fit_loop.epoch_loop.batch_progress.total.completed
        return ours | plain(self._dump()) | {"epoch": self.progress.epoch, "generators": random, "batches": batches}

    def _dump(self) -> dict[str, Any]:
        assert self.trainer
        found = dump(self.trainer)
        self.about = {key: found[key] for key in ABOUT if key in found}
        return found


def dump(trainer: pl.Trainer) -> dict[str, Any]:
    """Lightning's checkpoint, without its loops, whose restarts are inexact, and arguments that are not plain."""
    found = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    del found["loops"]
    for key in [key for key in found if key.endswith("hyper_parameters")]:
        arguments, found[key] = found[key], {}
        for name, value in arguments.items():
            with suppress(RunFailed):
                found[key][name] = plain(value)
    return found


class Follower(Checkpoint):
    """Keeps the run's progress in step with Lightning. As a Checkpoint, it is called after the module."""

    def __init__(self, state: ModuleState, around: Around, saved: dict[str, Any] | None) -> None:
        self.state, self.progress, self.reporter, self.saved = state, state.progress, around.reporter, saved
        self.now: dict[str, Any] | None = None  # generators that wait for the first batch

    def on_train_start(self, trainer: pl.Trainer, module: Any) -> None:
        loop, batches = trainer.fit_loop.epoch_loop, trainer.num_training_batches
        total = (
            math.ceil(batches / trainer.accumulate_grad_batches) * self.progress.epochs if batches < math.inf else None
        )
        self.reporter.begin(self.progress, total)
        if self.saved:
            self.state.restore_modes(self.saved)
            done = self.saved["batches"] - self.progress.position
            loop.batch_progress.total.load_state_dict(dict.fromkeys(loop.batch_progress.total.state_dict(), done))
        original = loop.on_run_start

        def begin_epoch(fetcher: Any) -> None:
            """A loader draws its order here. With the same generators it draws the same, and is wound forward."""
            saved, self.saved, device = self.saved, None, self.state.recipe.device
            if saved:
                generators.restore(saved["generators"]["start"], device)
            self.state.at_epoch_start = generators.states(device)
            original(fetcher)
            if saved:
                for _ in range(self.progress.position):
                    next(fetcher)
                loop.batch_progress.increment_by(self.progress.position)
                self.now = saved["generators"]["now"]

        loop.on_run_start = begin_epoch  # type: ignore[method-assign, assignment]

    def between_steps(self, index: int) -> bool:
        """Called before any other hook of a batch. Gradients that are being accumulated cannot be saved."""
        if self.now:
            generators.restore(self.now, self.state.recipe.device)
            self.now = None
        assert self.state.trainer
        return index % self.state.trainer.accumulate_grad_batches == 0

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


def logged(trainer: pl.Trainer) -> dict[str, float]:
    """Without the _step and _epoch twins of a value that is logged at both."""
    found = {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
    twins = {name + end for name in found for end in ("_step", "_epoch")}
    return {name: value for name, value in found.items() if name not in twins and name not in ("epoch", "step")}


def loaders(recipe: ModuleRecipe, *splits: str) -> dict[str, Any]:
    """The arguments that give a Trainer these splits."""
    module, given = recipe.module, recipe.data.loaders
    if given is module:
        return {}
    if isinstance(given, pl.LightningDataModule):
        return {"datamodule": given}
    if given is None:
        given = {name: Prepared(recipe, name) for name in recipe.splits}
    elif not isinstance(given, Mapping):  # it has the hooks, and is no LightningDataModule
        given = {
            name: getattr(given, f"{name}_dataloader")() for name in splits if hasattr(given, f"{name}_dataloader")
        }
    steps = {"train": "training_step", "val": "validation_step", "test": "test_step"}
    wanted = [name for name in splits if name in given and is_overridden(steps[name], module)]
    return {f"{name}_dataloaders" if len(splits) > 1 else "dataloaders": given[name] for name in wanted}


@dataclass
class Prepared:
    """A split of trainkit's data, as a loader."""

    recipe: ModuleRecipe
    split: str

    def __post_init__(self) -> None:
        self.batches = replace(self.recipe.batches(), accumulate=1)
        # Every rank has to see a batch whenever one does, so each scores all rows.
        self.scoring = Scoring(self.recipe.splits[self.split], self.recipe.task.inputs, self.recipe.batch_size)

    def __len__(self) -> int:
        return len(self.batches if self.split == "train" else self.scoring)

    def __iter__(self) -> Iterator[Any]:
        task = self.recipe.task
        if self.split == "train":
            for chunk in self.batches.epoch(self.recipe.module.current_epoch):
                yield next(iter(chunk.steps))[0].items
        else:
            for batch in self.scoring:
                yield batch.x if batch.y is None else (batch.x, task.encode(batch.y).to(task.device))


def score(recipe: ModuleRecipe, split: str, logger: Logger | None, folder: Path) -> dict[str, float]:
    """What the module logs in its test or validation steps. Empty if it has none, or no data for them."""
    module, data = recipe.module, loaders(recipe, split)
    source = data.get("datamodule", module)
    has_data = "dataloaders" in data or is_overridden(f"{split}_dataloader", source)
    if not has_data or not is_overridden("test_step" if split == "test" else "validation_step", module):
        return {}
    recipe = replace(recipe, callbacks=_for_scoring(recipe))
    trainer = fit.make_trainer(recipe, [], folder=folder, logger=logger or DummyLogger(), profiler=None)
    (trainer.test if split == "test" else trainer.validate)(module, verbose=False, **data)
    recipe.model.to(recipe.device)
    return {name: value for name, value in logged(trainer).items() if math.isfinite(value)}


class Muted(DummyLogger):
    """Lets a module draw on the board while it is tested. Its scores go there afterwards, at the run's last step."""

    def __init__(self, board: Board) -> None:
        super().__init__()
        self._experiment = board.experiment  # type: ignore[assignment]


def _for_scoring(recipe: ModuleRecipe) -> list[pl.Callback]:
    return [callback for callback in recipe.callbacks if not isinstance(callback, Checkpoint | ProgressBar)]


@dataclass
class Tried:
    logged: dict[str, float]
    loss: float | None
    steps_per_epoch: float  # as trainer.max_steps counts them


def try_out(recipe: ModuleRecipe) -> Tried:
    """Trains and validates one batch, in a folder that is thrown away. The recipe is of no use afterwards."""
    seen: dict[str, Any] = {}

    class Once(pl.Callback):
        def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, *_: Any) -> None:
            seen["loss"] = (
                float(outputs["loss"].detach()) if isinstance(outputs, Mapping) and "loss" in outputs else None
            )
            trainer.should_stop = True

    once: dict[str, Any] = {
        "limit_val_batches": 1,
        "check_val_every_n_epoch": 1,
        "num_sanity_val_steps": 0,
        "profiler": None,
    }
    once |= {"min_epochs": None, "min_steps": None, "enable_progress_bar": False}
    if recipe.trainer.get("limit_val_batches") == 0:
        del once["limit_val_batches"]
    if isinstance(recipe.trainer.get("val_check_interval"), int):
        once["val_check_interval"] = None
    alone = replace(recipe, ranks=Ranks(), callbacks=_for_scoring(recipe))
    with tempfile.TemporaryDirectory() as scratch:
        board = Board(Path(scratch), 0)
        trainer = fit.make_trainer(alone, [Once()], folder=Path(scratch), logger=board, **once)
        trainer.fit(recipe.module, **loaders(alone, "train", "val"))
        plain(dump(trainer))
        board.file.close()
    steps = trainer.num_training_batches / trainer.accumulate_grad_batches * max(trainer.global_step, 1)
    return Tried(logged(trainer), seen.get("loss"), steps if steps == math.inf else math.ceil(steps))
