"""Shortens the import of torch and Lightning, which is half of a short run's time."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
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
    """Lightning imports it, and it takes most of a second to import scipy.signal, only to see if that has `hamming`."""
    name = "scipy.signal"
    stand_in = ModuleType(name)

    def anything_else(attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        withdraw()
        return getattr(importlib.import_module(name), attribute)

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    vars(stand_in).update(hamming=None, __getattr__=anything_else)
    sys.modules.setdefault(name, stand_in)
    try:
        importlib.import_module("torchmetrics")
    finally:
        withdraw()
