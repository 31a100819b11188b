"""Every file that Hydra loads comes through here, so that those in a run or sweep folder pass the gate."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import GroupDefault
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from trainkit.config import gate
from trainkit.config.interpolation import without_calls
from trainkit.config.sources import HOME
from trainkit.config.tree import COMPONENTS, GROUPS, Values
from trainkit.runs.folder import Folder, holder_of

PLAIN_NAME = re.compile(r"\w[\w.-]*")


class GatedRepository(ConfigRepository):
    def __init__(self, search_path: ConfigSearchPath, trusted: bool, on_folder: Callable[[Folder, bool], None]) -> None:
        """`on_folder` is told of each folder that a file comes from, and whether the file names code."""
        super().__init__(search_path)
        self.trusted, self.on_folder = trusted, on_folder

    def load_config(self, config_path: str) -> ConfigResult | None:
        result = super().load_config(config_path)
        if result and (folder := _holder(result, config_path)):
            values: Any = OmegaConf.to_container(result.config)
            if not self.trusted and (reaches := list(_reaches(result, config_path, values))):
                raise gate.Untrusted(folder, reaches)
            result.config = OmegaConf.create(gate.admit(without_calls(values), folder, self.trusted))
            self.on_folder(folder, bool(gate.foreign_targets(values)))
        return result


def _holder(result: ConfigResult, config_path: str) -> Folder | None:
    if result.path.startswith("file://"):  # from hydra.searchpath: Hydra's own source names the folder alone
        file = Path(result.path.removeprefix("file://"), config_path.removesuffix(".yaml") + ".yaml")
    elif os.path.isabs(result.path) and not Path(os.path.abspath(result.path)).is_relative_to(HOME / "configs"):
        file = Path(result.path)
    else:
        return None
    # Both ways, since a link may lead into a folder or out of one.
    return holder_of(Path(os.path.abspath(file))) or holder_of(file.resolve())


def _reaches(result: ConfigResult, config_path: str, values: Values) -> Iterator[str]:
    """The ways, besides a target, in which a file could bring in code: a launcher, a swept key or another file."""
    group, package = config_path.rpartition("/")[0], result.header["package"]
    if package != "_global_" and (package or group not in ("", "device", *COMPONENTS)):
        yield f"what {config_path} sets"
    if "hydra" in values:
        yield "its hydra settings"
    if gate.hidden_in_space(values):
        yield "its sweep.space"
    for entry in result.defaults_list or ():
        if isinstance(entry, GroupDefault):
            name = f"{entry.group}: {entry.value}"
            plain = str(entry.group).lstrip("/") in GROUPS and PLAIN_NAME.fullmatch(str(entry.value))
        else:
            name = entry.path  # type: ignore[attr-defined]
            plain = PLAIN_NAME.fullmatch(name)
        if entry.package or not plain:
            yield f"'{name}' in its defaults"
