"""Shortens the import of torch and Lightning, which is half of a short run's time."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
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
            # It takes a second each to import these: to see if there is a `hamming`, and in case BERTScore is called.
            later = {name: _Later("transformers", name) for name in ("AutoModel", "AutoTokenizer")}
            _import_without("torchmetrics", {"scipy.signal": {"hamming": None}, "transformers": later})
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
    _import_without("pytorch_lightning", {"torch._dynamo": known})
    for method in vars(importlib.import_module("torch.optim").Optimizer).values():
        if plain := getattr(method, "__wrapped__", None):
            setattr(plain, "__dynamo_disable", plain)


class _Later:
    """A class whose module is imported once something is asked of it."""

    def __init__(self, module: str, name: str) -> None:
        self._module, self._name = module, name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return getattr(getattr(importlib.import_module(self._module), self._name), attribute)


def _import_without(wanted: str, modules: dict[str, dict[str, Any]]) -> None:
    """Meanwhile, each of `modules` has only these attributes. Asking it for any other imports the real one."""
    stand_ins = {name: ModuleType(name) for name in modules}

    def anything_else(name: str, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        withdraw(name)
        return getattr(importlib.import_module(name), attribute)

    def withdraw(*names: str) -> None:
        for name in names:
            if sys.modules.get(name) is stand_ins[name]:
                del sys.modules[name]

    for name, stand_in in stand_ins.items():
        vars(stand_in).update(modules[name], __getattr__=partial(anything_else, name))
        sys.modules.setdefault(name, stand_in)
    try:
        importlib.import_module(wanted)
    except ImportError:  # this version wants a submodule of one
        withdraw(*modules)
        importlib.import_module(wanted)
    finally:
        withdraw(*modules)
