"""Rewrites a proved graph: kernels in place of the layers that have them, and channels-last inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from trainkit.engines.fast.fused import Fused
from trainkit.engines.fast.links import Finder, Found
from trainkit.engines.fast.native.chain import form_for
from trainkit.engines.fast.native.conv import Conv
from trainkit.engines.fast.native.cpu import Cpu
from trainkit.engines.fast.operations import argument, is_all, name_of
from trainkit.engines.fast.proof import Proof

# Under autograd, linear layers gain between these. Above, all that is kept of a batch leaves the cache; below, calling
# the kernels costs more than they save.
MOST_ROWS = 2048
LEAST_WORK = 700_000  # multiply-adds in a forward pass


def copied(original: fx.Graph) -> fx.Graph:
    graph = fx.Graph()
    graph.output(graph.graph_copy(original, {}))
    return graph


def with_kernels(proof: Proof, cpu: Cpu, rows: int) -> tuple[fx.Graph, list[Fused]]:
    """A copy of the graph, with the chains that would win on batches of `rows`."""
    finder, chains = Finder(proof), []
    graph, renamed = finder.graph, dict[fx.Node, fx.Node]()
    for found in [found for found in finder.chains() if _gains(found, cpu, rows)]:
        last, result = found.nodes[-1], finder.layouts[found.nodes[-1]]
        form = form_for(cpu, result.dtype, found.layers, rows, torch.get_num_threads())
        chains.append(Fused(form, found.layers, result.shape[1:]))
        with graph.inserting_after(last):
            source = renamed.get(found.source, found.source)
            renamed[last] = graph.call_function(chains[-1].entry(), (source, *found.arguments))
        last.replace_all_uses_with(renamed[last])
        for replaced in reversed(found.nodes):
            graph.erase_node(replaced)
    return graph, chains


def convolves(layers: Sequence[object]) -> bool:
    return any(isinstance(layer, Conv) for layer in layers)


def _gains(found: Found, cpu: Cpu, rows: int) -> bool:
    if found.is_the_whole_graph and not torch.is_grad_enabled():
        return True
    work = rows * sum(gradient.size for layer in found.layers for gradient in layer.gradients.values())
    return 2 * rows >= cpu.floats and (convolves(found.layers) or (work >= LEAST_WORK and rows <= MOST_ROWS))


def suits_channels_last(graph: fx.Graph, inputs: Sequence[Any]) -> bool:
    """In that layout, torch 2.13 corrupts memory in the backward pass of a strided 1x1 convolution of few channels."""
    known = dict(zip(graph.find_nodes(op="placeholder"), inputs))
    convs = [node for node in graph.nodes if name_of(node) == "conv2d"]
    strided = [known.get(argument(n, 1, "weight")) for n in convs if not is_all(argument(n, 3, "stride", 1), 1)]
    return bool(convs) and all(w is not None and (w.shape[1] >= 16 or w.shape[2:] != (1, 1)) for w in strided)


def put_channels_last(graph: fx.Graph, place: int) -> None:
    """Only the input at `place` changes its layout, and convolutions pass that on. The weights stay as they are."""
    places = graph.find_nodes(op="placeholder")
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        moved = graph.call_function(_channels_last, (places[place],))
    places[place].replace_all_uses_with(moved, lambda user: user is not moved)
    for node in graph.nodes:
        if (node.op, node.target) == ("call_method", "view"):
            node.target = "reshape"  # the same values: a proved graph never writes through a shared view


def _channels_last(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last).copy_(x)
