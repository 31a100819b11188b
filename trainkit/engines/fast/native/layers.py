"""What a layer is, and the small ones."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from trainkit.engines.fast.native import maths, rows
from trainkit.engines.fast.native.codegen import Function
from trainkit.engines.fast.native.cpu import Form
from trainkit.engines.fast.native.gradients import Gradient
from trainkit.engines.fast.native.values import DOUBLE, WORD, Array, Index, Value

GOLDEN = 0x9E3779B9  # its multiples spread evenly over 32 bits


class Block(NamedTuple):
    """Some samples that go through the layers together."""

    first: Index  # in their batch or step
    rows: Index  # the other lanes repeat the last sample, and get no gradient
    key: Index  # for random numbers


class Site(NamedTuple):
    """A layer's arrays for one block. All but `tensors` hold vectors, and are padded to whole registers of them."""

    x: Array
    y: Array
    kept: Array  # from the forward pass to the backward one
    spare: Array
    tensors: tuple[Array, ...]
    block: Block
    # In the backward pass alone.
    dy: Any = None
    dx: Any = None  # None if nothing needs it
    shared: Any = None  # from the backward pass to the sums of the gradients


class Room(NamedTuple):
    """The vectors that a layer needs in those arrays of its Site."""

    kept: int = 0
    spare: int = 0
    shared: int = 0


@dataclass(frozen=True)
class Layer:
    """Its fields are constants of its code."""

    ins: int

    TENSORS: ClassVar[int] = 0
    IN_PLACE: ClassVar[bool] = False  # whether dx may be dy
    DRAWS: ClassVar[bool] = False  # whether it needs a key of its own

    @property
    def outs(self) -> int:
        return self.ins

    @property
    def tensors(self) -> int:
        return self.TENSORS

    @property
    def gradients(self) -> dict[int, Gradient]:
        """By place among its tensors."""
        return {}

    def room(self, form: Form) -> Room:
        return Room()

    def forward(self, f: Function, at: Site) -> None:
        raise NotImplementedError

    def backward(self, f: Function, at: Site) -> None:
        raise NotImplementedError


ACTIVATIONS: dict[str, type["Activation"]] = {}


class Activation(Layer):
    """A function of each value by itself. A subclass gives its name in `operations.py`, and is then found in models."""

    IN_PLACE = True

    def __init_subclass__(cls, name: str) -> None:
        ACTIVATIONS[name] = cls

    def value(self, x: Value) -> Value:
        raise NotImplementedError

    def back(self, x: Value, y: Value, dy: Value) -> Value:
        raise NotImplementedError

    def forward(self, f: Function, at: Site) -> None:
        f.fill(at.y, self.ins, lambda i: self.value(at.x[i]))

    def backward(self, f: Function, at: Site) -> None:
        f.fill(at.dx, self.ins, lambda i: self.back(at.x[i], at.y[i], at.dy[i]))


class ReLU(Activation, name="relu"):
    def value(self, x: Value) -> Value:
        return x.at_least(0)

    def back(self, x: Value, y: Value, dy: Value) -> Value:
        return (y <= 0).where(0, dy)


class Tanh(Activation, name="tanh"):
    def value(self, x: Value) -> Value:
        return maths.tanh(x)

    def back(self, x: Value, y: Value, dy: Value) -> Value:
        return dy * (1 - y * y)


class Sigmoid(Activation, name="sigmoid"):
    def value(self, x: Value) -> Value:
        return maths.sigmoid(x)

    def back(self, x: Value, y: Value, dy: Value) -> Value:
        return dy * (1 - y) * y


class SiLU(Activation, name="silu"):
    def value(self, x: Value) -> Value:
        return x * maths.sigmoid(x)

    def back(self, x: Value, y: Value, dy: Value) -> Value:
        return dy * (y + maths.sigmoid(x) * (1 - y))


class Dropout(Layer):
    """Its tensor is the factor for each value of each sample, as torch has drawn them."""

    TENSORS, IN_PLACE = 1, True

    def room(self, form: Form) -> Room:
        return Room(kept=self.ins, spare=self.ins)

    def draw(self, f: Function, at: Site) -> None:
        rows.read(f, at.tensors[0] + at.block.first * self.ins, at.block.rows, at.spare, at.kept, self.ins)

    def forward(self, f: Function, at: Site) -> None:
        self.draw(f, at)
        f.fill(at.y, self.ins, lambda i: at.x[i] * at.kept[i])

    def backward(self, f: Function, at: Site) -> None:
        f.fill(at.dx, self.ins, lambda i: at.dy[i] * at.kept[i])


class CountedDropout(Dropout):
    """Its tensor is the rate, in float64. A value's fate is a hash of the key, its sample's place and its own."""

    DRAWS = True

    def draw(self, f: Function, at: Site) -> None:
        rate, block = at.tensors[0].of(DOUBLE)[0], at.block
        keys = maths.scrambled(maths.scrambled(f.counting(f.lanes) + block.first.to(WORD)) ^ block.key.to(WORD))
        least, factor = (rate * 2**31).to(WORD), (1 / (1 - rate)).to(f.real)
        f.fill(at.kept, self.ins, lambda i: (maths.scrambled(keys + i.to(WORD) * GOLDEN) >> 1 < least).where(0, factor))


class LogSoftmax(Layer):
    IN_PLACE = True

    def forward(self, f: Function, at: Site) -> None:
        (top,) = f.loop(self.ins, lambda i, top: [top.at_least(at.x[i])], [at.x[0]], start=1)
        level = maths.log(f.sum(self.ins, lambda i: maths.exp(at.x[i] - top), f.zero))
        f.fill(at.y, self.ins, lambda i: at.x[i] - top - level)

    def backward(self, f: Function, at: Site) -> None:
        whole = f.sum(self.ins, lambda i: at.dy[i], f.zero)
        f.fill(at.dx, self.ins, lambda i: at.dy[i] - maths.exp(at.y[i]) * whole)


@dataclass(frozen=True)
class BothClasses(Layer):
    """From a model's one score, which is the second class's. The first's is a line in that."""

    start: float
    slope: float

    @property
    def outs(self) -> int:
        return 2

    def forward(self, f: Function, at: Site) -> None:
        at.y[0], at.y[1] = at.x[0] * self.slope + self.start, at.x[0]

    def backward(self, f: Function, at: Site) -> None:
        at.dx[0] = at.dy[0] * self.slope + at.dy[1]
