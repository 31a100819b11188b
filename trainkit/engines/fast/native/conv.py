"""Convolution, ReLU and 2x2 max-pool, as one layer."""

import functools
import itertools
import math
from dataclasses import dataclass, replace

from trainkit.engines.fast.native import maths
from trainkit.engines.fast.native.codegen import Function, even
from trainkit.engines.fast.native.cpu import Form
from trainkit.engines.fast.native.gradients import Gradient, OfBlocks
from trainkit.engines.fast.native.layers import Layer, Room, Site
from trainkit.engines.fast.native.values import Array, Index, Place, Value


@dataclass(frozen=True)
class Image:
    """The shape of one sample in a buffer, with a border around it."""

    channels: int
    height: int
    width: int
    pad: tuple[int, int] = (0, 0)

    @property
    def line(self) -> int:
        return self.width + 2 * self.pad[1]

    @property
    def plane(self) -> int:
        return (self.height + 2 * self.pad[0]) * self.line

    @property
    def size(self) -> int:
        return self.channels * self.plane

    @property
    def sides(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    @property
    def bare(self) -> "Image":
        return replace(self, pad=(0, 0))

    def at(self, channel: Place, row: Place, column: Place = 0) -> Place:
        """Where a pixel is, not counting the border."""
        return channel * self.plane + (row + self.pad[0]) * self.line + column + self.pad[1]


@dataclass(frozen=True)
class Conv(Layer):
    """It keeps which corner of each window won, and then its input with the padding, if there is any."""

    x: Image
    filters: int
    kernel: tuple[int, int]
    bias: bool

    @property
    def y(self) -> Image:
        sides = zip((self.x.height, self.x.width), self.x.pad, self.kernel)
        height, width = ((side + 2 * pad - kernel + 1) // 2 for side, pad, kernel in sides)
        return Image(self.filters, height, width)

    @property
    def z(self) -> Image:
        """The part of the convolution's output that the pool looks at."""
        return Image(self.filters, 2 * self.y.height, 2 * self.y.width)

    @property
    def taps(self) -> int:
        return self.x.channels * self.kernel[0] * self.kernel[1]

    @property
    def outs(self) -> int:
        return self.y.size

    @property
    def tensors(self) -> int:
        return 1 + self.bias

    @property
    def gradients(self) -> dict[int, Gradient]:
        weights = self.filters * self.taps
        return dict(enumerate([OfBlocks(weights), OfBlocks(self.filters, weights)][: self.tensors]))

    def room(self, form: Form) -> Room:
        padded = self.x.size * (self.x != self.x.bare)
        return Room(self.outs + padded, self.z.size, math.ceil(self.filters * (self.taps + 1) / form.lanes))

    def forward(self, f: Function, at: Site) -> None:
        x = self._padded(at)
        if x is not at.x:
            f.fill(x, self.x.size, lambda _: 0)
            f.loops(self.x.sides, lambda *pixel: x.__setitem__(self.x.at(*pixel), at.x[self.x.bare.at(*pixel)]))

        def tile(first: Place, filters: int) -> None:
            f.loops([self.y.height, self.y.width], functools.partial(self._window, f, at, x, first, filters))

        f.tiles(self.filters, (f.registers - 6) // 4, tile)

    def backward(self, f: Function, at: Site) -> None:
        dz, dw = at.spare, at.shared.scalars()
        f.loop(self.filters, functools.partial(self._unpool, f, at, dz, dw + self.filters * self.taps))

        def tile(first: Place, filters: int) -> None:
            row = functools.partial(self._kernel_row, f, self._padded(at), dz, dw, first, filters)
            f.loops([self.x.channels, self.kernel[0]], row)

        f.tiles(self.filters, (f.registers - self.kernel[1] - 3) // self.kernel[1], tile)
        size = even(self.x.width, f.registers - self.kernel[1] - 2)
        for start in range(0, self.x.width, size) if at.dx is not None else ():
            columns = range(start, min(start + size, self.x.width))
            f.loops([self.x.channels, self.x.height], functools.partial(self._input_row, f, at, dz, columns))

    def _padded(self, at: Site) -> Array:
        return at.x if self.x == self.x.bare else at.kept + self.outs

    def _window(self, f: Function, at: Site, x: Array, first: Place, filters: int, row: Index, column: Index) -> None:
        """Keeps the four corners of a pool's window in registers, for several filters at once."""
        (high, wide), line = self.kernel, self.x.line

        def taps(channel: Index, u: Index, *sums: Value) -> list[Value]:
            pixels = x + (channel * self.x.plane + (2 * row + u) * line + 2 * column)
            weights, totals = at.tensors[0] + (first * self.taps + (channel * high + u) * wide), list(sums)
            for v in range(wide):
                corners = [pixels[v + offset] for offset in (0, 1, line, line + 1)]
                for o in range(filters):
                    weight = weights[o * self.taps + v].splat(f.lanes)
                    for corner, value in enumerate(corners):
                        totals[4 * o + corner] += weight * value
            return totals

        starts = [at.tensors[1][first + o].splat(f.lanes) if self.bias else f.zero for o in range(filters)]
        sums = f.loops([self.x.channels, high], taps, [start for start in starts for _ in range(4)])
        for o in range(filters):
            best, winner = f.zero, f.zero.like(-1)  # starting from zero is the ReLU
            for corner, value in enumerate(sums[4 * o : 4 * o + 4]):
                wins = (value > best) | value.is_nan()  # as in torch: the first of equal values, and any NaN
                best, winner = wins.where(value, best), wins.where(corner, winner)
            at.y[self.y.at(first + o, row, column)], at.kept[self.y.at(first + o, row, column)] = best, winner

    def _unpool(self, f: Function, at: Site, dz: Array, dbias: Array, o: Index) -> None:
        """Sends each gradient to the corner that won."""

        def window(row: Index, column: Index, total: Value) -> list[Value]:
            gradient, winner = at.dy[self.y.at(o, row, column)], at.kept[self.y.at(o, row, column)]
            corners = dz + self.z.at(o, 2 * row, 2 * column)
            for corner, offset in enumerate((0, 1, self.z.line, self.z.line + 1)):
                corners[offset] = winner.equals(corner).where(gradient, 0)
            return [total + (winner >= 0).where(gradient, 0)]

        dbias[o] = maths.total(*f.loops([self.y.height, self.y.width], window, [f.zero]))

    def _kernel_row(
        self, f: Function, x: Array, dz: Array, dw: Array, first: Place, filters: int, channel: Index, u: Index
    ) -> None:
        """Keeps the gradient of one row of the kernel in registers, for several filters at once."""
        high, wide = self.kernel

        def pair(row: Index, half: Index, *sums: Value) -> list[Value]:
            pixels = x + (channel * self.x.plane + (row + u) * self.x.line + 2 * half)
            gradients, totals = dz + self.z.at(first, row, 2 * half), list(sums)
            values = [pixels[v] for v in range(wide + 1)]
            for column, o in itertools.product(range(2), range(filters)):
                gradient = gradients[o * self.z.plane + column]
                for v in range(wide):
                    totals[o * wide + v] += gradient * values[column + v]
            return totals

        for index, total in enumerate(f.loops([self.z.height, self.y.width], pair, [f.zero] * (filters * wide))):
            dw[(first + index // wide) * self.taps + (channel * high + u) * wide + index % wide] = maths.total(total)

    def _input_row(self, f: Function, at: Site, dz: Array, columns: range, channel: Index, row: Index) -> None:
        """Keeps the gradient of a stretch of one input row in registers. Only the products that exist are written."""
        (high, wide), padded = self.kernel, row + self.x.pad[0]

        def kernel_row(o: Index, u: Index, *sums: Value) -> list[Value]:
            gradients, totals = dz + self.z.at(o, padded - u), dict(zip(columns, sums))
            taps = at.tensors[0] + (o * self.taps + (channel * high + u) * wide)
            weights = [taps[v].splat(f.lanes) for v in range(wide)]
            for source in range(self.z.width):
                reached = [(v, column) for v in range(wide) if (column := source + v - self.x.pad[1]) in columns]
                gradient = gradients[source] if reached else None
                for v, column in reached:
                    totals[column] += weights[v] * gradient
            return list(totals.values())

        def one_filter(o: Index, *sums: Value) -> list[Value]:
            start, stop = (padded + 1 - self.z.height).at_least(0), (padded + 1).at_most(high)
            return f.loop(stop, functools.partial(kernel_row, o), sums, start=start)

        for column, total in zip(columns, f.loop(self.filters, one_filter, [f.zero] * len(columns))):
            at.dx[self.x.bare.at(channel, row, column)] = total
