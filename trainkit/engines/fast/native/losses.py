"""Losses, each with its gradient. They follow torch's definitions."""

from dataclasses import dataclass
from typing import NamedTuple

from trainkit.engines.fast.native import maths
from trainkit.engines.fast.native.codegen import Function
from trainkit.engines.fast.native.values import DOUBLE, INT, Array, Index, Value


class Settings(NamedTuple):
    """Scalars that are read as it runs."""

    weights: Array  # one for each output
    positive_weights: Array
    knob: Array  # the smoothing, or Huber's delta
    ignored: Array  # a label


class Scored(NamedTuple):
    """Vectors, for one block."""

    z: Array  # the model's outputs
    target: Array
    dz: Array
    loss: Array  # each sample's
    factor: Value  # of each sample's gradient; 0 in the lanes that hold none


@dataclass(frozen=True)
class Loss:
    outs: int
    labels: bool  # whether a target is a class's index, in place of a value for each output
    uneven: bool  # whether some labels count for more than others

    def target(self, f: Function, at: Scored, o: Index) -> Value:
        return at.target[0].equals(o.to(f.real)).where(1, f.zero) if self.labels else at.target[o]

    def over(self, f: Function, settings: Settings, y: Array, order: Array, rows: Index) -> Value:
        """What the mean of some rows divides by, in float64."""
        return (rows * self.outs).to(DOUBLE)

    def score(self, f: Function, at: Scored, settings: Settings) -> None:
        def output(o: Index, total: Value) -> list[Value]:
            value, slope = self.of_one(at.z[o], self.target(f, at, o), settings, o)
            at.dz[o] = slope * settings.weights[o] * at.factor
            return [total + value * settings.weights[o]]

        (at.loss[0],) = f.loop(self.outs, output, [f.zero])

    def of_one(self, z: Value, target: Value, settings: Settings, o: Index) -> tuple[Value, Value]:
        """The loss of one output, and its derivative."""
        raise NotImplementedError


class Squared(Loss):
    def of_one(self, z: Value, target: Value, settings: Settings, o: Index) -> tuple[Value, Value]:
        error = z - target
        return error * error, error + error


class Absolute(Loss):
    def of_one(self, z: Value, target: Value, settings: Settings, o: Index) -> tuple[Value, Value]:
        return abs(z - target), (z > target).where(1, (z < target).where(-1, z.like(0)))


class Huber(Loss):
    def of_one(self, z: Value, target: Value, settings: Settings, o: Index) -> tuple[Value, Value]:
        slope = (z - target).at_most(settings.knob[0]).at_least(-settings.knob[0])
        return slope * (z - target - slope * 0.5), slope


class BinaryOfScores(Loss):
    def of_one(self, z: Value, target: Value, settings: Settings, o: Index) -> tuple[Value, Value]:
        positive, small = target * settings.positive_weights[o], maths.exp(-abs(z))
        tail, negative = maths.log(1 + small), 1 - target
        value = positive * ((-z).at_least(0) + tail) + negative * (z.at_least(0) + tail)
        return value, (negative * (z < 0).where(small, 1) - positive * (z < 0).where(1, small)) / (1 + small)


class BinaryOfProbabilities(Loss):
    def of_one(self, z: Value, target: Value, settings: Settings, o: Index) -> tuple[Value, Value]:
        yes, no = (p.equals(0).where(-100, maths.log(p).at_least(-100)) for p in (z, 1 - z))
        value = ((z < 0) | (z > 1)).where(float("nan"), -(target * yes + (1 - target) * no))
        return value, (z - target) / (z * (1 - z)).at_least(1e-12)


class CrossEntropy(Loss):
    """Also for log-probabilities, which it leaves as they are."""

    def over(self, f: Function, settings: Settings, y: Array, order: Array, rows: Index) -> Value:
        def weight(row: Index) -> Value:
            label = y.of(INT)[order[row]]
            counted = ~label.to(f.real).equals(settings.ignored[0])
            return counted.where(settings.weights[label.at_least(0).at_most(self.outs - 1)], 0).to(DOUBLE)

        return f.sum(rows, weight, f.index(0).to(DOUBLE)) if self.labels and self.uneven else rows.to(DOUBLE)

    def score(self, f: Function, at: Scored, settings: Settings) -> None:
        smoothing = settings.knob[0]
        counted = at.target[0].equals(settings.ignored[0]).where(0, f.zero.like(1)) if self.labels else 1

        def share(o: Index) -> Value:
            return (self.target(f, at, o) * (1 - smoothing) + smoothing / self.outs) * settings.weights[o] * counted

        def add(o: Index, whole: Value, shares: Value, loss: Value) -> list[Value]:
            at.dz[o], mine = (part := maths.exp(at.z[o] - top)), share(o)
            return [whole + part, shares + mine, loss + mine.equals(0).where(0, mine * (top - at.z[o]))]

        (top,) = f.loop(self.outs, lambda o, top: [top.at_least(at.z[o])], [at.z[0]], start=1)
        whole, shares, loss = f.loop(self.outs, add, [f.zero] * 3)
        at.loss[0], scale = loss + shares * maths.log(whole), shares / whole
        f.fill(at.dz, self.outs, lambda o: (at.dz[o] * scale - share(o)) * at.factor)
