"""The data and the model, built from a config. Using a stored run needs these alone, and so imports no Lightning."""

import json

import torch
from torch import nn

from trainkit.config.sources import option_of, shipped
from trainkit.config.targets import instantiate, refusals
from trainkit.config.tree import Config, Values
from trainkit.data.dataset import Data
from trainkit.data.description import Description
from trainkit.data.seeds import derive, seed_globals
from trainkit.data.splits import Splitter
from trainkit.errors import Mistake, Problems
from trainkit.training import devices
from trainkit.training.objective import Objective
from trainkit.training.predictor import Predictor

SPLIT_KEYS = ("val_size", "test_size", "split_seed")
DATASET_KEYS = ("task", "workers")  # trainkit's, not arguments of a user's Dataset


def without(node: Values, *keys: str) -> Values:
    return {key: value for key, value in node.items() if key not in keys}


def data_node(config: Config) -> Values:
    own = option_of("data", config["data"]["_target_"]) is None
    return without(config["data"], "augment", *SPLIT_KEYS, *(DATASET_KEYS if own else ()))


def load_data(config: Config, loaded: dict[str, Data] | None = None) -> Data:
    loaded = {} if loaded is None else loaded
    key = json.dumps(without(config["data"], "augment"), sort_keys=True)
    if key not in loaded:
        loaded.clear()  # one data set at a time keeps a worker's memory flat
        splitter = Splitter(*(config["data"][name] for name in SPLIT_KEYS))
        seed_globals(derive(splitter.split_seed))  # a Dataset that makes its own rows gets the same ones each time
        found = instantiate(data_node(config), {"splitter": splitter})
        if not isinstance(found, Data):
            from trainkit.data.custom import from_dataset

            options = {name: config["data"].get(name, shipped("data")["custom"][name]) for name in DATASET_KEYS}
            found = from_dataset(config["data"]["_target_"], found, splitter, **options)
        loaded[key] = found
    return loaded[key]


def label(config: Config, group: str) -> str:
    """A component's short name."""
    target = config[group]["_target_"]
    return option_of(group, target) or target.rpartition(".")[2]


def build_predictor(config: Config, description: Description, device: torch.device, batch_size: int) -> Predictor:
    precision, problems = str(config["precision"]), Problems()
    dtype = devices.weight_dtype(precision)
    with problems.collect(), refusals(f"model '{label(config, 'model')}'"):
        model = instantiate(config["model"], description.sizes())
        if not isinstance(model, nn.Module):
            raise Mistake(f"model._target_ must give an nn.Module, but gives a {type(model).__name__}.")
    with problems.collect(), refusals(f"loss '{label(config, 'loss')}'"):
        weights = {
            key: value for key, value in config["loss"].items() if key.endswith("weight") and isinstance(value, list)
        }
        loss = instantiate(config["loss"] | {key: torch.tensor(value, dtype=dtype) for key, value in weights.items()})
        objective = Objective(loss, label(config, "loss"), description, dtype)
    problems.report()
    return Predictor(model.to(dtype), objective, precision, device, batch_size)
