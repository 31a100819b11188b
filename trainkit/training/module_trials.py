"""A user's own module outside its training: given its data, set up, tried on one batch, and scored."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import (
    Checkpoint,
    EarlyStopping,
    ProgressBar,
    StochasticWeightAveraging,
    WeightAveraging,
)
from pytorch_lightning.loggers.logger import DummyLogger, Logger
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainkit.data.batches import Scoring
from trainkit.devices import Ranks
from trainkit.errors import RunFailed
from trainkit.training import fit, generators
from trainkit.training.board import Board
from trainkit.training.recipe import ModuleRecipe
from trainkit.training.state import plain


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


def set_up(recipe: ModuleRecipe) -> None:
    """Has a module make the layers that it makes only under a Trainer."""
    module, data = recipe.module, recipe.data.loaders
    trainer = module.trainer = fit.make_trainer(replace(recipe, callbacks=[]), [])
    trainer.strategy.connect(module)
    generators.restore(recipe.generators, recipe.device)
    if isinstance(data, pl.LightningDataModule):
        vars(trainer)["datamodule"], data.trainer = data, trainer
    for part in [data] * isinstance(data, pl.LightningDataModule) + [module]:
        part.prepare_data()
        part.setup("fit")
    module.configure_model()


def score(
    recipe: ModuleRecipe, checkpoint: dict[str, Any], split: str, logger: Logger | None, folder: Path
) -> dict[str, float]:
    """What the module logs in its test or validation steps. Empty if it has none, or no data for them."""
    module, data = recipe.module, loaders(recipe, split)
    source = data.get("datamodule", module)
    has_data = "dataloaders" in data or is_overridden(f"{split}_dataloader", source)
    if not has_data or not is_overridden("test_step" if split == "test" else "validation_step", module):
        return {}
    recipe = replace(recipe, callbacks=_for_scoring(recipe))
    trainer = fit.make_trainer(recipe, [], folder=folder, logger=logger or DummyLogger(), profiler=None)
    # Lightning loads it after the module's `setup`, which may make the layers anew.
    trainer._checkpoint_connector._loaded_checkpoint = checkpoint | {"callbacks": {}}
    # A DataModule that splits at random in `setup` must find the rows that it found for training.
    generators.restore(recipe.generators, recipe.device)
    (trainer.test if split == "test" else trainer.validate)(module, verbose=False, **data)
    recipe.model.to(recipe.device)
    return {name: value for name, value in logged(trainer).items() if math.isfinite(value)}


class Muted(DummyLogger):
    """Lets a module draw on the board while it is tested. Its scores go there afterwards, at the run's last step."""

    def __init__(self, board: Board) -> None:
        super().__init__()
        self._experiment = board.experiment  # type: ignore[assignment]


def _for_scoring(recipe: ModuleRecipe) -> list[pl.Callback]:
    of_training = Checkpoint, ProgressBar, EarlyStopping, StochasticWeightAveraging, WeightAveraging
    return [callback for callback in recipe.callbacks if not isinstance(callback, of_training)]


@dataclass
class Tried:
    logged: dict[str, float]
    steps_per_epoch: float  # as trainer.max_steps counts them


def try_out(recipe: ModuleRecipe) -> Tried:
    """Trains and validates one batch, in a folder that is thrown away. The recipe is of no use afterwards."""

    class Once(pl.Callback):
        def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
            trainer.should_stop = True

    once: dict[str, Any] = {"limit_val_batches": 1, "check_val_every_n_epoch": 1, "num_sanity_val_steps": 0}
    once |= {"profiler": None, "min_epochs": None, "min_steps": None, "enable_progress_bar": False}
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
    return Tried(logged(trainer), steps if steps == math.inf else math.ceil(steps))
