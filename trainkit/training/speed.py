"""The only door to trainkit.fast. Without that package, everything trains on the plain path."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from trainkit.data.batches import Batch
from trainkit.training.predictor import Predictor

if TYPE_CHECKING:  # they import Lightning, which predicting does without
    from trainkit.training.setup import Setup
    from trainkit.training.state import State


def _fast(wanted: bool) -> ModuleType | None:
    return importlib.import_module("trainkit.fast") if wanted and importlib.util.find_spec("trainkit.fast") else None


def choose(setup: Setup, cores: int) -> dict[str, Any]:
    """Which speed-ups a run uses, and on how many threads."""
    cores = min(cores, torch.get_num_threads())
    choices = fast.choose(setup, cores) if (fast := _fast(setup.fast)) else {"threads": cores}
    return choices | ({"threads": setup.threads} if setup.threads else {})


def speed_up(setup: Setup, state: State, note: Callable[[str], None]) -> Callable[[Sequence[Batch]], Tensor]:
    """What runs a step."""
    if setup.compile:
        state.step.forward = torch.compile(setup.model)
    return fast.speed_up(setup, state, note) if (fast := _fast(setup.fast)) else state.step


def for_predicting(predictor: Predictor, rows: int, wanted: bool) -> Predictor:
    return replace(predictor, model=fast.for_predicting(predictor, rows)) if (fast := _fast(wanted)) else predictor
