"""Linear, ReLU and dropout in one pass, forward and backward, for a chain of such layers."""

import functools
import itertools
import math
from dataclasses import dataclass

from llvmlite import ir

from trainkit.engines.fast.codegen import Array, Cpu, Index, Value
from trainkit.engines.fast.embedding_kernels import Embedding
from trainkit.engines.fast.groups import KEEP, MORE, RESULT, SOURCE, GroupWriter, flat

# From MORE on, each layer has these slots. A layer's INPUT is (samples, ins), as torch would have it.
WEIGHT, BIAS, MASK, INPUT, WEIGHT_GRADIENT, BIAS_GRADIENT = range(SLOTS := 6)
SLOPE, SHIFT, GATE, GATE_GRADIENT = range(4)  # an embedding's, after the last layer's
OUTS_AT_ONCE = 10  # enough sums in flight to hide a multiply-add's latency, and few enough rows to share L1's ways


@dataclass(frozen=True)
class Layer:
    ins: int
    outs: int
    bias: bool
    relu: bool
    dropout: float  # only after a ReLU


@dataclass(frozen=True)
class Stack:
    layers: tuple[Layer, ...]
    needs_dx: bool
    embedding: Embedding | None = None  # before the first layer; never together with needs_dx

    @functools.cached_property
    def offsets(self) -> list[int]:
        """In a group's saved vectors: each layer's output and the gradient of its sums, then an embedding's features
        and the gradient of its gates. The last is their size."""
        sizes = [layer.outs for layer in self.layers for _ in range(2)]
        sizes += [self.embedding.outs, self.embedding.width] if self.embedding else []
        return [0, *itertools.accumulate(sizes)]

    @property
    def saved(self) -> int:
        return self.offsets[-1]

    @property
    def scratch(self) -> int:
        return max(max(layer.ins, layer.outs) for layer in self.layers)

    def write(self, cpu: Cpu, module: ir.Module) -> None:
        forward, backward, weights = (Writer(self, cpu, module, name) for name in ("forward", "backward", "weights"))
        forward.each_group(forward.forward)
        backward.each_group(backward.backward)
        weights.weight_gradients()


class Writer(GroupWriter):
    def __init__(self, stack: Stack, cpu: Cpu, module: ir.Module, name: str) -> None:
        super().__init__(module, name, cpu, stack.saved, stack.scratch)
        self.stack = stack

    def array(self, index: int, slot: int) -> Array:
        return self.f.array(MORE + index * SLOTS + slot)

    def output(self, index: int) -> Array:
        return self.saved + self.stack.offsets[2 * index]

    def gradient(self, index: int) -> Array:
        return self.saved + self.stack.offsets[2 * index + 1]

    def forward(self, group: Index) -> None:
        f, layers = self.f, self.stack.layers
        if embedding := self.stack.embedding:
            features = self.output(len(layers))
            self.pack(f.array(SOURCE), features, flat(embedding.width))
            slope, shift, gate = (self.array(len(layers), slot) for slot in (SLOPE, SHIFT, GATE))
            embedding.forward(f, slope, shift, gate, features, self.scratch)
        else:
            self.pack(f.array(SOURCE), self.scratch, flat(layers[0].ins))
        for index, layer in enumerate(layers):
            x, y = self.output(index - 1) if index else self.scratch, self.output(index)
            if index or embedding:
                with f.builder.if_then(f.less(0, f.integer(KEEP))):
                    self.unpack(x, self.array(index, INPUT), flat(layer.ins))
            bias = self.array(index, BIAS) if layer.bias else None
            self.multiply(self.array(index, WEIGHT), (layer.ins, 1), x, layer.ins, y, layer.outs, bias)
            if layer.dropout:
                self.pack(self.array(index, MASK), self.scratch, flat(layer.outs))
            if layer.relu:
                f.loop(layer.outs, functools.partial(self.activate, layer, y))
        self.unpack(y, f.array(RESULT), flat(layers[-1].outs))

    def activate(self, layer: Layer, y: Array, o: Index) -> None:
        f, value = self.f, y[o]
        value = f.builder.select(f.builder.fcmp_ordered("<=", value, f.zero), f.zero, value)  # NaN stays NaN
        y[o] = f.builder.fmul(value, f.builder.fmul(self.scratch[o], self.kept(layer))) if layer.dropout else value

    def kept(self, layer: Layer) -> Value:
        return self.f.splat(1 / (1 - layer.dropout))

    def backward(self, group: Index) -> None:
        f, layers = self.f, self.stack.layers
        self.pack(f.array(SOURCE), self.gradient(len(layers) - 1), flat(layers[-1].outs))
        for index, layer in reversed(list(enumerate(layers))):
            y, dz = self.output(index), self.gradient(index)
            if layer.relu:
                f.loop(layer.outs, functools.partial(self.deactivate, layer, y, dz))
            if index or self.stack.needs_dx or self.stack.embedding:
                dx = self.gradient(index - 1) if index else self.scratch
                self.multiply(self.array(index, WEIGHT), (1, layer.ins), dz, layer.outs, dx, layer.ins, None)
        if self.stack.needs_dx:
            self.unpack(self.scratch, f.array(RESULT), flat(layers[0].ins))
        if self.stack.embedding:
            self.stack.embedding.backward(f, self.scratch, self.output(len(layers)), self.gradient(len(layers)))

    def deactivate(self, layer: Layer, y: Array, dz: Array, o: Index) -> None:
        """An output of 0 was cut by the ReLU or dropped, and passes no gradient either way."""
        f = self.f
        dz[o] = f.builder.select(
            f.builder.fcmp_ordered("<=", y[o], f.zero), f.zero, f.builder.fmul(dz[o], self.kept(layer))
        )

    def multiply(
        self, matrix: Array, strides: tuple[int, int], x: Array, ins: int, y: Array, outs: int, bias: Array | None
    ) -> None:
        """y[o] = bias[o] + the sum over i of matrix[o, i] x[i], for a group."""
        f = self.f

        def tile(first: Index | int, size: int) -> None:
            def term(i: Index, *sums: Value) -> list[Value]:
                value, column = x[i], matrix + (first * strides[0] + i * strides[1])
                return [f.fma(f.splat(column[o * strides[0]]), value, total) for o, total in enumerate(sums)]

            starts = [f.splat(bias[first + o]) if bias else f.zero for o in range(size)]
            for o, total in enumerate(f.loop(ins, term, starts)):
                y[first + o] = total

        self.tiles(outs, OUTS_AT_ONCE, tile)

    def weight_gradients(self) -> None:
        """Here the inputs are the vectors, since the sum runs over samples. A task is a few rows of one gradient."""
        f, layers, high = self.f, self.stack.layers, 6 if self.cpu.registers > 16 else 4
        ends = list(itertools.accumulate(math.ceil(layer.outs / high) for layer in layers))

        def task(number: Index) -> None:
            for index, (start, end) in enumerate(zip([0, *ends], ends)):
                whole, rest = divmod(layers[index].outs, high)
                for low, stop, size in ((start, start + whole, high), (start + whole, end, rest)):
                    if stop > low:
                        with f.builder.if_then(f.builder.and_(f.less(low - 1, number), f.less(number, stop))):
                            self.gradient_rows(index, (number - start) * high, size)
            if self.stack.embedding:
                with f.builder.if_then(f.less(ends[-1] - 1, number)):
                    gates = functools.partial(self.sum_over_samples, len(layers), GATE_GRADIENT)
                    self.tiles(self.stack.embedding.width, OUTS_AT_ONCE, gates)

        self.each_task(ends[-1] + bool(self.stack.embedding), task)

    def gradient_rows(self, index: int, first: Index, high: int) -> None:
        f, layer, lanes = self.f, self.stack.layers[index], self.f.lanes
        x, dw, groups = self.array(index, INPUT), self.array(index, WEIGHT_GRADIENT), self.group_count()

        def tile(start: Index | int, wide: int) -> None:
            # The last vector overlaps the one before it, and writes the same values there.
            columns = [f.min((start + j) * lanes, layer.ins - lanes) for j in range(wide)]

            def group(number: Index, *sums: Value) -> list[Value]:
                self.enter(number)
                dz = (self.gradient(index) + first).floats()

                def sample(lane: Index, *sums: Value) -> list[Value]:
                    row = x + (self.first + lane) * layer.ins
                    values = [(row + column).vectors(lanes)[0] for column in columns]
                    factors = [f.splat(dz[lane + o * lanes]) for o in range(high)]
                    return [f.fma(*pair, total) for pair, total in zip(itertools.product(factors, values), sums)]

                return f.loop(self.count, sample, sums)

            sums = f.loop(groups, group, [f.zero] * (high * wide))
            for (o, column), total in zip(itertools.product(range(high), columns), sums):
                (dw + ((first + o) * layer.ins + column)).vectors(lanes)[0] = total

        self.tiles(math.ceil(layer.ins / lanes), 4 if self.cpu.registers > 16 else 2, tile)
        if layer.bias:
            self.sum_over_samples(index, BIAS_GRADIENT, first, high)

    def sum_over_samples(self, index: int, slot: int, first: Index | int, count: int) -> None:
        """Adds up `count` of a stage's saved gradients over the whole batch, into its `slot`."""
        f = self.f

        def add(group: Index, *sums: Value) -> list[Value]:
            self.enter(group)
            return [f.builder.fadd(total, self.gradient(index)[first + o]) for o, total in enumerate(sums)]

        for o, total in enumerate(f.loop(self.group_count(), add, [f.zero] * count)):
            self.array(index, slot)[first + o] = f.total(total)
