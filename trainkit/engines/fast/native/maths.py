"""Functions of vectors, right to a few units in the last place, in either precision. NaN gives NaN."""

import functools
import math
from collections.abc import Sequence

from llvmlite import ir

from trainkit.engines.fast.native.values import WORD, Value, bits_in

LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469058e-4  # the first has so few bits that its multiples are exact


def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


def exp(x: Value) -> Value:
    """0 where the result would be denormal. Large arguments saturate."""
    power, rest = _reduced(x)
    return (x < -_largest_exponent(x)).where(0, power * rest + power)


def tanh(x: Value) -> Value:
    power, rest = _reduced((x + x).at_most(40))
    less_one = power * rest + (power - 1)
    return less_one / (less_one + 2)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def log(x: Value) -> Value:
    """For x > 0. With x = 2^k m and m near 1, it is k log 2 + 2 atanh((m - 1) / (m + 1))."""
    whole, places = ir.IntType(bits_in(x.element)), _mantissa(x)
    one, lowest = x.like(1).read_as(whole), x.like(math.sqrt(0.5)).read_as(whole)
    biased = (x.read_as(whole) + (one - lowest)) >> places
    m = (x.read_as(whole) - (biased << places) + one).read_as(x.element)
    k, s = (biased - (one >> places)).to(WORD).to(x.element), (m - 1) / (m + 1)
    series = _polynomial(s * s, [2 / (2 * n + 1) for n in range(5 if places == 23 else 11)])
    return k * math.log(2) + s * series + (x - x)  # the last term passes NaN on


def total(vector: Value) -> Value:
    """The sum of its lanes, added by halves."""
    while half := vector.count // 2:
        vector = vector.shuffled(range(half)) + vector.shuffled(range(half, 2 * half))
    return Value(vector.builder, vector.builder.extract_element(vector.code, WORD(0)))


def totals(vectors: list[Value]) -> Value:
    """The sums of as many vectors as each has lanes, as one vector."""
    count = vectors[0].count
    while len(vectors) > 1:
        evens, odds = range(0, 2 * count, 2), range(1, 2 * count, 2)
        vectors = [a.shuffled(evens, b) + a.shuffled(odds, b) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]


def scrambled(word: Value) -> Value:
    """A bijection of 32 bits in which each affects all: MurmurHash3's finaliser."""
    word = (word ^ word >> 16) * 0x85EBCA6B
    word = (word ^ word >> 13) * 0xC2B2AE35
    return word ^ word >> 16


def _reduced(x: Value) -> tuple[Value, Value]:
    """2^k and e^r - 1, for x = k log 2 + r."""
    whole, places, bound = ir.IntType(bits_in(x.element)), _mantissa(x), _largest_exponent(x)
    x, rounder = x.at_most(bound).at_least(-bound), 1.5 * 2**places
    shifted = x * (1 / math.log(2)) + rounder  # its low bits are now k
    k = shifted - rounder
    r = x - k * LN2_HIGH - k * LN2_LOW
    power = ((shifted.read_as(whole) << places) + x.like(1).read_as(whole)).read_as(x.element)
    return power, r * _polynomial(r, [1 / math.factorial(n) for n in range(1, 8 if places == 23 else 14)])


def _polynomial(x: Value, factors: Sequence[float]) -> Value:
    return functools.reduce(lambda value, factor: value * x + factor, factors[-2::-1], x.like(factors[-1]))


def _mantissa(x: Value) -> int:
    return 23 if bits_in(x.element) == 32 else 52


def _largest_exponent(x: Value) -> float:
    return 87 if bits_in(x.element) == 32 else 708
