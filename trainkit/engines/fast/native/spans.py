"""What becomes of a span of a gradient: it is added up, clipped, measured, and applied to the weights."""

from typing import NamedTuple

from trainkit.engines.fast.native import maths
from trainkit.engines.fast.native.codegen import Function, Stretch
from trainkit.engines.fast.native.library import routine
from trainkit.engines.fast.native.optimizers import Rule
from trainkit.engines.fast.native.values import DOUBLE, Array, Index, Value


class Slot:
    """A parameter's row in the table that the steps are given. A frozen one's is all zeros."""

    SIZE, SPAN, FIRST_SPAN = range(3)  # that last is counted over all parameters
    GROUP, BEHIND = range(3, 5)  # in the optimizer; and the steps of the run that it has not counted
    STEPS, GRADIENT, AVERAGE = range(5, 8)  # addresses from here on. The first is of its count, in float32.
    WEIGHTS = 8  # and then up to three moments


SLOTS = Slot.WEIGHTS + 4


class Span(NamedTuple):
    place: Index  # of its parameter, in the chain
    first: Index
    size: Index
    gradient: Array
    state: tuple[Array, ...]  # the weights, and then the moments
    average: Array
    factors: Array  # the rule's, for this step
    squares: Array  # its part in the gradient's norm


@routine
def prepare(f: Function, rule: Rule, settings: tuple[Value, ...], count: Value, factors: Array) -> None:
    for place, factor in enumerate(rule.factors(count, *settings)):
        factors[place] = factor.to(f.real)


@routine
def add(f: Function, more: Array, gradient: Array, count: Index) -> None:
    f.along(count, lambda stretch: stretch.write(gradient, stretch.read(gradient) + stretch.read(more)))


@routine
def measure(f: Function, span: Span, bound: Value) -> None:
    """Clips each value to `bound` first."""
    total = f.local(f.zeros(f.width).code.type)
    total[0] = 0

    def some(stretch: Stretch) -> None:
        stretch.write(span.gradient, value := stretch.read(span.gradient).at_most(bound).at_least(-bound))
        total[0] += value * value

    f.along(span.size, some)
    span.squares[0] = maths.total(total[0]).to(DOUBLE)


@routine
def apply(f: Function, rule: Rule, span: Span, scale: Value, share: Value | None) -> None:
    """`share` is that of the new weights in the average, if there is one."""
    factors, scale = [span.factors[place] for place in range(rule.FACTORS)], -scale if rule.maximize else scale

    def some(stretch: Stretch) -> None:
        weight, *moments = map(stretch.read, span.state)
        new = rule.update(weight, stretch.read(span.gradient) * scale, moments, *factors)
        for array, value in zip(span.state, new, strict=True):
            stretch.write(array, value)
        if share is not None:
            before = stretch.read(span.average)
            stretch.write(span.average, before + (new[0] - before) * share)

    f.along(span.size, some)
