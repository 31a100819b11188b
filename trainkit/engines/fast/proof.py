"""Proves that a graph does all that a model or a loss does. Every speed-up that bypasses their Python starts here.

The code is captured, each node is understood, and the graph gives the code's own outputs and gradients. None of this
moves a weight, a buffer or a generator, and no code of the user's runs before it is known to have no side effects.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn.modules import module as every_module

from trainkit.engines.fast import dynamo, known
from trainkit.engines.fast.operations import Unproved, first_line, understand

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# How far outputs and gradients may be off, as shares of their norms. In another order of summing, a value that is
# nearly zero or nearly tied can take the other side of a ReLU or a pool, and its whole gradient with it.
SAME, REORDERED = (1e-5, 1e-4), (1e-3, 0.05)
Results = tuple[list[Tensor], list[Tensor | None], list[Tensor]]  # values, gradients, the generators' states


class Layout(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: list[int]  # of the axes that are longer than 1
    is_contiguous: bool


class Proof:
    """`graph(*proof.inputs(*arguments))` is `function(*arguments)`. Making one raises Unproved, and nothing else.

    It holds in the present modes: of the modules, of gradients and of autocast.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Tensor) -> None:
        self.function, self.arguments = function, arguments
        modules = list(function.modules()) if isinstance(function, nn.Module) else []
        self.hooks = [getattr(module, name) for module in modules for name in HOOKS]
        with refusals():
            self.hooks += [getattr(every_module, "_global" + name) for name in HOOKS]
            if any(self.hooks):
                raise Unproved("a module has a hook")
            self.graph, self.fetch = self._capture()
            self.examples = self._examples()
            self.tensors = [value for value in self.examples if self.is_state(value)]
            if any(map(has_hook, self.tensors)):
                raise Unproved("a parameter has a hook")
            places = zip(self.graph.find_nodes(op="placeholder"), self.examples)
            buffers = {id(buffer) for module in modules for buffer in module.buffers(recurse=False)}
            understand(self.graph, {node for node, value in places if id(value) in buffers})
            _compare("its graph", self._results_of(self.graph), self._results(lambda: function(*arguments)), *SAME)

    def inputs(self, *arguments: Tensor) -> Sequence[Any] | None:
        """What to call the graph with now. None while anything that the proof rests on is not as it was."""
        try:
            return None if any(self.hooks) else self.fetch(*arguments)
        except Exception:  # a callback may have deleted or replaced anything
            return None

    def check(self, rewritten: fx.Graph, name: str) -> None:
        """Raises unless it gives the proved graph's outputs, gradients, buffers and random draws."""
        # Without autocast, whose rounding is too coarse to tell from an error.
        with refusals(), torch.autocast(self.arguments[0].device.type, enabled=False):
            _compare(name, self._results_of(rewritten), self._results_of(self.graph), *REORDERED)

    def layouts(self, graph: fx.Graph, inputs: Sequence[Any] | None = None) -> dict[fx.Node, Layout]:
        """Of each node's tensor, in one pass."""
        found = {}

        class Watching(fx.Interpreter):
            def run_node(self, node: fx.Node) -> Any:
                value = super().run_node(node)
                if isinstance(value, Tensor):
                    strides = [step for size, step in zip(value.shape, value.stride()) if size > 1]
                    found[node] = Layout(value.device, value.dtype, tuple(value.shape), strides, value.is_contiguous())
                return value

        with refusals(), trial(self.tensors, self.arguments[0].device):
            Watching(nn.Module(), graph=graph).run(*inputs or self.examples)
        return found

    def other_layouts(self) -> dict[fx.Node, Layout]:
        """Of the graph on another number of rows, if the proof holds for any."""
        (x,) = self.arguments
        for rows in (rows for rows in (3, len(x) + 1, len(x) - 1, 2 * len(x)) if rows not in (0, len(x))):
            other = x.detach()[[0] * rows].requires_grad_(x.requires_grad)
            with suppress(Unproved):
                if (inputs := self.inputs(other)) is not None:
                    return self.layouts(self.graph, inputs)
        return self.layouts(self.graph)

    def _capture(self) -> tuple[fx.Graph, known.Fetch]:
        function, device = self.function, self.arguments[0].device
        if isinstance(function, nn.Module) and known.is_known(function):
            with trial([*function.parameters(), *function.buffers()], device):
                return known.record(function, [tensor.clone() for tensor in self.arguments])
        with trial([], device):
            return dynamo.trace(function, self.arguments)

    def _examples(self) -> Sequence[Any]:
        with trial([], self.arguments[0].device):
            before = random.getstate()
            first, second = self.fetch(*self.arguments), self.fetch(*self.arguments)
            if random.getstate() != before:
                raise Unproved("it draws on Python's random numbers")
        if first is None or second is None:
            raise Unproved("what it reads is not the same from one call to the next")
        for one, other in zip(first, second):
            plain = type(one) in (Tensor, nn.Parameter) and one.layout == torch.strided and one.is_leaf
            if not (type(one) is int or (plain and one is other)):
                raise Unproved(f"it reads a {type(one).__name__} that is not a plain, lasting tensor")
        return first

    def is_state(self, value: object) -> bool:
        return isinstance(value, Tensor) and not any(value is argument for argument in self.arguments)

    def _results_of(self, graph: fx.Graph) -> Results:
        return self._results(lambda: runnable(graph)(*self.examples))

    def _results(self, run: Callable[[], Any]) -> Results:
        device = self.arguments[0].device
        with trial(self.tensors, device):
            output = run()
            if type(output) is not Tensor:
                raise Unproved(f"it gives a {type(output).__name__}, not one tensor")
            generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
            leaves = [tensor for tensor in (*self.arguments, *self.tensors) if tensor.requires_grad]
            gradients: Sequence[Tensor | None] = [None] * len(leaves)
            if output.requires_grad:
                direction = torch.randn(output.shape).to(output)
                # Given as the gradient, it would have torch import sympy.
                gradients = torch.autograd.grad((output * direction).sum(), leaves, allow_unused=True)
            state = [tensor.detach().clone() for tensor in self.tensors if not isinstance(tensor, nn.Parameter)]
            return [output.detach(), *state], list(gradients), generators


def _compare(name: str, found: Results, wanted: Results, for_values: float, for_gradients: float) -> None:
    if not all(map(torch.equal, found[2], wanted[2])):
        raise Unproved(f"{name} drew other random numbers")
    if not all(close([one], [other], for_values) for one, other in zip(found[0], wanted[0])):
        raise Unproved(f"{name} gave other outputs")
    if not close(found[1], wanted[1], for_gradients):
        raise Unproved(f"{name} gave other gradients")


def runnable(graph: fx.Graph) -> Callable[..., Tensor]:
    return fx.GraphModule(nn.Module(), graph).forward


def has_hook(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


@contextmanager
def refusals() -> Iterator[None]:
    """A speed-up is never worth a crash."""
    try:
        yield
    except Unproved:
        raise
    except Exception as error:
        raise Unproved(f"trying it raised {type(error).__name__}: {first_line(error)}") from None


@contextmanager
def trial(tensors: Sequence[Tensor], device: torch.device) -> Iterator[None]:
    """Seeded generators, copies of the buffers, and made-up parameters. Afterwards all are as they were.

    The real weights would let a verdict differ between a run and its resume, and a layer of zeros would hide an error.
    """
    kept, python, numpy = [(tensor, tensor.data) for tensor in tensors], random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(0)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(0)
            for tensor, data in kept:
                if isinstance(tensor, nn.Parameter) and data.is_floating_point():
                    spread = (2 / max(data.shape[1:].numel(), 8)) ** 0.5
                    tensor.data = torch.empty_like(data).normal_(std=spread)
                else:
                    tensor.data = data.clone()
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        for tensor, data in kept:
            tensor.data = data


def close(found: Sequence[Tensor | None], wanted: Sequence[Tensor | None], tolerance: float) -> bool:
    """Each is judged by its own norm, or by a share of the largest: a gradient that should be zero is all noise."""
    if [t if t is None else (t.shape, t.dtype) for t in found] != [
        t if t is None else (t.shape, t.dtype) for t in wanted
    ]:
        return False
    pairs = [[_finite(a), _finite(b)] for a, b in zip(found, wanted) if a is not None and b is not None]
    floor = max((float(b.norm()) for _, b in pairs), default=0) * 0.01
    return all((a - b).norm() <= tolerance * max(float(b.norm()), floor) for a, b in pairs)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.to_dense().double().nan_to_num(1.0, 2.0, 3.0)
