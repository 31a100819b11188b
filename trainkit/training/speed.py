"""The only door to trainkit.fast. Without that package, everything trains on the plain path."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainkit.data.batches import Batch
from trainkit.training.setup import Setup
from trainkit.training.state import State


def choose(setup: Setup, cores: int) -> dict[str, Any]:
    """Which speed-ups a run uses, and on how many threads."""
    cores = min(cores, torch.get_num_threads())
    choices: dict[str, Any] = {"threads": cores}
    if setup.fast and importlib.util.find_spec("trainkit.fast"):
        choices = importlib.import_module("trainkit.fast").choose(setup, cores)
    return choices | ({"threads": setup.threads} if setup.threads else {})


def speed_up(setup: Setup, state: State, note: Callable[[str], None]) -> Callable[[Sequence[Batch]], Tensor]:
    """What runs a step."""
    if setup.compile:
        state.step.forward = torch.compile(setup.model)
    if setup.fast and importlib.util.find_spec("trainkit.fast"):
        return importlib.import_module("trainkit.fast").speed_up(setup, state, note)
    return state.step
