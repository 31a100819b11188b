"""The dense kernels as a step of a graph, over the plain model's own parameters."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainkit.engines.fast import compiled
from trainkit.engines.fast.codegen import Cpu
from trainkit.engines.fast.compiled import Compiled, Fused
from trainkit.engines.fast.dense_kernels import Layer, Stack
from trainkit.engines.fast.embedding_kernels import Embedding
from trainkit.models.mlp import TableEmbedding

# The kernels beat BLAS between these. Above, they leave the cache; below, calling them costs more than they save.
MOST_WEIGHTS, MOST_ROWS = 1 << 18, 2048
LEAST_WORK = 500_000  # multiply-adds in a forward pass


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Link(NamedTuple):
    linear: Affine
    relu: bool = False
    dropout: float = 0.0


class Gates(NamedTuple):
    """All that a TableEmbedding's forward reads."""

    slope: Tensor
    shift: Tensor
    gate: Tensor

    @property
    def numbers(self) -> int:
        return len(self.slope)

    def suits(self) -> bool:
        """The kernel has no gradient for the steps."""
        if self.slope.ndim != 2 or self.slope.shape != self.shift.shape or self.gate.ndim != 1:
            return False
        return {self.slope.dtype, self.shift.dtype, self.gate.dtype} == {torch.float32} and not any(
            isinstance(tensor, torch.nn.Parameter) for tensor in (self.slope, self.shift)
        )


def suits(weight: Tensor) -> bool:
    return weight.ndim == 2 and weight.numel() <= MOST_WEIGHTS


class StackFunction(torch.autograd.Function):
    """`parameters` are each layer's weight and its bias, or None; and then an embedding's slope, shift and gate."""

    @staticmethod
    def forward(ctx: Any, kernels: Compiled, keep: bool, x: Tensor, *parameters: Tensor) -> Tensor:
        layers, rows, slots, inputs = kernels.chain.layers, x.shape[0], [], []
        for index, layer in enumerate(layers):
            # Drawn as torch's dropout draws it, so that the same units are dropped.
            mask = compiled.allocate(rows, layer.outs).bernoulli_(1 - layer.dropout) if layer.dropout else None
            inputs.append(compiled.allocate(rows, layer.ins) if keep and (index or kernels.chain.embedding) else x)
            slots += [*parameters[2 * index : 2 * index + 2], mask, inputs[-1], None, None]
        slots += parameters[2 * len(layers) :]
        y, ctx.kernels = compiled.allocate(rows, layers[-1].outs), kernels
        ctx.save_for_backward(kernels.run("forward", x, y, None, slots, keep), *inputs, *parameters)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kernels, (saved, *tensors), slots = ctx.kernels, ctx.saved_tensors, []
        count = len(kernels.chain.layers)
        gradients = [None if p is None else compiled.allocate(*p.shape) for p in tensors[count : 3 * count]]
        for index in range(count):
            slots += [tensors[count + 2 * index], None, None, tensors[index], *gradients[2 * index : 2 * index + 2]]
        if embedding := kernels.chain.embedding:
            gradients += [None, None, compiled.allocate(embedding.width)]
            slots += [None, *gradients[-3:]]
        dy, dx = dy.contiguous(), compiled.allocate(*tensors[0].shape) if kernels.chain.needs_dx else None
        kernels.run("backward", dy, dx, saved, slots)
        kernels.run("weights", dy, None, saved, slots)
        return None, None, dx, *gradients


class DenseChain(Fused):
    links: list[Link]

    def __init__(self, processor: Cpu) -> None:
        super().__init__(processor)
        self.before: list[Gates] = []  # one at most

    def is_worthwhile(self, rows: int) -> bool:
        linears, lanes = [link.linear for link in self.links], self.processor.lanes
        wide = all(linear.weight.shape[1] >= lanes for linear in linears)
        return (
            wide
            and lanes <= 2 * rows <= 2 * MOST_ROWS
            and rows * sum(each.weight.numel() for each in linears) >= LEAST_WORK
        )

    def describe(self, x: Tensor) -> Stack | None:
        layers = [
            Layer(linear.weight.shape[1], len(linear.weight), linear.bias is not None, relu, dropout)
            for linear, relu, dropout in self.links
        ]
        if x.ndim != 2 or not self.is_worthwhile(len(x)):
            return None
        width, embedding = x.shape[1], None
        for module in self.before:
            if x.requires_grad or width != len(module.gate):
                return None
            embedding = Embedding(width, *module.slope.shape)
            width = embedding.outs
        fits = [width, *(layer.outs for layer in layers[:-1])] == [layer.ins for layer in layers]
        return Stack(tuple(layers), x.requires_grad, embedding) if fits else None

    def fast(self, kernels: Compiled, x: Tensor) -> Tensor:
        parameters = [p for link in self.links for p in (link.linear.weight.contiguous(), link.linear.bias)]
        parameters += [p.contiguous() for module in self.before for p in (module.slope, module.shift, module.gate)]
        return StackFunction.apply(kernels, torch.is_grad_enabled(), x, *parameters)

    def plain(self, x: Tensor) -> Tensor:
        for module in self.before:
            x = TableEmbedding.forward(module, x)  # type: ignore[arg-type]
        for linear, relu, dropout in self.links:
            x = F.linear(x, linear.weight, linear.bias)
            x = F.relu(x) if relu else x
            x = F.dropout(x, dropout) if dropout else x
        return x
