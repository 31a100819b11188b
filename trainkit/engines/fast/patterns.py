"""Rewrites a proved graph: kernels in place of the layers that have them, and channels-last inputs."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trainkit.engines.fast import conv, dense
from trainkit.engines.fast.codegen import Cpu
from trainkit.engines.fast.compiled import Fused
from trainkit.engines.fast.conv import Conv, ConvChain
from trainkit.engines.fast.dense import Affine, DenseChain, Gates, Link
from trainkit.engines.fast.operations import argument, name_of
from trainkit.models.mlp import GATE_SPEED

Known = dict[fx.Node, Any]  # what each of the graph's inputs is
Found = tuple[type[Fused], Any, list[fx.Node]]  # the kind of chain, its new link, and the nodes that this replaces


def copied(original: fx.Graph) -> fx.Graph:
    graph = fx.Graph()
    graph.output(graph.graph_copy(original, {}))
    return graph


def put_in_kernels(graph: fx.Graph, inputs: Sequence[Any], cpu: Cpu, rows: int) -> list[Fused]:
    """Returns the chains that would win on batches of `rows`. They hold the very parameters that are in `inputs`.

    Only nodes that follow each other directly become one, so nothing changes its place among the side effects.
    """
    if 2 * rows < cpu.lanes:
        return []
    places = zip(graph.find_nodes(op="placeholder"), inputs)
    known = {node: value for node, value in places if isinstance(value, Tensor)}
    chains: dict[fx.Node, Fused] = {}
    for node in list(graph.nodes):
        found = node.users and node.args and (_conv_block(node, known) or _dense_block(node, known))
        if not found:
            continue
        (kind, link, nodes), fused = found, node.all_input_nodes[0]
        if not (isinstance(chains.get(fused), kind) and _followers(fused)[1:2] == [node]):
            chain = kind(cpu)
            with graph.inserting_before(node):
                fused = graph.call_function(chain.entry(), (fused,))
            chains[fused] = chain
        chains[fused].links.append(link)
        nodes[-1].replace_all_uses_with(fused)
        for replaced in reversed(nodes):
            graph.erase_node(replaced)
    for fused, chain in chains.items():
        if isinstance(chain, DenseChain):
            _take_in_embedding(fused, chain, known)
    return [chain for chain in chains.values() if not isinstance(chain, DenseChain) or chain.is_worthwhile(rows)]


def suits_channels_last(graph: fx.Graph, inputs: Sequence[Any]) -> bool:
    """In that layout, torch 2.13 corrupts memory in the backward pass of a strided 1x1 convolution of few channels."""
    known = dict(zip(graph.find_nodes(op="placeholder"), inputs))
    convs = [node for node in graph.nodes if name_of(node) == "conv2d"]
    strided = [known.get(argument(n, 1, "weight")) for n in convs if not _is_all(argument(n, 3, "stride", 1), 1)]
    return bool(convs) and all(w is not None and (w.shape[1] >= 16 or w.shape[2:] != (1, 1)) for w in strided)


def put_channels_last(graph: fx.Graph, place: int) -> None:
    """Only the input at `place` changes its layout, and convolutions pass that on. The weights stay as they are."""
    places = graph.find_nodes(op="placeholder")
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        moved = graph.call_function(_channels_last, (places[place],))
    places[place].replace_all_uses_with(moved, lambda user: user is not moved)
    for node in graph.find_nodes(op="call_method", target="view"):
        node.target = "reshape"  # the same values: a proved graph never writes through a shared view


def _channels_last(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last).copy_(x)


def _followers(node: fx.Node) -> list[fx.Node]:
    """`node` and up to two that come straight after it, where nothing else uses the values in between."""
    nodes = [node]
    while len(nodes) < 3 and list(nodes[-1].users) == [nodes[-1].next] and nodes[-1].next.args[:1] == (nodes[-1],):
        nodes.append(nodes[-1].next)
    return nodes


def _weights(node: fx.Node, known: Known) -> tuple[Tensor, Tensor | None] | None:
    """A layer's weight and bias, if they are parameters in float32 and not something that the graph computes."""
    weight, bias = known.get(argument(node, 1, "weight")), argument(node, 2, "bias")
    tensors = [weight] if bias is None else [weight, known.get(bias)]
    if weight is None or not all(isinstance(t, torch.nn.Parameter) and t.dtype == torch.float32 for t in tensors):
        return None
    return (weight, known.get(bias)) if bias is None or known[bias].shape == weight.shape[:1] else None


def _is_all(value: Any, wanted: int) -> bool:
    return value in (wanted, (wanted,), [wanted], (wanted, wanted), [wanted, wanted])


def _conv_block(node: fx.Node, known: Known) -> Found | None:
    """A convolution, then ReLU and pool in either order."""
    weights, nodes = name_of(node) == "conv2d" and _weights(node, known), _followers(node)
    if not weights or {"pool" if _is_pool(each) else name_of(each) for each in nodes[1:]} != {"relu", "pool"}:
        return None
    plain = all(_is_all(argument(node, *place, 1), 1) for place in [(3, "stride"), (5, "dilation"), (6, "groups")])
    padding = conv.padding(weights[0], argument(node, 4, "padding", 0))
    return (ConvChain, Conv(*weights, padding), nodes) if plain and padding and conv.suits(weights[0]) else None


def _is_pool(node: fx.Node) -> bool:
    return (
        name_of(node) == "max_pool2d"
        and _is_all(argument(node, 1, "kernel_size"), 2)
        and _is_all(argument(node, 2, "stride") or 2, 2)
        and _is_all(argument(node, 3, "padding", 0), 0)
        and _is_all(argument(node, 4, "dilation", 1), 1)
        and not argument(node, 5, "ceil_mode")
        and not argument(node, 6, "return_indices")
    )


def _dense_block(node: fx.Node, known: Known) -> Found | None:
    """A linear layer, then maybe ReLU, and then maybe dropout."""
    weights, nodes = name_of(node) == "linear" and _weights(node, known), _followers(node)
    if not weights or not dense.suits(weights[0]):
        return None
    if len(nodes) < 2 or name_of(nodes[1]) != "relu":
        return DenseChain, Link(Affine(*weights)), nodes[:1]
    rate = dropped_share(nodes[2]) if len(nodes) > 2 else None
    return DenseChain, Link(Affine(*weights), True, rate or 0.0), nodes[: 2 if rate is None else 3]


def dropped_share(node: fx.Node) -> float | None:
    """The share that `node` drops, if it is a dropout."""
    if node.target is not torch.nn.functional.dropout:
        return None
    rate, training = argument(node, 1, "p", 0.5), argument(node, 2, "training", True)
    return float(rate * training) if isinstance(rate, int | float) and type(training) is bool and rate < 1 else None


def _take_in_embedding(fused: fx.Node, chain: DenseChain, known: Known) -> None:
    """The nine nodes of a TableEmbedding, if they come just before."""
    nodes = [*itertools.accumulate(range(9), lambda node, _: node.prev, initial=fused)][:0:-1]
    names = ["mul", "getitem", "addcmul", "tanh", "getitem", "mul", "mul", "flatten", "cat"]
    if [*map(name_of, nodes)] != names or any(node.kwargs for node in nodes):
        return
    gate, numbers, line, steps, their_gates, gated_steps, gated, flat, joined = nodes
    x, tensors = numbers.args[0], [line.args[2], line.args[0], gate.args[0]]
    if [len(node.users) for node in nodes] != [2, *[1] * 8] or not all(tensor in known for tensor in tensors):
        return
    gates = Gates(*(known[tensor] for tensor in tensors))  # type: ignore[index]
    if not gates.suits():
        return
    first = slice(None, gates.numbers)
    wanted = [(tensors[2], GATE_SPEED), (x, (slice(None), first, None)), (tensors[1], numbers, tensors[0]), (line,)]
    wanted += [(gate, (first, None)), (steps, their_gates), (x, gate), (gated_steps, 1), ([gated, flat], 1)]
    if [node.args for node in (*nodes, fused)] == [*wanted, (joined,)]:
        chain.before.append(gates)
        fused.args = (x,)
        for node in reversed(nodes):
            fused.graph.erase_node(node)
