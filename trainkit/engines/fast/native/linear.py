"""A linear layer. Every product keeps a tile of sums in registers, and broadcasts one of its two factors."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from trainkit.engines.fast.native import rows
from trainkit.engines.fast.native.codegen import Function, even
from trainkit.engines.fast.native.cpu import Form
from trainkit.engines.fast.native.gradients import Gradient, Left, OfSamples
from trainkit.engines.fast.native.layers import Layer, Room, Site
from trainkit.engines.fast.native.library import routine
from trainkit.engines.fast.native.values import Array, Index, Place, Value

CACHED = 1 << 10  # weights that need no fetching ahead, even from another core
TILE_ROWS = 8  # of a matrix, at once. More would not share the ways of a first-level cache.


@dataclass(frozen=True)
class Linear(Layer):
    units: int
    bias: bool

    @property
    def outs(self) -> int:
        return self.units

    @property
    def tensors(self) -> int:
        return 1 + self.bias

    @property
    def gradients(self) -> dict[int, Gradient]:
        both = [Outer(self.outs * self.ins, self.ins), OfSamples(self.outs, in_dy=True)]
        return dict(enumerate(both[: self.tensors]))

    def room(self, form: Form) -> Room:
        return Room(shared=self.ins)

    def forward(self, f: Function, at: Site) -> None:
        _multiply(f, at.tensors[0], (self.ins, 1), at.x, self.ins, at.y, self.outs, *at.tensors[1:])

    def backward(self, f: Function, at: Site) -> None:
        if at.dx is not None:
            _multiply(f, at.tensors[0], (1, self.ins), at.dy, self.outs, at.dx, self.ins)
        _panels(f, self.ins, lambda first, size: rows.unpack(f, at.x + first, at.shared + first, size))


def _multiply(
    f: Function, matrix: Array, strides: tuple[int, int], x: Array, ins: int, y: Array, outs: int, *bias: Array
) -> None:
    """y[o] = bias[o] + the sum over i of matrix[o, i] x[i]."""

    def tile(first: Place, size: int) -> None:
        def term(i: Index, *sums: Value) -> list[Value]:
            value, column = x[i], matrix + (first * strides[0] + i * strides[1])
            if strides[1] == 1 and ins * outs > CACHED:  # the next tile's rows
                matrix.prefetch((first + size) * ins + i * size)
            return [value * column[o * strides[0]] + total for o, total in enumerate(sums)]

        starts = [bias[0][first + o].splat(f.lanes) if bias else f.zero for o in range(size)]
        for o, total in enumerate(f.loop(ins, term, starts)):
            y[first + o] = total

    f.tiles(outs, min(f.registers - 2, TILE_ROWS), tile)


def _panel(form: Form, ins: int) -> int:
    """A weight's gradient runs along the inputs, so they are kept sample by sample, in panels of this many."""
    return even(form.padded(ins) // form.width, form.cpu.registers // 8) * form.width


def _panels(f: Function, ins: int, body: Callable[[Place, int], None]) -> None:
    size = _panel(f.form, ins)
    f.loop(ins // size, lambda number: body(number * size, size))
    if ins % size:
        body(ins - ins % size, ins % size)


@dataclass(frozen=True)
class Outer(Gradient):
    """dw[o, i] is the sum over samples of dy[o] x[i]. A span is a few rows of it."""

    ins: int

    def span(self, form: Form) -> int:
        wide = _panel(form, self.ins) // form.width
        return even(self.size // self.ins, min((form.cpu.registers - wide - 1) // wide, TILE_ROWS)) * self.ins

    @routine
    def sum(self, f: Function, left: Left, first: Index, count: Index, out: Array) -> None:
        span = self.span(f.form)
        for size in sorted({span, self.size % span} - {0}):
            with f.when(count.equals(size)):
                _panels(f, self.ins, functools.partial(self._tile, f, left, first // self.ins, size // self.ins, out))

    def _tile(self, f: Function, left: Left, row: Index, high: int, out: Array, first: Place, size: int) -> None:
        wide = f.form.padded(size)

        def block(number: Index, *sums: Value) -> list[Value]:
            dy = (left.dy + (number * left.stride + row)).scalars()
            panel = (left.shared + (number * left.stride + first)).scalars()

            def sample(lane: Index, *sums: Value) -> list[Value]:
                each = math.ceil(high * size / f.lanes)
                for array in left.soon if self.size > CACHED else ():
                    for offset in range(0, each, rows.LINE // f.form.dtype.itemsize):
                        array.prefetch(first * high + lane * each + offset, to_write=True)
                values = [(panel + (lane * wide + start)).vectors(f.width)[0] for start in range(0, wide, f.width)]
                factors = [dy[lane + o * f.lanes].splat(f.width) for o in range(high)]
                return [a * b + total for (a, b), total in zip(((a, b) for a in factors for b in values), sums)]

            return f.loop((left.rows - number * f.lanes).at_most(f.lanes), sample, sums)

        places = [(o, start) for o in range(high) for start in range(0, wide, f.width)]
        sums = f.loop((left.rows + f.lanes - 1) // f.lanes, block, [f.zeros(f.width)] * len(places))
        for (o, start), total in zip(places, sums):
            count = min(size - start, f.width)
            (out + (first + o * self.ins + start)).vectors(count)[0] = total.shuffled(range(count))
