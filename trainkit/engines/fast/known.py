"""Captures a module made of trainkit's and torch's own classes, in a hundredth of the time that Dynamo takes.

Their Python is known: it has no side effects, and makes the same calls for any values and any number of rows. So the
calls of one pass are its graph, for as long as the modules' attributes stay as they are.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from trainkit.engines.fast.operations import Unproved

FAMILIES = ("activation", "batchnorm", "container", "conv", "dropout", "flatten", "instancenorm", "linear", "loss")
TORCH = (*FAMILIES, "normalization", "padding", "pixelshuffle", "pooling", "sparse", "upsampling")
HOMES = {f"torch.nn.modules.{family}" for family in TORCH}
HOMES |= {f"trainkit.models.{name}" for name in ("lenet", "mlp", "resnet", "slnn", "table")}
SHAPE_QUESTIONS = ("dim", "size", "__get__")
Fetch = Callable[..., Sequence[Any] | None]  # from the call's arguments to the graph's inputs. None if it is stale.


def is_known(function: object) -> bool:
    return isinstance(function, nn.Module) and all(
        {type(module).__module__, getattr(type(module).forward, "__module__", None)} <= HOMES
        and "forward" not in vars(module)
        for module in function.modules()
    )


class Recorder(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph = fx.Graph()
        # Each tensor is kept beside its node, so that no other can take its id.
        self.nodes = {id(tensor): (self.graph.placeholder(f"input_{n}"), tensor) for n, tensor in enumerate(inputs)}

    def node(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in self.nodes:
            raise Unproved("a layer reads a tensor that is neither a parameter nor a buffer")
        return self.nodes[id(value)][0] if isinstance(value, Tensor) else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.__name__
        if isinstance(result, Tensor):
            args, kwargs = fx.node.map_aggregate((args, kwargs or {}), self.node)
            call = ("call_method", name) if getattr(Tensor, name, None) is func else ("call_function", func)
            self.nodes[id(result)] = self.graph.create_node(*call, args, kwargs), result
        elif name not in SHAPE_QUESTIONS:
            raise Unproved(f"a layer reads a tensor's values in Python, with {name}")
        return result


def record(root: nn.Module, arguments: Sequence[Tensor]) -> tuple[fx.Graph, Fetch]:
    """Runs `root` once, which moves its running statistics and the generators."""
    modules = list(root.modules())
    slots = [(held, name) for module in modules for held in (module._parameters, module._buffers) for name in held]
    filled = [(held, name) for held, name in slots if held[name] is not None]
    examples: list[Any] = [*arguments, *[held[name] for held, name in filled]]
    forms = _forms(examples, len(arguments))
    with Recorder(examples) as recorder:
        output = root(*arguments)
    recorder.graph.output(recorder.node(output))

    # Views that are live, each beside what it must still hold. A parameter may be replaced, but not appear.
    watched: list[tuple[Any, Any]] = [(vars(module).items(), dict(vars(module)).items()) for module in modules]
    watched += [(held.items(), {name: None}.items()) for held, name in slots if held[name] is None]
    children = [(module._modules.values(), [*module._modules.values()]) for module in modules if module._modules]
    kinds = [(module, type(module), type(module).forward) for module in modules]

    def fetch(*arguments: Tensor) -> list[Any] | None:
        same = (
            all(then <= now for now, then in watched)
            and all([*now] == then for now, then in children)
            and all(type(m) is kind and kind.forward is f and "forward" not in m.__dict__ for m, kind, f in kinds)
        )
        inputs = [*arguments, *[held[name] for held, name in filled]]
        return inputs if same and _forms(inputs, len(arguments)) == forms else None

    return recorder.graph, fetch


def _forms(inputs: list[Any], batches: int) -> list[Any]:
    """What the kernels rely on. The first tensors are `batches`, and may have any number of rows."""
    of_batches = [(type(x), x.dtype, x.shape[1:], x.is_contiguous(), x.requires_grad) for x in inputs[:batches]]
    return [of_batches, [(type(tensor), tensor.dtype, tensor.shape, tensor.stride()) for tensor in inputs[batches:]]]
