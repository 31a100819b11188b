"""From a config to a Recipe, in the one way that train, resume, check and each rank all take.

This is the second stage of validation: signatures are checked, the data is read, and all is built and tried on a batch.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainkit import devices
from trainkit.config import targets
from trainkit.config.sources import shipped
from trainkit.config.targets import instantiate, refusals
from trainkit.config.tree import Config, Values, without
from trainkit.config.validate import AUTO, validate
from trainkit.data.augment import Augment
from trainkit.data.dataset import Data
from trainkit.data.description import PROBABILITIES, Description
from trainkit.data.fields import Columns, Target
from trainkit.data.nested import moved
from trainkit.data.seeds import derive, seed_globals
from trainkit.devices import Ranks
from trainkit.engines import speed
from trainkit.errors import Mistake, Problems
from trainkit.jobs import monitoring, optimizing, own_module
from trainkit.jobs.options import Options
from trainkit.jobs.parts import build_model, build_task, label
from trainkit.jobs.reading import data_node, load_data
from trainkit.runs import checkpoints, kept
from trainkit.runs.folder import open_run
from trainkit.tasks import Task, probe
from trainkit.training import fit, generators, module_trials, stock
from trainkit.training.monitor import Monitor
from trainkit.training.recipe import ModuleRecipe, Recipe, TaskRecipe
from trainkit.training.state import cloned

PASSED_ON = "epochs seed accumulate clip_norm clip_value patience fast compile save_every log_every report_every"


def make_recipe(
    config: Config, options: Options, ranks: Ranks = Ranks(), record: Values | None = None, init: bool = True
) -> Recipe:
    """Or one Mistake with all that is wrong. What was left to the data or the model is filled into `config`.

    `record` holds what an earlier process has settled for this run.
    """
    record = record or {}
    own_module.notice(config)
    device, notes = _first_checks(config, ranks)
    if config.has_own_module and "monitor" not in record:
        record = record | own_module.try_out(config, _assemble(config, options, Ranks(), device, record), record)
    recipe = _assemble(config, options, ranks, device, record)
    if isinstance(recipe, ModuleRecipe) and "monitor" not in record:  # a function gave the module
        return make_recipe(config, options, ranks, record, init)
    if isinstance(recipe, TaskRecipe):
        recipe = _try_out(config, recipe, record)
    cores = min(options.cores_each(config), torch.get_num_threads())
    chosen = record.get("speed") or (speed.choose(recipe.work(), cores) if isinstance(recipe, TaskRecipe) else {})
    threads = config["threads"] or min(chosen.get("threads", cores), options.cores)  # a machine may be smaller
    if init and config["init"]:
        recipe = _start_from(config["init"], recipe)
    return replace(recipe, speed=chosen | {"threads": threads}, notes=(*notes, *recipe.notes))


def _first_checks(config: Config, ranks: Ranks) -> tuple[torch.device, list[str]]:
    precision, problems = str(config["precision"]), Problems(_check_signatures(config))
    if config["compute_loss"] and "loss" in config.values:
        problems += config.leave_out({"loss": "compute_loss takes its place"})
    idle = config["device"]["type"] == AUTO and devices.idle_gpu(precision)
    with problems.collect():
        device = devices.choose(config["device"]["type"], precision, config["device"]["count"], ranks.local)
    problems.report()
    return device, [f"note    the GPU is not used: {idle}"] * bool(idle)


def _check_signatures(config: Config) -> list[str]:
    sizes = Description("", Columns([1], ""), Target()).sizes()
    schedule = config.values.get("schedule")
    nodes = {
        "data": (data_node(config), ["splitter", "purpose", *["batch_size"] * config.has_own_module]),
        "model": (config["model"], sizes),
        "optim": (without(config.values.get("optim", {}), "groups"), ["params"]),
        "schedule": (schedule and without(schedule, "interval"), optimizing.SCHEDULE_OFFERS),
        "trainer": (config["trainer"] | {"_target_": "pytorch_lightning.Trainer"}, []),
        "callbacks": (config["callbacks"], []),
    }
    if config["data"]["_target_"] == config["model"]["_target_"]:
        del nodes["data"]
    problems = []
    for key, (node, supplied) in nodes.items():
        if node and (not isinstance(node, dict) or node["_target_"] != AUTO):
            problems += targets.check(config, key, node, supplied)
    collate = config["data"].get("collate")
    called = {"loss": config.values.get("loss"), "compute_loss": config["compute_loss"]}
    called |= {"data.collate": {"_target_": collate} if isinstance(collate, str) else collate}
    for key, node in (called | {f"metrics.{name}": node for name, node in config["metrics"].items()}).items():
        if node and node["_target_"] != AUTO:
            problems += targets.check_callable(config, key, node, 1 if key == "data.collate" else 2, sizes)
    return problems


def _assemble(config: Config, options: Options, ranks: Ranks, device: torch.device, record: Values) -> Recipe:
    """Reads the data, and builds the model and all around it."""
    batch_size = own_module.before_loading(config)
    data, problems = load_data(config, options.loaded), Problems()
    rows = len(data.splits["train"]) if data.splits else 1
    own_module.after_loading(config, data, batch_size)
    batch_size = min({"full": rows, AUTO: _auto_batch_size(rows)}.get(batch_size, batch_size) or 1, rows)
    if not data.splits and config["model"]["_target_"] == AUTO:
        own_module.refuse_loaders(data)
    chose_loss = bool(data.splits) and _follow_the_data(config, data.description)
    problems += _check_augment(augment := Augment(**config["data"]["augment"]), data)

    # Lightning's seed_everything(seed) gives a user's own module just these generators.
    seed_globals(seed := config["seed"] % 2**32 if config.has_own_module else derive(config["seed"]))
    devices.seed(device, seed)  # lazy layers get their first weights there
    with problems.collect():
        model = build_model(config, data.description, device)
        after_building = generators.states(device)
        if own_module.notice(config, model):
            return _assemble(config, options, ranks, device, record)
        if not config.has_own_module:
            own_module.refuse_loaders(data)
            _to_training_mode(model)
            data = data.described(_as_the_model_sees_it(config, data, model, device, batch_size))
            _suit_loss_to_output(config, data.description, chose_loss)
        task = build_task(config, model, data.description, device, batch_size)
        data = replace(data, description=task.description)
        optimizing.freeze(task, config["freeze"])
    with problems.collect(), refusals("callbacks"):
        callbacks = instantiate(config["callbacks"])
        problems += stock.check(callbacks, config.has_own_module)
    with problems.collect(), refusals("trainer"):
        trainer = instantiate(config["trainer"])
    problems.report()

    common: dict[str, Any] = {key: config[key] for key in PASSED_ON.split()}
    common |= {"data": data, "task": task, "augment": augment, "callbacks": callbacks, "trainer": trainer}
    common |= {"ranks": ranks, "processes": config["device"]["count"] * config["device"]["nodes"]}
    common["monitor"] = Monitor(record.get("monitor") or "", record.get("monitor_mode", "min"))
    if config.has_own_module:
        common["data"] = data if data.splits or data.loaders is not None else replace(data, loaders=model)
        return ModuleRecipe(**common, generators=after_building)
    return TaskRecipe(**common, **optimizing.makers(config, task), ema=config["ema"])


def _follow_the_data(config: Config, description: Description) -> bool:
    """Fills in a model or a loss that is `auto`, and says whether the loss was."""
    shape, is_image = description.inputs.shape, description.inputs.IS_IMAGE
    left_open = [group for group in ("model", "loss") if config.values.get(group, {}).get("_target_") == AUTO]
    for group in left_open:
        if group == "loss":
            choice = Task.BY_TARGET[type(description.target)].DEFAULT_LOSS
        elif not description.inputs.IS_TENSOR or not Task.BY_TARGET[type(description.target)].FLAT:
            raise Mistake("no built-in model suits this data. Name your own, as in model._target_=net.Net.")
        else:
            choice = ("resnet" if shape[0] > 1 else "lenet") if is_image and min(shape[1:]) >= 4 else "mlp"
        config.choices[group] = choice
        config.values[group] = shipped(group)[choice] | without(config[group], "_target_")
    if left_open:
        Problems(validate(config) or _check_signatures(config)).report()
    return "loss" in left_open


def _auto_batch_size(rows: int) -> int:
    """A power of two from 32 to 1,024 that gives an epoch about a hundred steps."""
    return min(max(1 << (rows // 64).bit_length() >> 1, 32), 1024)


def _check_augment(augment: Augment, data: Data) -> list[str]:
    inputs = data.description.inputs
    if augment and not inputs.IS_TENSOR:
        return ["data.augment cannot reach into the batches of your own code. Augment them in your Dataset."]
    if augment and not inputs.IS_IMAGE:
        return [f"data.augment works on images, but each input has shape {inputs.shape}."]
    if augment and len(getattr(data.description.target, "shape", ())) + getattr(data.description.target, "axes", 0) > 1:
        return ["data.augment would move the images and not their targets. Augment both in a Dataset of your own."]
    if augment and augment.shift >= min(inputs.raw_shape[1:]):
        return [f"data.augment.shift={augment.shift} would move the images out of view. Lower it."]
    return []


def _to_training_mode(model: nn.Module) -> None:
    """Pretrained models arrive in eval mode. A part that is frozen keeps its mode, and so its statistics."""
    frozen = [part for part in model.modules() if {p.requires_grad for p in part.parameters()} == {False}]
    resting = [module for part in frozen for module in part.modules() if not module.training]
    model.train()
    for module in resting:
        module.training = False


def _as_the_model_sees_it(config: Config, data: Data, model: nn.Module, device: torch.device, rows: int) -> Description:
    def prepare(description: Description, x: Any) -> Any:
        return moved(description.inputs.module(devices.weight_dtype(str(config["precision"])))(x), device)

    description = (
        probe.with_indices(data, model, prepare)
        if config.has_own("model") or label(config, "model") == "sequential"
        else data.description
    )
    if config["compute_loss"]:
        return description
    own_loss = config.has_own("loss") and not config["loss"]["_target_"].startswith("torch.nn.")
    if not config.has_own("model") and Task.BY_TARGET[type(description.target)].FLAT:
        return description
    return probe.look(replace(data, description=description), model, prepare, rows, own_loss)


def _suit_loss_to_output(config: Config, description: Description, was_auto: bool) -> None:
    name = Task.BY_TARGET[type(description.target)].better_loss(description) if was_auto else None
    # loss=bce is what a script's nn.BCELoss becomes, and a second sigmoid would spoil it. A stored run stays as it is.
    if description.output == PROBABILITIES and label(config, "loss") == "bce" and not config.settled:
        name = "torch.nn.BCELoss"
    if name:
        kept = {"reduction": config["loss"]["reduction"]} if was_auto else config["loss"]
        config.values["loss"] = kept | {"_target_": name}
        Problems(_check_signatures(config)).report()


def _try_out(config: Config, recipe: TaskRecipe, record: Values) -> TaskRecipe:
    """Tries a batch, which shows what can be monitored; and then the optimizer, the schedule and the Trainer."""
    probe.probe(recipe.task, recipe.splits["train"], min(recipe.batch_size, probe.FEW_ROWS))
    problems, steps = Problems(), len(recipe.batches().steps)
    limit = recipe.trainer.get("limit_train_batches") or 1.0
    optimizing.outlast_budget(
        config, recipe, int(limit * steps) if isinstance(limit, float) else min(limit, steps), record
    )
    with problems.collect():
        recipe = replace(recipe, epochs=config["epochs"], monitor=monitoring.for_task(config, recipe))
    recipe = replace(recipe, **optimizing.makers(config, recipe.task, recipe.monitor.mode))
    with problems.collect():
        optimizing.try_out(config, recipe, steps)
    with problems.collect(), refusals("trainer"):
        if recipe.trainer:
            fit.make_trainer(recipe, [])
            problems += fit.check_limits(recipe)
    scores = [*recipe.task.metric_names(), *recipe.task.terms.metrics]
    problems += stock.check_monitors(
        recipe.callbacks, [f"{split}/{name}" for split in ("val", "train") for name in scores]
    )
    problems.report()
    unchecked = ["note    with no validation split, the epoch that is kept is unchecked"] * ("val" not in recipe.splits)
    return replace(recipe, notes=tuple(unchecked))


def _start_from(init: str, recipe: Recipe) -> Recipe:
    """Only weights are read, so no code of that run's is ever run."""
    if isinstance(recipe, ModuleRecipe):
        module_trials.set_up(recipe)
    source = open_run(init)
    outcome = checkpoints.load_what_fits(recipe.model, source) + kept.other_meanings(source, recipe.data.description)
    recipe = replace(recipe, notes=(f"init    {outcome}", *recipe.notes))
    return replace(recipe, initial=cloned(recipe.model.state_dict())) if isinstance(recipe, ModuleRecipe) else recipe
