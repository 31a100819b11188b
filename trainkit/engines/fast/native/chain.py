"""Layers one after another: where their arrays lie, and their two passes over a block."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from trainkit.engines.fast.native import maths, program
from trainkit.engines.fast.native.codegen import Function
from trainkit.engines.fast.native.conv import Conv
from trainkit.engines.fast.native.cpu import Cpu, Form
from trainkit.engines.fast.native.gradients import Gradient, Left
from trainkit.engines.fast.native.layers import GOLDEN, Block, Layer, Site
from trainkit.engines.fast.native.library import routine
from trainkit.engines.fast.native.linear import Linear
from trainkit.engines.fast.native.program import Team
from trainkit.engines.fast.native.values import INT, WORD, Array, Index

# `kept` lasts from a block's forward pass to its backward pass, and `shared` from then until the gradients are summed.
# `scratch` is a thread's own.
AREAS = ("kept", "shared", "scratch")
OF_A_CHAIN = (*AREAS, "tensors")  # a program's arguments
Spot = tuple[str, int]  # an area, and a number of vectors into it


class Parameter(NamedTuple):
    layer: int
    tensor: int  # among those of the whole chain
    gradient: Gradient


@dataclass(frozen=True)
class Chain:
    form: Form
    layers: tuple[Layer, ...]
    back_to: int  # the first layer that has a backward pass; -1 if the input needs its gradient too
    extra: int = 0  # vectors of scratch that its caller needs

    @functools.cached_property
    def starts(self) -> list[int]:
        """Of each layer's tensors."""
        return [0, *itertools.accumulate(layer.tensors for layer in self.layers)]

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        return [
            Parameter(index, self.starts[index] + place, gradient)
            for index, layer in enumerate(self.layers)
            for place, gradient in layer.gradients.items()
            if index >= self.back_to
        ]

    @functools.cached_property
    def plan(self) -> tuple[dict[Any, Spot], dict[str, int]]:
        """Where each array lies, and each area's size. The input is the output of layer -1."""
        spots: dict[Any, Spot] = {}
        sizes, rooms = dict.fromkeys(AREAS, 0), [layer.room(self.form) for layer in self.layers]

        def put(name: Any, area: str, size: int) -> None:
            spots[name] = area, sizes[area]
            sizes[area] += self.form.padded(size)

        ends = self.layers[0].ins, self.layers[-1].outs
        put("spare", "scratch", max(*ends, *(room.spare for room in rooms)))
        put("extra", "scratch", self.extra)
        put("loss", "shared", 1)
        put(("y", -1), "kept", ends[0])
        put(("dy", -1), "scratch", ends[0] * (self.back_to < 0))
        for index, (layer, room) in enumerate(zip(self.layers, rooms)):
            put(("y", index), "kept", layer.outs)
            put(("kept", index), "kept", room.kept)
            if index >= self.back_to:
                put(("shared", index), "shared", room.shared)
                if layer.IN_PLACE and index > self.back_to:
                    spots["dy", index] = spots["dy", index - 1]
                else:
                    put(("dy", index), "shared" if isinstance(layer, Linear) else "scratch", layer.outs)
        # Odd sizes keep the same array of different blocks out of each other's cache sets.
        return spots, {area: size | 1 for area, size in sizes.items()}

    def allocate(self, area: str, copies: int) -> torch.Tensor:
        """For so many blocks or threads."""
        return program.allocate((copies, self.plan[1][area] * self.form.lanes), self.form.dtype)

    def blocks(self, rows: Any) -> Any:
        return (rows + self.form.lanes - 1) // self.form.lanes


def form_for(cpu: Cpu, dtype: torch.dtype, layers: Sequence[Layer], rows: int, threads: int) -> Form:
    """No result depends on the spread. A convolution needs all the registers, and each thread needs a block."""
    narrow = Form(cpu, dtype)
    wide = rows > narrow.lanes * threads and not any(isinstance(layer, Conv) for layer in layers)
    return Form(cpu, dtype, 2) if wide else narrow


class Writer:
    """Writes a chain's passes over the `number`th block, whose `kept` is in `slot`."""

    def __init__(self, chain: Chain, f: Function, team: Team, number: Index, slot: Index) -> None:
        self.chain, self.f, self.tensors = chain, f, team.array("tensors", INT)
        self.spots, self.sizes = chain.plan
        places = zip(AREAS, (slot, number, team.number))
        self.areas = {area: team.array(area, f.vector) + place * self.sizes[area] for area, place in places}

    def __getitem__(self, name: Any) -> Array:
        area, offset = self.spots[name]
        return self.areas[area] + offset

    def last(self, name: str) -> Array:
        return self[name, len(self.chain.layers) - 1]

    def forward(self, block: Block) -> None:
        for layer, site in self._sites(block):
            _forward(layer, self.f, site)

    def backward(self, block: Block) -> None:
        for index, (layer, site) in reversed(list(enumerate(self._sites(block)))):
            if index >= self.chain.back_to:
                dx = self["dy", index - 1] if index > self.chain.back_to else None
                _backward(layer, self.f, site._replace(dy=self["dy", index], dx=dx, shared=self["shared", index]))

    def left(self, parameter: Parameter, rows: Index) -> Left:
        stride = self.f.index(self.sizes["shared"])
        return Left(self["dy", parameter.layer], self["shared", parameter.layer], stride, rows)

    def _sites(self, block: Block) -> Iterator[tuple[Layer, Site]]:
        draws = itertools.count(1)
        for index, layer in enumerate(self.chain.layers):
            tensors = tuple(self.tensors.array(place, self.f.real) for place in range(*self.chain.starts[index:][:2]))
            own = block
            if layer.DRAWS:
                key = maths.scrambled(block.key.to(WORD) + next(draws) * GOLDEN % 2**32).to(INT)
                own = block._replace(key=key)
            yield layer, Site(self["y", index - 1], self["y", index], self["kept", index], self["spare"], tensors, own)


@routine
def _forward(layer: Layer, f: Function, site: Site) -> None:
    layer.forward(f, site)


@routine
def _backward(layer: Layer, f: Function, site: Site) -> None:
    layer.backward(f, site)
