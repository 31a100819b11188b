"""Where YAML files are found, and how they are read."""

import copy
import functools
import re
from pathlib import Path
from typing import Any

import yaml
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainkit.config.interpolation import escaped
from trainkit.config.tree import COMPONENTS, GROUPS, Values, merge
from trainkit.errors import Mistake
from trainkit.files import shown
from trainkit.runs.folder import RunFolder

_PACKAGE = Path(__file__).parent.parent
# In a checkout the folders lie beside the package. Found from here, because an editable install has a stale copy.
HOME = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent
ROOT_CONFIG = "trainkit"
SUFFIXES = (".yaml", ".yml", ".YAML", ".YML")
MAX_YAML_BYTES = 1 << 20
MAX_YAML_NODES = 100_000  # after aliases are expanded
# Names of files, columns and classes: `no` and `010` mean themselves.
TEXT_KEYS = {"path", "test_path", "target", "ignore", "missing", "not_missing", "split_by", "sheet", "out", "init"}
TEXT_KEYS |= {"label_separator", "image_root"}
_TAG = "tag:yaml.org,2002:"


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    pass


_Loader.add_implicit_resolver(_TAG + "float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789"))


def read_yaml(path: Path) -> Values:
    try:
        if path.stat().st_size > MAX_YAML_BYTES:
            raise Mistake(f"{shown(path)} is larger than a config may be, {MAX_YAML_BYTES >> 20} MiB.")
        loader = _Loader(path.read_bytes())
        node = loader.get_single_node()
        if node is None:
            return {}
        _prepare(node, False, [MAX_YAML_NODES])
        values = loader.construct_document(node)
    except OSError as error:
        raise Mistake(f"cannot read {shown(path)}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tabs = " YAML is indented with spaces, not tabs." if re.search(rb"(?m)^ *\t", path.read_bytes()) else ""
        raise Mistake(f"{shown(path)}{line}: {error.problem}.{tabs}") from None
    except yaml.YAMLError:
        raise Mistake(f"{shown(path)} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise Mistake(f"{shown(path)} is nested too deeply, or refers to itself.") from None
    if not isinstance(values, dict):
        raise Mistake(f"{shown(path)} must hold `key: value` lines, each with a space after its colon.")
    return values


def _prepare(node: yaml.Node, text: bool, budget: list[int]) -> None:
    """Keeps names as they are written, and refuses a key that is set twice."""
    budget[0] -= 1
    if budget[0] < 0:
        raise yaml.MarkedYAMLError(problem=f"it has more than {MAX_YAML_NODES:,} values")
    if isinstance(node, yaml.ScalarNode):
        octal = node.tag == _TAG + "int" and re.fullmatch(r"0\d+", node.value)
        if (text and node.tag != _TAG + "null") or node.tag == _TAG + "timestamp":
            node.tag = _TAG + "str"
        elif octal:
            node.value = str(int(node.value))
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _prepare(item, text, budget)
    else:
        # A user's own class gets its arguments with their ordinary types.
        own = any(key.value == "_target_" and not str(value.value).startswith("trainkit.") for key, value in node.value)
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
            if key.tag != _TAG + "merge":
                key.tag = _TAG + "str"
            _prepare(value, key.value in TEXT_KEYS and not own, budget)


class YamlSource(ConfigSource):
    """A folder of configs."""

    @staticmethod
    def scheme() -> str:
        return "trainkit-configs"

    def place(self, config_path: str) -> Path | None:
        return Path(self.path, config_path)

    def file(self, config_path: str) -> Path | None:
        place = self.place(re.sub(r"\.ya?ml$", "", config_path))
        files = [Path(f"{place}{suffix}") for suffix in SUFFIXES] if place else []
        return next((file for file in files if file.is_file()), None)

    def load_config(self, config_path: str) -> ConfigResult:
        path = self.file(config_path)
        assert path
        values, real = read_yaml(path), path.resolve()
        if real.name == "config.yaml" and RunFolder.at(real.parent):
            values = escaped(values)
        header = re.search(r"(?m)^\W*#\s*@package\s+(\S+)", path.read_bytes().decode(errors="ignore"))
        package = header[1] if header else None
        if config_path.startswith("experiment/"):
            package = package or "_global_"
            _groups_by_name(values)
        elif self.provider == provider(path.stem) and "/" not in config_path and path.stem != ROOT_CONFIG:
            _groups_by_name(values)
            _over_the_root(values)
        try:
            config = OmegaConf.create(values)
        except OmegaConfBaseException as error:
            raise Mistake(f"{shown(path)}: {str(error).splitlines()[0]}") from None
        return ConfigResult(self.provider, str(path), config, {"package": package})

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        place = self.place(config_path)
        return place is not None and place.is_dir()

    def is_config(self, config_path: str) -> bool:
        return self.file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        place = self.place(config_path)
        entries = [path for path in place.iterdir() if not path.name.startswith(".")] if place else []
        groups = [path.name for path in entries if path.is_dir() and results_filter != ObjectType.CONFIG]
        files = [path.stem for path in entries if path.suffix in SUFFIXES and results_filter != ObjectType.GROUP]
        return sorted({*groups, *files})


class ExperimentSource(YamlSource):
    """A folder of any name, seen as the group `experiment`."""

    @staticmethod
    def scheme() -> str:
        return "trainkit-experiments"

    def place(self, config_path: str) -> Path | None:
        group, _, rest = config_path.partition("/")
        return Path(self.path, rest) if group == "experiment" else None


def provider(primary_config: str) -> str:
    """Hydra's label for trainkit's sources. It is also how a source learns which config is the primary one."""
    return f"trainkit for {primary_config}"


def _over_the_root(values: Values) -> None:
    """Lets a primary config of the user's own say only what differs from trainkit's."""
    entries, choices = [ROOT_CONFIG], []
    for entry in values.get("defaults") or []:
        group = str(next(iter(entry), "")).removeprefix("override ").lstrip("/") if isinstance(entry, dict) else ""
        if group in GROUPS or group.startswith("hydra/"):
            choices.append({f"override /{group}": next(iter(entry.values()))})
        elif entry not in (ROOT_CONFIG, "_self_"):
            entries.append(entry)
    values["defaults"] = [*entries, *choices, "_self_"]


def _groups_by_name(values: Values) -> None:
    """Lets an experiment say `model: lenet` for Hydra's `override /model: lenet`."""
    named = [group for group in GROUPS if isinstance(values.get(group), str)]
    if named and isinstance(values.setdefault("defaults", []), list):
        defaults = values["defaults"]
        end = len(defaults) - (defaults[-1:] == ["_self_"])
        defaults[end:end] = [{f"override /{group}": values.pop(group)} for group in named]


@functools.cache
def _shipped() -> dict[str, dict[str, Values]]:
    root = read_yaml(HOME / "configs" / f"{ROOT_CONFIG}.yaml")
    found = {"": {"root": root}}
    for group in (*COMPONENTS, "device", "sweep"):
        files = {path.stem: read_yaml(path) for path in sorted((HOME / "configs" / group).glob("*.yaml"))}
        found[group] = {name: merge(root.get(group, {}), node.get(group, node)) for name, node in files.items()}
    return found


def shipped(group: str) -> dict[str, Any]:
    """trainkit's own options for a group, by name."""
    return copy.deepcopy(_shipped()[group])


def root_values() -> Values:
    return {key: value for key, value in shipped("")["root"].items() if key != "defaults" and key[0] != "_"}


def default_choices(data: str) -> dict[str, str]:
    """For each group: the root config's, or where this kind of data has its own, that one."""
    file = HOME / "configs" / "data" / f"{data}.yaml"
    entries = _shipped()[""]["root"]["defaults"] + (read_yaml(file).get("defaults", []) if file.is_file() else [])
    pairs = (pair for entry in entries if isinstance(entry, dict) for pair in entry.items())
    return {group.removeprefix("override /"): name for group, name in pairs if name}


def option_of(group: str, target: object) -> str | None:
    """The name of the shipped option that has this `_target_`."""
    return next((name for name, node in _shipped()[group].items() if node.get("_target_") == target), None)
