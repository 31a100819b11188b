"""The ways in which a parameter's gradient is summed over samples, from what the backward pass left for each block.

A gradient comes in spans, each of which one thread sums in one order. The optimizer can then use a span while it is
still in cache.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from trainkit.engines.fast.native import maths
from trainkit.engines.fast.native.codegen import Function, Stretch
from trainkit.engines.fast.native.cpu import Form
from trainkit.engines.fast.native.library import routine
from trainkit.engines.fast.native.values import Array, Index


class Left(NamedTuple):
    """A layer's arrays in the first block."""

    dy: Array
    shared: Array
    stride: Index  # vectors from one block to the next
    rows: Index
    soon: tuple[Array, ...] = ()  # spans that are about to be written, to fetch meanwhile


@dataclass(frozen=True)
class Gradient:
    size: int

    def span(self, form: Form) -> int:
        return 256

    def spans(self, form: Form) -> int:
        return math.ceil(self.size / self.span(form))

    def sum(self, f: Function, left: Left, first: Index, count: Index, out: Array) -> None:
        """Puts `count` values, from `first` on, into `out`."""
        raise NotImplementedError


@dataclass(frozen=True)
class OfSamples(Gradient):
    """Each sample has its own: a vector for each value, in `dy` or else at the start of `shared`."""

    in_dy: bool = False

    def sum(self, f: Function, left: Left, first: Index, count: Index, out: Array) -> None:
        add_lanes(f, (left.dy if self.in_dy else left.shared) + first, left.stride, left.rows, count, out)


@routine
def add_lanes(
    f: Function, vectors: Array, stride: Index, rows: Index, count: Index, out: Array, factor: Array | None = None
) -> None:
    """A register at a time, so that the order is the same whatever the form's spread. `factor` is one more vector."""
    spread = f.form.spread

    def some(stretch: Stretch) -> None:
        def add(part: Index, *sums: Index) -> list[Index]:
            block = part // spread
            own = part - block * spread
            registers = (vectors + (block * stride + stretch.start)).vectors(f.width) + own
            if factor is None:
                return [total + registers[value * spread] for value, total in enumerate(sums)]
            times = (factor + block * stride).vectors(f.width)[own]
            return [times * registers[value * spread] + total for value, total in enumerate(sums)]

        stretch.write(out, maths.totals(f.loop((rows + f.width - 1) // f.width, add, [f.zeros(f.width)] * f.width)))

    f.along(count, some)


@dataclass(frozen=True)
class OfBlocks(Gradient):
    """Each block has its own sum: scalars in `shared`, from `start` on."""

    start: int = 0

    def sum(self, f: Function, left: Left, first: Index, count: Index, out: Array) -> None:
        blocks = (left.rows + f.lanes - 1) // f.lanes
        _add_blocks(f, left.shared.scalars() + (first + self.start), left.stride * f.lanes, blocks, count, out)


@routine
def _add_blocks(f: Function, values: Array, stride: Index, blocks: Index, count: Index, out: Array) -> None:
    def some(stretch: Stretch) -> None:
        stretch.write(out, f.sum(blocks, lambda block: stretch.read(values + block * stride), f.zeros(f.width)))

    f.along(count, some)
