"""The steps of a table's embedding, as `models/table.py` has them. In torch they cost more than the layers after it."""

from dataclasses import dataclass

from trainkit.engines.fast.native.codegen import Function
from trainkit.engines.fast.native.cpu import Form
from trainkit.engines.fast.native.gradients import Gradient, Left, OfSamples, add_lanes
from trainkit.engines.fast.native.layers import Layer, Room, Site
from trainkit.engines.fast.native.library import routine
from trainkit.engines.fast.native.values import INT, Array, Index, Value

ROWS_IN_A_SPAN = 512


@dataclass(frozen=True)
class MixedRamps(Layer):
    """Its tensors are the slopes, the shifts and the mix. It has no dx."""

    numbers: int  # the first of the inputs
    features: int
    ramps: int
    height: float

    TENSORS = 3

    @property
    def outs(self) -> int:
        return self.ins + self.numbers * (self.features - 1)

    @property
    def gradients(self) -> dict[int, Gradient]:
        return {2: OfMix(self.numbers * self.features * self.ramps, self.features, self.ramps)}

    def room(self, form: Form) -> Room:
        return Room(shared=self.numbers * (self.features + self.ramps) + form.width)  # the last sums read on a little

    def _ramp(self, at: Site, number: Index, index: Index) -> Value:
        place = number * self.ramps + index
        return (at.x[number] * at.tensors[0][place] + at.tensors[1][place]).at_least(-self.height).at_most(self.height)

    def forward(self, f: Function, at: Site) -> None:
        def one(number: Index) -> None:
            mix = at.tensors[2] + number * (self.features * self.ramps)

            def add(index: Index, *sums: Value) -> list[Value]:
                ramp = self._ramp(at, number, index)
                return [ramp * mix[index + feature * self.ramps] + total for feature, total in enumerate(sums)]

            for feature, total in enumerate(f.loop(self.ramps, add, [f.zero] * self.features)):
                at.y[number * self.features + feature] = total

        f.loop(self.numbers, one)
        f.fill(at.y + self.numbers * self.features, self.ins - self.numbers, lambda i: at.x[i + self.numbers])

    def backward(self, f: Function, at: Site) -> None:
        def one(number: Index) -> None:
            factors = at.shared + number * (self.features + self.ramps)
            f.fill(factors, self.features, lambda feature: at.dy[number * self.features + feature])
            f.fill(factors + self.features, self.ramps, lambda index: self._ramp(at, number, index))

        f.loop(self.numbers, one)


@dataclass(frozen=True)
class OfMix(Gradient):
    """For each number, `shared` has its features' dy and then its ramps. A span is whole numbers."""

    features: int
    ramps: int

    def span(self, form: Form) -> int:
        return max(256 // (self.features * self.ramps), 1) * self.features * self.ramps

    @routine
    def sum(self, f: Function, left: Left, first: Index, count: Index, out: Array) -> None:
        each = self.features * self.ramps

        def one(number: Index, feature: Index) -> None:
            factors = left.shared + (first // each + number) * (self.features + self.ramps)
            to = out + (number * each + feature * self.ramps)
            add_lanes(f, factors + self.features, left.stride, left.rows, f.index(self.ramps), to, factors + feature)

        f.loops([count // each, self.features], one)


@dataclass(frozen=True)
class LookedUp(Layer):
    """Its tensors are the vectors and their trust. Lanes go one by one, as each has a row of its own."""

    columns: int  # the last of the inputs
    rows: int
    size: int  # of a vector

    TENSORS = 2

    @property
    def others(self) -> int:
        return self.ins - self.columns

    @property
    def outs(self) -> int:
        return self.others + self.columns * self.size

    @property
    def gradients(self) -> dict[int, Gradient]:
        return {0: OfRows(self.rows * self.size, self.columns, self.size)}

    def room(self, form: Form) -> Room:
        return Room(kept=2 * self.columns, shared=self.columns * (1 + self.size))

    def forward(self, f: Function, at: Site) -> None:
        def one(column: Index, lane: Index) -> None:
            asked = (at.x + (column + self.others)).scalars()[lane]
            row = (asked > 0).where(asked, 0).at_most(self.rows - 1).to(INT)
            kept, y = ((array + start).scalars() + lane for array, start in places(column))
            kept[0], kept[f.lanes] = row.to(f.real), (trust := at.tensors[1][row])
            for place in range(self.size):
                y[place * f.lanes] = at.tensors[0][row * self.size + place] * trust

        def places(column: Index) -> list[tuple[Array, Index]]:
            return [(at.kept, column * 2), (at.y, column * self.size + self.others)]

        f.fill(at.y, self.others, lambda i: at.x[i])
        f.loops([self.columns, f.lanes], one)

    def backward(self, f: Function, at: Site) -> None:
        def one(column: Index) -> None:
            left, dy = at.shared + column * (1 + self.size), at.dy + (column * self.size + self.others)
            left[0] = at.kept[column * 2]
            f.fill(left + 1, self.size, lambda place: dy[place] * at.kept[column * 2 + 1])

        f.loop(self.columns, one)
        if at.dx is not None:
            f.fill(at.dx, self.others, lambda i: at.dy[i])
            f.fill(at.dx + self.others, self.columns, lambda _: 0)


@dataclass(frozen=True)
class OfRows(Gradient):
    """For each column, `shared` has the row that was looked up and then that row's gradient."""

    columns: int
    width: int

    def span(self, form: Form) -> int:
        return ROWS_IN_A_SPAN * self.width

    @routine
    def sum(self, f: Function, left: Left, first: Index, count: Index, out: Array) -> None:
        def one(sample: Index, column: Index) -> None:
            block = sample // f.lanes
            own = (left.shared + (block * left.stride + column * (1 + self.width))).scalars() + (
                sample - block * f.lanes
            )
            start = own[0].to(INT) * self.width - first
            with f.when((start >= 0) & (start < count)):
                for place in range(self.width):
                    out[start + place] += own[(1 + place) * f.lanes]

        f.along(count, lambda stretch: stretch.write(out, f.zeros(f.width)))
        f.loops([left.rows, self.columns], one)


@dataclass(frozen=True)
class Gated(Layer):
    speed: float

    TENSORS = 1

    @property
    def gradients(self) -> dict[int, Gradient]:
        return {0: OfSamples(self.ins)}

    def room(self, form: Form) -> Room:
        return Room(shared=self.ins)

    def forward(self, f: Function, at: Site) -> None:
        f.fill(at.y, self.ins, lambda i: at.x[i] * (at.tensors[0][i] * self.speed))

    def backward(self, f: Function, at: Site) -> None:
        f.fill(at.shared, self.ins, lambda i: at.dy[i] * at.x[i] * self.speed)
        if at.dx is not None:
            f.fill(at.dx, self.ins, lambda i: at.dy[i] * (at.tensors[0][i] * self.speed))
