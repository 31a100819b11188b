"""The user's own `compute_loss(model, batch)`, and any loss of theirs for an output that fits no target."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainkit.data.batches import Batch
from trainkit.errors import Mistake, listing
from trainkit.tasks.outputs import Forward, called
from trainkit.tasks.tally import Tally, is_binary
from trainkit.tasks.task import Loss, Task


class OwnLoss(Task):
    COMPARABLE, FLAT, IN_ROWS = None, False, False
    WHY = "this run has its own compute_loss"

    def settle(self) -> None:
        self.summed = False
        self.names = ["loss"]  # all that it has been seen to give
        if self.terms.scale_target in (True, "log"):
            given = str(self.terms.scale_target).lower()
            raise Mistake(f"data.scale_target={given} cannot apply: {self.WHY}. Set it to auto.")

    def encode(self, y: Tensor) -> Tensor:
        return self.target.as_given(y, self.dtype)

    def compute(self, batch: Batch, model: Forward) -> Any:
        with self.autocast():
            return self.criterion(model, batch.items)

    def loss(self, batch: Batch, forward: Forward | None = None) -> Loss:
        found = self.compute(batch, self.model if forward is None else forward)
        parts = dict(found) if isinstance(found, Mapping) else {"loss": found}
        if not isinstance(parts.get("loss"), Tensor):
            given = f"the keys {listing(found)}" if isinstance(found, Mapping) else f"a {type(found).__name__}"
            raise Mistake(f"{self.terms.loss_name} gives {given}. It must give a tensor, or a dict with one as 'loss'.")
        value = parts.pop("loss")
        parts = {name: self._number(name, part) for name, part in parts.items()}
        self._number("loss", value)
        self.names += [name for name in parts if name not in self.names and name != "weight"]
        if (weight := parts.pop("weight", None)) is not None and not weight > 0:
            # A mean of nothing is NaN. Every parameter still gets a gradient, which other ranks wait for.
            value, parts = sum((0 * p.sum() for p in self.learned.parameters()), torch.zeros_like(weight)), {}
        return Loss(value.reshape(()), weight, parts)

    def _number(self, name: str, value: Any) -> Tensor:
        if isinstance(value, Tensor) and value.numel() == 1:
            return value.detach().reshape(()).to(self.device, self.dtype)
        if isinstance(value, Tensor) or not hasattr(value, "__float__"):
            what = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"type {type(value).__name__}"
            raise Mistake(f"{self.terms.loss_name} gives '{name}' with {what}. Each must be one number for the batch.")
        return torch.full((), float(value), dtype=self.dtype, device=self.device)

    def tally(self, tally: Tally, batch: Batch, forward: Forward | None = None) -> Any:
        batch = batch if batch.y is None else batch._replace(y=self.encode(batch.y).to(self.device))
        loss = self.loss(batch, forward)
        tally.add_loss(loss, batch.rows, self.summed)
        if tally.metrics:
            if not isinstance(batch.items, tuple | list) or len(batch.items) != 2:
                raise Mistake("metrics need batches of (input, target). Have compute_loss give them in its dict.")
            x, y = batch.items
            with self.autocast():
                output = called(self.model, x)
            for name, metric in tally.metrics.items():
                one_each = is_binary(metric) and y.ndim == 1 and output.ndim == 2
                second = (output.softmax(1) if output.shape[1] > 1 else output)[:, -1] if one_each else output
                tally.add_own(name, second, y, batch.rows)
        return loss.value

    def metric_names(self) -> list[str]:
        return self.names

    def refuse_answers(self, verb: str) -> None:
        raise Mistake(
            f"{self.WHY}, so trainkit cannot {verb}: it does not know what the model's output means. "
            "In Python, trainkit.load(RUN).model is the trained model, and .preprocess makes its inputs."
        )


class AnyOutput(OwnLoss):
    """The criterion is an ordinary loss, of the output and the target."""

    WHY = "this run's model gives an output that only its own loss can read"

    def settle(self) -> None:
        super().settle()
        self.summed = getattr(self.criterion, "reduction", "mean") == "sum"

    def compute(self, batch: Batch, model: Forward) -> Any:
        with self.autocast():
            return self.criterion(called(model, batch.x), batch.y)

    def treatment(self) -> list[str]:
        return ["the output has another shape than the target, so only the loss is scored"]


class OwnSteps(OwnLoss):
    """A user's own LightningModule has no use for a task, but to prepare its batches."""

    WHY = "this run's model is a LightningModule with its own steps"

    def load(self, checkpoint: dict[str, Any]) -> None:
        module: Any = self.model
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], strict=module.strict_loading)
