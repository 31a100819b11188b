"""A model with its preprocessing and its objective: raw rows in, outputs and scores out."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.data.batches import Scoring
from trainkit.data.dataset import Pair, Split
from trainkit.data.preprocess import Preprocess
from trainkit.training import devices
from trainkit.training.metrics import score
from trainkit.training.objective import Objective


@dataclass
class Predictor:
    model: nn.Module
    objective: Objective
    precision: str
    device: torch.device
    batch_size: int  # the training batch, which is known to fit in memory

    def __post_init__(self) -> None:
        self.description = self.objective.description
        self.dtype = devices.weight_dtype(self.precision)
        self.low = devices.autocast_dtype(self.precision)
        self.model.to(self.device)
        self.objective.to(self.device)
        self.preprocess = Preprocess(self.description, self.dtype)
        # MPS has no float64, so its batches are prepared on the CPU.
        self.home = self.device if self.device.type == "cuda" else torch.device("cpu")
        self.preprocess.to(self.home)

    def autocast(self) -> AbstractContextManager[Any]:
        # No cache of cast weights: it would go stale inside a CUDA graph.
        return torch.autocast(self.device.type, self.low, cache_enabled=False) if self.low else nullcontext()

    def inputs(self, x: Tensor) -> Tensor:
        return self.preprocess(x.to(self.home)).to(self.device)

    def prepare(self, x: Tensor, y: Tensor) -> Pair:
        return self.inputs(x), self.objective.encode(y).to(self.device)

    def scoring(self, split: Split, rank: int = 0, world: int = 1) -> Scoring:
        # With no gradients to keep, small inputs can go through many more at a time.
        rows = min(max((1 << 18) // prod(self.description.in_shape), self.batch_size), 16 * self.batch_size)
        return Scoring(split, self.inputs, rows, rank, world)

    def output(self, x: Tensor, forward: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """(rows, width) for prepared inputs."""
        if not len(x):
            return x.new_empty(0, self.objective.width)
        with self.autocast():
            return self.objective.shaped((forward or self.model)(x), len(x)).to(self.dtype)

    @torch.no_grad()
    def outputs(self, batches: Iterable[Pair]) -> Pair:
        """The outputs for all of `batches`, and their targets."""
        self.model.eval()
        outputs, targets = zip(*((self.output(x), y) for x, y in batches))
        return torch.cat(outputs), torch.cat(targets)

    def answers(self, split: Split) -> Pair:
        """Probabilities or values for a split, and its targets, on the CPU."""
        outputs, targets = self.outputs(self.scoring(split))
        return self.objective.answer(outputs.cpu().double()), targets.cpu()

    def score(self, split: Split, name: str) -> dict[str, float]:
        return score(self.objective, *self.outputs(self.scoring(split)), name)
