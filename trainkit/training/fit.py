"""Hands a module to Lightning's Trainer, at the place where its run stands."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy

from trainkit.devices import Ranks
from trainkit.training.callbacks import Around
from trainkit.training.recipe import ModuleRecipe, Recipe, TaskRecipe
from trainkit.training.state import State

PRECISIONS = {"32": "32-true", "64": "64-true", "bf16": "bf16-mixed", "16": "16-mixed"}


class Started(LightningEnvironment):
    """Ranks that are already running and connected. Lightning must neither start any nor guess at a cluster."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self.ranks = ranks

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_port(self) -> int:
        return 0  # Lightning would open a socket to find a free one

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self.ranks.rank  # to Lightning, each rank is a node with one device

    def teardown(self) -> None:
        pass


def make_trainer(
    recipe: Recipe, more: list[pl.Callback], around: Around | None = None, folder: Path | None = None, **changes: Any
) -> pl.Trainer:
    """With no `around`, it is for a trial or a test. `more` callbacks come before the judge."""
    device, ranks = recipe.device, recipe.ranks
    callbacks = [around.saver, *recipe.callbacks, *more, around.judge] if around else [*recipe.callbacks, *more]
    options: dict[str, Any] = {
        "enable_model_summary": False,
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
        "enable_autolog_hparams": False,  # the reporter gives them the whole config
        "max_epochs": recipe.epochs,
        "callbacks": callbacks,
    }
    if isinstance(recipe, ModuleRecipe):
        options |= _left_to_lightning(recipe) | recipe.trainer
    else:  # Tensors made while validating may be kept and trained with.
        options |= {"num_sanity_val_steps": 0, "inference_mode": False} | recipe.trainer | {"overfit_batches": 0}
    options |= {"logger": around.reporter.loggers if around else False} | changes
    if ranks.world > 1 and folder:
        # A user's model may leave a layer out of some steps. trainkit's module shares its buffers before it scores.
        buffers: Any = {} if isinstance(recipe, ModuleRecipe) else {"broadcast_buffers": False}
        options["strategy"] = DDPStrategy(find_unused_parameters=recipe.task.terms.own_code, **buffers)
        options["num_nodes"] = ranks.world
    else:
        ranks = Ranks()
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        plugins=[Started(ranks)],
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in options["callbacks"]),
        default_root_dir=folder,
        **options,
    )
    # Lightning's own handler would end the run on SIGTERM with nothing saved.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    if folder and options.get("profiler") and not (profiler := vars(trainer)["profiler"]).filename:
        profiler.dirpath, profiler.filename = profiler.dirpath or folder, "profile"
    return trainer


def _left_to_lightning(recipe: ModuleRecipe) -> dict[str, Any]:
    return {
        "precision": PRECISIONS[recipe.task.terms.precision],
        "accumulate_grad_batches": recipe.accumulate,
        "gradient_clip_val": recipe.clip_value or recipe.clip_norm,
        "gradient_clip_algorithm": "value" if recipe.clip_value else None,
        "log_every_n_steps": recipe.log_every,
    } | ({"overfit_batches": 0} if recipe.splits else {})


def own_loggers(recipe: Recipe) -> list[Logger]:
    """Those in `trainer.logger`. Its true means TensorBoard, which every run has."""
    found = recipe.trainer.get("logger")
    listed = found.values() if isinstance(found, Mapping) else found if isinstance(found, list) else [found]
    return [logger for logger in listed if logger and logger is not True]


def check_limits(recipe: TaskRecipe) -> list[str]:
    """Trainer options that leave no batch to run. Lightning finds them only once the run has begun, if at all."""
    options, counts = recipe.trainer, {"train": len(recipe.batches().steps)}
    counts |= {"val": len(recipe.scoring("val"))} if "val" in recipe.splits else {}
    problems = ["trainer.max_steps=0 leaves nothing to train."] * (options.get("max_steps") == 0)
    problems += ["trainer.limit_test_batches would be ignored. Set data.test_size."] * ("limit_test_batches" in options)
    for split, count in counts.items():
        limit = options.get(key := f"limit_{split}_batches")
        if limit is not None:
            counts[split] = int(limit * count) if isinstance(limit, float) and limit <= 1 else min(int(limit), count)
            if not counts[split] and (limit or split == "train"):  # 0 turns validation off
                problems.append(f"trainer.{key}={limit} leaves none of the {count} batches. Raise it.")
    interval = options.get("val_check_interval")
    if isinstance(interval, int) and interval > counts["train"] > 0 and options.get("check_val_every_n_epoch", 1):
        problems.append(
            f"trainer.val_check_interval={interval} is more than an epoch's {counts['train']} steps. "
            "Lower it, or count across epochs with trainer.check_val_every_n_epoch=null."
        )
    return problems


def run(trainer: pl.Trainer, state: State, global_step: int, module: pl.LightningModule, **data: Any) -> None:
    loop, progress = trainer.fit_loop, state.progress
    for counter in (loop.epoch_progress.current, loop.epoch_progress.total):
        counter.load_state_dict(dict.fromkeys(counter.state_dict(), progress.epoch))
    set_global_step(trainer, global_step)
    loop.epoch_loop._batches_that_stepped = progress.step
    try:
        trainer.fit(module, **data)
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # Lightning turns it into exit status 1
            raise KeyboardInterrupt from None
        raise
    finally:
        state.recipe.task.learned.to(state.recipe.device)  # Lightning leaves it on the CPU
    progress.done = True


def set_global_step(trainer: pl.Trainer, step: int) -> None:
    loop = trainer.fit_loop.epoch_loop
    loop.manual_optimization.optim_step_progress.total.completed = step
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step


def count_as_done(trainer: pl.Trainer, batches: int) -> None:
    """Lightning counts an epoch's batches to know when to validate and when the epoch is over."""
    if batches:
        assert trainer.fit_loop._data_fetcher
        trainer.fit_loop.epoch_loop.batch_progress.increment_by(batches)
        trainer.fit_loop._data_fetcher.fetched += batches
