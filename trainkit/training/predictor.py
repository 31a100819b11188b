"""A model with its preprocessing and its objective: raw rows in, outputs and scores out."""

from collections.abc import Callable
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


class Scored:
    """Collects outputs and targets in one block each.

    Small tensors kept between large batches would stop the allocator from reusing those batches' memory, which would
    then grow with the split.
    """

    def __init__(self, most: int) -> None:
        self.most, self.count = most, 0
        self.blocks: list[Tensor] = []

    def add(self, *pair: Tensor) -> None:
        self.blocks = self.blocks or [part.new_empty(self.most, *part.shape[1:]) for part in pair]
        for block, part in zip(self.blocks, pair):
            block[self.count : self.count + len(part)] = part
        self.count += len(pair[0])

    def pair(self) -> Pair:
        return self.blocks[0][: self.count], self.blocks[1][: self.count]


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
        self.home = torch.device("cpu") if self.device.type == "mps" else self.device
        self.preprocess.to(self.home)

    def autocast(self) -> AbstractContextManager[Any]:
        # No cache of cast weights: it would go stale inside a CUDA graph.
        return torch.autocast(self.device.type, self.low, cache_enabled=False) if self.low else nullcontext()

    def inputs(self, x: Tensor) -> Tensor:
        return self.preprocess(x.to(self.home)).to(self.device)

    def prepare(self, x: Tensor, y: Tensor) -> Pair:
        return self.inputs(x), self.objective.encode(y).to(self.device)

    @property
    def scoring_rows(self) -> int:
        """With no gradients to keep, small inputs can go through many more at a time."""
        return max(min((1 << 18) // prod(self.description.in_shape), 16 * self.batch_size, 1024), self.batch_size)

    def scoring(self, split: Split, rank: int = 0, world: int = 1) -> Scoring:
        return Scoring(split, self.inputs, self.scoring_rows, rank, world)

    def output(self, x: Tensor, forward: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """(rows, width) for prepared inputs."""
        if not len(x):
            return x.new_empty(0, self.objective.width)
        forward = self.model if forward is None else forward  # a compiled module has no truth value
        with self.autocast():
            return self.objective.shaped(forward(x), len(x)).to(self.dtype)

    @torch.no_grad()
    def outputs(self, batches: Scoring) -> Pair:
        """The outputs for all of `batches`, and their targets."""
        self.model.eval()
        if len(batches) == 1:
            ((x, y),) = batches
            return self.output(x), y
        scored = Scored(len(batches.split))
        for x, y in batches:
            scored.add(self.output(x), y)
        return scored.pair()

    def answers(self, split: Split) -> Pair:
        """Probabilities or values for a split, and its targets, on the CPU."""
        outputs, targets = self.outputs(self.scoring(split))
        return self.objective.answer(outputs.cpu().double()), targets.cpu()

    def score(self, split: Split, name: str) -> dict[str, float]:
        return score(self.objective, *self.outputs(self.scoring(split)), name)
