"""Declarative PyTorch training: `run = trainkit.train("model=lenet", "epochs=3")`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainkit.api import Mistake, Run, RunFailed, Sweep, check, explain, load, lr_find, resume, sweep, train

__version__ = "0.2.0"
__all__ = ["Mistake", "Run", "RunFailed", "Sweep", "check", "explain", "load", "lr_find", "resume", "sweep", "train"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `import trainkit.models` costs no more than torch.
    if name not in __all__:
        raise AttributeError(f"module 'trainkit' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module("trainkit.api"), name)
