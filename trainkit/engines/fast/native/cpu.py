"""The vectors that code is written for."""

import functools
from contextlib import suppress
from dataclasses import dataclass

import torch
from llvmlite import binding


@dataclass(frozen=True)
class Cpu:
    name: str
    features: str
    floats: int  # of 32 bits, in a vector register
    registers: int

    @property
    def is_x86(self) -> bool:
        return "+avx2" in self.features


@functools.cache
def this_cpu() -> Cpu | None:
    """None where there are no vector multiply-adds to build on."""
    name, features = binding.get_host_cpu_name(), ""
    with suppress(RuntimeError):
        features = binding.get_host_cpu_features().flatten()
    if "+avx512f" in features:
        return Cpu(name, features, 16, 32)
    if "+avx2" in features and "+fma" in features:
        return Cpu(name, features, 8, 16)
    return Cpu(name, features, 4, 32) if binding.get_process_triple().startswith(("aarch64", "arm64")) else None


@dataclass(frozen=True)
class Form:
    cpu: Cpu
    dtype: torch.dtype
    spread: int = 1  # registers in a vector of samples. With two, each weight that is loaded does twice the work.

    @property
    def width(self) -> int:
        """Values in a register."""
        return self.cpu.floats * 4 // self.dtype.itemsize

    @property
    def lanes(self) -> int:
        """Samples in a block."""
        return self.width * self.spread

    def padded(self, count: int) -> int:
        """Up to whole registers."""
        return -(-count // self.width) * self.width
