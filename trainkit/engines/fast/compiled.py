"""Calling a chain's kernels on tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainkit.engines.fast.codegen import Cpu, Library


def allocate(*shape: int) -> Tensor:
    """Every array that a kernel writes comes from here."""
    return torch.empty(shape, dtype=torch.float32)


class Compiled:
    """`chain` is a frozen description that can `write` its code, and gives its `saved` and `scratch` sizes."""

    def __init__(self, chain: Any, cpu: Cpu) -> None:
        self.chain, self.lanes = chain, cpu.lanes
        self.library = Library(cpu, chain, functools.partial(chain.write, cpu))
        self.function = functools.cache(self.library.function)
        self.saved_size, self.scratch_size = chain.saved, chain.scratch

    def groups(self, rows: int) -> int:
        return -(-rows // self.lanes)

    def run(
        self,
        name: str,
        source: Tensor,
        result: Tensor | None,
        saved: Tensor | None,
        more: Sequence[Tensor | None],
        keep: bool = True,
    ) -> Tensor:
        """Runs one function over a batch. Returns `saved`, which it makes if there is none yet."""
        rows = source.shape[0]
        threads = min(torch.get_num_threads(), self.groups(rows))
        if saved is None:
            saved = allocate(self.groups(rows) if keep else threads, self.saved_size, self.lanes)
        arrays = source, result, saved, allocate(threads, self.scratch_size, self.lanes), *more
        self.function(name)([0, 0, rows, keep, *[0 if a is None else a.data_ptr() for a in arrays]], threads)
        return saved


compiled = functools.lru_cache(64)(Compiled)


class Fused:
    """Stands in a graph for a chain of layers, and runs them plainly where no kernel suits."""

    def __init__(self, processor: Cpu) -> None:
        self.processor = processor
        self.links: list[Any] = []
        self.kernels: dict[tuple[Any, ...], Compiled | None] = {}

    def entry(self) -> Callable[[Tensor], Tensor]:
        """Itself as a function, for a graph can only call what has a name."""

        def chain(x: Tensor) -> Tensor:
            return self(x)

        return chain

    def __call__(self, x: Tensor) -> Tensor:
        key = (x.shape, x.dtype, x.requires_grad)
        if key not in self.kernels:
            chain = self.describe(x) if x.dtype == torch.float32 and x.is_cpu and x.numel() else None
            self.kernels[key] = chain and compiled(chain, self.processor)
        kernels = self.kernels[key]
        return self.fast(kernels, x.contiguous()) if kernels else self.plain(x)

    def describe(self, x: Tensor) -> Any:
        """The chain to compile for such an input, or None for one that torch should handle, or refuse."""
        raise NotImplementedError

    def fast(self, kernels: Compiled, x: Tensor) -> Tensor:
        raise NotImplementedError

    def plain(self, x: Tensor) -> Tensor:
        raise NotImplementedError
