"""How much work a model is, judged from its layers alone. Running it could move state that `fast=false` leaves."""

import math
from collections.abc import Sequence

from torch import nn
from torch.nn.parameter import is_lazy

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
OVER_TOKENS = (nn.LayerNorm, nn.RMSNorm, nn.MultiheadAttention, nn.RNNBase)


def multiply_adds(model: nn.Module, in_shape: Sequence[int]) -> int:
    """In a forward pass of one row. It is an estimate, and decides only what is worth trying."""
    sides = latest = list(in_shape[1:])
    sides_by_channels, in_convolutions, elsewhere = {in_shape[0]: sides} if in_shape else {}, 0, 0
    for module in model.modules():
        weights = sum(p.numel() for p in module.parameters(recurse=False) if not is_lazy(p) and p.ndim > 1)
        if not isinstance(module, Convolution):
            elsewhere += weights
            continue
        sides = sides_by_channels.get(module.in_channels, latest)
        if in_convolutions and max(module.stride) == 1 and module.out_channels > module.in_channels:
            sides = [side // 2 for side in sides]  # a net usually pools where it widens
        latest = sides_by_channels[module.out_channels] = _after(module, sides)
        in_convolutions += weights * math.prod(latest)
    # Other layers use each weight once for each step of a sequence, or each patch or line of an image.
    over_tokens = any(isinstance(module, OVER_TOKENS) for module in model.modules())
    if in_convolutions:
        steps = math.prod(latest) if over_tokens else 1
    elif len(in_shape) == 1 and over_tokens and any(isinstance(module, nn.Embedding) for module in model.modules()):
        # A recurrent layer takes one token at a time, which is too little to share among threads.
        steps = 1 if any(isinstance(module, nn.RNNBase) for module in model.modules()) else in_shape[0]
    else:
        steps = in_shape[-2] if len(in_shape) == 2 or (over_tokens and len(in_shape) > 2) else 1
    return max(in_convolutions + elsewhere * steps, sum(p.numel() for p in model.parameters() if not is_lazy(p)), 1)


def _after(conv: Convolution, sides: list[int]) -> list[int]:
    if conv.transposed:
        return [side * stride for side, stride in zip(sides, conv.stride)]
    if isinstance(conv.padding, str):
        return sides
    axes = zip(sides, conv.padding, conv.kernel_size, conv.stride)
    return [max((side + 2 * padding - kernel) // stride + 1, 1) for side, padding, kernel, stride in axes]
