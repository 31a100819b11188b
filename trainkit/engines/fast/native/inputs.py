"""From the data's raw rows to a model's inputs. The fields' own modules say what these must compute."""

from dataclasses import dataclass

import torch

from trainkit.engines.fast.native import maths, rows
from trainkit.engines.fast.native.codegen import Function
from trainkit.engines.fast.native.conv import Image
from trainkit.engines.fast.native.layers import Layer, Site
from trainkit.engines.fast.native.library import routine
from trainkit.engines.fast.native.values import INT, TYPES, Array, Index, Value


@dataclass(frozen=True)
class Table:
    """A tensor with a row for each sample."""

    size: int
    dtype: torch.dtype
    augmented: Image | None = None

    @routine
    def gather(
        self, f: Function, values: Array, order: Array, draws: Array, count: Index, stage: Array, to: Array
    ) -> None:
        """`order` and `draws` start at the block's first sample."""
        values, image = values.of(TYPES[self.dtype]), self.augmented
        change = (lambda n, source, target: _move(f, image, source, draws + n * 3, target)) if image else None
        rows.gather(f, lambda n: values + order[n] * self.size, count, stage, to, self.size, change)

    @routine
    def fetch_early(self, f: Function, values: Array, order: Array, count: Index) -> None:
        values = values.of(TYPES[self.dtype])
        f.loop(count, lambda sample: rows.fetch_early(f, values + order[sample] * self.size, self.size))


def _move(f: Function, image: Image, source: Array, draw: Array, target: Array) -> None:
    """As `Augment` does."""
    mirror, down, across = draw[0], draw[1], draw[2]
    origin, direction = mirror * (image.width - 1), 1 - 2 * mirror

    def line(channel: Index, row: Index) -> None:
        pixels = source + (image.at(channel, (row + down).at_least(0).at_most(image.height - 1)) + origin)
        f.fill(
            target + image.at(channel, row),
            image.width,
            lambda column: pixels[(column + across).at_least(0).at_most(image.width - 1) * direction].to(f.real),
        )

    f.loops([image.channels, image.height], line)


@dataclass(frozen=True)
class Standardise(Layer):
    """Its tensors are each channel's centre and scale. The border is black, before it is scaled."""

    image: Image

    TENSORS = 2

    @property
    def outs(self) -> int:
        return self.image.size

    def forward(self, f: Function, at: Site) -> None:
        image = self.image

        def channel(c: Index) -> None:
            center, scale = at.tensors[0][c], at.tensors[1][c]

            def line(row: Index) -> None:
                x = at.x + image.bare.at(c, row)
                f.fill(at.y + image.at(c, row), image.width, lambda column: (x[column] - center) / scale)

            if image != image.bare:
                black = -center / scale
                f.fill(at.y + c * image.plane, image.plane, lambda _: black)
            f.loop(image.height, line)

        f.loop(image.channels, channel)


@dataclass(frozen=True)
class Encode(Layer):
    """Its tensors are the buffers of the field's module, in their order."""

    numbers: int
    lines: int
    gaps: int
    hot: int
    passed: int  # the last of the inputs
    large: int
    clip: float
    farthest: float

    TENSORS = 8

    @property
    def outs(self) -> int:
        return self.numbers + self.lines + self.gaps + self.hot + self.passed + self.large

    def forward(self, f: Function, at: Site) -> None:
        center, scale, lines, gaps, columns, codes, large, starts = at.tensors

        def number(i: Index) -> None:
            z = at.x[i].is_nan().where(0, ((at.x[i] - center[i]) / scale[i]).at_least(-1e6).at_most(1e6))
            at.y[i] = z / maths.sqrt(1 + z * z * self.clip**-2)
            if self.lines:
                line = z * lines[i * 2] + lines[i * 2 + 1]
                at.y[i + self.numbers] = line.at_least(-self.farthest).at_most(self.farthest)

        def level(i: Index) -> Value:
            code = at.x[large.of(INT)[i]]
            return ((code >= 0) & (code + starts[i] < starts[i + 1])).where(code + starts[i], 0)

        f.loop(self.numbers, number)
        flags = at.y + (self.numbers + self.lines)
        f.fill(flags, self.gaps, lambda i: at.x[gaps.of(INT)[i]].is_nan().where(1, f.zero))
        f.fill(flags + self.gaps, self.hot, lambda i: at.x[columns.of(INT)[i]].equals(codes[i]).where(1, f.zero))
        f.fill(flags + (self.gaps + self.hot), self.passed, lambda i: at.x[i + (self.ins - self.passed)])
        f.fill(at.y + (self.outs - self.large), self.large, level)
