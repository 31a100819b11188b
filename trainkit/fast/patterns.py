"""Finds convolution, ReLU and max-pool in any model that torch.fx can trace, however they are written."""

import copy
import pickle
import random
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.nn.modules import module as modules

from trainkit.fast.codegen import Cpu
from trainkit.fast.conv import ConvChain, suits

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
RELUS = (F.relu, F.relu_, torch.relu, torch.relu_, "relu", "relu_")
POOL_ARGUMENTS = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")


class Tracer(fx.Tracer):
    proxy_buffer_attributes = True  # or a buffer's update would run once, while tracing, and never again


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


def rewrite(model: nn.Module, cpu: Cpu) -> fx.GraphModule | None:
    """The model in its present mode, with the kernels in place. It shares the layers, and changes none."""
    if not any(map(suits, model.modules())) or not is_pure(model):
        return None
    root = copy.copy(model)  # tracing adds its constants to the root
    traced = fx.GraphModule(root, Tracer().trace(root))
    chains: dict[fx.Node, ConvChain] = {}
    for node in list(traced.graph.nodes):
        block = _block(traced, node)
        if not block:
            continue
        conv, source = traced.get_submodule(node.target), node.args[0]
        if source in chains and len(source.users) == 1:
            chains[source].convs.append(conv)  # type: ignore[arg-type]
            fused = source
        else:
            name, chain = f"conv_chain_{len(chains)}", ConvChain([conv], cpu)  # type: ignore[list-item]
            traced.add_submodule(name, chain)
            with traced.graph.inserting_before(node):
                fused = traced.graph.call_module(name, (source,))
            chains[fused] = chain
        block[-1].replace_all_uses_with(fused)
        for replaced in reversed(block):
            traced.graph.erase_node(replaced)
    traced.recompile()
    return traced if chains else None


def _block(traced: fx.GraphModule, conv: fx.Node) -> list[fx.Node] | None:
    """A convolution followed by ReLU and pool in either order, where nothing else uses the values in between."""
    if conv.op != "call_module" or len(conv.args) != 1 or not suits(traced.get_submodule(str(conv.target))):
        return None
    nodes = [conv]
    while len(nodes) < 3 and len(nodes[-1].users) == 1:
        nodes.append(next(iter(nodes[-1].users)))
    return nodes if {_kind(traced, node) for node in nodes[1:]} == {"relu", "pool"} else None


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
