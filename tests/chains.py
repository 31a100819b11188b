"""Random chains of layers, the CPUs to compile them for, and memory with fences around it."""

import ctypes
import math
import mmap
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from trainkit.engines.fast.native import program
from trainkit.engines.fast.native.cpu import Cpu, this_cpu

HERE = this_cpu()
needs_kernels = pytest.mark.skipif(HERE is None, reason="this CPU has no vector multiply-add")
CPUS = [HERE, replace(HERE, floats=4, registers=32)] if HERE else [None]  # the second has NEON's sizes
if HERE and "+avx512f" in HERE.features:
    CPUS.append(Cpu("haswell", "+avx2,+fma", 8, 16))  # what a machine without AVX-512 compiles


def convolutions(draw, shape, count):
    """The layers, and how many values they give."""
    (channels, *sides), layers = shape, []
    for _ in range(count):
        padding = tuple(draw.choice([0, 0, 1, 3]) for _ in sides)
        kernel = tuple(draw.randint(1, min(7, side + 2 * pad - 1)) for side, pad in zip(sides, padding))
        conv = nn.Conv2d(channels, channels := draw.randint(1, 9), kernel, padding=padding, bias=draw.random() < 0.7)
        layers += [conv, *draw.sample([nn.ReLU(), nn.MaxPool2d(2)], 2)]
        sides = [(side + 2 * pad - size + 1) // 2 for side, pad, size in zip(sides, padding, kernel)]
        if min(sides) < 2:
            break
    return [*layers, nn.Flatten()], channels * math.prod(sides)


def dense(draw, width, outs, activations=(nn.ReLU, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.Identity)):
    layers = []
    for _ in range(draw.randint(0, 2)):
        layers.append(nn.Linear(width, width := draw.choice([draw.randint(2, 20), draw.randint(21, 90)])))
        layers += draw.sample([draw.choice(activations)(), nn.Dropout(draw.choice([0, 0.5, 0.75]))], 2)
    return [*layers, nn.Linear(width, outs, bias=draw.random() < 0.7)]


class Fences:
    """Its arrays touch a page that may not be accessed, at one end. Those that start empty are full of NaN."""

    def __init__(self, at_end):
        self.at_end = at_end

    def allocate(self, shape, dtype):
        count = math.prod(shape)
        size = dtype.itemsize * count
        inner = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        pages = mmap.mmap(-1, inner + 2 * mmap.PAGESIZE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        for fence in (start, start + mmap.PAGESIZE + inner):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), mmap.PAGESIZE, 0) == 0
        if not count:
            return torch.empty(shape, dtype=dtype)
        offset = mmap.PAGESIZE + (inner - size) * self.at_end
        array = torch.frombuffer(pages, dtype=dtype, count=count, offset=offset).view(shape)
        return array.fill_(torch.nan) if dtype.is_floating_point else array

    def around(self, value):
        if isinstance(value, list):
            return [*map(self.around, value)]
        if isinstance(value, np.ndarray):
            return self.around(torch.from_numpy(value))
        return self.allocate(value.shape, value.dtype).copy_(value.detach()) if torch.is_tensor(value) else value

    def enclose(self, monkeypatch, model, read_only):
        """The model's tensors, all that a program writes, and its arguments of these names."""
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = self.around(tensor)
        give = program.Program.give

        def give_copies(run, **values):
            give(run, **{name: self.around(value) if name in read_only else value for name, value in values.items()})

        monkeypatch.setattr(program, "allocate", self.allocate)
        monkeypatch.setattr(program.Program, "give", give_copies)
