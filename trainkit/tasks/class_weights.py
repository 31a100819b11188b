"""Losses that divide by the sum of their rows' class weights, and not by the number of rows."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.errors import Mistake


@dataclass
class ClassWeights:
    """Read afresh each time, since a callback may change them."""

    owner: Any
    name: str

    def of(self, y: Tensor) -> Tensor:
        weights, counted = getattr(self.owner, self.name), y != getattr(self.owner, "ignore_index", -1)
        return counted if weights is None else counted * weights[y * counted]

    def have_zeros(self, ignored: int | None) -> bool:
        weights = getattr(self.owner, self.name)
        ignores = ignored is not None or getattr(self.owner, "ignore_index", -1) >= 0
        return ignores or not (weights is None or weights.all())

    def measure(self, loss: Any, output: Tensor, y: Tensor, may_weigh_nothing: bool) -> tuple[Tensor, Tensor]:
        """The mean, and what it is over. torch's own mean of nothing is NaN."""
        weight = self.of(y).sum().to(output.dtype)
        if not (may_weigh_nothing and is_torchs(loss)):
            return loss(output, y), weight
        smoothing = getattr(loss, "label_smoothing", 0.0)
        total = F.cross_entropy(
            output, y, loss.weight, ignore_index=loss.ignore_index, reduction="sum", label_smoothing=smoothing
        )
        return total / torch.where(weight > 0, weight, 1), weight


def is_torchs(loss: object) -> bool:
    return getattr(type(loss), "forward", None) in (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward)


def check_length(loss: Any, width: int) -> None:
    weight = getattr(loss, "weight", None)
    if type(loss).__module__.startswith("torch.") and weight is not None and weight.shape != (width,):
        raise Mistake(f"loss.weight needs {width} numbers, one for each class, but has {weight.numel()}.")


def find(loss: Any, width: int, ignored: int | None) -> ClassWeights | None:
    if is_torchs(loss):
        weighted = loss.weight is not None or loss.ignore_index >= 0 or ignored is not None
        return ClassWeights(loss, "weight") if weighted and loss.reduction == "mean" else None
    for module in loss.modules() if isinstance(loss, nn.Module) else ():
        for name, value in [*module.named_buffers(recurse=False), *vars(module).items()]:
            if isinstance(value, Tensor) and value.shape == (width,) and value.is_floating_point():
                with suppress(Exception), torch.no_grad(), torch.random.fork_rng([]):  # then it is a mean over rows
                    if _divides_by(copy.deepcopy(loss), value):
                        return ClassWeights(module, name)
    return None


def _divides_by(loss: Callable[[Tensor, Tensor], Tensor], weights: Tensor) -> bool:
    """Whether two rows of unequal weight give the weighted mean of what each gives alone."""
    y = torch.stack([weights.masked_fill(weights <= 0, torch.inf).argmin(), weights.argmax()])
    output = torch.zeros(2, len(weights)).to(weights)
    output[1, y[0]] = 2
    alone = torch.stack([loss(output[row : row + 1], y[row : row + 1]) for row in range(2)])
    both, weighted = loss(output, y), (alone * weights[y]).sum() / weights[y].sum()
    return torch.allclose(both, weighted, rtol=1e-4) and not torch.allclose(both, alone.mean(), rtol=1e-4)
