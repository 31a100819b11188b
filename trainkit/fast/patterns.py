"""Finds the layers that have kernels in any model that torch.fx can trace, however they are written."""

import copy
import itertools
import pickle
import random
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.modules import module as modules

from trainkit.fast import conv, dense
from trainkit.fast.codegen import Cpu
from trainkit.fast.compiled import Fused
from trainkit.fast.conv import ConvChain
from trainkit.fast.dense import DenseChain, Link
from trainkit.models.mlp import TableEmbedding

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
RELUS = (F.relu, F.relu_, torch.relu, torch.relu_, "relu", "relu_")
POOL_ARGUMENTS = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
Found = tuple[type[Fused], Any, list[fx.Node]]  # the kind of chain, its new link, and the nodes that this replaces


class Tracer(fx.Tracer):
    proxy_buffer_attributes = True  # or a buffer's update would run once, while tracing, and never again

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return type(m) is TableEmbedding or super().is_leaf_module(m, module_qualified_name)


def python_state(model: nn.Module) -> list[Any]:
    """What a trace takes for constant: modes, hooks, and every other attribute that is not a tensor of the model's."""
    attributes = (item for module in model.modules() for item in vars(module).items())
    return [(name, _mark(value)) for name, value in attributes if not name.startswith("_tensor_constant")]


def _mark(value: Any) -> Any:
    if isinstance(value, dict | list | set):
        return [*map(_mark, value.values() if isinstance(value, dict) else value)]
    return value if isinstance(value, int | float | str) else id(value)


def _random_state() -> bytes:
    return pickle.dumps([torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()])


def is_pure(model: nn.Module) -> bool:
    """Whether a trace does all that the model's forward does: no hooks, branches on values, or side effects."""
    if any(getattr(modules, "_global" + hook) for hook in HOOKS):
        return False
    if any(getattr(module, hook) or "forward" in vars(module) for module in model.modules() for hook in HOOKS):
        return False
    try:
        double = copy.deepcopy(model)
        before = python_state(double), _random_state()
        Tracer().trace(double)
    except Exception:  # fx raises all kinds, for all kinds of code
        return False
    return before == (python_state(double), _random_state())


def rewrite(model: nn.Module, cpu: Cpu, rows: int) -> fx.GraphModule | None:
    """The model in its present mode, with the kernels in place. It shares the layers, and changes none.

    None if no kernel would win on batches of `rows`.
    """
    if 2 * rows < cpu.lanes or not is_pure(model):
        return None
    root = copy.copy(model)  # tracing adds its constants to the root
    traced = fx.GraphModule(root, Tracer().trace(root))
    chains: dict[fx.Node, Fused] = {}
    for node in list(traced.graph.nodes):
        layer = traced.get_submodule(node.target) if node.op == "call_module" and len(node.args) == 1 else None
        found = layer is not None and (_conv_block(traced, node, layer) or _dense_block(traced, node, layer))
        if not found:
            continue
        (kind, link, nodes), fused = found, node.args[0]
        # Only a neighbour extends a chain: a dropout must not draw its numbers before another that came first.
        if not (isinstance(chains.get(fused), kind) and len(fused.users) == 1 and _adjacent([fused, node])):
            name = f"fused_{len(chains)}"
            traced.add_submodule(name, chain := kind(cpu))
            with traced.graph.inserting_before(node):
                fused = traced.graph.call_module(name, node.args)
            chains[fused] = chain
        chains[fused].links.append(link)
        nodes[-1].replace_all_uses_with(fused)
        for replaced in reversed(nodes):
            traced.graph.erase_node(replaced)
    for fused, chain in chains.items():
        if isinstance(chain, DenseChain):
            _take_in_embedding(traced, fused, chain)
    traced.recompile()
    wins = any(not isinstance(chain, DenseChain) or chain.is_worthwhile(rows) for chain in chains.values())
    return traced if wins else None


def _take_in_embedding(traced: fx.GraphModule, fused: fx.Node, chain: DenseChain) -> None:
    source: Any = fused.args[0]
    module = traced.get_submodule(source.target) if source.op == "call_module" else None
    alone = len(source.users) == len(source.args) == 1
    if alone and type(module) is TableEmbedding and module.gate.dtype == torch.float32:
        chain.before.append(module)
        fused.args = source.args
        traced.graph.erase_node(source)


def _followers(node: fx.Node) -> list[fx.Node]:
    """`node` and up to two after it, where nothing else uses the values in between."""
    nodes = [node]
    while len(nodes) < 3 and len(nodes[-1].users) == 1:
        nodes.append(next(iter(nodes[-1].users)))
    return nodes


def _adjacent(nodes: list[fx.Node]) -> bool:
    return all(first.next is second for first, second in itertools.pairwise(nodes))


def _conv_block(traced: fx.GraphModule, node: fx.Node, layer: nn.Module) -> Found | None:
    """A convolution, then ReLU and pool in either order."""
    nodes = _followers(node)
    fits = conv.suits(layer) and {_kind(traced, follower) for follower in nodes[1:]} == {"relu", "pool"}
    return (ConvChain, layer, nodes) if fits else None


def _dense_block(traced: fx.GraphModule, node: fx.Node, layer: Any) -> Found | None:
    """A linear layer, then maybe ReLU, and then maybe dropout."""
    nodes = _followers(node)
    if not dense.suits(layer):
        return None
    if len(nodes) < 2 or _kind(traced, nodes[1]) != "relu":
        return DenseChain, Link(layer), nodes[:1]
    rate = _dropout(traced, nodes[2]) if len(nodes) > 2 and _adjacent(nodes) else None
    return DenseChain, Link(layer, True, rate or 0.0), nodes[: 2 if rate is None else 3]


def _dropout(traced: fx.GraphModule, node: fx.Node) -> float | None:
    """The share that `node` drops, if it is a dropout."""
    if node.op == "call_module" and type(module := traced.get_submodule(str(node.target))) is nn.Dropout:
        rate, training = module.p, module.training
    elif node.target is F.dropout and len(node.args) == 1:
        rate, training = node.kwargs["p"], node.kwargs["training"]  # type: ignore[assignment]
    else:
        return None
    return float(rate * training) if isinstance(rate, int | float) and rate < 1 else None


def _kind(traced: fx.GraphModule, node: fx.Node) -> str | None:
    module = traced.get_submodule(str(node.target)) if node.op == "call_module" else None
    called = node.target if node.op in ("call_function", "call_method") else None
    if type(module) is nn.ReLU or called in RELUS:
        return "relu"
    if type(module) is nn.MaxPool2d:
        given = {name: getattr(module, name) for name in POOL_ARGUMENTS}
    elif called in (F.max_pool2d, torch.max_pool2d):
        given = dict(zip(POOL_ARGUMENTS, node.args[1:])) | dict(node.kwargs)
    else:
        return None

    def is_all(name: str, wanted: int) -> bool:
        return (given.get(name) or wanted) in (wanted, (wanted, wanted), [wanted, wanted])

    plain = (
        is_all("padding", 0)
        and is_all("dilation", 1)
        and not given.get("ceil_mode")
        and not given.get("return_indices")
    )
    return "pool" if plain and is_all("kernel_size", 2) and is_all("stride", 2) else None
