"""The optimizer step. Every path, plain or fast, runs this one."""

import inspect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm
from torch.optim import Optimizer

from trainkit.data.batches import Batch
from trainkit.training.devices import Ranks
from trainkit.training.predictor import Predictor


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether it evaluates the loss by itself, many times a step, as LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class Step:
    def __init__(
        self,
        predictor: Predictor,
        optimizer: Optimizer,
        clip_norm: float | None,
        clip_value: float | None,
        ranks: Ranks,
    ) -> None:
        self.objective, self.autocast, self.optimizer = predictor.objective, predictor.autocast, optimizer
        self.clip_norm, self.clip_value, self.ranks = clip_norm, clip_value, ranks
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.scaler = torch.amp.GradScaler(predictor.device.type) if predictor.low == torch.float16 else None
        self.needs_closure = needs_closure(optimizer)
        self.may_weigh_nothing = bool(self.objective.class_weights and self.objective.class_weights.have_zeros)
        self.unclipped_norm: Tensor | None = None
        # The joints at which Lightning's hooks and the speed-ups come in.
        self.forward: Callable[[Tensor], Tensor] = predictor.model
        self.backward: Callable[[Tensor], object] = Tensor.backward
        self.update: Callable[[], object] = optimizer.step
        self.notify: Callable[[str], None] = lambda hook: None

    def __call__(self, batches: Sequence[Batch]) -> Tensor:
        """Trains on `batches` as on one, and returns their loss. Nothing here waits for the device."""
        if self.needs_closure:
            return self.optimizer.step(lambda: self.gradients(batches))  # type: ignore[arg-type, return-value]
        loss = self.gradients(batches)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.update()
        return loss

    def gradients(self, batches: Sequence[Batch]) -> Tensor:
        self.notify("on_before_zero_grad")
        for parameter in self.parameters:  # zero_grad, without the profiler span that costs more than it does
            parameter.grad = None
        losses, in_parts = [], len(batches) > 1 or self.ranks.world > 1
        weighted = self.objective.class_weights and (in_parts or self.may_weigh_nothing)
        per_weight = self._per_weight(batches) if weighted else None
        for x, y, weight in batches:
            with self.autocast():
                output = self.forward(x)
            if per_weight is None:
                loss = self.objective(output, y)
            else:
                loss = self.objective.weighted_sum(output, y) * per_weight / len(y)
            if weight != 1:
                loss = loss * weight
            self.backward(self.scaler.scale(loss) if self.scaler else loss)
            losses.append(loss.detach())
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        self.notify("on_before_optimizer_step")
        if self.clip_value is not None:
            clip_grad_value_(self.parameters, self.clip_value)
        if self.clip_norm is not None:
            self.unclipped_norm = clip_grad_norm_(self.parameters, self.clip_norm)
        return sum(losses[1:], losses[0])

    def _per_weight(self, batches: Sequence[Batch]) -> Tensor:
        """One over the mean class weight of the whole step on every rank, as in one large batch. 0 if that is 0."""
        parts = [self.objective.row_weights(y).mean() * weight for _, y, weight in batches]
        mean = self.ranks.mean(torch.stack(parts).sum())
        return torch.where(mean > 0, 1 / mean, 0)

    def gradient_norm(self) -> float:
        """The last step's, before it was clipped by norm."""
        if self.unclipped_norm is not None:
            return float(self.unclipped_norm)
        return float(get_total_norm([p.grad for p in self.parameters if p.grad is not None]))
