"""Random numbers that depend only on the seed and the position in the run."""

import random

import numpy as np
import torch


def derive(*position: int) -> int:
    # Python hashes a tuple of ints the same way in every process, and much faster than a SeedSequence is built.
    return hash(position) & 0xFFFF_FFFF


def seed_globals(seed: int) -> None:
    """Seeds every CPU generator that a user's own code is likely to draw on."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
