"""The config of a stored run: opening it, and what may change when it resumes."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainkit.config import gate, overrides
from trainkit.config.gate import foreign_targets
from trainkit.config.overrides import Override
from trainkit.config.sources import option_of, root_values, shipped
from trainkit.config.tree import COMMAND_LINE, COMPONENTS, MAY_BE_LEFT_OUT, Config, Values, flatten, merge, without
from trainkit.config.validate import validate
from trainkit.errors import Mistake, Problems, suggest
from trainkit.files import shown
from trainkit.runs import migration
from trainkit.runs.folder import Folder, RunFolder, open_run

BACKBONES = ("model.image", "model.text")  # may be another copy of the same files
RESUMABLE: tuple[str, ...] = ("epochs", "patience", "device", "threads", "save_every", "log_every", "report_every")
RESUMABLE += ("data.path", "data.test_path", "data.workers", "trainer.max_steps", "data.image_root", *BACKBONES)


def open_config(folder: RunFolder, trusted: bool = False) -> Config:
    values, file = gate.admit(folder.config, folder, trusted), shown(folder.path / "config.yaml")
    config = Config(
        without(merge(root_values(), values), *(set(MAY_BE_LEFT_OUT) - set(values)))
        | {"sweep": shipped("sweep")["grid"]},
        folder.record.get("choices", {}),
        origin=lambda key: file,
        data_of=folder.path,
        settled=True,
    )
    Problems(validate(config)).report()
    return with_code_of(folder, config)


def with_code_of(folder: Folder, config: Config) -> Config:
    """A config that names no code has shown no right to its folder's, and gets none."""
    if not foreign_targets(config.values):
        return replace(config, code=None)
    cwd = folder.record.get("cwd")
    return replace(config, code=Path(cwd) if cwd else None, stored_code=folder.code)


def with_the_same_data(source: Path, config: Config) -> Path | None:
    """The run in `source`, if `config` repeats its data settings. Then it must repeat its rows too."""
    with suppress(Mistake):
        folder = open_run(source)
        theirs = migration.config(folder.config, folder)
        if theirs.get("folds") == config["folds"] and all(
            theirs.get("data", {}).get(key) == value
            for key, value in config["data"].items()
            if key not in ("path", "test_path", "image_root", "augment", "scale_target", "collate", "workers")
        ):
            return folder.path
    return None


def storable(config: Config) -> Values:
    """What config.yaml holds. With no `out`, repeating the run makes a new folder."""
    return {key: value for key, value in config.values.items() if key != "sweep"} | {"out": None}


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
    if "trainer.max_steps" in changes and changes["trainer.max_steps"][0] is None:
        problems.append("this run has no budget in steps to change. Set epochs instead.")
    for key in changes.keys() - {"trainer"}:
        with problems.collect():
            labels_file = key == "data.target" and option_of("data", values["data"]["_target_"]) == "arrays"
            if not labels_file and key not in allowed and key.partition(".")[0] not in allowed:
                raise _fixed(key, allowed)
    problems.report()
    return replace(new, origin=config.origin), changes


def _fixed(key: str, allowed: Sequence[str]) -> Mistake:
    return Mistake(
        f"'{key}' cannot change in a stored run: only {', '.join(allowed)} can. "
        "To change it, start a new run from this one's weights with init=RUN."
    )
