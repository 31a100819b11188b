"""The whole step, optimizer included, as one CUDA graph. On a GPU, a small model's time goes on launching kernels."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.data.batches import Batch
from trainkit.engines.fast.adam import has_hooks
from trainkit.engines.fast.cuda import Cuda, Replay
from trainkit.engines.fast.operations import Unproved, first_line
from trainkit.engines.fast.proof import Proof, has_hook, refusals, trial
from trainkit.engines.step import Step

WARM_UP = 2  # eager steps of each shape first: they make the optimizer's state, and let libraries load their kernels
# A graph keeps its working memory, beside what the eager parts of a run need. There are two graphs, and a validation
# batch is up to 16 training batches. A step that takes more than this gains little from a graph anyway.
MOST_OF_THE_MEMORY = 1 / 20


class StepProof:
    """That the model and the loss are proved graphs on one device, so that a replay leaves out nothing that they do."""

    def __init__(self, step: Step, model: nn.Module, batch: Batch) -> None:
        self.step, task = step, step.task
        self.x = batch.x.detach().clone()
        with task.autocast():
            self.model = self._prove("model", model, self.x)
            with trial(self.model.tensors, self.x.device), torch.no_grad():
                output, y = task.arguments(torch.full_like(model(self.x), 0.5), batch.y.clone())
        self.for_loss = output.requires_grad_(), y
        self.loss = self._prove("loss", task.criterion, *self.for_loss)
        self.tensors = self._tensors()

    def holds(self) -> bool:
        return self.tensors is not None and self._tensors() == self.tensors

    def _prove(self, name: str, function: Callable[..., Tensor], *arguments: Tensor) -> Proof:
        try:
            proof = Proof(function, *arguments)
            if any(each.device != self.x.device for each in proof.layouts(proof.graph).values()):
                raise Unproved("a tensor of its is on another device, where a replay would not see it change")
        except Unproved as reason:
            raise Unproved(f"of the {name}: {reason}") from None
        return proof

    def _tensors(self) -> list[Any] | None:
        """A replay reads the memory that was there at the capture, and runs no hooks."""
        with self.step.task.autocast():
            of_model = self.model.inputs(self.x)
        of_loss, optimizer = self.loss.inputs(*self.for_loss), self.step.optimizer
        if of_model is None or of_loss is None or self.step.task.criterion is not self.loss.function:
            return None
        tensors = [value for value in (*of_model, *of_loss) if isinstance(value, Tensor)]
        if has_hooks(optimizer) or any(map(has_hook, tensors)):
            return None
        tensors += [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
        return [(tensor.data_ptr(), tensor.requires_grad) for tensor in tensors]


@dataclass
class Captured:
    proof: StepProof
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
        cuda: Cuda,
        watch: bool = True,  # whether any code of the user's can run between two steps
    ) -> None:
        self.step, self.model, self.note, self.cuda = step, model, note, cuda
        self.watch, self.device = watch, step.parameters[0].device
        # A graph keeps every Python number as it was. The rate changes, so it lives in a tensor.
        self.rates = [torch.zeros((), device=self.device) for _ in step.optimizer.param_groups]
        self.graphs: dict[Any, Captured] | None = {}  # None once graphs have been given up
        self.seen: Counter[Any] = Counter()
        self.settings: list[Any] | None = None

    def __call__(self, batches: Sequence[Batch]) -> Tensor:
        groups = self.step.optimizer.param_groups
        for rate, group in zip(self.rates, groups):
            rate.fill_(group["lr"])
        settings = [value for group in groups for key, value in group.items() if key not in ("lr", "params")]
        if self.graphs and settings != self.settings:
            self._give_up("the schedule changes more of the optimizer than its rate")
        self.settings = settings
        key = tuple((batch.x.shape, batch.share) for batch in batches)
        self.seen[key] += 1
        if self.graphs is None or self.seen[key] < WARM_UP:
            return self._eager(batches)
        if self.seen[key] == WARM_UP:
            return self._weigh(batches)
        if key not in self.graphs:
            return self._capture_and_check(key, batches)
        if self.watch and not self.graphs[key].proof.holds():
            self._give_up("something that the model, the loss or the optimizer reads has changed")
            return self._eager(batches)
        return self._replay(self.graphs[key], batches)

    def _eager(self, batches: Sequence[Batch]) -> Tensor:
        with self._rates_as_tensors():
            return self.step(batches)

    def _weigh(self, batches: Sequence[Batch]) -> Tensor:
        loss, working, free = self.cuda.measure(lambda: self._eager(batches))
        copies = 2 * sum(tensor.nbytes for tensor in self._state())  # for checking the first replay
        if working + copies > MOST_OF_THE_MEMORY * free:
            self._give_up(f"it would take {(working + copies) >> 20:,} MiB of the {free >> 20:,} that are free")
        return loss

    def _replay(self, graph: Captured, batches: Sequence[Batch]) -> Tensor:
        for static, batch in zip(graph.batches, batches):
            static.x.copy_(batch.x)
            static.y.copy_(batch.y)
        graph.replay()
        # For the logged gradient norm. Validation clears the gradients, and other steps have their own.
        self.step.unclipped_norm = graph.norm
        for parameter, gradient in zip(self.step.parameters, graph.gradients):
            if parameter.grad is not gradient:
                parameter.grad = gradient
        return graph.loss.clone()

    def _capture_and_check(self, key: Any, batches: Sequence[Batch]) -> Tensor:
        """Takes this step twice from one state, eagerly and from a new graph, and keeps the graph if they agree."""
        assert self.graphs is not None
        try:
            with refusals():
                proof = StepProof(self.step, self.model, batches[0])
            if not proof.holds():
                raise Unproved("the optimizer has a hook")
        except Unproved as reason:
            self._give_up(str(reason))
            return self._eager(batches)
        restore = self._snapshot([*proof.model.tensors, *proof.loss.tensors])
        try:
            with self.cuda.no_waiting():
                expected = [self._eager(batches), *(tensor.detach().clone() for tensor in self._state())]
        except RuntimeError as error:
            self._give_up(f"the step waits for the GPU: {first_line(error)}")
            restore()
            return self._eager(batches)  # any other error comes again here
        try:
            static = [batch._replace(x=batch.x.clone(), y=batch.y.clone()) for batch in batches]
            replay, loss = self.cuda.capture(lambda: self._eager(static))
            gradients = [parameter.grad for parameter in self.step.parameters]
            graph = Captured(proof, replay, static, loss, gradients, self.step.unclipped_norm)
            restore()
            found = [self._replay(graph, batches), *self._state()]
            if all(torch.allclose(a, b, rtol=1e-4, atol=1e-7, equal_nan=True) for a, b in zip(found, expected)):
                self.graphs[key] = graph
                return found[0]
            self._give_up("its first replay differed from an eager step")
        except Exception as error:
            self._give_up(f"the capture failed: {first_line(error)}")
        restore()
        return self._eager(batches)

    def _give_up(self, reason: str) -> None:
        self.graphs = None
        self.note(f"training without a CUDA graph, because {reason}")

    def _state(self) -> list[Tensor]:
        moments = (value for state in self.step.optimizer.state.values() for value in state.values())
        return [
            *self.step.parameters,
            *self.step.task.buffers(),
            *(value for value in moments if isinstance(value, Tensor)),
        ]

    def _snapshot(self, more: list[Tensor]) -> Callable[[], None]:
        cuda = self.device.type == "cuda"
        generator = torch.cuda.default_generators[self.device.index] if cuda else torch.default_generator
        random, copies = generator.get_state(), [(tensor, tensor.detach().clone()) for tensor in self._state() + more]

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
