"""Which Python modules are the user's own, and which others a source file names."""

import ast
import functools
import importlib.util
import os
import re
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

# A second copy of these in one process would break it, so they are libraries even when run from a checkout.
NEVER_OWN = ("__main__", "__mp_main__", "trainkit", "torch", "pytorch_lightning", "lightning_fabric", "torchmetrics")
NEVER_OWN += ("hydra", "hydra_plugins", "omegaconf", "optuna", "numpy", "scipy", "pandas", "pyarrow")  # type: ignore[assignment]
STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")


def is_own(spec: ModuleSpec | None) -> bool:
    """Whether a top-level module is the user's: anything on disk that neither Python nor an installer put there."""
    if not isinstance(spec, ModuleSpec) or spec.name in NEVER_OWN:
        return False
    places = list(spec.submodule_search_locations or ()) or ([str(spec.origin)] if spec.has_location else [])
    return bool(places) and not any(_is_library(spec.name, str(place)) for place in places)


@functools.cache
def _is_library(name: str, place: str) -> bool:
    path = Path(place).absolute()
    if place.startswith(STANDARD_LIBRARY) or {"site-packages", "dist-packages"} & set(path.parts) or not path.exists():
        return True
    # As `pip install --target` leaves it. An editable install lists no source file.
    lines = (line for record in path.parent.glob("*.dist-info/RECORD") for line in record.read_bytes().splitlines())
    return any(line.startswith((f"{name}/".encode(), f"{name}.py,".encode())) for line in lines)


def file_name(spec: ModuleSpec) -> str:
    """Where a module's source goes in a run's code/."""
    return spec.name.replace(".", "/") + ("/__init__.py" if spec.submodule_search_locations is not None else ".py")


def imported_by(source: bytes, package: str | None) -> Iterator[str]:
    """Each name that an import statement anywhere in `source` could load as a module."""
    with suppress(SyntaxError, ValueError):  # reported if the file is ever imported
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in node.names)


def real_name(name: str) -> str:
    """Lightning is published twice, with the same code, and one Trainer refuses the other's classes."""
    return re.sub(r"^lightning(\.pytorch)?(?=\.|$)(?!\.fabric)", "pytorch_lightning", name).replace(
        "lightning.fabric", "lightning_fabric"
    )


def as_lightning() -> ModuleType:
    """What `import lightning` gives in the user's own files."""
    real, stand_in = importlib.import_module("pytorch_lightning"), ModuleType("lightning")
    fabric = importlib.import_module("lightning_fabric")
    vars(stand_in).update({name: getattr(real, name) for name in [*real.__all__, "__version__"]})
    vars(stand_in).update(pytorch=real, fabric=fabric, Fabric=fabric.Fabric)
    return stand_in
