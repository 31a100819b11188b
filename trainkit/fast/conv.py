"""The kernels as a torch module, over the plain model's own Conv2d layers."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainkit.fast.codegen import Cpu, Library
from trainkit.fast.kernels import Block, Chain, Image, write_chain

LARGEST_KERNEL, WIDEST_IMAGE = 7, 256
MOST_CHANNEL_PAIRS = 32 * 64  # inputs x outputs. Above this, oneDNN fills its vectors as well.


def padding(conv: nn.Conv2d) -> tuple[int, int] | None:
    if isinstance(conv.padding, tuple):
        return conv.padding[0], conv.padding[1]
    high, wide = conv.kernel_size if conv.padding == "same" else (1, 1)
    return (high // 2, wide // 2) if high % 2 and wide % 2 else None


def suits(conv: nn.Module) -> bool:
    return (
        type(conv) is nn.Conv2d
        and (conv.stride, conv.dilation, conv.groups, conv.padding_mode) == ((1, 1), (1, 1), 1, "zeros")
        and padding(conv) is not None
        and max(conv.kernel_size) <= LARGEST_KERNEL
        and conv.in_channels * conv.out_channels <= MOST_CHANNEL_PAIRS
        and conv.weight.dtype == torch.float32
    )


class Compiled:
    def __init__(self, chain: Chain, cpu: Cpu) -> None:
        self.chain, self.lanes = chain, cpu.lanes
        self.library = Library(cpu, chain, functools.partial(write_chain, chain, cpu))
        self.forward, self.backward = self.library.function("forward"), self.library.function("backward")
        y = chain.blocks[-1].y
        self.out_shape = y.channels, y.height, y.width

    def run(
        self,
        backward: bool,
        source: Tensor,
        result: Tensor | None,
        saved: Tensor | None,
        parameters: Sequence[Tensor],
        keep: bool = True,
    ) -> Tensor:
        """One pass. Returns what the forward pass has saved, or each group's gradients of the parameters."""
        groups = -(-len(source) // self.lanes)
        threads = min(torch.get_num_threads(), groups)
        scratch = allocate(threads, self.chain.scratch, self.lanes)
        if saved is None:
            saved = allocate(groups if keep else threads, self.chain.saved[-1], self.lanes)
        gradients = allocate(groups, sum(self.chain.parameters)) if backward else None
        arrays = [source, result, saved, scratch, gradients, *parameters]
        addresses = [0 if array is None else array.data_ptr() for array in arrays]
        (self.backward if backward else self.forward)([0, 0, len(source), keep, *addresses], threads)
        return saved if gradients is None else gradients


def allocate(*shape: int) -> Tensor:
    """Every array that a kernel writes comes from here."""
    return torch.empty(shape, dtype=torch.float32)


compiled = functools.lru_cache(64)(Compiled)


class ChainFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: Compiled, keep: bool, x: Tensor, *parameters: Tensor) -> Tensor:
        y = allocate(len(x), *kernels.out_shape)
        ctx.kernels, ctx.shape = kernels, x.shape
        ctx.save_for_backward(kernels.run(False, x, y, None, parameters, keep), *parameters)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kernels, (saved, *parameters) = ctx.kernels, ctx.saved_tensors
        dx = allocate(*ctx.shape) if kernels.chain.needs_dx else None
        sums = (
            kernels.run(True, dy.contiguous(), dx, saved, parameters).sum(0).split_with_sizes(kernels.chain.parameters)
        )
        return None, None, dx, *(total.view(parameter.shape) for total, parameter in zip(sums, parameters))


class ConvChain(nn.Module):
    """`max_pool2d(relu(conv(x)), 2)` for each of `convs` in turn."""

    def __init__(self, convs: Sequence[nn.Conv2d], cpu: Cpu) -> None:
        super().__init__()
        self.convs, self.processor = list(convs), cpu
        self.kernels: dict[tuple[Any, ...], Compiled | None] = {}

    def forward(self, x: Tensor) -> Tensor:
        key = (x.shape[1:], x.dtype, x.requires_grad)
        if key not in self.kernels:
            self.kernels[key] = self._compile(x)
        kernels = self.kernels[key]
        if kernels is None or not len(x):
            for conv in self.convs:
                x = F.max_pool2d(F.relu(conv(x)), 2)
            return x
        parameters = [p.contiguous() for conv in self.convs for p in (conv.weight, conv.bias) if p is not None]
        return ChainFunction.apply(kernels, torch.is_grad_enabled(), x.contiguous(), *parameters)

    def _compile(self, x: Tensor) -> Compiled | None:
        """None for an input that torch should handle, or refuse."""
        if x.ndim != 4 or x.dtype != torch.float32 or not x.is_cpu or x.shape[3] > WIDEST_IMAGE:
            return None
        image, blocks = Image(x.shape[1], x.shape[2], x.shape[3]), []
        for conv in self.convs:
            outs, channels, high, wide = conv.weight.shape
            padded = Image(channels, image.height, image.width, padding(conv) or (0, 0))
            blocks.append(Block(padded, outs, (high, wide), conv.bias is not None))
            if channels != image.channels or min(blocks[-1].y.height, blocks[-1].y.width) < 1:
                return None
            image = blocks[-1].y
        return compiled(Chain(tuple(blocks), x.requires_grad), self.processor)
