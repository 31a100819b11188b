"""The user's own modules: imported afresh for each run, as that run stored them, and kept apart from any other's."""

import builtins
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Self

from trainkit.config import modules
from trainkit.config.gate import foreign_targets
from trainkit.config.tree import Config


class UserCode:
    """An import hook. Two runs in one process may each have their own net.py, and a file may be edited at any time.

    A module of which the run has a copy comes from that copy; or from the original while that is unchanged, since it
    may read files beside it.
    """

    def __init__(self, config: Config) -> None:
        self.needed = bool(foreign_targets(config.values))
        self.copy = config.stored_code
        self._added = [str(config.code)] if config.code else []  # to sys.path; the user's modules may add more
        self.files: dict[str, bytes] = {}  # by their names in code/, as they were when first found
        self.origins: dict[str, str] = {}
        self._unread: list[ModuleSpec] = []
        self._tops: set[str] = set()
        self._modules: dict[str, ModuleType] = {}

    @contextmanager
    def importable(self) -> Iterator[Self]:
        if not self.needed or self._is_active():
            yield self
            return
        before = list(sys.path)
        sys.path[:] = dict.fromkeys([*self._added, *before])
        importlib.invalidate_caches()
        self._tops |= {file.stem for file in self.copy.glob("*")} if self.copy else set()
        self._tops |= {name for name, module in list(sys.modules.items()) if self._is_reloadable(name, module)}
        hidden = self._take_modules()
        sys.modules.update(self._modules)
        sys.meta_path.insert(0, self)
        try:
            yield self
        finally:
            sys.meta_path.remove(self)
            self._modules = self._take_modules()
            sys.modules.update(hidden)
            self._added = [entry for entry in dict.fromkeys(sys.path) if entry not in before or entry in self._added]
            sys.path[:] = before

    def read(self) -> dict[str, bytes]:
        """The files imported so far, and those that their import statements have yet to reach."""
        while self._unread:
            spec = self._unread.pop()
            for name in modules.imported_by(self.files[modules.file_name(spec)], spec.parent):
                parts, path = name.split("."), None
                for depth in range(1, len(parts) + 1):
                    found = self.find_spec(".".join(parts[:depth]), path)
                    if not found or not (path := found.submodule_search_locations):
                        break
        return self.files

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if not self._is_active() or (top in sys.modules and top not in self._tops):
            return None
        spec, copy = _original(name, path, self.copy), self._copied(name)
        if not copy and name == top and not modules.is_own(spec):
            return None
        if copy and (not spec or _source(spec) != _source(copy)):
            if spec and spec.submodule_search_locations and copy.submodule_search_locations:
                copy.submodule_search_locations += spec.submodule_search_locations  # for what is not Python source
            spec = copy
            if str(self.copy) not in sys.path:
                sys.path.insert(0, str(self.copy))  # for loader processes that start afresh, and so have no hook
        if not spec:
            return None
        self._tops.add(top)
        if spec.origin and (source := _source(spec)) is not None:
            spec.loader = _Loader(name, spec.origin, self._import)
            if (file := modules.file_name(spec)) not in self.files:
                self.files[file], self.origins[file] = source, spec.origin
                self._unread.append(spec)
        return spec

    def _copied(self, name: str) -> ModuleSpec | None:
        if not self.copy or name.partition(".")[0] in modules.NEVER_OWN:
            return None
        place = self.copy.joinpath(*name.split("."))
        for file in (place / "__init__.py", place.with_name(f"{place.name}.py")):
            if file.is_file():
                return importlib.util.spec_from_file_location(name, file)
        return _namespace(name, [str(place)]) if place.is_dir() else None

    def _import(self, name: str, *arguments: Any, **options: Any) -> ModuleType:
        """The user's import statements, which `run.model(x)` reaches long after trainkit has returned."""
        level = arguments[3] if arguments[3:] else options.get("level")
        top = name.partition(".")[0]
        if top == "lightning" and not level and not modules.is_own(_original(top, None)):
            real, names = importlib.import_module(modules.real_name(name)), arguments[2:3] or [options.get("fromlist")]
            return (
                builtins.__import__(real.__name__, fromlist=names[0])
                if names[0] and name != top
                else modules.as_lightning()
            )
        if self._is_active() or (not level and top in sys.modules and top not in self._tops):
            return builtins.__import__(name, *arguments, **options)
        with self.importable():
            return builtins.__import__(name, *arguments, **options)

    def _is_active(self) -> bool:
        return next((finder for finder in sys.meta_path if isinstance(finder, UserCode)), None) is self

    def _is_reloadable(self, name: str, module: ModuleType) -> bool:
        spec = None if "." in name else getattr(module, "__spec__", None)
        return modules.is_own(spec) and (isinstance(spec and spec.loader, _Loader) or bool(_original(name, None)))

    def _take_modules(self) -> dict[str, ModuleType]:
        tops = self._tops - {*modules.NEVER_OWN, *sys.stdlib_module_names}
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, importer: Callable[..., ModuleType]) -> None:
        super().__init__(name, path)
        self.importer = importer

    def get_code(self, fullname: str) -> CodeType:
        """With no bytecode: code/ must stay as it was stored, and a cache misses an edit made within its second."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self.importer}
        super().exec_module(module)


def _original(name: str, path: Sequence[str] | None, copy: Path | None = None) -> ModuleSpec | None:
    """What Python would find with no hook, and no `copy` on the path."""
    for finder in sys.meta_path:
        if isinstance(finder, UserCode) or not hasattr(finder, "find_spec"):
            continue
        if finder is PathFinder and path is not None:
            # By its last name: for a folder with no __init__.py, the full one needs its parent to have been imported.
            found = PathFinder.find_spec(name.rpartition(".")[2], path)
            if found and not found.has_location:
                return _namespace(name, [str(place) for part in path if (place := Path(part, found.name)).is_dir()])
        top = finder is PathFinder and path is None
        if spec := finder.find_spec(name, [entry for entry in sys.path if entry != str(copy)] if top else path):
            return spec
    return None


def _namespace(name: str, folders: list[str]) -> ModuleSpec:
    spec = ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = folders
    return spec


def _source(spec: ModuleSpec) -> bytes | None:
    return Path(spec.origin).read_bytes() if spec.origin and spec.origin.endswith(".py") else None
