"""A table's embedding, as the first stage of a chain of linear layers. In torch it costs as much as they do."""

import functools
from dataclasses import dataclass

from numpy.polynomial import Polynomial

from trainkit.engines.fast.codegen import Array, Function, Index, Value
from trainkit.models.mlp import GATE_SPEED

# With so many levels of Lambert's continued fraction, and flat beyond this, tanh is right to 3e-7.
TANH_LEVELS, TANH_FLAT = 12, 8.0


@dataclass(frozen=True)
class Embedding:
    width: int  # inputs, of which the first are the numbers
    numbers: int
    steps: int

    @property
    def outs(self) -> int:
        return self.width + self.numbers * self.steps

    def forward(self, f: Function, slope: Array, shift: Array, gate: Array, features: Array, gated: Array) -> None:
        """`features` starts with the inputs, and gets their steps added. The backward pass needs them ungated."""

        def keep(place: Index, owner: Index) -> None:
            gated[place] = f.builder.fmul(features[place], f.builder.fmul(f.splat(gate[owner]), f.splat(GATE_SPEED)))

        def step(number: Index, index: Index) -> None:
            at = number * self.steps + index
            features[at + self.width] = tanh(f, f.fma(features[number], f.splat(slope[at]), f.splat(shift[at])))
            keep(at + self.width, number)

        f.loop(self.width, lambda index: keep(index, index))
        f.loops([self.numbers, self.steps], step)

    def backward(self, f: Function, d_gated: Array, features: Array, d_gate: Array) -> None:
        """Each sample's part of the gates' gradient."""

        def add(owner: Index, place: Index, total: Value) -> None:
            d_gate[owner] = f.fma(f.builder.fmul(d_gated[place], features[place]), f.splat(GATE_SPEED), total)

        f.loop(self.width, lambda index: add(index, index, f.zero))
        f.loops([self.steps, self.numbers], lambda s, n: add(n, n * self.steps + s + self.width, d_gate[n]))


def tanh(f: Function, x: Value) -> Value:
    """x / (1 + x² / (3 + x² / (5 + ...))), multiplied out into one ratio."""
    above, below, square = Polynomial([1]), Polynomial([2 * TANH_LEVELS - 1]), Polynomial([0, 1])
    for odd in range(2 * TANH_LEVELS - 3, 0, -2):
        above, below = below, odd * below + square * above
    for sign, bound in ((">", TANH_FLAT), ("<", -TANH_FLAT)):
        x = f.builder.select(f.builder.fcmp_ordered(sign, x, f.splat(bound)), f.splat(bound), x)  # NaN stays NaN
    squared = f.builder.fmul(x, x)

    def value(polynomial: Polynomial) -> Value:
        factors = (f.splat(float(factor)) for factor in polynomial.coef[::-1] / above.coef[0])
        return functools.reduce(lambda total, factor: f.fma(total, squared, factor), factors)

    return f.builder.fdiv(f.builder.fmul(x, value(above)), value(below))
