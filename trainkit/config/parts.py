"""The data and the model, built from a config. Using a stored run needs these alone, and so imports no Lightning."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import nn

from trainkit.config.sources import option_of, shipped
from trainkit.config.targets import instantiate, refusals
from trainkit.config.tree import Config, Values, data_key
from trainkit.data.dataset import Data
from trainkit.data.description import Description
from trainkit.data.seeds import derive, seed_globals
from trainkit.data.splits import Kept, Splitter
from trainkit.errors import Mistake, Problems
from trainkit.files import shown
from trainkit.runs import kept, migration
from trainkit.runs.folder import RunFolder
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
    loaded, folder = {} if loaded is None else loaded, config.data_of and RunFolder(config.data_of)
    fresh, key = data_key(config), f"{data_key(config)}{config.data_of or ''}"
    if folder and fresh in loaded and loaded[fresh].fingerprint == folder.recorded("data_fingerprint"):
        return loaded[fresh]
    if key not in loaded:
        loaded.clear()  # one data set at a time keeps a worker's memory flat
        splitter = Splitter(*(config["data"][name] for name in SPLIT_KEYS))
        if folder:
            with suppress(*[Mistake] * config.repeats):  # a repeat may well be of other data
                loaded[key] = _read_as_stored(config, splitter, folder)
        loaded[key] = loaded.get(key) or _read(config, splitter)
    return loaded[key]


def _read(config: Config, splitter: Splitter) -> Data:
    seed_globals(derive(splitter.split_seed))  # a Dataset that makes its own rows gets the same ones each time
    found = instantiate(data_node(config), {"splitter": splitter})
    if isinstance(found, Data):
        return found
    from trainkit.data.custom import from_dataset

    options = {name: config["data"].get(name, shipped("data")["custom"][name]) for name in DATASET_KEYS}
    return from_dataset(config["data"]["_target_"], found, splitter, **options)


def _read_as_stored(config: Config, splitter: Splitter, folder: RunFolder) -> Data:
    old, fingerprint = migration.is_old(folder), folder.recorded("data_fingerprint")
    refusal = (
        f"the data has changed since {shown(folder.path)} was started{migration.MISREAD * old}. "
        "Give the original with data.path=, or start a new run from this one's weights with init=."
    )
    if not kept.is_whole(folder):  # reading afresh may give just what was lost
        if (data := _read(config, splitter)).fingerprint != fingerprint:
            raise Mistake(
                f"{shown(folder.path)} has a damaged data.json or splits.npz, and its data does not give them again. "
                "Restore that file, give the original data with data.path=, or start a new run with init=."
            )
        return data

    def read(stored: Kept) -> Data:
        return _read(config, replace(splitter, kept=stored))

    stored = Kept(kept.description(folder), None if old else kept.rows(folder), fingerprint, refusal)
    if old:
        from trainkit.runs.old_splits import with_rows

        stored = with_rows(stored, splitter, config["data"], read)
    if (data := read(stored)).fingerprint != stored.fingerprint:
        raise Mistake(refusal)
    return data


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
