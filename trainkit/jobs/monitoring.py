"""Which score picks a run's best epoch, and which way it goes."""

import re
from collections.abc import Collection

from trainkit.config.tree import Config
from trainkit.errors import Mistake, listing, suggest
from trainkit.training.monitor import Monitor, direction
from trainkit.training.progress import is_validation
from trainkit.training.recipe import TaskRecipe

THE_WHOLE_LOSS = {"val", "valid", "validation", "loss", "total", "avg", "mean", "epoch", "dataloader", "idx", "0"}


def for_task(config: Config, recipe: TaskRecipe) -> Monitor:
    task, name = recipe.task, config["monitor"]
    if not name and "val" in recipe.splits:
        weighted = any(
            key.endswith("weight") and value is not None for key, value in config.values.get("loss", {}).items()
        )
        name = f"val/{task.usual_monitor(recipe.splits['train'], weighted)}"
    split, _, metric = (name := name or "train/loss").partition("/")
    if split not in ("train", "val") or metric not in task.reported():
        known = [f"val/{each}" for each in task.reported()]
        raise Mistake(f"monitor={name} does not suit this run, whose metrics are {listing(known)}.")
    if split not in recipe.splits:
        raise Mistake(f"monitor={name} needs a validation split, and this data has none. Use monitor=train/{metric}.")
    higher = getattr(task.terms.metrics.get(metric), "higher_is_better", None)
    return _directed(config, name, {True: "max", False: "min", None: None}[higher])


def for_module(config: Config, logged: Collection[str]) -> Monitor:
    """`logged` is what a first batch gave. With no validation score among that, the last epoch is kept."""
    if (name := config["monitor"]) and name not in logged:
        advice = suggest(name, logged) if logged else "Call self.log in it."
        raise Mistake(f"monitor={name} is not among what the module logs in its first epoch. {advice}")
    validated = [each for each in logged if is_validation(each) and direction(each)]
    choices = [each for each in validated if "loss" in each.lower()] or validated[:1] * (len(validated) == 1)
    choices = [each for each in choices if set(re.split(r"[\W_]+", each.lower())) <= THE_WHOLE_LOSS][:1] or choices
    if not name and choices[1:]:
        raise Mistake(f"which of {listing(choices)} should pick the best epoch? Set monitor=.")
    if name or choices:
        return _directed(config, name or choices[0], None)
    if config["patience"] or config["monitor_mode"]:
        raise Mistake(f"patience and monitor_mode need a monitor. The module logs {listing(logged) or 'nothing'}.")
    return Monitor("")


def _directed(config: Config, name: str, known: str | None) -> Monitor:
    if not (mode := config["monitor_mode"] or known or direction(name)):
        raise Mistake(f"is a higher {name} better, or a lower one? Set monitor_mode=max or monitor_mode=min.")
    return Monitor(name, mode)
