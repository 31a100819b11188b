"""What is settled from the data, and from a first look at the model."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainkit import devices
from trainkit.config.sources import shipped
from trainkit.config.tree import Config, without
from trainkit.config.validate import AUTO, validate
from trainkit.data.augment import Augment
from trainkit.data.dataset import Data
from trainkit.data.description import PROBABILITIES, Description
from trainkit.data.fields import Columns, Mixed, Quantity
from trainkit.data.nested import moved
from trainkit.errors import Mistake, Problems
from trainkit.jobs import sizing
from trainkit.jobs.parts import label
from trainkit.jobs.signatures import check_signatures
from trainkit.tasks import Task, probe


def follow_the_data(config: Config, description: Description) -> bool:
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
        Problems(validate(config) or check_signatures(config)).report()
    return "loss" in left_open


def suit_fields(config: Config, data: Data) -> Data:
    """To the model and to data.scale_target; either way, since a sweep's trial reads its data as another stored it."""
    inputs, target, train = data.description.inputs, data.description.target, data.splits.get("train")
    in_logs, built_in = config["data"].get("scale_target") == "log", sizing.is_embedded(config, inputs)
    if in_logs and not isinstance(target, Quantity):
        raise Mistake("data.scale_target=log needs a quantity as the target. Set data.task=regression, or remove it.")
    if train and isinstance(inputs, Columns):
        plain = inputs.for_other_models()
        inputs = plain.for_the_built_in_model(train.x.numpy(), train.rows.numpy()) if built_in else plain
    if train and isinstance(target, Quantity):
        least, refit = train.targets.amin(0).tolist() if built_in else [], in_logs or target.offset
        target = replace(target, floor=[0.0 if each >= 0 else None for each in least], offset=[0.0] * in_logs)
        target = train.fitted(target) if refit else target
    return replace(data, description=replace(data.description, inputs=inputs, target=target))


def check_augment(augment: Augment, data: Data) -> list[str]:
    inputs = data.description.inputs
    if augment and isinstance(inputs, Mixed):
        return ["data.augment needs a table whose images are its only input. Remove it."]
    if augment and not inputs.IS_TENSOR:
        return ["data.augment cannot reach into the batches of your own code. Augment them in your Dataset."]
    if augment and not inputs.IS_IMAGE:
        return [f"data.augment works on images, but each input has shape {inputs.shape}."]
    if augment and len(getattr(data.description.target, "shape", ())) + getattr(data.description.target, "axes", 0) > 1:
        return ["data.augment would move the images and not their targets. Augment both in a Dataset of your own."]
    if augment and augment.shift >= min(inputs.raw_shape[1:]):
        return [f"data.augment.shift={augment.shift} would move the images out of view. Lower it."]
    return []


def to_training_mode(model: nn.Module) -> None:
    """Pretrained models arrive in eval mode. A part that is frozen keeps its mode, and so its statistics."""
    frozen = [part for part in model.modules() if {p.requires_grad for p in part.parameters()} == {False}]
    resting = [module for part in frozen for module in part.modules() if not module.training]
    model.train()
    for module in resting:
        module.training = False


def as_the_model_sees_it(config: Config, data: Data, model: nn.Module, device: torch.device, rows: int) -> Description:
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


def suit_loss_to_output(config: Config, description: Description, was_auto: bool) -> None:
    name = Task.BY_TARGET[type(description.target)].better_loss(description) if was_auto else None
    # loss=bce is what a script's nn.BCELoss becomes, and a second sigmoid would spoil it. A stored run stays as it is.
    if description.output == PROBABILITIES and label(config, "loss") == "bce" and not config.settled:
        name = "torch.nn.BCELoss"
    if name:
        kept = {"reduction": config["loss"]["reduction"]} if was_auto else config["loss"]
        config.values["loss"] = kept | {"_target_": name}
        Problems(check_signatures(config)).report()
