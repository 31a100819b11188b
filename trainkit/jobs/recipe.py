"""From a config to a Recipe, in the one way that train, resume, check and each rank all take.

This is the second stage of validation: signatures are checked, the data is read, and all is built and tried on a batch.
"""

import functools
from dataclasses import replace
from typing import Any

import torch

from trainkit import devices
from trainkit.config.targets import instantiate, refusals
from trainkit.config.tree import Config, Values
from trainkit.config.validate import AUTO
from trainkit.data.augment import Augment
from trainkit.data.seeds import derive, seed_globals
from trainkit.data.splits import INHERITED
from trainkit.devices import Ranks
from trainkit.engines import speed
from trainkit.errors import Problems
from trainkit.jobs import folds, media, monitoring, optimizing, own_module, sizing, suiting
from trainkit.jobs.options import Options
from trainkit.jobs.parts import build_model, build_task
from trainkit.jobs.reading import load_data
from trainkit.jobs.signatures import check_signatures
from trainkit.runs import checkpoints, kept
from trainkit.runs.folder import open_run
from trainkit.tasks import probe
from trainkit.training import fit, generators, module_trials, stock
from trainkit.training.monitor import Monitor
from trainkit.training.recipe import FoldRecipe, ModuleRecipe, Recipe, TaskRecipe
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
    folds.before_loading(config, init)
    if config.has_own_module and "monitor" not in record:
        record = record | own_module.try_out(config, _assemble(config, options, Ranks(), device, record), record)
    recipe = _assemble(config, options, ranks, device, record)
    if isinstance(recipe, ModuleRecipe) and "monitor" not in record:  # a function gave the module
        return make_recipe(config, options, ranks, record, init)
    if config["folds"] > 1:
        recipe = folds.member(config, recipe, whole := recipe.data, 0)
    if isinstance(recipe, TaskRecipe):
        recipe = _try_out(config, recipe, record)
    cores = min(options.cores_each(config), torch.get_num_threads())
    chosen = record.get("speed") or (speed.choose(recipe.work(), cores) if isinstance(recipe, TaskRecipe) else {})
    threads = config["threads"] or min(chosen.get("threads", cores), options.cores)  # a machine may be smaller
    recipe = replace(recipe, cores=config["threads"] or cores, speed=chosen | {"threads": threads})
    if config["folds"] > 1:
        recipe = folds.together(config, recipe, whole)
    if init and config["init"]:
        recipe = start_from(config["init"], recipe)
    return replace(recipe, notes=(*notes, *recipe.notes))


def _first_checks(config: Config, ranks: Ranks) -> tuple[torch.device, list[str]]:
    precision, problems = str(config["precision"]), Problems(check_signatures(config))
    if config["compute_loss"] and "loss" in config.values:
        problems += config.leave_out({"loss": "compute_loss takes its place"})
    idle = config["device"]["type"] == AUTO and devices.idle_gpu(precision)
    with problems.collect():
        device = devices.choose(config["device"]["type"], precision, config["device"]["count"], ranks.local)
    problems.report()
    return device, [f"note    the GPU is not used: {idle}"] * bool(idle)


def _assemble(config: Config, options: Options, ranks: Ranks, device: torch.device, record: Values) -> Recipe:
    """Reads the data, and builds the model and all around it."""
    batch_size = own_module.before_loading(config)
    data, problems = load_data(config, options.loaded), Problems()
    rows = len(data.splits["train"]) if data.splits else 1
    folds.after_loading(config, data)
    own_module.after_loading(config, data, batch_size)
    if not data.splits and config["model"]["_target_"] == AUTO:
        own_module.refuse_loaders(data)
    if one_image := media.is_one_image(config, data):
        data = media.attach(config, data, device, options.is_silent)
    chose_loss = bool(data.splits) and suiting.follow_the_data(config, data.description)
    data = suiting.suit_fields(config, data)
    data = data if one_image else media.attach(config, data, device, options.is_silent)
    batch_size = sizing.batch_size(config, data.description, batch_size, rows)
    sizing.suit(config, data.description, rows, batch_size)
    problems += suiting.check_augment(augment := Augment(**config["data"]["augment"]), data)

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
            suiting.to_training_mode(model)
            data = data.described(suiting.as_the_model_sees_it(config, data, model, device, batch_size))
            suiting.suit_loss_to_output(config, data.description, chose_loss)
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
    scores = recipe.task.reported()
    problems += stock.check_monitors(
        recipe.callbacks, [f"{split}/{name}" for split in ("val", "train") for name in scores]
    )
    if recipe.task.tuned_for and "val" not in recipe.splits:
        problems.append(f"threshold={config['threshold']} is chosen on validation rows, and this run has none.")
    problems.report()
    unchecked = ["note    with no validation split, the epoch that is kept is unchecked"] * ("val" not in recipe.splits)
    return replace(recipe, notes=tuple(unchecked))


def start_from(init: str, recipe: Recipe) -> Recipe:
    """Only weights are read, so no code of that run's is ever run."""
    if isinstance(recipe, ModuleRecipe):
        module_trials.set_up(recipe)
    source = open_run(init)
    tasks = [each.task for each in recipe.members] if isinstance(recipe, FoldRecipe) else [recipe.task]
    carry = functools.partial(kept.by_label, source, recipe.data.description)
    outcome = checkpoints.load_what_fits([(task.model, task.of_loss) for task in tasks], source, carry)
    notes = [f"init    {outcome}{kept.other_meanings(source, recipe.data.description)}"]
    if INHERITED not in recipe.data.report and recipe.data.fingerprint != source.record.get("data_fingerprint"):
        notes.append(
            "note    if that run trained on rows that are now held out, the val/ and test/ scores are too good"
        )
    recipe = replace(recipe, notes=(*notes, *recipe.notes))
    return replace(recipe, initial=cloned(recipe.model.state_dict())) if isinstance(recipe, ModuleRecipe) else recipe
