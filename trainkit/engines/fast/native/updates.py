"""What becomes of a span of a gradient: it is clipped, measured, and applied to the weights."""

from typing import NamedTuple

from trainkit.engines.fast.native import maths
from trainkit.engines.fast.native.codegen import Function, Stretch
from trainkit.engines.fast.native.library import routine
from trainkit.engines.fast.native.optimizers import Rule
from trainkit.engines.fast.native.values import DOUBLE, Array, Index, Value


class Slots(NamedTuple):
    """A parameter's row in the table that a step is given."""

    trained: int = 0  # else the rest is not read
    group: int = 1
    behind: int = 2  # the steps of the run that its optimizer has not counted
    steps: int = 3  # the optimizer's count, in float32, if it has one
    gradient: int = 4
    average: int = 5
    moments: int = 6  # and up to two more
    size: int = 9


SLOTS = Slots()


@routine
def prepare(f: Function, rule: Rule, settings: tuple[Value, ...], count: Value, factors: Array) -> None:
    for place, factor in enumerate(rule.factors(count, *settings)):
        factors[place] = factor.to(f.real)


@routine
def add(f: Function, more: Array, gradient: Array, count: Index) -> None:
    f.along(count, lambda stretch: stretch.write(gradient, stretch.read(gradient) + stretch.read(more)))


@routine
def measure(f: Function, gradient: Array, count: Index, bound: Value, squares: Array) -> None:
    """Clips each value to `bound`, and gives the sum of their squares."""
    total = f.local(f.zeros(f.width).code.type)
    total[0] = 0

    def some(stretch: Stretch) -> None:
        stretch.write(gradient, value := stretch.read(gradient).at_most(bound).at_least(-bound))
        total[0] += value * value

    f.along(count, some)
    squares[0] = maths.total(total[0]).to(DOUBLE)


@routine
def apply(
    f: Function,
    rule: Rule,
    factors: Array,
    gradient: Array,
    scale: Value,
    state: tuple[Array, ...],  # the weights, and then the moments
    average: tuple[Array, Value] | None,  # with the new weights' share in it
    count: Index,
) -> None:
    given, scale = [factors[place] for place in range(rule.FACTORS)], -scale if rule.maximize else scale

    def some(stretch: Stretch) -> None:
        weight, *moments = map(stretch.read, state)
        new = rule.update(weight, stretch.read(gradient) * scale, moments, *given)
        for array, value in zip(state, new, strict=True):
            stretch.write(array, value)
        if average:
            before = stretch.read(average[0])
            stretch.write(average[0], before + (new[0] - before) * average[1])

    f.along(count, some)
