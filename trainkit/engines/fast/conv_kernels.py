"""Convolution, ReLU and 2x2 max-pool in one pass, forward and backward, for a chain of such blocks."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from llvmlite import ir

from trainkit.engines.fast.codegen import Array, Cpu, Index, Value
from trainkit.engines.fast.groups import MORE, RESULT, SOURCE, GroupWriter, Image

GRADIENTS, PARAMETERS = MORE, MORE + 1  # each group's gradients; then each block's weight and bias


@dataclass(frozen=True)
class Block:
    x: Image
    outs: int
    kernel: tuple[int, int]
    bias: bool

    @property
    def y(self) -> Image:
        sides = zip((self.x.height, self.x.width), self.x.pad, self.kernel)
        height, width = ((side + 2 * pad - kernel + 1) // 2 for side, pad, kernel in sides)
        return Image(self.outs, height, width)

    @property
    def z(self) -> Image:
        """The part of the convolution's output that the pool looks at."""
        return Image(self.outs, 2 * self.y.height, 2 * self.y.width)

    @property
    def taps(self) -> int:
        return self.x.channels * self.kernel[0] * self.kernel[1]

    @property
    def parameters(self) -> list[int]:
        return [self.outs * self.taps, *[self.outs] * self.bias]


@dataclass(frozen=True)
class Chain:
    blocks: tuple[Block, ...]
    needs_dx: bool

    @functools.cached_property
    def offsets(self) -> list[int]:
        """In a group's saved vectors: each block's input, then its pool's winners. The last is their size."""
        return [0, *itertools.accumulate(size for block in self.blocks for size in (block.x.size, block.y.size))]

    @functools.cached_property
    def flow(self) -> int:
        """Vectors in the largest image that passes between blocks."""
        return max(image.size for block in self.blocks for image in (block.x.bare, block.y))

    @functools.cached_property
    def scratch(self) -> int:
        return self.flow + max(block.z.size for block in self.blocks)

    @functools.cached_property
    def parameters(self) -> list[int]:
        return [size for block in self.blocks for size in block.parameters]

    @property
    def saved(self) -> int:
        return self.offsets[-1]

    def write(self, cpu: Cpu, module: ir.Module) -> None:
        forward, backward = (Writer(self, cpu, module, name) for name in ("forward", "backward"))
        forward.each_group(forward.forward)
        backward.each_group(backward.backward)


class Writer(GroupWriter):
    def __init__(self, chain: Chain, cpu: Cpu, module: ir.Module, name: str) -> None:
        super().__init__(module, name, cpu, chain.saved, chain.scratch)
        self.chain, slots = chain, itertools.count(PARAMETERS)
        self.parameters = [[self.f.array(next(slots)) for _ in block.parameters] for block in chain.blocks]

    def forward(self, group: Index) -> None:
        f, blocks, saved = self.f, self.chain.blocks, [self.saved + offset for offset in self.chain.offsets[:-1]]
        images, buffers = [*(block.x for block in blocks), blocks[-1].y], [*saved[::2], self.scratch]
        for image, buffer in zip(images, buffers):
            if image.pad != (0, 0):
                self.clear(buffer, image.size)
        self.pack(f.array(SOURCE), buffers[0], images[0])
        for index, (block, winners) in enumerate(zip(blocks, saved[1::2])):
            self.convolve(block, buffers[index], self.parameters[index], buffers[index + 1], images[index + 1], winners)
        self.unpack(self.scratch, f.array(RESULT), images[-1])

    def backward(self, group: Index) -> None:
        f, chain, saved = self.f, self.chain, [self.saved + offset for offset in self.chain.offsets[:-1]]
        flow, dz = self.scratch, self.scratch + chain.flow
        gradients = f.array(GRADIENTS) + group * sum(chain.parameters)
        self.pack(f.array(SOURCE), flow, chain.blocks[-1].y)
        for index, block in reversed(list(enumerate(chain.blocks))):
            dw = gradients + sum(sum(earlier.parameters) for earlier in chain.blocks[:index])
            self.unpool(block, flow, saved[2 * index + 1], dz, dw + block.parameters[0])
            self.weight_gradient(block, saved[2 * index], dz, dw)
            if index or chain.needs_dx:
                self.input_gradient(block, dz, self.parameters[index][0], flow)
        if chain.needs_dx:
            self.unpack(flow, f.array(RESULT), chain.blocks[0].x.bare)

    def convolve(self, block: Block, x: Array, parameters: list[Array], y: Array, image: Image, winners: Array) -> None:
        """Keeps the four corners of a pool's window in registers, for several output channels at once."""
        f, (high, wide), line = self.f, block.kernel, block.x.line

        def window(first: Index | int, outs: int, row: Index, column: Index) -> None:
            def taps(channel: Index, u: Index, *sums: Value) -> list[Value]:
                pixels = x + (channel * block.x.plane + (2 * row + u) * line + 2 * column)
                weights, totals = parameters[0] + (first * block.taps + (channel * high + u) * wide), list(sums)
                for v in range(wide):
                    corners = [pixels[v + offset] for offset in (0, 1, line, line + 1)]
                    for o in range(outs):
                        weight = f.splat(weights[o * block.taps + v])
                        totals[4 * o : 4 * o + 4] = map(f.fma, [weight] * 4, corners, totals[4 * o : 4 * o + 4])
                return totals

            starts = [f.splat(parameters[1][first + o]) if block.bias else f.zero for o in range(outs)]
            sums = f.loops([block.x.channels, high], taps, [start for start in starts for _ in range(4)])
            for o in range(outs):
                best, winner = f.zero, f.splat(-1)  # starting from zero is the ReLU
                for corner, value in enumerate(sums[4 * o : 4 * o + 4]):
                    # As in torch: the first of equal values wins, and so does any NaN.
                    wins = f.builder.or_(
                        f.builder.fcmp_ordered(">", value, best), f.builder.fcmp_unordered("uno", value, value)
                    )
                    best, winner = f.builder.select(wins, value, best), f.builder.select(wins, f.splat(corner), winner)
                y[image.at(first + o, row, column)] = best
                winners[block.y.at(first + o, row, column)] = winner

        def tile(first: Index | int, outs: int) -> None:
            f.loops([block.y.height, block.y.width], functools.partial(window, first, outs))

        self.tiles(block.outs, (self.cpu.registers - 6) // 4, tile)

    def unpool(self, block: Block, dy: Array, winners: Array, dz: Array, dbias: Array) -> None:
        """Sends each gradient to the corner that won."""
        f = self.f

        def channel(o: Index) -> None:
            def window(row: Index, column: Index, total: Value) -> list[Value]:
                gradient, winner = dy[block.y.at(o, row, column)], winners[block.y.at(o, row, column)]
                corners = dz + block.z.at(o, 2 * row, 2 * column)
                for corner, offset in enumerate((0, 1, block.z.line, block.z.line + 1)):
                    corners[offset] = f.builder.select(
                        f.builder.fcmp_ordered("==", winner, f.splat(corner)), gradient, f.zero
                    )
                passed = f.builder.select(f.builder.fcmp_ordered(">=", winner, f.zero), gradient, f.zero)
                return [f.builder.fadd(total, passed)]

            (total,) = f.loops([block.y.height, block.y.width], window, [f.zero])
            if block.bias:
                dbias[o] = f.total(total)

        f.loop(block.outs, channel)

    def weight_gradient(self, block: Block, x: Array, dz: Array, dw: Array) -> None:
        """Keeps one row of the kernel in registers, for several output channels at once."""
        f, (high, wide) = self.f, block.kernel

        def kernel_row(first: Index | int, outs: int, channel: Index, u: Index) -> None:
            def pair(row: Index, half: Index, *sums: Value) -> list[Value]:
                pixels = x + (channel * block.x.plane + (row + u) * block.x.line + 2 * half)
                gradients, totals = dz + block.z.at(first, row, 2 * half), list(sums)
                values = [pixels[v] for v in range(wide + 1)]
                for column, o in itertools.product(range(2), range(outs)):
                    gradient, span = gradients[o * block.z.plane + column], slice(o * wide, (o + 1) * wide)
                    totals[span] = map(f.fma, [gradient] * wide, values[column:], totals[span])
                return totals

            sums = f.loops([block.z.height, block.y.width], pair, [f.zero] * (outs * wide))
            for index, total in enumerate(sums):
                dw[(first + index // wide) * block.taps + (channel * high + u) * wide + index % wide] = f.total(total)

        def tile(first: Index | int, outs: int) -> None:
            f.loops([block.x.channels, high], functools.partial(kernel_row, first, outs))

        self.tiles(block.outs, max((self.cpu.registers - wide - 3) // wide, 1), tile)

    def input_gradient(self, block: Block, dz: Array, weights: Array, dx: Array) -> None:
        """Keeps a stretch of one input row in registers. Only the products that exist are written out."""
        f, (high, wide), image = self.f, block.kernel, block.x

        def stretch(columns: range, channel: Index, row: Index) -> None:
            padded = row + image.pad[0]

            def out_channel(o: Index, *sums: Value) -> list[Value]:
                def kernel_row(u: Index, *sums: Value) -> list[Value]:
                    gradients, totals = dz + block.z.at(o, padded - u), dict(zip(columns, sums))
                    taps = weights + (o * block.taps + (channel * high + u) * wide)
                    splats = [f.splat(taps[v]) for v in range(wide)]
                    for source in range(block.z.width):
                        reached = [
                            (v, source + v - image.pad[1]) for v in range(wide) if source + v - image.pad[1] in columns
                        ]
                        gradient = gradients[source] if reached else None
                        for v, column in reached:
                            totals[column] = f.fma(splats[v], gradient, totals[column])
                    return list(totals.values())

                return f.loop(f.min(padded + 1, high), kernel_row, sums, start=f.max(padded + 1 - block.z.height, 0))

            for column, total in zip(columns, f.loop(block.outs, out_channel, [f.zero] * len(columns))):
                dx[image.bare.at(channel, row, column)] = total

        for columns in _stretches(image.width, self.cpu.registers - wide - 2):
            f.loops([image.channels, image.height], functools.partial(stretch, columns))


def _stretches(count: int, most: int) -> Iterator[range]:
    size = math.ceil(count / math.ceil(count / most))
    return (range(start, min(start + size, count)) for start in range(0, count, size))
