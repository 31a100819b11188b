"""A config's data: read afresh, or as a stored run read it."""

from contextlib import suppress
from dataclasses import replace

from trainkit.config.sources import option_of, shipped
from trainkit.config.targets import as_callable, instantiate
from trainkit.config.tree import Config, Values, data_key, without
from trainkit.config.validate import AUTO
from trainkit.data.dataset import Data
from trainkit.data.loaders import from_loaders, is_loaders
from trainkit.data.seeds import derive, seed_globals
from trainkit.data.splits import Inherited, Kept, Splitter
from trainkit.data.targets import CLASSIFICATION, MULTILABEL, REGRESSION, Purpose
from trainkit.errors import Mistake
from trainkit.files import shown
from trainkit.jobs.parts import is_pretrained
from trainkit.runs import kept, migration
from trainkit.runs.folder import RunFolder, open_run

SPLIT_KEYS = ("val_size", "test_size", "split_seed")
SHAPES_THE_SPLIT = ("val_size", "test_size", "split", "split_by")
SUITS = dict.fromkeys(["cross_entropy", "nll"], CLASSIFICATION) | dict.fromkeys(["mse", "l1", "huber"], REGRESSION)
SUITS |= {"bce": MULTILABEL, "torch.nn.BCELoss": MULTILABEL, "torch.nn.SmoothL1Loss": REGRESSION}


def data_node(config: Config) -> Values:
    """Without the keys that are trainkit's, and no arguments of the source."""
    own = shipped("data")["custom"] if config.has_own("data") else ["augment", "task", "scale_target", *SPLIT_KEYS]
    return without(config["data"], *(key for key in own if key != "_target_"))


def collate_node(config: Config) -> Values | None:
    collate = config["data"].get("collate")
    return {"_target_": collate} if isinstance(collate, str) else collate


def purpose_of(config: Config) -> Purpose:
    loss, task = config.values.get("loss", {}), config["data"].get("task")
    suits = SUITS.get(option_of("loss", loss.get("_target_")) or loss.get("_target_", ""))
    ignored = loss.get("ignore_index", None if suits in (MULTILABEL, REGRESSION) else -100)
    own = config.has_own("model"), config.has_own("loss") and not suits
    return Purpose(task, suits, ignored, *own, untouched=not loss, reads_text=is_pretrained(config))


def load_data(config: Config, loaded: dict[str, Data] | None = None) -> Data:
    """`loaded` keeps data between a sweep's trials."""
    loaded, folder = {} if loaded is None else loaded, config.data_of and RunFolder(config.data_of)
    fresh = data_key(config) + str(purpose_of(config)) * ("task" in config["data"] or config.has_own("data"))
    key = f"{fresh}{config.data_of or ''}"
    if folder and fresh in loaded and loaded[fresh].fingerprint == folder.recorded("data_fingerprint"):
        return loaded[fresh]
    if key not in loaded:
        loaded.clear()  # one data set at a time keeps a worker's memory flat
        folds = None if config["folds"] == AUTO else config["folds"]
        splitter = Splitter(**{name: config["data"][name] for name in SPLIT_KEYS}, folds=folds)
        splitter = replace(splitter, inherited=_inherited(config))
        if folder:
            with suppress(*[Mistake] * config.repeats):  # a repeat may well be of other data
                loaded[key] = _read_as_stored(config, splitter, folder)
        loaded[key] = loaded.get(key) or _read(config, splitter)
    return loaded[key] if loaded[key].splits else loaded.pop(key)  # a loader has state, and serves one run


def _inherited(config: Config) -> Inherited | None:
    """Unless the user has asked for splits of another kind or size. A stored run has its own."""
    if not config["init"] or (config.data_of and not config.repeats):
        return None
    source = open_run(config["init"])
    same = all(source.config.get("data", {}).get(key) == config["data"].get(key) for key in SHAPES_THE_SPLIT)
    marked = source.record.get("targets")
    return Inherited(kept.rows(source), marked) if same and marked and kept.is_whole(source) else None


def _read(config: Config, splitter: Splitter) -> Data:
    name, purpose = config["data"]["_target_"], purpose_of(config)
    if config.has_own_module and name == config["model"]["_target_"]:
        return from_loaders(name, None)
    seed_globals(derive(splitter.split_seed))  # a Dataset that makes its own rows gets the same ones each time
    offers: Values = {"splitter": splitter} | ({} if config.has_own("data") else {"purpose": purpose})
    if config.has_own_module and "batch_size" in config.values:
        offers["batch_size"] = config["batch_size"]
    found = instantiate(data_node(config), offers)
    if isinstance(found, Data):
        return found
    if is_loaders(found):
        return from_loaders(name, found)
    from trainkit.data.custom import from_dataset

    workers, collate = (shipped("data")["custom"] | config["data"])["workers"], collate_node(config)
    return from_dataset(name, found, splitter, purpose, workers, as_callable(collate) if collate else None)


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

    stored = Kept(kept.description(folder).as_read(), None if old else kept.rows(folder), fingerprint, refusal)
    if old:
        from trainkit.runs.old_splits import with_rows

        stored = with_rows(stored, splitter, config["data"], read)
    if (data := read(stored)).fingerprint != stored.fingerprint:
        raise Mistake(refusal)
    return replace(data, description=replace(data.description, media=stored.description.media))
