"""The convolution kernels as a step of a graph, over the plain model's own parameters."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.engines.fast import compiled
from trainkit.engines.fast.compiled import Compiled, Fused
from trainkit.engines.fast.conv_kernels import Block, Chain
from trainkit.engines.fast.groups import Image

LARGEST_KERNEL, WIDEST_IMAGE = 7, 256
MOST_CHANNEL_PAIRS = 32 * 64  # inputs x outputs. Above this, oneDNN fills its vectors as well.


class Conv(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    padding: tuple[int, int]


def padding(weight: Tensor, given: Any) -> tuple[int, int] | None:
    """From any form that conv2d takes. None if it differs between two opposite sides."""
    if isinstance(given, str):
        high, wide = weight.shape[2:] if given == "same" else (1, 1)
        return (high // 2, wide // 2) if high % 2 and wide % 2 else None
    sides = given if isinstance(given, tuple | list) else [given]
    return (sides[0], sides[-1]) if all(isinstance(side, int) for side in sides) else None


def suits(weight: Tensor) -> bool:
    return max(weight.shape[2:]) <= LARGEST_KERNEL and weight.shape[:2].numel() <= MOST_CHANNEL_PAIRS


class ChainFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Compiled, keep: bool, x: Tensor, *parameters: Tensor) -> Tensor:
        image = kernels.chain.blocks[-1].y
        y = compiled.allocate(x.shape[0], image.channels, image.height, image.width)
        ctx.kernels, ctx.shape = kernels, x.shape
        ctx.save_for_backward(kernels.run("forward", x, y, None, [None, *parameters], keep), *parameters)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kernels, (saved, *parameters) = ctx.kernels, ctx.saved_tensors
        dx = compiled.allocate(*ctx.shape) if kernels.chain.needs_dx else None
        by_group = compiled.allocate(kernels.groups(ctx.shape[0]), sum(kernels.chain.parameters))
        kernels.run("backward", dy.contiguous(), dx, saved, [by_group, *parameters])
        sums = by_group.sum(0).split_with_sizes(kernels.chain.parameters)
        return None, None, dx, *[total.view(parameter.shape) for total, parameter in zip(sums, parameters)]


class ConvChain(Fused):
    """`max_pool2d(relu(conv(x)), 2)` for each link in turn."""

    links: list[Conv]

    def describe(self, x: Tensor) -> Chain | None:
        if x.ndim != 4 or x.shape[3] > WIDEST_IMAGE:
            return None
        image, blocks = Image(x.shape[1], x.shape[2], x.shape[3]), []
        for conv in self.links:
            outs, channels, high, wide = conv.weight.shape
            padded = Image(channels, image.height, image.width, conv.padding)
            blocks.append(Block(padded, outs, (high, wide), conv.bias is not None))
            if channels != image.channels or min(blocks[-1].y.height, blocks[-1].y.width) < 1:
                return None
            image = blocks[-1].y
        return Chain(tuple(blocks), x.requires_grad)

    def fast(self, kernels: Compiled, x: Tensor) -> Tensor:
        parameters = [p.contiguous() for conv in self.links for p in (conv.weight, conv.bias) if p is not None]
        return ChainFunction.apply(kernels, torch.is_grad_enabled(), x, *parameters)

    def plain(self, x: Tensor) -> Tensor:
        for conv in self.links:
            x = F.max_pool2d(F.relu(F.conv2d(x, conv.weight, conv.bias, padding=conv.padding)), 2)
        return x
