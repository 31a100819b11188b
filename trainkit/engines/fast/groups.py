"""What the kernels share: samples as the innermost axis.

A narrow layer leaves most vector lanes empty when its channels are the innermost axis. Here each vector holds one
value of a whole group of samples, so every lane works, and a group goes through a chain of layers while it is in
cache. Every size but the batch's is a constant of the generated code, so Python's loops unroll into registers.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from trainkit.engines.fast.codegen import Array, Cpu, Function, Index

# The first slots of every kernel's arguments.
NEXT_THREAD, NEXT_TASK, ROWS, KEEP, SOURCE, RESULT, SAVED, SCRATCH, MORE = range(9)


@dataclass(frozen=True)
class Image:
    """The shape of one sample in a buffer, with a border of zeros around it."""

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

    def at(self, channel: Index | int, row: Index | int, column: Index | int = 0) -> Index | int:
        """Where a pixel is, not counting the border."""
        return channel * self.plane + (row + self.pad[0]) * self.line + column + self.pad[1]

    @property
    def bare(self) -> "Image":
        return Image(self.channels, self.height, self.width)


def flat(width: int) -> Image:
    return Image(1, 1, width)


class GroupWriter:
    """Writes one function, which many threads may run at once."""

    def __init__(self, module: ir.Module, name: str, cpu: Cpu, saved_size: int, scratch_size: int) -> None:
        f = self.f = Function(module, name, cpu.lanes)
        self.cpu, self.saved_size, self.thread = cpu, saved_size, f.take_ticket(NEXT_THREAD)
        self.scratch = f.array(SCRATCH, vectors=True) + self.thread * scratch_size

    def each_task(self, count: Index | int, body: Callable[[Index], None]) -> None:
        """The whole function: threads take tasks until none is left. No result depends on which thread took which."""
        builder = self.f.builder
        again, work, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(again)
        builder.position_at_end(again)
        task = self.f.take_ticket(NEXT_TASK)
        builder.cbranch(self.f.less(task, count), work, done)
        builder.position_at_end(work)
        body(task)
        builder.branch(again)
        builder.position_at_end(done)
        builder.ret_void()

    def group_count(self) -> Index:
        rows = self.f.integer(ROWS) + (self.f.lanes - 1)
        return Index(self.f.builder, self.f.builder.sdiv(rows.value, rows.value.type(self.f.lanes)))

    def enter(self, group: Index) -> None:
        """Makes `group` the one that `first`, `count` and `saved` are about."""
        f = self.f
        self.first = group * f.lanes
        self.count = f.min(f.integer(ROWS) - self.first, f.lanes)
        # With no backward pass to come, each thread reuses one slot.
        slot = Index(f.builder, f.builder.select(f.less(0, f.integer(KEEP)), group.value, self.thread.value))
        self.saved = f.array(SAVED, vectors=True) + slot * self.saved_size

    def each_group(self, body: Callable[[Index], None]) -> None:
        def task(group: Index) -> None:
            self.enter(group)
            body(group)

        self.each_task(self.group_count(), task)

    def tiles(self, count: int, most: int, body: Callable[..., object]) -> None:
        """Calls `body(start, size)` over `count` things, in tiles as even as `most` allows."""
        size = math.ceil(count / math.ceil(count / most))

        def tile(index: Index) -> None:
            body(index * size, size)

        self.f.loop(count // size, tile)
        if count % size:
            body(count - count % size, count % size)

    def clear(self, buffer: Array, size: int) -> None:
        self.f.loop(size, lambda index: buffer.__setitem__(index, self.f.zero))

    def pack(self, tensor: Array, buffer: Array, image: Image) -> None:
        """From (samples, ...) to vectors. The lanes beyond a short last group hold zeros."""
        with self.f.builder.if_then(self.f.less(self.count, self.f.lanes)):
            self.clear(buffer, image.size)
        self._transpose(tensor, buffer, image, into_buffer=True)

    def unpack(self, buffer: Array, tensor: Array, image: Image) -> None:
        self._transpose(tensor, buffer, image, into_buffer=False)

    def _transpose(self, tensor: Array, buffer: Array, image: Image, into_buffer: bool) -> None:
        f, lanes, size = self.f, self.f.lanes, image.bare.size
        image = flat(size) if image.pad == (0, 0) else image

        def one(channel: Index, row: Index, lane: Index, column: Index) -> None:
            outside = tensor + ((self.first + lane) * size + image.bare.at(channel, row, column))
            inside = (buffer + image.at(channel, row, column)).floats() + lane
            source, target = (outside, inside) if into_buffer else (inside, outside)
            target[0] = source[0]

        def square(channel: Index, row: Index, index: Index) -> None:
            column = f.min(index * lanes, image.width - lanes)  # the last square overlaps the one before it
            corner = tensor + (self.first * size + image.bare.at(channel, row, column))
            outside = [(corner + lane * size).vectors(lanes) for lane in range(lanes)]
            inside = [buffer + image.at(channel, row, column + lane) for lane in range(lanes)]
            sources, targets = (outside, inside) if into_buffer else (inside, outside)
            for target, vector in zip(targets, f.transposed([source[0] for source in sources])):
                target[0] = vector

        one_by_one = functools.partial(f.loops, [image.channels, image.height, self.count, image.width], one)
        if image.width < lanes:
            one_by_one()
            return
        with f.builder.if_else(f.less(self.count, lanes)) as (short, whole):
            with short:
                one_by_one()
            with whole:
                f.loops([image.channels, image.height, math.ceil(image.width / lanes)], square)
