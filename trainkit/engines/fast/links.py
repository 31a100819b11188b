"""Finds, in a proved graph, the chains of layers that the code generator has pieces for."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from trainkit.engines.fast.native.conv import Conv, Image
from trainkit.engines.fast.native.embedding import Gated, LookedUp, MixedRamps
from trainkit.engines.fast.native.layers import ACTIVATIONS, Dropout, Layer, LogSoftmax
from trainkit.engines.fast.native.linear import Linear
from trainkit.engines.fast.operations import SIZES, argument, dropped_share, is_all, name_of
from trainkit.engines.fast.proof import Proof
from trainkit.models import table

LARGEST_KERNEL, WIDEST_IMAGE = 7, 256
MOST_CHANNEL_PAIRS = 32 * 64  # inputs x outputs. Above this, oneDNN fills its vectors as well.
MOST_WEIGHTS = 1 << 20  # in a linear layer. Above this, BLAS shares the work among many cores better.
RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous")


def suits(weight: Tensor) -> bool:
    if weight.ndim == 4:
        return max(weight.shape[2:]) <= LARGEST_KERNEL and weight.shape[:2].numel() <= MOST_CHANNEL_PAIRS
    return weight.ndim == 2 and weight.numel() <= MOST_WEIGHTS


class Link(NamedTuple):
    source: fx.Node
    nodes: list[fx.Node]  # that it stands for
    layer: Layer | None = None  # None where no value changes
    arguments: tuple[Any, ...] = ()  # the nodes of its tensors; or a dropout's rate


@dataclass
class Found:
    source: fx.Node
    nodes: list[fx.Node] = field(default_factory=list)
    layers: tuple[Layer, ...] = ()
    arguments: list[Any] = field(default_factory=list)

    @property
    def is_the_whole_graph(self) -> bool:
        calls = [node for node in self.source.graph.nodes if node.op != "placeholder"]
        return calls[:-1] == self.nodes and calls[-1].args == (self.nodes[-1],)


class Finder:
    """Has its own copy of the graph, in which each reshape that leaves the rows apart names its shape plainly."""

    def __init__(self, proof: Proof) -> None:
        self.graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        self.graph.output(self.graph.graph_copy(proof.graph, copies))
        self.layouts = {copies[node]: each for node, each in proof.layouts(proof.graph).items() if node in copies}
        # A layer's sizes are constants of its code, so it may only touch tensors that vary in their first axis alone.
        self.others = {copies[node]: each.shape for node, each in proof.other_layouts().items() if node in copies}
        self.steady = {node for node, each in self.layouts.items() if each.shape[1:] == self.others[node][1:]}
        self.inputs = dict(zip(self.graph.find_nodes(op="placeholder"), proof.examples))
        self.reshapes = set(filter(self._keeps_rows, self.graph.nodes))
        for node in self.reshapes:
            node.op, node.target, node.kwargs = "call_method", "reshape", {}
            node.args = node.args[0], -1, *self.layouts[node].shape[1:]
        for node in reversed(self.graph.nodes):
            if not node.users and node not in self.layouts and name_of(node) in (*SIZES, "getitem"):
                self.graph.erase_node(node)

    def chains(self) -> list[Found]:
        """Only nodes that follow each other directly are joined, so none changes its place among the side effects."""
        chains: list[Found] = []
        for link in self._links():
            follows = chains and chains[-1].nodes[-1] is link.source is link.nodes[0].prev
            if not (follows and set(link.source.users) <= set(link.nodes)):
                chains.append(Found(link.source))
            chains[-1].nodes += link.nodes
            chains[-1].layers += (link.layer,) if link.layer else ()
            chains[-1].arguments += link.arguments
        return [chain for chain in chains if any(layer.gradients for layer in chain.layers)]

    def why_not_one_chain(self) -> str:
        linked = {node for link in self._links() for node in link.nodes}
        others = [node for node in self.graph.nodes if node.op.startswith("call") and node not in linked]
        if not others:
            return "its layers do not follow one another in one chain"
        return f"its {name_of(others[0])} has no kernel, or none with these settings and the layers after it"

    def _links(self) -> Iterator[Link]:
        kinds: list[Callable[[fx.Node], Link | None]] = [self._embedding, self._conv, self._linear, self._simple]
        taken: list[fx.Node] = []
        for node in self.graph.nodes:
            if node not in taken and node in self.steady and self._starts_steadily(node):
                link = next(filter(None, (kind(node) for kind in kinds)), None)
                ends = [self.layouts[each] for each in (link.source, link.nodes[-1])] if link else []
                if link and ends[0].dtype == ends[1].dtype in (torch.float32, torch.float64) and ends[0].shape:
                    taken = link.nodes
                    yield link

    def _starts_steadily(self, node: fx.Node) -> bool:
        return bool(node.args) and isinstance(node.args[0], fx.Node) and node.args[0] in self.steady

    def _shape(self, node: fx.Node) -> tuple[int, ...]:
        """Of one row of its first argument."""
        return self.layouts[node.all_input_nodes[0]].shape[1:]

    def _keeps_rows(self, node: fx.Node) -> bool:
        """However many there are."""
        if name_of(node) not in RESHAPES or node.kwargs.keys() & {"shape", "size", "memory_format"}:
            return False
        source = node.all_input_nodes[0]
        if not {source, node} <= self.steady or self.others[source][:1] != self.others[node][:1]:
            return False
        before, after = self.layouts[source], self.layouts[node]
        if not after.shape or (before.shape[:1], before.dtype) != (after.shape[:1], after.dtype):
            return False
        if name_of(node) not in ("view", "reshape"):
            return not node.all_input_nodes[1:]
        first, *others = node.args[1] if isinstance(node.args[1], tuple | list) else node.args[1:]
        plain = all(isinstance(size, int) for size in others)
        return plain and (_is_a_size(first) if isinstance(first, fx.Node) else first in (-1,))

    def _simple(self, node: fx.Node) -> Link | None:
        source, name, shape = node.all_input_nodes[0], name_of(node) or "", self._shape(node)
        size, rate = math.prod(shape), dropped_share(node)
        if node in self.reshapes or rate == 0:
            return Link(source, [node])
        if rate and self.layouts[source].is_contiguous:  # torch draws in the order of memory
            return Link(source, [node], Dropout(size), (rate,))
        if name == "log_softmax" and len(shape) == 1 and argument(node, 1, "dim") in (1, -1):
            return Link(source, [node], LogSoftmax(size))
        return Link(source, [node], ACTIVATIONS[name](size)) if name in ACTIVATIONS else None

    def _weights(self, node: fx.Node) -> tuple[tuple[Any, ...], torch.Size] | None:
        """A layer's weight and any bias, if they are parameters and not something that the graph computes."""
        nodes = tuple(filter(None, [argument(node, 1, "weight"), argument(node, 2, "bias")]))
        weight, *bias = tensors = [self.inputs.get(each) for each in nodes]
        if not all(isinstance(each, nn.Parameter) and each.dtype == self.layouts[node].dtype for each in tensors):
            return None
        assert weight is not None
        fits = all(each is not None and each.shape == weight.shape[:1] for each in bias)
        return (nodes, weight.shape) if fits and suits(weight) and weight.ndim == len(self._shape(node)) + 1 else None

    def _linear(self, node: fx.Node) -> Link | None:
        if name_of(node) != "linear" or not (found := self._weights(node)):
            return None
        nodes, (outs, ins) = found
        return Link(node.all_input_nodes[0], [node], Linear(ins, outs, len(nodes) > 1), nodes)

    def _conv(self, node: fx.Node) -> Link | None:
        """A convolution, then ReLU and pool in either order."""
        if name_of(node) != "conv2d" or not (found := self._weights(node)):
            return None
        (tensors, (filters, _, *kernel)), nodes = found, _followers(node, 3)
        if {"pool" if _is_pool(each) else name_of(each) for each in nodes[1:]} != {"relu", "pool"}:
            return None
        plain = all(is_all(argument(node, *place, 1), 1) for place in [(3, "stride"), (5, "dilation"), (6, "groups")])
        padding, (channels, height, width) = _padding(kernel, argument(node, 4, "padding", 0)), self._shape(node)
        single = all(list(each.users) == [each.next] and each.next.args[:1] == (each,) for each in nodes[:2])
        if not (plain and single and padding and width <= WIDEST_IMAGE):
            return None
        image = Image(channels, height, width, padding)
        layer = Conv(image.bare.size, image, filters, (kernel[0], kernel[1]), len(tensors) > 1)
        return Link(node.all_input_nodes[0], nodes, layer, tensors)

    def _embedding(self, node: fx.Node) -> Link | None:
        """A step of a TableEmbedding. Its piece has a gradient for the one parameter, and `mixed_ramps` none for x."""
        if node.target not in (table.mixed_ramps, table.looked_up, table.gated):
            return None
        source, *nodes = node.all_input_nodes
        tensors: list[Any] = [self.inputs.get(each) for each in nodes]
        if any(each is None or each.dtype != self.layouts[node].dtype for each in tensors):
            return None
        if sum(isinstance(each, nn.Parameter) for each in tensors) != 1 or len(shape := self._shape(node)) != 1:
            return None
        layer: Layer = Gated(shape[0], table.GATE_SPEED)
        if node.target is table.looked_up:
            layer = LookedUp(shape[0], argument(node, 3, "columns"), *tensors[0].shape)
        elif node.target is table.mixed_ramps:
            if source not in self.inputs or self.inputs[source].requires_grad:
                return None
            numbers, features, ramps = tensors[2].shape
            layer = MixedRamps(shape[0], numbers, features, ramps, table.RAMP_HEIGHT)
        return Link(source, [node], layer, tuple(nodes))


def _followers(node: fx.Node, count: int) -> list[fx.Node]:
    return list(itertools.accumulate(range(count - 1), lambda each, _: each.next, initial=node))


def _is_a_size(node: fx.Node) -> bool:
    """One that a tensor has, with nothing computed from it."""
    sized = node.all_input_nodes[0] if name_of(node) == "getitem" else node
    return node.op == "placeholder" or name_of(sized) == "size"


def _padding(kernel: list[int], given: Any) -> tuple[int, int] | None:
    """From any form that conv2d takes. None if it differs between two opposite sides."""
    if isinstance(given, str):
        high, wide = kernel if given == "same" else (1, 1)
        return (high // 2, wide // 2) if high % 2 and wide % 2 else None
    sides = given if isinstance(given, tuple | list) else [given]
    return (sides[0], sides[-1]) if all(isinstance(side, int) for side in sides) else None


def _is_pool(node: fx.Node) -> bool:
    return (
        name_of(node) == "max_pool2d"
        and is_all(argument(node, 1, "kernel_size"), 2)
        and is_all(argument(node, 2, "stride") or 2, 2)
        and is_all(argument(node, 3, "padding", 0), 0)
        and is_all(argument(node, 4, "dilation", 1), 1)
        and not argument(node, 5, "ceil_mode")
        and not argument(node, 6, "return_indices")
    )
