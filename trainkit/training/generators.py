"""The global random generators, in a form that a checkpoint can hold."""

import random
from typing import Any

import numpy as np
import torch


def states(device: torch.device) -> dict[str, Any]:
    numpy: Any = np.random.get_state()
    found = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": [numpy[1].tolist(), *numpy[2:]]}
    if device.type in ("cuda", "mps"):
        found[device.type] = torch.get_device_module(device).get_rng_state(device)
    return found


def restore(found: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(found["torch"])
    random.setstate(found["python"])
    numpy: Any = ("MT19937", *found["numpy"])
    np.random.set_state(numpy)
    if device.type in found:
        torch.get_device_module(device).set_rng_state(found[device.type], device)
