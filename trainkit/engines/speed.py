"""The only door to engines/fast. Without that package, everything trains on the plain path."""

import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.optim import Optimizer

from trainkit.engines.eager import Engine
from trainkit.engines.work import Work
from trainkit.startup import slow_imports
from trainkit.tasks import Ensemble, Task


def _fast(wanted: bool) -> ModuleType | None:
    name = "trainkit.engines.fast"
    return importlib.import_module(name) if wanted and importlib.util.find_spec(name) else None


def choose(work: Work, cores: int) -> dict[str, Any]:
    """Which speed-ups a run uses, and on how many threads."""
    return fast.choose(work, cores) if (fast := _fast(work.fast)) else {"threads": cores}


def engine_for(work: Work, optimizer: Optimizer, note: Callable[[str], None]) -> Engine:
    engine = fast.engine_for(work, optimizer, note) if (fast := _fast(work.fast)) else Engine(work, optimizer)
    if type(engine) is Engine:
        with slow_imports():  # or an optimizer's first step does it, more slowly, and as part of the training time
            importlib.import_module("torch._dynamo")
    if work.compile:
        engine.step.forward = torch.compile(work.task.model)
    return engine


def for_predicting(task: Task, rows: int, wanted: bool) -> Callable[..., Any]:
    """The model, or a speed-up in its place."""
    if isinstance(ensemble := task.model, Ensemble):
        members: list[Any] = [for_predicting(each, rows, wanted) for each in ensemble.tasks]
        return Ensemble(members, ensemble.tasks, ensemble.finish)
    return fast.for_predicting(task, rows) if (fast := _fast(wanted)) else task.model
