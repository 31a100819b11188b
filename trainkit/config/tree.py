"""A composed config: plain nested values, and where they came from."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Values = dict[str, Any]
COMPONENTS = ("model", "data", "loss", "optim", "schedule")
GROUPS = (*COMPONENTS, "device", "sweep", "experiment")
MAY_BE_LEFT_OUT = ("optim", "schedule", "loss", "batch_size")  # of a stored config, if its own code has no use for them
COMMAND_LINE = "command line"


@dataclass
class Config:
    values: Values
    choices: dict[str, str] = field(default_factory=dict)  # the option chosen for each group
    arguments: list[str] = field(default_factory=list)  # as the user gave them
    origin: Callable[[str], str] = lambda key: "config"  # the file, or the command line, that set a key
    code: Path | None = field(default_factory=Path.cwd)  # searched first for the user's own modules
    stored_code: Path | None = None  # a run's or sweep's copy of those modules
    data_of: Path | None = None  # a run whose data this is: it is read and split as that run has stored
    repeats: bool = False  # whether this is a new run, which needs `data_of` only as long as the data is the same
    vouched: bool = True  # whether a run that is made from this counts as the user's own
    files: Callable[[], list[tuple[str, Values]]] = list  # each file that went in, with its values
    launcher: Values = field(default_factory=dict)
    hparams: Values = field(default_factory=dict)  # the swept keys, which a trial shows in HParams in place of all
    settled: bool = False  # whether keys that its own code ignores have been left out
    chose: Callable[[], set[str]] | None = None  # finds the top-level keys that the user has set. None: all.

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    def chosen(self) -> set[str]:
        return self.chose() if self.chose else set(self.values)

    def has_own(self, group: str) -> bool:
        """Whether it names something other than trainkit's own models and data, and the losses in configs/."""
        from trainkit.config.sources import option_of

        return group in self.values and option_of(group, self[group]["_target_"]) is None

    @property
    def has_own_module(self) -> bool:
        """Whether the model has turned out to be a LightningModule with its own steps."""
        return "optim" not in self.values

    def leave_out(self, reasons: dict[str, str]) -> list[str]:
        """Removes keys that would be ignored, and returns a problem for each that the user has set."""
        found = [key for key in reasons if key in self.values and key in self.chosen()]
        problems = [f"'{key}' is set ({self.origin(key)}), but {reasons[key]}. Remove it." for key in found]
        self.values = without(self.values, *reasons)
        self.choices, self.settled = without(self.choices, *reasons), True
        return problems


def without(node: Values, *keys: str) -> Values:
    return {key: value for key, value in node.items() if key not in keys}


def data_key(config: Config) -> str:
    """The same for configs that read the same rows into the same splits."""
    return json.dumps(
        [without(config["data"], "augment", "scale_target"), config["folds"], config["init"]], sort_keys=True
    )


def flatten(values: Values, prefix: str = "") -> Values:
    flat: Values = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def merge(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: merge(base.get(key), value) for key, value in over.items()}


def targets(node: Any) -> Iterator[Any]:
    """Every name of code in a config, however deep."""
    if isinstance(node, dict) and "_target_" in node:
        yield node["_target_"]
    if isinstance(node, dict) and isinstance(node.get("collate"), str):
        yield node["collate"]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list | tuple) else ():
        yield from targets(child)


def map_text(node: Any, change: Callable[[str], str]) -> Any:
    """`node` with each text in it changed. YAML's !!pairs gives tuples, which OmegaConf takes for lists."""
    if isinstance(node, dict):
        return {key: map_text(value, change) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [map_text(value, change) for value in node]
    return change(node) if isinstance(node, str) else node
