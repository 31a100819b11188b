"""The config of a stored run: whether its code may run, and what may change when it resumes."""

import copy
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainkit.config import overrides
from trainkit.config.overrides import Override
from trainkit.config.sources import option_of, root_values, shipped
from trainkit.config.tree import COMMAND_LINE, COMPONENTS, Config, Values, flatten, merge, targets
from trainkit.config.validate import validate
from trainkit.errors import Mistake, Problems, listing, suggest
from trainkit.files import shown
from trainkit.runs import trust
from trainkit.runs.folder import Folder, RunFolder

# One capitalised name and nothing after it: a longer path could reach any function that those modules import.
TORCH_CLASS = re.compile(r"torch\.(nn|optim|optim\.lr_scheduler)\.[A-Z][A-Za-z0-9]*")
RESUMABLE = ("epochs", "patience", "device", "threads", "save_every", "log_every", "report_every")
RESUMABLE += ("data.path", "data.test_path", "data.workers")  # type: ignore[assignment]


def foreign_targets(values: object) -> list[str]:
    """The targets that are neither trainkit's own nor torch's layers, losses and optimizers."""
    named = dict.fromkeys(map(str, targets(values)))
    return [t for t in named if not TORCH_CLASS.fullmatch(t) and not any(option_of(group, t) for group in COMPONENTS)]


def open_config(folder: RunFolder, trusted: bool = False) -> Config:
    values, record = folder.config, folder.record
    foreign = foreign_targets(values)
    if foreign and not trusted and not trust.is_known(values, folder.code, record.get("cwd")):
        raise untrusted(folder, foreign)
    file = shown(folder.path / "config.yaml")
    config = Config(
        merge(root_values(), values) | {"sweep": shipped("sweep")["grid"]},
        record.get("choices", {}),
        origin=lambda key: file,
        code=code_root(folder, Path(record.get("cwd", "/"))) if foreign else None,
    )
    Problems(validate(config)).report()
    return config


def untrusted(folder: Folder, foreign: list[str]) -> Mistake:
    return Mistake(
        f"{shown(folder.path)} was not made by you, or has been edited, and opening it would run {listing(foreign)}. "
        "Read its config and its code/, then add --trust (in Python, trust=True)."
    )


def storable(config: Config) -> Values:
    """What config.yaml holds. With no `out`, repeating the run makes a new folder."""
    return {key: value for key, value in config.values.items() if key != "sweep"} | {"out": None}


def code_root(folder: Folder, original: Path) -> Path:
    """The run's copy of the user's code; or the original while it is unchanged, since it may read files beside it."""
    try:
        copies = [path for path in folder.code.rglob("*") if path.is_file()]
        same = all((original / path.relative_to(folder.code)).read_bytes() == path.read_bytes() for path in copies)
    except OSError:
        same = False
    return original if same and copies else folder.code


def changed(config: Config, given: Sequence[Override], allowed: Sequence[str] = RESUMABLE) -> tuple[Config, Values]:
    """`config` with `given` applied, and what that changed as {key: [old, new]}. All else is refused."""
    problems, values = Problems(), copy.deepcopy(config.values)
    for override in given:
        with problems.collect():
            if override.key == "device" and isinstance(override.value, str):
                if override.value not in shipped("device"):
                    raise Mistake(f"unknown device '{override.value}'. {suggest(override.value, shipped('device'))}")
                override = replace(override, key="device.type")
            elif override.key in COMPONENTS and override.value == config.choices.get(override.key):
                continue
            elif override.key in (*COMPONENTS, "experiment", "sweep"):
                raise _fixed(override.key, allowed)
            overrides.apply(values, override)
    new = replace(config, values=values, origin=lambda key: COMMAND_LINE)
    Problems(problems + validate(new, given)).report()
    before, after = flatten(config.values), flatten(values)
    changes = {key: [before.get(key), after.get(key)] for key in before | after if before.get(key) != after.get(key)}
    for key in changes:
        with problems.collect():
            labels_file = key == "data.target" and option_of("data", values["data"]["_target_"]) == "arrays"
            if not labels_file and key not in allowed and key.partition(".")[0] not in allowed:
                raise _fixed(key, allowed)
    problems.report()
    return replace(new, origin=config.origin), changes


def refuse_other_data(folder: RunFolder, fingerprint: str) -> None:
    if fingerprint != folder.record["data_fingerprint"]:
        raise Mistake(
            f"the data has changed since {shown(folder.path)} was started. "
            "Give the original with data.path=, or start a new run from this one's weights with init=."
        )


def _fixed(key: str, allowed: Sequence[str]) -> Mistake:
    return Mistake(
        f"'{key}' cannot change in a stored run: only {', '.join(allowed)} can. "
        "To change it, start a new run from this one's weights with init=RUN."
    )
