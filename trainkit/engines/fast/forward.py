"""A model's forward pass from its proved and rewritten graph, or else from its own Python."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from trainkit.engines.fast import patterns
from trainkit.engines.fast.fused import Fused
from trainkit.engines.fast.native.cpu import this_cpu
from trainkit.engines.fast.operations import DRAWN_IN_PLACE, Unproved, dropped_share, name_of
from trainkit.engines.fast.proof import Proof, refusals, runnable

KERNELS, CHANNELS_LAST = "the kernels", "channels-last inputs"


@dataclass
class Rewritten:
    graph: fx.Graph
    uses: list[str]
    chains: list[Fused]


def rewrite(proof: Proof, wishes: Sequence[str], rows: int) -> Rewritten:
    """With as many of `wishes` as have something to work on."""
    cpu, x = this_cpu(), proof.arguments[0]
    graph, chains = patterns.with_kernels(proof, cpu, rows) if cpu and KERNELS in wishes else (proof.graph, [])
    if not chains:
        graph = patterns.copied(proof.graph)
    uses = [KERNELS] * bool(chains)
    places = [place for place, value in enumerate(proof.examples) if value is x]
    suits = x.ndim == 4 and patterns.suits_channels_last(proof.graph, proof.examples)
    if CHANNELS_LAST in wishes and suits and places and not any(patterns.convolves(c.layers) for c in chains):
        patterns.put_channels_last(graph, places[0])
        uses.append(CHANNELS_LAST)
    return Rewritten(graph, uses, chains)


class FastForward:
    """For a proved model, on about `rows` inputs. Raises Unproved if nothing gains."""

    def __init__(self, proof: Proof, wishes: Sequence[str], rows: int) -> None:
        self.proof = proof
        with refusals():
            self.draws = self._layouts_of_draws(proof.graph)
            rewritten = rewrite(proof, wishes, rows)
            try:
                self._check(rewritten)
            except Unproved:
                if rewritten.uses != [KERNELS, CHANNELS_LAST]:
                    raise
                self._check(rewritten := rewrite(proof, [KERNELS], rows))
            self.uses, self.chains, self.run = rewritten.uses, rewritten.chains, runnable(rewritten.graph)
        # A user's Dataset may give permuted images. Tensors of two axes do not inherit that.
        self.any_layout = all(len(strides) <= 2 for layouts in self.draws.values() for strides in layouts)
        self.places_of_x = [place for place, value in enumerate(proof.examples) if value is proof.arguments[0]]
        self.inputs: list[Any] | None = None  # of the last call
        self.form: Any = None

    def __call__(self, x: Tensor, undisturbed: bool = False) -> Tensor | None:
        """None while the model or its input is not what was proved.

        `undisturbed` vouches that no code of the user's has run since the last call. That spares the guards, which
        take a tenth of a small model's step.
        """
        x = x.contiguous() if self.any_layout else x
        form = x.shape, x.stride(), x.dtype
        if self.inputs is None or not undisturbed or form != self.form:
            inputs = self.proof.inputs(x)
            self.inputs, self.form = None if inputs is None else list(inputs), form
        if self.inputs is None:
            return None
        for place in self.places_of_x:
            self.inputs[place] = x
        return self.run(*self.inputs)

    def _check(self, rewritten: Rewritten) -> None:
        if not rewritten.uses:
            raise Unproved("it has no layers that a speed-up suits")
        name = " with ".join(rewritten.uses)
        # Comparing numbers could miss this: a low rate of dropout drops few values, or none.
        if not self._layouts_of_draws(rewritten.graph).items() <= self.draws.items():
            raise Unproved(f"{name} would move its random numbers to other values")
        self.proof.check(rewritten.graph, name)

    def _layouts_of_draws(self, graph: fx.Graph) -> dict[str, list[list[int]]]:
        draws = [node for node in graph.nodes if name_of(node) in DRAWN_IN_PLACE and dropped_share(node) != 0]
        found = self.proof.layouts(graph) if draws else {}
        return {node.name: [found[each].strides for each in node.all_input_nodes if each in found] for node in draws}


class Fallback(nn.Module):
    """A module that runs the model's own Python whenever `fast` declines."""

    def __init__(self, model: nn.Module, fast: Callable[[Tensor], Tensor | None]) -> None:
        super().__init__()
        self.model, self.fast = model, fast

    def forward(self, x: Tensor) -> Tensor:
        output = self.fast(x)
        return self.model(x) if output is None else output
