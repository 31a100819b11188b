"""The user's own modules: imported afresh for each run, and forgotten after it."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trainkit.config.stored import foreign_targets
from trainkit.config.tree import Config


@contextmanager
def importable(config: Config) -> Iterator[Callable[[], dict[str, bytes]]]:
    """Puts the config's code folder first on the path. Yields a function that reads the files imported from it.

    Two runs in one process may each have their own net.py, and a file may be edited between runs.
    """
    root = config.code
    if root is None or not foreign_targets(config.values):
        yield dict
        return
    tops = {path.stem for path in root.glob("*.py")} | {path.parent.name for path in root.glob("*/*.py")}
    tops -= {"trainkit", "__main__"}
    named = {target.partition(".")[0] for target in foreign_targets(config.values)} & tops

    def local() -> dict[str, Path | None]:
        found: dict[str, Path | None] = {}
        for name, module in list(sys.modules.items()):
            top = name.partition(".")[0]
            if top in tops:
                file = getattr(module, "__file__", None)
                if file and Path(file).is_relative_to(root):
                    found[name] = Path(file)
                elif top in named and top not in sys.stdlib_module_names and "-packages" not in (file or ""):
                    found[name] = None  # a folder with no __init__.py, or a module of that name from elsewhere
        return found

    hidden = {name: sys.modules.pop(name) for name in local()}
    no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # a run's code/ must stay as it was stored
    sys.path.insert(0, str(root))
    importlib.invalidate_caches()
    try:
        yield lambda: {file.relative_to(root).as_posix(): file.read_bytes() for file in local().values() if file}
    finally:
        sys.path.remove(str(root))
        sys.dont_write_bytecode = no_bytecode
        for name in local():
            del sys.modules[name]
        sys.modules.update(hidden)
