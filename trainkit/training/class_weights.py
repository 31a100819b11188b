"""Losses that divide by the sum of their rows' class weights, and not by the number of rows."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class ClassWeights:
    """Read afresh each time, since a callback may change them."""

    owner: Any
    name: str
    width: int

    def of(self, y: Tensor) -> Tensor:
        weights, counted = getattr(self.owner, self.name), y != getattr(self.owner, "ignore_index", -1)
        return counted if weights is None else counted * weights[y]

    @property
    def have_zeros(self) -> bool:
        weights = getattr(self.owner, self.name)
        y = torch.arange(self.width, device=None if weights is None else weights.device)
        return not self.of(y).all()


def is_torchs(loss: object) -> bool:
    return getattr(type(loss), "forward", None) in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)


def find(loss: Any, width: int, in_parts: bool) -> ClassWeights | None:
    """A user's own loss is tried only if steps come `in_parts`."""
    if is_torchs(loss):
        weighted = loss.weight is not None or loss.ignore_index >= 0
        return ClassWeights(loss, "weight", width) if weighted and loss.reduction == "mean" else None
    for module in loss.modules() if in_parts and isinstance(loss, nn.Module) else ():
        for name, value in [*module.named_buffers(recurse=False), *vars(module).items()]:
            if isinstance(value, Tensor) and value.shape == (width,) and value.is_floating_point():
                with suppress(Exception), torch.no_grad(), torch.random.fork_rng([]):  # then it is a mean over rows
                    if _divides_by(copy.deepcopy(loss), value):
                        return ClassWeights(module, name, width)
    return None


def _divides_by(loss: Callable[[Tensor, Tensor], Tensor], weights: Tensor) -> bool:
    """Whether two rows of unequal weight give the weighted mean of what each gives alone."""
    y = torch.stack([weights.masked_fill(weights <= 0, torch.inf).argmin(), weights.argmax()])
    output = torch.zeros(2, len(weights)).to(weights)
    output[1, y[0]] = 2
    alone = torch.stack([loss(output[row : row + 1], y[row : row + 1]) for row in range(2)])
    both, weighted = loss(output, y), (alone * weights[y]).sum() / weights[y].sum()
    return torch.allclose(both, weighted, rtol=1e-4) and not torch.allclose(both, alone.mean(), rtol=1e-4)
