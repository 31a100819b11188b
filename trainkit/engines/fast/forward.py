"""A model's forward pass from its proved and rewritten graph, or else from its own Python."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from trainkit.engines.fast import patterns
from trainkit.engines.fast.codegen import this_cpu
from trainkit.engines.fast.conv import ConvChain
from trainkit.engines.fast.operations import DRAWN_IN_PLACE, Unproved, name_of
from trainkit.engines.fast.proof import Proof, refusals, runnable

KERNELS, CHANNELS_LAST = "the kernels", "channels-last inputs"


@dataclass
class Rewritten:
    graph: fx.Graph
    uses: list[str]


def rewrite(proof: Proof, inputs: Sequence[Any], wishes: Sequence[str], rows: int) -> Rewritten:
    """With as many of `wishes` as have something to work on."""
    graph, cpu, x = patterns.copied(proof.graph), this_cpu(), proof.arguments[0]
    convolves = x.ndim == 4 and patterns.suits_channels_last(graph, inputs)
    chains = patterns.put_in_kernels(graph, inputs, cpu, rows) if cpu and KERNELS in wishes else []
    if not chains:
        graph = patterns.copied(proof.graph)
    uses = [KERNELS] * bool(chains)
    places = [place for place, value in enumerate(proof.examples) if value is x]
    if CHANNELS_LAST in wishes and convolves and places and not any(isinstance(c, ConvChain) for c in chains):
        patterns.put_channels_last(graph, places[0])
        uses.append(CHANNELS_LAST)
    return Rewritten(graph, uses)


class FastForward:
    """For a model in its present mode, on about `rows` inputs like those of `x`. Raises Unproved if nothing gains."""

    def __init__(self, model: nn.Module, x: Tensor, wishes: Sequence[str], rows: int) -> None:
        self.proof, self.rows = Proof(model, x), rows
        with refusals():
            self.draws = self._layouts_of_draws(self.proof.graph)
            rewritten = rewrite(self.proof, self.proof.examples, wishes, rows)
            try:
                self._check(rewritten)
            except Unproved:
                if rewritten.uses != [KERNELS, CHANNELS_LAST]:
                    raise
                self._check(rewritten := rewrite(self.proof, self.proof.examples, [KERNELS], rows))
            self.uses, self.run = rewritten.uses, runnable(rewritten.graph)
        # A user's Dataset may give permuted images. Tensors of two axes do not inherit that.
        self.any_layout = all(len(strides) <= 2 for layouts in self.draws.values() for strides in layouts)
        # A chain holds the tensors of the nodes that it replaced, so it is made again if a callback swaps one.
        nodes = zip(*(graph.find_nodes(op="placeholder") for graph in (self.proof.graph, rewritten.graph)))
        lost = [place for place, (old, new) in enumerate(nodes) if len(new.users) < len(old.users)]
        self.places = [place for place in lost if self.proof.is_state(self.proof.examples[place])]
        self.held = [self.proof.examples[place] for place in self.places]
        self.places_of_x = [place for place, value in enumerate(self.proof.examples) if value is x]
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
            self.inputs, self.form = self._fetch(x), form
        if self.inputs is None:
            return None
        for place in self.places_of_x:
            self.inputs[place] = x
        return self.run(*self.inputs)

    def _fetch(self, x: Tensor) -> list[Any] | None:
        if (inputs := self.proof.inputs(x)) is None:
            return None
        held = [inputs[place] for place in self.places]
        if not all(map(operator.is_, held, self.held)):
            self.run, self.held = runnable(rewrite(self.proof, inputs, self.uses, self.rows).graph), held
        return list(inputs)

    def _check(self, rewritten: Rewritten) -> None:
        if not rewritten.uses:
            raise Unproved("it has no layers that a speed-up suits")
        name = " with ".join(rewritten.uses)
        # Comparing numbers could miss this: a low rate of dropout drops few values, or none.
        if not self._layouts_of_draws(rewritten.graph).items() <= self.draws.items():
            raise Unproved(f"{name} would move its random numbers to other values")
        self.proof.check(rewritten.graph, name)

    def _layouts_of_draws(self, graph: fx.Graph) -> dict[str, list[list[int]]]:
        draws = [node for node in graph.nodes if name_of(node) in DRAWN_IN_PLACE and patterns.dropped_share(node) != 0]
        layouts = self.proof.layouts(graph) if draws else {}
        return {node.name: [layouts[each][1] for each in node.all_input_nodes if each in layouts] for node in draws}


class Fallback(nn.Module):
    """A module that runs the model's own Python whenever `fast` declines."""

    def __init__(self, model: nn.Module, fast: Callable[[Tensor], Tensor | None]) -> None:
        super().__init__()
        self.model, self.fast = model, fast

    def forward(self, x: Tensor) -> Tensor:
        output = self.fast(x)
        return self.model(x) if output is None else output
