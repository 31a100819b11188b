"""Captures a user's code with Dynamo, which reads its bytecode and runs none of it.

Dynamo gives the graph, and guards on all that the code read on the way. It is never left to run the graph, nor to
capture again: what it compiles only hands over the graph's inputs.
"""

import logging
import os
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling

from trainkit.engines.fast.known import Fetch
from trainkit.engines.fast.operations import Unproved, first_line

# All of Dynamo's settings are private. On a torch that lacks one of these, nothing is captured.
NEEDED = {
    "side_effect_replay_policy": "error",
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "specialize_float": True,
    "specialize_int": True,
    "automatic_dynamic_shapes": False,  # or earlier captures in the process would shape this one
    "assume_static_by_default": True,
    "trace_numpy": True,  # or `array += 1` is really done while reading. No graph with NumPy in it is understood.
    "suppress_errors": False,
}
# Ways to loosen a capture, which the user's process may have turned on, and a profiler span in every call.
IF_PRESENT = {
    "record_runtime_overhead": False,
    "skip_guards_on_constant_func_defaults": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "reorderable_logging_functions": set(),
    "ignore_logging_functions": set(),
    "ignore_logger_methods": set(),
}
# Dynamo takes the environment for a constant, and never sees the branch that is for when it is not there.
UNGUARDED = {"environ", "getenv", "is_compiling", "is_dynamo_compiling"}


class Handed(NamedTuple):
    graph: fx.Graph
    codes: list[types.CodeType]  # of the functions that Dynamo read
    inputs: tuple[Any, ...]


def _call(function: Callable[..., Any], *arguments: Tensor) -> Any:
    """Where the guards fail this runs as plain Python, and does nothing."""
    return function(*arguments) if is_dynamo_compiling() else None


def _backend(module: fx.GraphModule, examples: Any) -> Callable[..., Any]:
    graph = fx.Graph()
    outputs: Any = graph.graph_copy(module.graph, {})
    if len(outputs) != 1:
        raise Unproved("it keeps or returns more than one tensor")
    graph.output(outputs[0])
    for node in graph.nodes:
        node.meta, node.type = {}, None
    codes = list(torch._guards.TracingContext.get().traced_code)
    return lambda *inputs: (Handed(graph, codes, inputs),)


def trace(function: Callable[..., Any], arguments: Sequence[Tensor]) -> tuple[fx.Graph, Fetch]:
    """One graph for any number of rows that takes the same branches."""
    import torch._dynamo as dynamo

    # Dynamo keeps its results on the code and in its globals. These are ours, and go when `fetch` does.
    scope = {"__name__": __name__, "__builtins__": __builtins__, "is_dynamo_compiling": is_dynamo_compiling}
    call = types.FunctionType(_call.__code__.replace(), scope)
    marked = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in arguments]
    try:
        with _strict(function):
            for tensor in marked:
                dynamo.maybe_mark_dynamic(tensor, 0)
            handed = torch.compile(call, backend=_backend, fullgraph=True)(function, *marked)
    except Unproved:
        raise
    except Exception as error:  # Dynamo raises all kinds, for all kinds of code
        raise Unproved(_reason(error)) from None
    if not isinstance(handed, Handed):
        raise Unproved("Dynamo is turned off, or found no graph that returns one tensor")
    for code in handed.codes:
        theirs = not code.co_filename.startswith((os.path.dirname(torch.__file__) + os.sep, __file__))
        if theirs and (names := UNGUARDED.intersection(code.co_names)):
            raise Unproved(f"{code.co_name} uses {min(names)}, which a graph cannot follow")
    guarded, places = dynamo.run(call), _methods(function, handed.codes)
    methods = [getattr(*place) for place in places]

    def fetch(*arguments: Tensor) -> tuple[Any, ...] | None:
        found = guarded(function, *arguments) if [getattr(*place) for place in places] == methods else None
        return None if found is None else found.inputs

    return handed.graph, fetch


def _methods(function: object, codes: list[types.CodeType]) -> list[tuple[type, str]]:
    """Those of the layers and their helpers that were read. Dynamo's guards miss one being replaced in its class."""
    names = {"forward", "__call__"}.union(*(code.co_names for code in codes))
    owners = list(function.modules()) if isinstance(function, nn.Module) else [function]
    kinds = {type(value) for owner in owners for value in (owner, *getattr(owner, "__dict__", {}).values())}
    found = [(kind, name, getattr(kind, name, None)) for kind in kinds for name in names]
    return [(kind, name) for kind, name, method in found if getattr(method, "__code__", None) in codes]


def _reason(error: Exception) -> str:
    if isinstance(inner := getattr(error, "inner_exception", None), Unproved):
        return str(inner)
    line = first_line(error)
    if "side effects happened" in line:
        names = re.sub(r"G\['__import_(\w+)'\]", r"\1", line.rpartition(": ")[2]).replace("L['function']", "self")
        return f"it changes Python state: {names}"
    return f"Dynamo cannot capture it: {line}"


@contextmanager
def _strict(function: object) -> Iterator[None]:
    from torch._dynamo import config, symbolic_convert

    if lacking := [name for name in NEEDED if not hasattr(config, name)]:
        raise Unproved(f"this version of torch lacks the setting {lacking[0]}")
    with ExitStack() as undo:
        undo.enter_context(config.patch(NEEDED | {k: v for k, v in IF_PRESENT.items() if hasattr(config, k)}))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        # Dynamo finds a function's globals by importing its module's name, and keeps the answer for good. But each
        # run has its own net.py, so its guards would watch the globals of an earlier run.
        undo.callback(setattr, symbolic_convert, "_import_module", symbolic_convert._import_module)
        symbolic_convert._import_module = _module_finder(function)  # type: ignore[assignment]
        yield


def _module_finder(function: object) -> Callable[[str], types.ModuleType]:
    """Finds loaded modules, and those that the layers were written in. A stored run's are forgotten once it is read."""
    layers = function.modules() if isinstance(function, nn.Module) else []
    forwards = [vars(kind).get("forward") for layer in layers for kind in type(layer).__mro__]
    forgotten = {}
    for scope in (forward.__globals__ for forward in forwards if isinstance(forward, types.FunctionType)):
        name = scope.get("__name__", "")
        if getattr(sys.modules.get(name), "__dict__", None) is not scope:
            forgotten[name] = _window(name, scope)
    return lambda name: forgotten.get(name) or sys.modules[name]


def _window(name: str, scope: dict[str, Any]) -> types.ModuleType:
    def look_up(attribute: str) -> Any:
        if attribute not in scope:
            raise AttributeError(attribute)
        return scope[attribute]

    module = types.ModuleType(name)
    vars(module)["__getattr__"] = look_up
    return module
