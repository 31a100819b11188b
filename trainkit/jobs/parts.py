"""The model and its task, built from a config. Using a stored run needs these alone, and so imports no Lightning."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainkit import devices
from trainkit.config.gate import foreign_targets
from trainkit.config.rules import BALANCED
from trainkit.config.sources import option_of
from trainkit.config.targets import as_callable, instantiate, refusals
from trainkit.config.tree import Config, Values, without
from trainkit.data.description import UNKNOWN, Description
from trainkit.errors import Mistake, Problems
from trainkit.tasks import AnyOutput, Ensemble, OwnLoss, OwnSteps, Task, Terms


def label(config: Config, group: str) -> str:
    """A component's short name."""
    if group not in config.values:
        return "compute_loss" if config["compute_loss"] and group == "loss" else "own"
    target = config[group]["_target_"]
    return option_of(group, target) or target.rpartition(".")[2]


def is_pretrained(config: Config) -> bool:
    return option_of("model", config["model"]["_target_"]) == "pretrained"


def is_tuned(config: Config) -> bool:
    return is_pretrained(config) and config["model"]["finetune"]


def model_node(config: Config) -> Values:
    """Without the keys that say how its inputs are made."""
    return without(config["model"], *["image", "text", "finetune"] * is_pretrained(config))


def build_model(config: Config, description: Description, device: torch.device) -> nn.Module:
    sizes, built_in = description.sizes(), not config.has_own("model") and label(config, "model") != "sequential"
    if built_in and not (config["model"].get("out_features") or "out_features" in sizes):
        raise Mistake("only your compute_loss knows what the model should give for this data. Set model.out_features.")
    with refusals(f"model '{label(config, 'model')}'"):
        model = instantiate(model_node(config), sizes)
    if not isinstance(model, nn.Module):
        raise Mistake(f"model._target_ must give an nn.Module, but gives a {type(model).__name__}.")
    return model.to(devices.weight_dtype(str(config["precision"]))).to(device)


def join(config: Config, members: list[Task], description: Description) -> Task:
    """An ensemble's own task. To that, the members' average looks like the output of one model."""
    first, models = members[0], [member.model for member in members]
    model = Ensemble(models, members, first.output_for)
    learned = first.criterion if "loss" in first.learned else None
    task = build_task(config, model, description, first.device, first.terms.batch_size, learned)
    model.finish = task.output_for
    return task


def build_task(
    config: Config,
    model: nn.Module,
    description: Description,
    device: torch.device,
    batch_size: int,
    criterion: Any = None,
) -> Task:
    precision, name, problems, metrics = str(config["precision"]), label(config, "loss"), Problems(), {}
    for key, node in config["metrics"].items():
        with problems.collect(), refusals(f"metrics.{key}"):
            metrics[key] = as_callable(node)
    with problems.collect(), refusals(f"loss '{name}'"):
        if node := config["compute_loss"] or _with_tensors(_balanced(config, description), precision):
            criterion = as_callable(node, description.sizes()) if criterion is None else criterion
    problems.report()
    own_code, scaling = bool(foreign_targets(config.values)), config["data"].get("scale_target", "auto")
    terms = Terms(name, precision, device, batch_size, config.has_own("model"), own_code, scaling, metrics)
    terms = replace(terms, threshold=config["threshold"])
    if config.has_own_module or config["compute_loss"]:
        return (OwnSteps if config.has_own_module else OwnLoss)(model, criterion, description, terms)
    # A loss with a matrix of its own, as ArcFace has, makes the scores itself. The output is then an embedding.
    if isinstance(criterion, nn.Module) and any(parameter.ndim > 1 for parameter in criterion.parameters()):
        description = replace(description, output=UNKNOWN)
    kind = AnyOutput if description.output == UNKNOWN else Task.BY_TARGET[type(description.target)]
    return kind(model, criterion, description, terms)


def _balanced(config: Config, description: Description) -> Values:
    """The loss, with numbers for weights that are `balanced`."""
    node = config.values.get("loss", {})
    if node.get("weight") != BALANCED:
        return node
    if node["_target_"] == "torch.nn.BCELoss":
        raise Mistake("loss.weight=balanced needs scores, but the model ends in a sigmoid. Take that out of it.")
    each_alone = label(config, "loss") == "bce"
    weights = description.target.balance(against_the_rest=each_alone)
    return without(node, "weight") | {"pos_weight" if each_alone else "weight": weights}


def _with_tensors(node: dict[str, Any], precision: str) -> dict[str, Any]:
    weights = (key for key, value in node.items() if key.endswith("weight") and isinstance(value, list))
    return node | {key: torch.tensor(node[key], dtype=devices.weight_dtype(precision)) for key in weights}
