"""What a config means where the model is the user's own LightningModule."""

import inspect
from typing import Any

from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from trainkit.config import targets
from trainkit.config.sources import shipped
from trainkit.config.tree import Config, Values
from trainkit.data.dataset import Data
from trainkit.errors import Mistake, Problems, RunFailed
from trainkit.jobs import monitoring, optimizing
from trainkit.runs.folder import RunFolder
from trainkit.training import module_trials, stock
from trainkit.training.recipe import ModuleRecipe, Recipe

IGNORED = {
    "optim": "the module's configure_optimizers makes its optimizers",
    "schedule": "the module's configure_optimizers makes its schedules",
    "loss": "the module's training_step computes its loss",
}
NOT_FOR_MODULES = {
    "compute_loss": "its training_step computes the loss",
    "metrics": "call self.log in its validation_step",
    "ema": "add the callback pytorch_lightning.callbacks.EMAWeightAveraging",
}


def notice(config: Config, model: Any = None) -> bool:
    """Whether the model, or without one its class, turns out to be a module. Its config then loses what it ignores."""
    if config.has_own_module and model is not None and not isinstance(model, LightningModule):
        raise Mistake("the config has no 'optim', which only a LightningModule can do without.")
    if config.has_own_module or not config.has_own("model"):
        return False
    try:
        kind = type(model) if model is not None else targets.locate(config["model"]["_target_"], "model._target_")
    except Mistake:  # reported with all else
        return False
    if reason := stock.foreign(kind):
        raise Mistake(f"model: {reason}")
    if not _overrides(kind, "training_step") or _was_trained_as_a_plain_model(config):
        return False
    problems = Problems(config.leave_out(IGNORED))
    problems += [
        f"'{key}' does not apply to a LightningModule: {why}." for key, why in NOT_FOR_MODULES.items() if config[key]
    ]
    if config["clip_norm"] and config["clip_value"]:
        problems.append("Lightning clips a module's gradients by clip_norm or by clip_value, not both.")
    problems.report()
    if _overrides(kind, "train_dataloader") and "data" not in config.chosen():
        config.values["data"] = shipped("data")["custom"] | {"_target_": config["model"]["_target_"]}
        config.choices["data"] = "custom"
    return True


def _overrides(kind: Any, hook: str) -> bool:
    is_module = inspect.isclass(kind) and issubclass(kind, LightningModule)
    return is_module and getattr(kind, hook) is not getattr(LightningModule, hook)


def _was_trained_as_a_plain_model(config: Config) -> bool:
    """A stored run goes on as it began, and one of format 1 used a module's `forward` alone."""
    stored = RunFolder(config.data_of).config if config.data_of else {}
    return "optim" in stored and stored.get("model", {}).get("_target_") == config["model"]["_target_"]


def before_loading(config: Config) -> Any:
    """The batch size. A source with one of its own keeps that, unless the user has set trainkit's."""
    size = config.values.get("batch_size")
    if config.has_own_module and "batch_size" not in config.chosen():
        asked = _batch_size_parameter(config)
        if asked and asked.default is not asked.empty:
            config.values.pop("batch_size", None)
    return size


def _batch_size_parameter(config: Config) -> inspect.Parameter | None:
    name = config["data"]["_target_"]
    if not config.has_own("data") or "batch_size" in config["data"] or name == config["model"]["_target_"]:
        return None
    return (targets.parameters(targets.locate(name, "data._target_")) or {}).get("batch_size")


def after_loading(config: Config, data: Data, batch_size: Any) -> None:
    """The user's loaders do their own batching and splitting, so keys for that would be ignored."""
    if data.splits:
        config.values["batch_size"] = batch_size
        return
    why, defaults = f"{data.name} makes its own batches", shipped("data")["custom"]
    problems = Problems([] if _batch_size_parameter(config) else config.leave_out({"batch_size": why}))
    if not isinstance(config.values.get("batch_size", 1), int):
        problems.append(f"batch_size must be a number, since {why}.")
    for key in defaults.keys() - {"_target_", "split_seed"}:
        if config["data"].get(key, defaults[key]) != defaults[key]:
            problems.append(
                f"'data.{key}' is trainkit's, and would be ignored: {why}. Give that argument another name."
            )
    if config.has_own_module:
        problems.report()


def refuse_loaders(data: Data) -> None:
    if not data.splits:
        raise Mistake(
            f"{data.name} gives DataLoaders, which only a LightningModule with a training_step takes. "
            "For any other model give their Datasets, and set batch_size and data.collate."
        )


def try_out(config: Config, recipe: Recipe, record: Values) -> Values:
    """Spends `recipe` on a first batch, and returns what that settles, as a run's record holds it."""
    assert isinstance(recipe, ModuleRecipe)
    if reason := stock.foreign(type(recipe.data.loaders)):
        raise Mistake(f"data: {reason}")
    try:
        tried = module_trials.try_out(recipe)
    except (MisconfigurationException, RunFailed) as error:
        raise Mistake(" ".join(str(error).split())) from None
    Problems(stock.check_monitors(recipe.callbacks, tried.logged)).report()
    optimizing.outlast_budget(config, recipe, tried.steps_per_epoch, record)
    monitor = monitoring.for_module(config, tried.logged)
    return {"monitor": monitor.name, "monitor_mode": monitor.mode}
