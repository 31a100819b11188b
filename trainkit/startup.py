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
def slow_imports(lightning: bool = False, may_compile: bool = True) -> Iterator[None]:
    """No collection runs inside. In trainkit's own processes no later one, not even at exit, visits what was made.

    Turn `may_compile` off if this process will run neither torch.compile nor any code of the user's.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        if lightning and _process_is_ours:
            # It takes most of a second to import scipy.signal, only to see if that has `hamming`.
            _import_without("torchmetrics", "scipy.signal", hamming=None)
            if not may_compile:
                _put_dynamo_off()
        yield
    finally:
        if _process_is_ours:
            gc.freeze()
        if enabled:
            gc.enable()


def _put_dynamo_off() -> None:
    """It takes over a second to import. Lightning and the optimizers import it only to stay out of its way."""
    known = {"OptimizedModule": type("NeverMade", (), {}), "disable": lambda function, *_, **__: function}
    _import_without("pytorch_lightning", "torch._dynamo", **known)
    for method in vars(importlib.import_module("torch.optim").Optimizer).values():
        if plain := getattr(method, "__wrapped__", None):
            setattr(plain, "__dynamo_disable", plain)


def _import_without(wanted: str, name: str, **known: Any) -> None:
    """Meanwhile, `name` is a module with these attributes. Asking it for any other imports the real one."""
    stand_in = ModuleType(name)

    def anything_else(attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        withdraw()
        return getattr(importlib.import_module(name), attribute)

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    vars(stand_in).update(known, __getattr__=anything_else)
    sys.modules.setdefault(name, stand_in)
    try:
        importlib.import_module(wanted)
    except ImportError:  # this version wants a submodule of it
        withdraw()
        importlib.import_module(wanted)
    finally:
        withdraw()
