"""The operations that a captured graph may hold. A graph with any other is not used."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from trainkit.models import table


class Unproved(Exception):
    """Why some code has to run as it was written. The message follows the word "because"."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These draw their numbers in the order of memory, so a tensor's layout decides where each falls.
DRAWN_IN_PLACE = _names(
    """dropout alpha_dropout rand_like randn_like bernoulli scaled_dot_product_attention multi_head_attention_forward"""
)
# Their result may be their argument's own memory.
VIEWS = _names(
    """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose t permute movedim expand expand_as
    narrow chunk split unbind unfold getitem contiguous detach to type_as float double long bool einsum
    dropout dropout1d dropout2d dropout3d alpha_dropout"""
)
SIZES = _names("size dim numel")
FRESH = _names(
    """linear bilinear matmul mm bmm addmm embedding one_hot conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d batch_norm instance_norm layer_norm group_norm rms_norm local_response_norm normalize
    _weight_norm
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d lp_pool2d interpolate pad
    pixel_shuffle pixel_unshuffle relu relu6 leaky_relu prelu elu selu celu gelu glu silu mish hardswish hardsigmoid
    hardtanh softplus softsign tanhshrink hardshrink softshrink threshold tanh sigmoid logsigmoid softmax log_softmax
    add sub rsub mul div truediv floordiv mod pow neg abs sign sqrt rsqrt square reciprocal exp expm1 log log1p sin cos
    erf addcmul lerp clamp clip clamp_min clamp_max minimum maximum where masked_fill nan_to_num isnan
    eq ne lt le gt ge and_ or_ invert any all sum mean std var prod cumsum norm logsumexp min max amin amax argmax
    cat concat stack repeat repeat_interleave flip roll triu tril gather index_select clone
    tensor arange linspace eye zeros ones full zeros_like ones_like full_like new_zeros new_ones rand randn
    cross_entropy nll_loss mse_loss l1_loss huber_loss smooth_l1_loss kl_div poisson_nll_loss binary_cross_entropy
    binary_cross_entropy_with_logits multi_margin_loss soft_margin_loss cosine_similarity"""
)
UNDERSTOOD = DRAWN_IN_PLACE | VIEWS | SIZES | FRESH
# By identity, so that a user's function is never taken for torch's of the same name.
HOMES = (torch, F, operator, getattr(torch._C, "_nn", None))
FUNCTIONS = {getattr(home, name): name for home in HOMES for name in UNDERSTOOD if callable(getattr(home, name, None))}
FUNCTIONS |= {each: each.__name__ for each in (table.mixed_ramps, table.looked_up, table.gated)}
IN_PLACE = {operator.iadd: "add", operator.isub: "sub", operator.imul: "mul", operator.itruediv: "div"}
IN_PLACE |= {torch.relu_: "relu"}  # type: ignore[dict-item]
CONSTANTS = (int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
AS_WRITTEN = {  # Dynamo's names for what users often write
    "_set_grad_enabled": "no_grad",
    "_enter_inference_mode": "inference_mode",
    "_enter_autocast": "autocast",
    "_get_data_attr": "a tensor's .data",
    "fwd_body_0": "an autograd.Function",
    "wrap_body_0": "checkpointing",
    "hook_body_0": "a hook on a tensor",
}
# Where `inplace` comes among the arguments.
INPLACE_AT = {"relu": 1, "relu6": 1, "selu": 1, "silu": 1, "mish": 1, "hardswish": 1, "hardsigmoid": 1}
INPLACE_AT |= {"leaky_relu": 2, "elu": 2, "celu": 2, "hardtanh": 3, "threshold": 3}
INPLACE_AT |= dict.fromkeys(["dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"], 3)


def name_of(node: fx.Node) -> str | None:
    """One name for all the ways to write an understood operation, in place or not."""
    target: Any = node.target
    if node.op == "call_method":
        name = target.strip("_")
        return name if name in UNDERSTOOD else None
    if node.op != "call_function":
        return None
    if target is getattr:
        return "transpose" if node.args[1] in ("T", "mT") else None
    if getattr(target, "overloadpacket", target) is torch.ops.aten.numpy_T:  # .T, as torch 2.14 captures it
        return "transpose"
    return FUNCTIONS.get(target) or IN_PLACE.get(target)


def argument(node: fx.Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def is_in_place(node: fx.Node) -> bool:
    if isinstance(node.target, str):
        return node.target.endswith("_") and not node.target.endswith("__")
    place = INPLACE_AT.get(name_of(node) or "", len(node.args))
    return node.target in IN_PLACE or bool(argument(node, place, "inplace"))


def is_all(value: Any, wanted: int) -> bool:
    """For an argument that may be given once, or for each side."""
    return value in (wanted, (wanted,), [wanted], (wanted, wanted), [wanted, wanted])


def dropped_share(node: fx.Node) -> float | None:
    """The share that `node` drops, if it is a dropout."""
    if node.target is not F.dropout:
        return None
    rate, training = argument(node, 1, "p", 0.5), argument(node, 2, "training", True)
    return float(rate * training) if isinstance(rate, int | float) and type(training) is bool and rate < 1 else None


def readers(node: fx.Node) -> list[fx.Node]:
    """The nodes that use its values, and not just its shape."""
    return [user for user in node.users if name_of(user) not in SIZES]


def understand(graph: fx.Graph, counters: set[fx.Node]) -> None:
    """Raises unless each node is a known function of its arguments. `counters` are the inputs that it may add to.

    Then the only side effects are random draws and a layer's running statistics, and no result depends on which
    tensors share memory.
    """
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        name = name_of(node)
        if name is None:
            name = getattr(node.target, "__name__", str(node.target))
            raise Unproved(f"it uses {AS_WRITTEN.get(name, name)}, which is not among the understood operations")
        leaves: list[Any] = []
        fx.node.map_aggregate((node.args, node.kwargs), leaves.append)
        if "out" in node.kwargs or not all(isinstance(leaf, (fx.Node, *CONSTANTS)) for leaf in leaves):
            raise Unproved(f"it calls {name} with an argument that is not understood")
        if name == "embedding" and argument(node, 3, "max_norm") is not None:
            raise Unproved("an embedding with max_norm rewrites its weights")
        if is_in_place(node) and not _is_private(node.all_input_nodes[0]):
            counts = name == "add" and node.all_input_nodes == [node.args[0]] and node.args[0] in counters
            if not counts:
                raise Unproved(f"it uses {name} in place, on a tensor that is also seen elsewhere")


def _is_private(node: fx.Node) -> bool:
    """Whether its memory was made by the graph, and has one reader."""
    if node.op == "placeholder" or len(readers(node)) > 1:
        return False
    return _is_private(node.all_input_nodes[0]) if name_of(node) in VIEWS or is_in_place(node) else True
