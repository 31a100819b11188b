"""Between arrays that hold one sample after another, and vectors that hold one value of each sample."""

import math
from collections.abc import Callable

from trainkit.engines.fast.native.codegen import Function
from trainkit.engines.fast.native.library import routine
from trainkit.engines.fast.native.values import Array, Index, bits_in

FEW = 4  # values in a row, for which a transposition is not worth it
LINE = 64  # bytes that a cache fetches at once


def pack(f: Function, stage: Array, vectors: Array, size: int) -> None:
    """`stage` has a row for each lane. Both sides are padded to whole registers."""
    size = f.form.padded(size)
    for part in range(f.form.spread):
        source, target = stage.scalars() + part * f.width * size, vectors.scalars() + part * f.width
        _squares(f, source, f.index(size), target, f.index(size // f.width), True)


def unpack(f: Function, vectors: Array, stage: Array, size: int) -> None:
    size = f.form.padded(size)
    for part in range(f.form.spread):
        source, target = vectors.scalars() + part * f.width, stage.scalars() + part * f.width * size
        _squares(f, target, f.index(size), source, f.index(size // f.width), False)


@routine
def _squares(f: Function, rows: Array, stride: Index, vectors: Array, count: Index, packs: bool) -> None:
    """Transposes squares of registers. Each round interleaves the two halves, as a riffle shuffle does."""
    width, half = f.width, f.width // 2
    picks = [[start + i // 2 + i % 2 * width for i in range(width)] for start in (0, half)]

    def square(number: Index) -> None:
        outside = [(rows + (stride * row + number * width)).vectors(width) for row in range(width)]
        inside = [(vectors + (number * width + column) * f.lanes).vectors(width) for column in range(width)]
        values = [source[0] for source in (outside if packs else inside)]
        for _ in range(half.bit_length()):
            values = [a.shuffled(pick, b) for a, b in zip(values, values[half:]) for pick in picks]
        for target, value in zip(inside if packs else outside, values):
            target[0] = value

    f.loop(count, square)


def gather(
    f: Function,
    row: Callable[[Index], Array],
    count: Index,
    stage: Array,
    to: Array,
    size: int,
    change: Callable[[Index, Array, Array], None] | None = None,
) -> None:
    """`row(n)` is a block's nth sample, which `change(n, source, target)` may copy in its own way.

    The lanes beyond `count` repeat the last sample, so they are harmless.
    """
    directly = size <= FEW and not change

    def put(lane: Index) -> None:
        source, target = row(sample := lane.at_most(count - 1)), stage.scalars() + lane * f.form.padded(size)
        if directly:
            for place in range(size):
                to.scalars()[lane + place * f.lanes] = source[place].to(f.real)
        elif change:
            change(sample, source, target)
        else:
            f.along(size, lambda part: part._replace(mask=None).write(target, part.read(source).to(f.real)))

    f.loop(f.lanes, put)
    if not directly:
        pack(f, stage, to, size)


@routine
def read(f: Function, source: Array, count: Index, stage: Array, vectors: Array, size: int) -> None:
    gather(f, lambda n: source + n * size, count, stage, vectors, size)


@routine
def write(f: Function, vectors: Array, stage: Array, target: Array, count: Index, size: int) -> None:
    unpack(f, vectors, stage, size)

    def put(n: Index) -> None:
        f.along(size, lambda part: part.write(target + n * size, part.read(stage.scalars() + n * f.form.padded(size))))

    f.loop(count, put)


def fetch_early(f: Function, row: Array, size: int) -> None:
    step = LINE * 8 // bits_in(row.element)
    f.loop(math.ceil((size - 1) / step), lambda line: row.prefetch(line * step))
    row.prefetch(size - 1)
