"""The optimizer step. Every path, plain or fast, runs this one."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm
from torch.optim import Optimizer

from trainkit.data.batches import Batch
from trainkit.engines.work import Work
from trainkit.errors import Mistake
from trainkit.tasks import Loss


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether it evaluates the loss by itself, many times a step, as LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class Part(NamedTuple):
    """What a task reports of a batch besides its loss."""

    means: Mapping[str, Tensor]
    weight: Tensor | int  # what they are over
    share: float  # of each such thing, in its step


class Step:
    def __init__(self, work: Work, optimizer: Optimizer) -> None:
        self.task, self.optimizer, self.ranks = work.task, optimizer, work.ranks
        self.clip_norm, self.clip_value = work.clip_norm, work.clip_value
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.scaler = torch.amp.GradScaler(self.task.device.type) if self.task.low == torch.float16 else None
        self.needs_closure = needs_closure(optimizer)
        # Of the last step.
        self.unclipped_norm: Tensor | None = None
        self.parts: list[Part] = []
        # The joints at which Lightning's hooks and the speed-ups come in.
        self.forward: Callable[..., Any] = self.task.model
        self.backward: Callable[[Tensor], object] = Tensor.backward
        self.update: Callable[[], object] = optimizer.step
        self.notify: Callable[[str], None] = lambda hook: None

    def __call__(self, batches: Sequence[Batch]) -> Tensor:
        """Trains on `batches` as on one, and returns their loss. Nothing here waits for the device."""
        if self.needs_closure:
            return self._with_closure(batches)
        loss = self.gradients(batches)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.update()
        return loss

    def _with_closure(self, batches: Sequence[Batch]) -> Any:
        """Such an optimizer gives the loss of its first evaluation, so the parts are those of that one too."""
        seen = []

        def closure() -> Any:
            loss = self.gradients(batches)
            seen.append(self.parts)
            return loss

        loss, self.parts = self.optimizer.step(closure), seen[0]
        return loss

    def gradients(self, batches: Sequence[Batch]) -> Tensor:
        self.notify("on_before_zero_grad")
        for parameter in self.parameters:  # zero_grad, without the profiler span that costs more than it does
            parameter.grad = None
        self.parts = []
        if len(batches) == 1 and self.ranks.world == 1:
            loss, weight, _ = self._loss(batches[0])
            if weight is not None and self.task.may_weigh_nothing:
                loss = loss * (weight > 0)
            self._backward(loss)
            loss = loss.detach()
        else:
            loss = self._in_parts(batches)
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        self.notify("on_before_optimizer_step")
        if self.clip_value is not None:
            clip_grad_value_(self.parameters, self.clip_value)
        if self.clip_norm is not None:
            self.unclipped_norm = clip_grad_norm_(self.parameters, self.clip_norm)
        return loss

    def _backward(self, loss: Tensor) -> None:
        self.backward(self.scaler.scale(loss) if self.scaler else loss)

    def _loss(self, batch: Batch) -> Loss:
        found = self.task.loss(batch, self.forward)
        if not self.task.IN_ROWS:
            self.parts.append(
                Part(found.parts, batch.rows if found.weight is None else found.weight, batch.share / batch.rows)
            )
        return found

    def _in_parts(self, batches: Sequence[Batch]) -> Tensor:
        """As one large batch over all ranks. What a mean is over is known only afterwards, so it is divided then."""
        losses, weights = [], []
        for batch in batches:
            loss, weight, _ = self._loss(batch)
            share: Any = batch.share if weight is None else (weight + (weight == 0)) * (batch.share / batch.rows)
            self._backward(loss := loss * share)
            losses.append(loss.detach())
            weights += [] if weight is None else [weight * (batch.share / batch.rows)]
        if not weights:
            return torch.stack(losses).sum()
        if len(weights) < len(batches):
            raise Mistake("compute_loss gives a 'weight' for some batches only. Give one for all, or for none.")
        for_a_row = self.ranks.mean(torch.stack(weights).sum())
        factor = torch.where(for_a_row > 0, 1 / for_a_row, 0)
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(factor)
        return torch.stack(losses).sum() * factor

    def gradient_norm(self) -> Tensor:
        """The last step's, before it was clipped by norm."""
        if self.unclipped_norm is not None:
            return self.unclipped_norm
        gradients = (p.grad for p in self.parameters if p.grad is not None)
        return get_total_norm([each.coalesce().values() if each.is_sparse else each for each in gradients])
