"""The second stage: signatures are checked, then the data is read and the objects are built and tried on one batch."""

from typing import Any

import pytorch_lightning as pl
from torch import nn

from trainkit.config import targets
from trainkit.config.gate import foreign_targets
from trainkit.config.parts import build_predictor, data_node, label, load_data, without
from trainkit.config.sources import shipped
from trainkit.config.targets import factory, instantiate, refusals
from trainkit.config.tree import Config
from trainkit.config.validate import AUTO, validate
from trainkit.data.augment import Augment
from trainkit.data.dataset import Data
from trainkit.data.description import Description
from trainkit.data.seeds import derive, seed_globals
from trainkit.errors import Mistake, Problems, listing
from trainkit.training import class_weights, devices, metrics, ranking
from trainkit.training.devices import Ranks
from trainkit.training.fit import check_limits, make_trainer
from trainkit.training.probe import probe
from trainkit.training.setup import Setup
from trainkit.training.step import needs_closure

SCHEDULE_OFFERS = ("optimizer", "total_steps", "steps_per_epoch", "epochs", "T_max", "mode")
PASSED_ON = ("epochs", "seed", "accumulate", "clip_norm", "clip_value", "patience", "fast", "compile", "threads")
PASSED_ON += ("save_every", "log_every", "report_every")  # type: ignore[assignment]


def build(config: Config, ranks: Ranks | None = None, loaded: dict[str, Data] | None = None) -> Setup:
    """Everything that a run needs, or one Mistake with all that is wrong. `loaded` keeps data between a sweep's trials.

    A model or loss that was left to the data is filled into `config`.
    """
    ranks, precision, problems = ranks or Ranks(), str(config["precision"]), Problems(check_signatures(config))
    idle = config["device"]["type"] == AUTO and devices.idle_gpu(precision)
    with problems.collect():
        device = devices.choose(config["device"]["type"], precision, config["device"]["count"], ranks.local)
    problems.report()

    data = load_data(config, loaded)
    follow_the_data(config, data.description)
    rows = len(data.splits["train"])
    batch_size = {"full": rows, AUTO: auto_batch_size(rows)}.get(config["batch_size"], config["batch_size"])
    augment, monitor = Augment(**config["data"]["augment"]), choose_monitor(config, data)
    problems += check_against_data(data, augment, monitor)
    seed_globals(derive(config["seed"]))
    devices.seed(device, derive(config["seed"]))  # lazy layers get their first weights there
    with problems.collect():
        predictor = build_predictor(config, data.description, device, min(batch_size, rows))
        to_training_mode(predictor.model)
    with problems.collect(), refusals("callbacks"):
        callbacks = instantiate(config["callbacks"])
        if strangers := [type(callback).__name__ for callback in callbacks if not isinstance(callback, pl.Callback)]:
            raise Mistake(f"callbacks: {listing(strangers)} must subclass pytorch_lightning.Callback.")
    problems.report()

    schedule = without(config["schedule"], "interval")
    asks_for_steps = "total_steps" in (targets.parameters(targets.locate(schedule["_target_"], "schedule")) or {})
    by_step = config["schedule"].get("interval", "step" if asks_for_steps else "epoch") == "step"

    def make_schedule(optimizer: Any, total_steps: int, steps_per_epoch: int) -> Any:
        length = total_steps if by_step else config["epochs"]
        offers = (optimizer, total_steps, steps_per_epoch, config["epochs"], length, ranking.mode(monitor))
        offered = dict(zip(SCHEDULE_OFFERS, offers))
        # Other schedulers have a `mode` too, with another meaning.
        return factory(schedule, offered if "Plateau" in schedule["_target_"] else without(offered, "mode"))()

    notes = [f"the GPU is not used: {idle}"] * bool(idle)
    notes += ["with no validation split, the epoch that is kept is unchecked"] * ("val" not in data.splits)
    setup = Setup(
        data,
        predictor,
        factory(config["optim"]),
        make_schedule,
        by_step,
        batch_size=predictor.batch_size,
        monitor=monitor,
        augment=augment,
        callbacks=callbacks,
        trainer=instantiate(config["trainer"]),
        own_code=bool(foreign_targets(config.values)),
        processes=config["device"]["count"] * config["device"]["nodes"],
        ranks=ranks,
        notes=[f"note    {note}" for note in notes],
        **{key: config[key] for key in PASSED_ON},
    )
    objective, in_parts = predictor.objective, setup.accumulate * setup.processes > 1
    if data.description.classes:
        objective.class_weights = class_weights.find(objective.loss, objective.width, in_parts)
    try_out(config, setup)
    return setup


def check_signatures(config: Config) -> list[str]:
    nodes = {
        "data": (data_node(config), ["splitter"]),
        "model": (config["model"], Description("arrays", [1], "float32").sizes()),
        "loss": (config["loss"], []),
        "optim": (config["optim"], ["params"]),
        "schedule": (without(config["schedule"], "interval"), SCHEDULE_OFFERS),
        "trainer": (config["trainer"] | {"_target_": "pytorch_lightning.Trainer"}, []),
    }
    problems = targets.check(config, "callbacks", config["callbacks"])
    for key, (node, supplied) in nodes.items():
        if node["_target_"] != AUTO:
            problems += targets.check(config, key, node, supplied)
    return problems


def follow_the_data(config: Config, description: Description) -> None:
    image_model = "resnet" if description.in_shape[0] > 1 else "lenet"
    defaults = {
        "model": image_model if description.is_image and min(description.in_shape[1:]) >= 4 else "mlp",
        "loss": "cross_entropy" if description.classes else "mse",
    }
    if left_open := [group for group in defaults if config[group]["_target_"] == AUTO]:
        for group in left_open:
            config.choices[group] = defaults[group]
            config.values[group] = shipped(group)[defaults[group]] | without(config[group], "_target_")
        Problems(validate(config) or check_signatures(config)).report()


def auto_batch_size(rows: int) -> int:
    """A power of two from 32 to 1,024 that gives an epoch about a hundred steps."""
    return min(max(1 << (rows // 64).bit_length() >> 1, 32), 1024)


def choose_monitor(config: Config, data: Data) -> str:
    """Accuracy is blind to a rare class, and to class weights: an epoch that never predicts it may score best."""
    if config["monitor"] or "val" not in data.splits:
        return config["monitor"] or "train/loss"
    weighted = any(key.endswith("weight") and value is not None for key, value in config["loss"].items())
    if weighted or not data.description.classes or data.description.kind == "table":
        return "val/loss"
    counts = data.splits["train"].targets.bincount(minlength=len(data.description.classes))
    return "val/loss" if 2 * counts.min() * len(counts) < counts.sum() else "val/accuracy"


def to_training_mode(model: nn.Module) -> None:
    """Pretrained models arrive in eval mode. A part that is frozen keeps its mode, and so its statistics."""
    frozen = [part for part in model.modules() if {p.requires_grad for p in part.parameters()} == {False}]
    resting = [module for part in frozen for module in part.modules() if not module.training]
    model.train()
    for module in resting:
        module.training = False


def check_against_data(data: Data, augment: Augment, monitor: str) -> list[str]:
    problems, description = [], data.description
    split, _, name = monitor.partition("/")
    if split not in data.splits:
        problems.append(
            f"monitor={monitor} needs a validation split, and this data has none. Use monitor=train/{name}."
        )
    if name not in (known := metrics.names(description)):
        problems.append(f"monitor={monitor} does not suit this data, whose metrics are {listing(known)}.")
    if augment and not description.is_image:
        problems.append(f"data.augment works on images, but each input has shape {description.in_shape}.")
    elif augment and augment.shift >= min(description.raw_shape[1:]):
        problems.append(f"data.augment.shift={augment.shift} would move the images out of view. Lower it.")
    return problems


def try_out(config: Config, setup: Setup) -> None:
    problems = Problems()
    with problems.collect():
        probe(setup, min(setup.batch_size, 3))
    problems.report()  # a lazy model has no parameters to optimise before this
    with problems.collect():
        with refusals(f"optim '{label(config, 'optim')}'"):
            optimizer = setup.make_optimizer(setup.model.parameters())
        with refusals(f"schedule '{label(config, 'schedule')}'"):
            steps = len(setup.batches().steps)
            setup.make_schedule(optimizer, steps * setup.epochs, steps)
        several = setup.processes > 1
        if needs_closure(optimizer) and (several or setup.predictor.precision == "16"):
            reason = "several devices" if several else "precision=16, whose loss is scaled"
            raise Mistake(
                f"optim '{label(config, 'optim')}' evaluates the loss many times a step, and cannot with {reason}."
            )
    with problems.collect(), refusals("trainer"):
        if setup.trainer:
            make_trainer(setup)
            problems += check_limits(setup)
    problems.report()
