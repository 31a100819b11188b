"""From the command line and YAML files to one resolved Config."""

import copy
import functools
import importlib.util
import itertools
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainkit.config import overrides, stored
from trainkit.config.interpolation import escaped
from trainkit.config.overrides import Override
from trainkit.config.repository import GatedRepository
from trainkit.config.sources import (
    HOME,
    ROOT_CONFIG,
    SUFFIXES,
    ExperimentSource,
    YamlSource,
    default_choices,
    option_of,
    provider,
    root_values,
    shipped,
)
from trainkit.config.tree import COMPONENTS, GROUPS, MAY_BE_LEFT_OUT, Config, Values, flatten, without
from trainkit.config.validate import validate
from trainkit.errors import Mistake, Problems, import_extra, suggest
from trainkit.files import shown
from trainkit.runs.folder import Folder, RunFolder

HYDRA_KEYS = ("hydra.launcher.", "hydra.searchpath")  # the rest configure a run loop that trainkit does not use
ALIASES = {"cuda": "gpu", "ce": "cross_entropy", "mae": "l1", "csv": "table", "none": "constant"}


@contextmanager
def _hydra() -> Iterator[None]:
    """Hydra's errors as mistakes, and its one global setting put back for a program that uses Hydra itself."""
    base = version.VersionBase.instance()
    before = base.getbase()
    version.setbase("1.3")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        lines = str(error).partition("\n\n")[0].partition("full_key")[0].splitlines()
        key = getattr(error, "full_key", None)
        raise Mistake((f"{key}: " if key else "") + " ".join(line.strip() for line in lines).strip()) from None
    finally:
        base.version_base = before


class Composer:
    """Composes configs from one search path. It remembers each choice of groups, which a sweep asks for often."""

    def __init__(self, config_dir: str | None = None, config_name: str | None = None, trust: bool = False) -> None:
        self.name = re.sub(r"\.ya?ml$", "", config_name or ROOT_CONFIG)
        if config_dir and not Path(config_dir).is_dir():
            raise Mistake(f"--config-dir {config_dir} is not a folder.")
        self.trust = trust
        self.repeated: Config | None = None
        self._stored_code: Path | None = None
        self._source: Path | None = None  # the run or sweep that the config comes from
        if config_dir and self.name == "config" and RunFolder.at(config_dir):
            self.repeated = stored.open_config(RunFolder.open(config_dir), trust)
            self._source, config_dir, self.name = self.repeated.data_of, None, ROOT_CONFIG
        own = [Path(config_dir).absolute()] if config_dir else []
        self.configs = list(dict.fromkeys([*own, Path.cwd() / "configs", HOME / "configs"]))
        self.experiments = [
            *(folder / "experiment" for folder in own),
            Path.cwd() / "experiments",
            HOME / "experiments",
        ]
        self._composed: dict[tuple[str, ...], tuple[Values, Values]] = {}

    @functools.cached_property
    def loader(self) -> ConfigLoaderImpl:
        return self._loader([])

    def _loader(self, experiments: list[Path]) -> ConfigLoaderImpl:
        search_path = create_config_search_path(None)
        sources = [(ExperimentSource, folder) for folder in experiments]
        sources += [(YamlSource, folder) for folder in self.configs[:-1]]  # type: ignore[misc]
        sources += [(ExperimentSource, folder) for folder in dict.fromkeys(self.experiments)]
        for source, folder in reversed([*sources, (YamlSource, self.configs[-1])]):
            SourcesRegistry.instance().register(source)
            if folder.is_dir():
                search_path.prepend(provider(self.name), f"{source.scheme()}://{folder}")
        loader = ConfigLoaderImpl(search_path)
        # In a lambda, because Hydra deep-copies its repository, and would copy a method's object along with it.
        loader.repository = GatedRepository(search_path, self.trust, lambda *found: self._take_from(*found))
        return loader

    def _take_from(self, folder: Folder, names_code: bool) -> None:
        """As an experiment, a stored file runs today's code. Its folder's copy serves where none of that is here."""
        self._source = folder.path
        names = [path for path in folder.code.glob("*") if path.stem.isidentifier()]
        if names_code and not any(Path(path.name).exists() or importlib.util.find_spec(path.stem) for path in names):
            self._stored_code = folder.code

    def options(self, group: str) -> list[str]:
        with _hydra():
            return self.loader.repository.get_group_options(group)

    def is_group(self, override: Override) -> bool:
        name = override.key.partition("@")[0]
        if "." in name or isinstance(override.value, dict):
            return False
        return name in GROUPS or (name not in root_values() and bool(self.options(name)))

    def compose(self, given: Sequence[Override], arguments: Sequence[str] = (), checked: bool = True) -> Config:
        """Raises one Mistake that holds every problem with keys, types and ranges.

        A sweep asks for it not `checked`, and so not resolved either, because each trial has yet to add its values.
        """
        problems = Problems()
        selections, settings, files = [], [], []
        for override in given:
            with problems.collect():
                if override.key == "experiment" and override.value is None:
                    continue
                if override.key == "experiment" and str(override.value).endswith(SUFFIXES):
                    file = Path(override.value).expanduser().absolute()
                    files = [file.parent] if file.is_file() else []
                    selections.append(f"experiment='{file.stem}'" if files else self._selection(override))
                elif self.is_group(override):
                    selections.append(self._selection(override))
                elif override.key.startswith("hydra.") and not override.key.startswith(HYDRA_KEYS):
                    advice = "Set out=FOLDER instead." if override.key.endswith(".dir") else "Remove it."
                    raise Mistake(f"trainkit has no use for '{override.key}' ({override.origin}). {advice}")
                elif override.key == "hydra.searchpath":
                    selections.append(f"hydra.searchpath={override.value}")
                else:
                    settings.append(override)
        unknown_choice = bool(problems)

        loader = self._loader(files) if files else self.loader
        values, hydra = copy.deepcopy(self._groups(loader, selections, files))
        choices = {group: name for group, name in hydra["choices"].items() if group in GROUPS and name}
        if self.repeated:
            switched = {override.key for override in given} & set(GROUPS)
            if "experiment" in switched:
                raise Mistake("an experiment cannot be laid over a stored run. Give one or the other.")
            values |= {key: value for key, value in escaped(self.repeated.values).items() if key not in switched}
            choices |= {group: name for group, name in self.repeated.choices.items() if group not in switched}
        values["hydra"] = {"launcher": hydra["launcher"]}
        for override in settings:
            with problems.collect():
                overrides.apply(values, override)
        if not self.repeated:
            _drop_leftovers(values, choices)
        launcher = values.pop("hydra")["launcher"]
        if isinstance(values.get("sweep"), dict) and isinstance(values["sweep"].get("space"), dict):
            values["sweep"]["space"] = flatten(hydra["params"]) | flatten(values["sweep"]["space"])

        def origin(key: str) -> str:
            typed = [*settings, *(override for override in given if override.key == key)]
            places = [(override.origin, {override.key: override.value}) for override in reversed(typed)]
            for place, node in itertools.chain(places, reversed(config.files())):
                if any(_related(key, name) for name in flatten(node)):
                    return place
            return "config"

        config = Config(resolve(values) if checked else values, choices, list(arguments), origin, launcher=launcher)
        config.files = functools.cache(lambda: self._files(loader, selections))
        config.stored_code = self._stored_code
        as_composed = dict(choices)
        config.chose = functools.cache(lambda: self._chosen(given, values, as_composed, config.files()))
        if self.repeated and self.repeated.stored_code:
            config.code, config.stored_code = self.repeated.code, self.repeated.stored_code
        problems += [
            f"unknown key 'hydra.launcher.{key}' (command line). {suggest(key, hydra['launcher_keys'])}"
            for key in launcher.keys() - hydra["launcher_keys"]
        ]
        # After an unknown choice, that group's keys would be judged against the wrong option.
        unsure = {override.key for override in given if unknown_choice and self.is_group(override)}
        if checked:
            problems += validate(config, settings, skip=set(GROUPS) if unsure & {"data", "experiment"} else unsure)
        problems.report()
        if checked and self._source:
            config.data_of, config.repeats = stored.with_the_same_data(self._source, config), True
        return config

    def _chosen(
        self, given: Sequence[Override], raw: Values, choices: Values, files: list[tuple[str, Values]]
    ) -> set[str]:
        """The top-level keys that the user has set. One that they refer to, as ${optim.lr}, serves some purpose."""
        own = (values for place, values in files if not Path(place).absolute().is_relative_to(HOME / "configs"))
        found = {override.key.partition(".")[0] for override in given} | {key for values in own for key in values}
        # A file of the user's may have the name of trainkit's data, but not its choices.
        shipped_data = any(Path(place).absolute().is_relative_to(HOME / "configs" / "data") for place, _ in files)
        defaults = default_choices(choices.get("data", "") if shipped_data else "")
        for group, default in defaults.items() if not self.repeated else ():
            found |= {group} if choices.get(group, default) != default else set()
        return found - referred_to(raw)

    def _selection(self, override: Override) -> str:
        """A choice of group, as Hydra takes it."""
        group, value = override.key.partition("@")[0], override.value
        if group not in GROUPS and (override.prefix == "~" or isinstance(value, list)):
            return f"{override.prefix}{override.key}" + (f"={value}" if value else "")
        options, name = self.options(group), re.sub(r"\.ya?ml$", "", str(value))
        folder, _, leaf = name.rpartition("/")
        if leaf not in (self.options(f"{group}/{folder}") if folder else options):
            if group == "hydra/launcher" and name.startswith("submitit"):
                import_extra("hydra_plugins.hydra_submitit_launcher", "slurm")
            meant = ALIASES[name] if ALIASES.get(name) in options else name
            raise Mistake(f"unknown {group} '{value}' ({override.origin}). {suggest(meant, options)}")
        return f"{'' if override.key in GROUPS else override.prefix}{override.key}='{name}'"

    def _groups(self, loader: ConfigLoaderImpl, selections: list[str], files: list[Path]) -> tuple[Values, Values]:
        """What Hydra makes of the files alone: the job's values, and the little of its own node that is used."""
        key = (*selections, *map(str, files))
        if key not in self._composed:
            with _hydra():
                try:
                    config = loader.load_configuration(self.name, selections, RunMode.RUN)
                except HydraException as error:
                    if getattr(error, "options", None) and (missing := getattr(error, "missing_cfg_file", None)):
                        where = str(error).partition(":")[0].removeprefix("In ").strip("'")
                        group, _, name = missing.rpartition("/")
                        raise Mistake(f"unknown {group} '{name}' ({where}). {suggest(name, error.options)}") from None  # type: ignore[attr-defined]
                    raise
                values: Any = OmegaConf.to_container(config)
                hydra = values.pop("hydra")
            used = {
                "choices": hydra["runtime"]["choices"],
                "launcher": hydra["launcher"],
                "launcher_keys": list(hydra["launcher"]),
                "params": hydra["sweeper"].get("params") or {},
            }
            self._composed[key] = values, used
        return self._composed[key]

    def _files(self, loader: ConfigLoaderImpl, selections: list[str]) -> list[tuple[str, Values]]:
        """Each file that goes into the config, in order, with its values in their place."""
        found = []
        with _hydra():
            for default in loader.compute_defaults_list(self.name, selections, RunMode.RUN).defaults:
                assert default.config_path
                result = loader.repository.load_config(default.config_path)
                if result and result.provider == provider(self.name):
                    values: Any = OmegaConf.to_container(result.config)
                    found.append((shown(result.path), {default.package: values} if default.package else values))
        return found + ([(self.repeated.origin(""), self.repeated.values)] if self.repeated else [])


def referred_to(raw: Values) -> set[str]:
    text = json.dumps(raw, default=str)
    return {key for key in MAY_BE_LEFT_OUT if re.search(rf"\$\{{{key}\b", text)}


def resolve(values: Values) -> Values:
    """With every ${interpolation} filled in."""
    setup_globals()
    model = values["model"] if isinstance(values.get("model"), dict) else {}
    option = option_of("model", model.get("_target_"))
    suits = {
        "_mlp_lr": option in ("mlp", "auto") and model.get("features", True),
        "_finetune_lr": option == "pretrained" and model.get("finetune") is True,
    }
    if rate := next((rate for rate in suits if suits[rate] and rate in values), None):
        values = values | {"_adam_lr": values[rate]}
    with _hydra():
        resolved: Any = OmegaConf.to_container(OmegaConf.create(values), resolve=True)
    return without(resolved, "_adam_lr", *suits)


def _related(key: str, name: str) -> bool:
    """Whether setting `name` sets `key`: they are the same, or one lies inside the other."""
    return f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.")


def _drop_leftovers(values: Values, choices: dict[str, str]) -> None:
    """A `_target_` set over a shipped option does not inherit that option's arguments, which it may not take."""
    for group in COMPONENTS:
        node, option = values.get(group), shipped(group).get(choices.get(group, ""))
        if isinstance(node, dict) and option and option["_target_"] not in ("???", node.get("_target_")):
            kept = {"lr", *root_values().get(group, ())}
            values[group] = {k: v for k, v in node.items() if k in kept or k not in option or option[k] != v}


def parse_all(arguments: Sequence[str], sweeping: bool = False) -> list[Override]:
    problems, parsed = Problems(), []
    for argument in arguments:
        with problems.collect():
            parsed.append(overrides.parse(argument, sweeping))
            if parsed[-1].space and not sweeping:
                raise Mistake(f"'{argument}' has several values. Add -m to sweep them, or write a list as [a,b].")
    problems.report()
    return parsed


def compose(arguments: Sequence[str], composer: Composer | None = None) -> Config:
    return (composer or Composer()).compose(parse_all(arguments), arguments)
