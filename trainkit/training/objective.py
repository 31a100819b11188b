"""Fits any loss to the task: what its targets look like, and what the model's outputs then mean."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.data.description import Description
from trainkit.data.preprocess import needs_double
from trainkit.errors import Mistake
from trainkit.training.class_weights import ClassWeights, is_torchs

DISTANCES = (nn.MSELoss, nn.L1Loss, nn.HuberLoss, nn.SmoothL1Loss)
PER_CLASS = (nn.BCEWithLogitsLoss, nn.BCELoss)
FOR_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss, *PER_CLASS)


class Objective(nn.Module):
    center: Tensor
    scale: Tensor

    def __init__(
        self, loss: Callable[[Tensor, Tensor], Tensor], name: str, description: Description, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.loss, self.name, self.description, self.dtype = loss, name, description, dtype
        self.width = description.out_features
        self.summed = getattr(loss, "reduction", "mean") == "sum"
        self.one_hot = bool(description.classes) and isinstance(loss, DISTANCES + PER_CLASS)
        if isinstance(loss, FOR_CLASSES) and not description.classes:
            raise Mistake(
                f"loss '{name}' needs classes, but the target is a quantity. "
                "Use loss=mse, l1 or huber, or set data.task=classification."
            )
        weight = getattr(loss, "weight", None)
        if isinstance(loss, FOR_CLASSES) and weight is not None and weight.shape != (self.width,):
            raise Mistake(f"loss.weight needs {self.width} numbers, one for each class, but has {weight.numel()}.")
        if isinstance(loss, nn.Module):
            if any(p.requires_grad for p in loss.parameters()):
                raise Mistake(f"loss '{name}' has parameters to train. Only the model's are trained: move them there.")
            loss.to(dtype)
        self.class_weights: ClassWeights | None = None  # set for training, if they divide the loss
        self.needs_double = needs_double(description.target_center, description.target_scale)
        # In float64 and on the CPU, whatever the device: targets can be large numbers that differ little.
        self.center = torch.tensor(description.target_center or 0, dtype=torch.float64)
        self.scale = torch.tensor(description.target_scale or 1, dtype=torch.float64)

    def encode(self, y: Tensor) -> Tensor:
        """Targets as the loss sees them: class indices, or standardised values."""
        if self.description.classes:
            return y
        if self.description.target_center:
            y = (y - self.center.to(y.device)) / self.scale.to(y.device)
        return y.to(self.dtype)

    def shaped(self, output: Tensor, rows: int) -> Tensor:
        """The model's output as (rows, width). Anything that a loss would have to broadcast is refused."""
        if not isinstance(output, Tensor):
            raise Mistake(f"model gives a {type(output).__name__}, but loss '{self.name}' needs one tensor.")
        if output.shape == (rows, self.width):
            return output
        if output.shape == (rows, *self.description.target_shape) and output.numel() == rows * self.width:
            return output.reshape(rows, self.width)
        if self.width == 1 and output.shape == (rows,):
            return output[:, None]
        if (
            self.width == 2
            and self.one_hot
            and isinstance(self.loss, PER_CLASS)
            and output.shape in [(rows,), (rows, 1)]
        ):
            # One score for the second class, as binary models usually give.
            output = output.reshape(rows, 1)
            return torch.cat([1 - output if isinstance(self.loss, nn.BCELoss) else -output, output], 1)
        needs = "a score for each class," if self.description.classes else "the target's shape"
        raise Mistake(
            f"model gives {tuple(output.shape)}, but loss '{self.name}' needs {needs} {(rows, self.width)}. "
            f"Set model.out_features={self.width}, or give the last layer that many outputs."
        )

    def forward(self, output: Tensor, y: Tensor) -> Tensor:
        output = self.shaped(output, len(y)).to(self.dtype)
        if self.one_hot:
            y = torch.zeros_like(output).scatter_(1, y[:, None], 1)
        elif isinstance(self.loss, nn.NLLLoss):
            output = output.log_softmax(1)  # leaves log-probabilities as they are, so either kind of model works
        return self.loss(output, y)

    def row_weights(self, y: Tensor) -> Tensor:
        """For a loss that has `class_weights`."""
        assert self.class_weights
        return self.class_weights.of(y).to(self.dtype)

    def weighted_sum(self, output: Tensor, y: Tensor) -> Tensor:
        """The loss before it is divided by the sum of `row_weights`, which for a part of a batch may be 0."""
        loss: Any = self.loss
        if not is_torchs(loss):
            return self(output, y) * self.row_weights(y).sum()
        output, smoothing = self.shaped(output, len(y)).to(self.dtype), getattr(loss, "label_smoothing", 0.0)
        return F.cross_entropy(
            output, y, loss.weight, ignore_index=loss.ignore_index, reduction="sum", label_smoothing=smoothing
        )

    def answer(self, output: Tensor) -> Tensor:
        """(rows, width) outputs as class probabilities, or as values in the target's own units."""
        if not self.description.classes:
            return output * self.scale.to(output.dtype) + self.center.to(output.dtype)
        if not self.one_hot:
            return output.softmax(1)
        if isinstance(self.loss, nn.BCEWithLogitsLoss):
            return F.logsigmoid(output).softmax(1)
        # These outputs aim at 0 and 1 but may stray below 0. The smooth floor keeps their order.
        shares = (output + (output.square() + 1e-4).sqrt()).clamp(min=1e-30)
        return shares / shares.sum(1, keepdim=True)
