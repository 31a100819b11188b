"""How many members a run has, and their recipes."""

from dataclasses import replace

from trainkit import devices
from trainkit.config.sources import root_values
from trainkit.config.tree import Config
from trainkit.config.validate import AUTO
from trainkit.data import folds
from trainkit.data.dataset import Data
from trainkit.data.media.items import IMAGE
from trainkit.data.seeds import derive, seed_globals
from trainkit.errors import Mistake, counted
from trainkit.files import shown
from trainkit.jobs import optimizing, suiting
from trainkit.jobs.parts import build_model, build_task, join, label
from trainkit.jobs.reading import SPLIT_KEYS
from trainkit.runs import migration
from trainkit.runs.folder import open_run
from trainkit.tasks import OwnLoss, probe
from trainkit.training.recipe import FoldRecipe, Recipe, TaskRecipe


def obstacle(config: Config) -> str | None:
    """What needs the run to be one model."""
    found = {
        "a LightningModule with its own steps": config.has_own_module,
        "a compute_loss": config["compute_loss"],
        "callbacks, which expect one model and one optimizer": config["callbacks"],
        "several devices": config["device"]["count"] * config["device"]["nodes"] > 1,
    }
    return next((name for name, present in found.items() if present), None)


def before_loading(config: Config, init: bool) -> None:
    """Settles `folds`, unless that is left to the size of a table."""
    if init and config["init"]:
        _take_over(config)
    if config["folds"] == AUTO:
        usual = label(config, "data") == "table" and label(config, "model") in ("mlp", AUTO)
        whole = config["data"]["val_size"] is None and not config["trainer"].get("overfit_batches")
        config.values["folds"] = AUTO if usual and whole and not obstacle(config) else 1
    elif config["folds"] > 1 and obstacle(config):
        raise Mistake(f"folds={config['folds']} cannot be used with {obstacle(config)}. Set folds=1.")


def _take_over(config: Config) -> None:
    """With other folds, a member would be validated on rows that its first weights were trained on."""
    source = open_run(config["init"])
    theirs = migration.config(source.config, source)
    count, data = theirs.get("folds", 1), config["data"]
    if config["folds"] == AUTO:
        config.values["folds"] = 1 if obstacle(config) else count
    if count == 1 or config["folds"] == 1:
        return
    if config["folds"] != count:
        raise Mistake(
            f"init={shown(source.path)} has {counted(count, 'member')}, and each starts its namesake. "
            f"Set folds={count}, or folds=1 to start from the first."
        )
    data |= {key: theirs["data"][key] for key in SPLIT_KEYS if data[key] == root_values()["data"][key]}


def after_loading(config: Config, data: Data) -> None:
    if config["folds"] == AUTO:
        val = data.splits.get("val")
        rows = sum(len(split) for name, split in data.splits.items() if name != "test")
        pixels = any(items.kind == IMAGE for items in data.splits["train"].media.values())
        config.values["folds"] = len(val.edges) - 1 if val and val.edges else 1 if pixels else folds.afforded(rows)


def member(config: Config, recipe: Recipe, whole: Data, number: int) -> TaskRecipe:
    """`recipe` for that member's rows, with a model and a seed of its own."""
    if isinstance(recipe.task, OwnLoss):
        raise Mistake(f"folds={config['folds']} cannot average its members: {recipe.task.WHY}. Set folds=1.")
    assert isinstance(recipe, TaskRecipe)
    data, seed = whole.member(number), derive(config["seed"], number)
    seed_globals(seed)
    devices.seed(recipe.device, seed)
    model = build_model(config, data.description, recipe.device)
    suiting.to_training_mode(model)
    task = build_task(config, model, data.description, recipe.device, recipe.batch_size)
    optimizing.freeze(task, config["freeze"])
    probe.probe(task, data.splits["train"], min(recipe.batch_size, probe.FEW_ROWS))  # gives lazy layers their sizes
    return replace(recipe, data=data, task=task, seed=seed, **optimizing.makers(config, task, recipe.monitor.mode))


def together(config: Config, first: Recipe, whole: Data) -> FoldRecipe:
    assert isinstance(first, TaskRecipe)
    members = [first, *(member(config, first, whole, number) for number in range(1, config["folds"]))]
    description = whole.description.with_members([each.data.description.target for each in members])
    task = join(config, [each.task for each in members], description)
    if "compiled_from_step" in first.speed and not task.terms.own_code:  # then each has a thread of its own
        members = [replace(each, cores=max(first.cores // len(members), 1)) for each in members]
    common = {name: getattr(first, name) for name in Recipe.__dataclass_fields__}
    own = {"data": replace(whole, description=description), "task": task, "seed": config["seed"]}
    return FoldRecipe(**common | own, members=members)
