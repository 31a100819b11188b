"""A chain of layers as one node of a graph, for a step that autograd runs and for a forward pass by itself."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainkit.engines.fast.native import program
from trainkit.engines.fast.native.chain import Chain
from trainkit.engines.fast.native.cpu import Form
from trainkit.engines.fast.native.layers import Layer
from trainkit.engines.fast.native.passes import Passes
from trainkit.engines.fast.native.program import Program


class Fused:
    """Is called with the input, and then each layer's tensors. A dropout has its rate in their place."""

    def __init__(self, form: Form, layers: Sequence[Layer], shape: Sequence[int]) -> None:
        self.form, self.layers, self.shape = form, tuple(layers), tuple(shape)  # of one row of the output
        self.sizes = [layer.ins for layer in layers for _ in range(layer.tensors)]
        self.threads: Callable[[], int] = torch.get_num_threads
        self.first_trained = next(index for index, layer in enumerate(layers) if layer.gradients)
        self.ready = functools.lru_cache(4)(self._ready)

    def entry(self) -> Callable[..., Tensor]:
        """Itself as a function, for a graph can only call what has a name."""

        def chain(x: Tensor, *arguments: Any) -> Tensor:
            return self(x, *arguments)

        return chain

    def __call__(self, x: Tensor, *arguments: Any) -> Tensor:
        if x.numel() != x.shape[0] * self.layers[0].ins:
            raise RuntimeError(f"kernels for rows of {self.layers[0].ins} values were given {tuple(x.shape)}")
        # Drawn as torch's dropout draws them, so that the same values are dropped.
        tensors = [
            x.new_empty(len(x), size).bernoulli_(1 - each).div_(1 - each) if type(each) is float else each.contiguous()
            for each, size in zip(arguments, self.sizes)
        ]
        if torch.is_grad_enabled():
            return Differentiable.apply(self, x.contiguous(), *tensors)
        return self.forward(x.contiguous(), tensors, keep=False)[0]

    def forward(self, x: Tensor, tensors: list[Tensor], keep: bool) -> tuple[Tensor, Tensor]:
        rows, threads, dtype = x.shape[0], self.threads(), self.form.dtype
        chain, run, blocks = self.ready("forward", len(self.layers), rows, threads)
        threads = min(threads, blocks)
        y, kept = program.allocate((rows, *self.shape), dtype), chain.allocate("kept", blocks if keep else threads)
        run.once(threads, kept=kept, tensors=tensors, keep=int(keep), source=x, result=y)
        return y, kept

    def backward(
        self, dy: Tensor, kept: Tensor, tensors: list[Tensor], x_shape: Sequence[int] | None
    ) -> list[Tensor | None]:
        """The gradients of the input, if its shape is given, and of the tensors."""
        threads, dtype = self.threads(), self.form.dtype
        chain, run, _ = self.ready("backward", -1 if x_shape else self.first_trained, dy.shape[0], threads)
        dx = program.allocate(x_shape, dtype) if x_shape else None
        gradients: list[Tensor | None] = [None] * len(tensors)
        for parameter in chain.parameters:
            gradients[parameter.tensor] = program.allocate(tensors[parameter.tensor].shape, dtype)
        run.once(threads, kept=kept, tensors=tensors, keep=1, source=dy.contiguous(), result=dx, gradients=gradients)
        return [dx, *gradients]

    def _ready(self, entry: str, back_to: int, rows: int, threads: int) -> tuple[Chain, Program, int]:
        """With all that stays the same from one call to the next, and the number of blocks."""
        chain = Chain(self.form, self.layers, back_to)
        run, blocks = Program(Passes(chain), entry, self.form), chain.blocks(rows)
        run.give(rows=rows, scratch=chain.allocate("scratch", threads), shared=chain.allocate("shared", blocks))
        return chain, run, blocks


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: Fused, x: Tensor, *tensors: Tensor) -> Tensor:
        y, kept = fused.forward(x, list(tensors), keep=True)
        ctx.fused, ctx.x_shape = fused, x.shape if ctx.needs_input_grad[1] else None
        ctx.save_for_backward(kept, *tensors)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        kept, *tensors = ctx.saved_tensors
        return None, *ctx.fused.backward(dy, kept, tensors, ctx.x_shape)
