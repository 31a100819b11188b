"""What is trained and how: frozen parameters, their groups, the optimizer and its schedule."""

import math
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from trainkit.config import targets
from trainkit.config.targets import factory, refusals
from trainkit.config.tree import Config, Values, without
from trainkit.engines.step import needs_closure
from trainkit.errors import Mistake, listing, suggest
from trainkit.jobs.parts import label
from trainkit.tasks import Task
from trainkit.training.recipe import Recipe, TaskRecipe

SCHEDULE_OFFERS = ("optimizer", "total_steps", "steps_per_epoch", "epochs", "T_max", "mode")


def matching(task: Task, patterns: Any, key: str) -> list[nn.Parameter]:
    """A module's name stands for all of its parameters."""
    found, named = [], task.trained()
    for pattern in map(str, patterns if isinstance(patterns, list) else [patterns]):
        matches = [p for name, p in named.items() if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not matches:
            raise Mistake(f"'{pattern}' ({key}) matches no parameter. The model has {listing(named, 8)}.")
        found += matches
    return found


def freeze(task: Task, patterns: Any) -> None:
    frozen = set(matching(task, patterns, "freeze"))
    for parameter in frozen:
        parameter.requires_grad = False
    for module in task.learned.modules() if frozen else ():
        if getattr(module, "track_running_stats", False) and frozen >= set(module.parameters()) != set():
            module.training = False  # or its statistics would go on changing


def makers(config: Config, task: Task, mode: str = "min") -> Values:
    """A TaskRecipe's fields."""
    schedule = without(config["schedule"], "interval")
    asks_for_steps = "total_steps" in (targets.parameters(targets.locate(schedule["_target_"], "schedule")) or {})
    by_step = config["schedule"].get("interval", "step" if asks_for_steps else "epoch") == "step"
    epochs = config["epochs"]

    def make_schedule(optimizer: Any, total_steps: int, steps_per_epoch: int) -> Any:
        offers = (optimizer, total_steps, steps_per_epoch, epochs, total_steps if by_step else epochs, mode)
        offered = dict(zip(SCHEDULE_OFFERS, offers))
        # Other schedulers have a `mode` too, with another meaning.
        return factory(schedule, offered if "Plateau" in schedule["_target_"] else without(offered, "mode"))()

    def groups() -> Any:
        """Those that no pattern matches come first, so that train/lr is optim.lr."""
        left, found = list(task.learned.parameters()), []
        for number, group in enumerate(config["optim"].get("groups", ())):
            matches = set(matching(task, group["match"], f"optim.groups.{number}"))
            found.append(without(group, "match") | {"params": [p for p in left if p in matches]})
            left = [p for p in left if p not in matches]
        return [group for group in [{"params": left}, *found] if group["params"]] if found else left

    make_optimizer = factory(without(config["optim"], "groups"))
    return {
        "make_optimizer": make_optimizer,
        "groups": groups,
        "make_schedule": make_schedule,
        "schedule_by_step": by_step,
    }


def outlast_budget(config: Config, recipe: Recipe, steps_per_epoch: float, record: Values) -> None:
    """Makes the epochs enough for trainer.max_steps, unless the user has set them too."""
    if recipe.most_steps and "epochs" not in config.chosen():
        epoch, step = record.get("at", (0, 0))
        config.values["epochs"] = epoch + max(math.ceil((recipe.most_steps - step) / max(steps_per_epoch, 1)), 1)


def try_out(config: Config, recipe: TaskRecipe, steps: int) -> None:
    name = f"optim '{label(config, 'optim')}'"
    with refusals(name):
        optimizer = recipe.make_optimizer(recipe.groups())
    for number, group in enumerate(config["optim"].get("groups", ())):
        for key in group.keys() - {"match", *optimizer.defaults}:  # torch would keep it, and never read it
            raise Mistake(f"{name} has no '{key}' (optim.groups.{number}). {suggest(key, optimizer.defaults)}")
    with refusals(f"schedule '{label(config, 'schedule')}'"):
        rates = {group.get("lr") for group in optimizer.param_groups}
        recipe.make_schedule(optimizer, steps * recipe.epochs, steps)
    if len(rates) > len(now := {group.get("lr") for group in optimizer.param_groups}) and now != {0}:
        raise Mistake(
            "this schedule overwrites the rates of optim.groups. Give it one for each group, or use schedule=onecycle."
        )
    sparse = any(getattr(module, "sparse", None) is True for module in recipe.model.modules())
    if sparse and (recipe.clip_norm or recipe.clip_value):
        raise Mistake("torch cannot clip the gradients of a layer with sparse=True. Remove that, or the clipping.")
    several = recipe.processes > 1
    if needs_closure(optimizer) and (several or recipe.task.terms.precision == "16"):
        reason = "several devices" if several else "precision=16, whose loss is scaled"
        raise Mistake(f"{name} evaluates the loss many times a step, and cannot with {reason}.")
