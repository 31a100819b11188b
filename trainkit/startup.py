"""Shortens the import of torch and Lightning, which is half of a short run's time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_process_is_ours = False


def own_the_process() -> None:
    global _process_is_ours
    _process_is_ours = True


@contextmanager
def slow_imports(lightning: bool = False) -> Iterator[None]:
    """No collection runs inside. In trainkit's own processes no later one, not even at exit, visits what was made."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        if lightning and _process_is_ours:
            _import_torchmetrics()
        yield
    finally:
        if _process_is_ours:
            gc.freeze()
        if enabled:
            gc.enable()


def _import_torchmetrics() -> None:
    """Lightning imports it, and it imports scipy.signal only to mend a name for one audio metric's library."""
    from lightning_utilities.core import imports

    available: Any = imports.package_available
    imports.package_available = lambda name: name != "scipy" and available(name)  # type: ignore[assignment]
    try:
        import torchmetrics  # noqa: F401
    finally:
        imports.package_available = available
