"""The whole step, optimizer included, as one CUDA graph. On a GPU, a small model's time goes on launching kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trainkit.data.batches import Batch

if TYPE_CHECKING:
    from trainkit.training.step import Step

WARM_UP = 2  # eager steps of each shape first: they make the optimizer's state, and let libraries load their kernels
Replay = Callable[[], object]


def capture_on_cuda(work: Callable[[], Tensor]) -> tuple[Replay, Tensor]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph):
            loss = work()
    finally:
        torch.cuda.set_stream(stream)  # a failed capture leaves its own stream current
    return graph.replay, loss


@dataclass
class Captured:
    replay: Replay
    batches: list[Batch]  # the graph reads and writes these same tensors each time
    loss: Tensor
    gradients: list[Tensor | None]
    norm: Tensor | None


class GraphedStep:
    """Runs `step` from a graph for each shape of batch: the usual one, and an epoch's short last one."""

    def __init__(
        self,
        step: Step,
        model: nn.Module,
        note: Callable[[str], None],
        capture: Callable[[Callable[[], Tensor]], tuple[Replay, Tensor]] = capture_on_cuda,
    ) -> None:
        self.step, self.model, self.note, self.capture = step, model, note, capture
        self.device = step.parameters[0].device
        # A graph keeps every Python number as it was. The rate changes, so it lives in a tensor.
        self.rates = [torch.zeros((), device=self.device) for _ in step.optimizer.param_groups]
        self.graphs: dict[Any, Captured] | None = {}  # None once graphs have been given up
        self.seen: Counter[Any] = Counter()
        self.settings: list[Any] | None = None
        self.latest: Captured | None = None

    def __call__(self, batches: Sequence[Batch]) -> Tensor:
        groups = self.step.optimizer.param_groups
        for rate, group in zip(self.rates, groups):
            rate.fill_(group["lr"])
        settings = [value for group in groups for key, value in group.items() if key not in ("lr", "params")]
        if self.graphs and settings != self.settings:
            self._give_up("the schedule changes more of the optimizer than its rate")
        self.settings = settings
        key = tuple((batch.x.shape, batch.weight) for batch in batches)
        self.seen[key] += 1
        if self.graphs is None or self.seen[key] <= WARM_UP:
            return self._eager(batches)
        if key not in self.graphs:
            return self._capture_and_check(key, batches)
        return self._replay(self.graphs[key], batches)

    def _eager(self, batches: Sequence[Batch]) -> Tensor:
        self.latest = None
        with self._rates_as_tensors():
            return self.step(batches)

    def _replay(self, graph: Captured, batches: Sequence[Batch]) -> Tensor:
        for static, batch in zip(graph.batches, batches):
            static.x.copy_(batch.x)
            static.y.copy_(batch.y)
        graph.replay()
        if graph is not self.latest:  # so that the logged gradient norm is this step's
            self.latest, self.step.unclipped_norm = graph, graph.norm
            for parameter, gradient in zip(self.step.parameters, graph.gradients):
                parameter.grad = gradient
        return graph.loss.clone()

    def _capture_and_check(self, key: Any, batches: Sequence[Batch]) -> Tensor:
        """Takes this step twice from one state, eagerly and from a new graph, and keeps the graph if they agree."""
        assert self.graphs is not None
        restore = self._snapshot()
        expected = [self._eager(batches), *(tensor.detach().clone() for tensor in self._state())]
        try:
            static = [Batch(x.clone(), y.clone(), weight) for x, y, weight in batches]
            replay, loss = self.capture(lambda: self._eager(static))
            graph = Captured(replay, static, loss, [p.grad for p in self.step.parameters], self.step.unclipped_norm)
            restore()
            found = [self._replay(graph, batches), *self._state()]
            if all(torch.allclose(a, b, rtol=1e-4, atol=1e-7, equal_nan=True) for a, b in zip(found, expected)):
                self.graphs[key] = graph
                return found[0]
            self._give_up("its first replay differed from an eager step")
        except RuntimeError as error:
            self._give_up(f"the capture failed: {str(error).splitlines()[0]}")
        restore()
        return self._eager(batches)

    def _give_up(self, reason: str) -> None:
        self.graphs = None
        self.note(f"training without a CUDA graph, because {reason}")

    def _state(self) -> list[Tensor]:
        moments = (value for state in self.step.optimizer.state.values() for value in state.values())
        return [
            *self.step.parameters,
            *self.model.buffers(),
            *(value for value in moments if isinstance(value, Tensor)),
        ]

    def _snapshot(self) -> Callable[[], None]:
        cuda = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if cuda else torch.default_generator
        random, copies = generator.get_state(), [(tensor, tensor.detach().clone()) for tensor in self._state()]

        @torch.no_grad()
        def restore() -> None:
            generator.set_state(random)
            for tensor, copy in copies:
                tensor.copy_(copy)

        return restore

    @contextmanager
    def _rates_as_tensors(self) -> Iterator[None]:
        groups = self.step.optimizer.param_groups
        numbers = [group["lr"] for group in groups]
        for group, rate in zip(groups, self.rates):
            group["lr"] = rate
        try:
            yield
        finally:
            for group, number in zip(groups, numbers):
                group["lr"] = number
