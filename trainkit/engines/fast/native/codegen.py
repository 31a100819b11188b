"""A few words for writing vector loops in Python, which LLVM then compiles for this CPU."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from llvmlite import ir

from trainkit.engines.fast.native.cpu import Form
from trainkit.engines.fast.native.values import INT, TYPES, WORD, Array, Index, Place, Value, external, mangled


class Stretch(NamedTuple):
    """A register's worth of any array of scalars, from `start` on. Only the lanes in `mask` are touched."""

    start: Index
    width: int
    mask: Value | None

    def read(self, array: Array) -> Value:
        """The other lanes are 0."""
        at = (array + self.start).vectors(self.width)
        if self.mask is None:
            return at[0]
        name, rest = f"llvm.masked.load.{mangled(at.element)}.p0", (WORD(1), self.mask.code, at.element(None))
        return Value(at.builder, external(at.builder, name, at.element, at.pointer, *rest))

    def write(self, array: Array, value: Value) -> None:
        at = (array + self.start).vectors(self.width)
        if self.mask is None:
            at[0] = value
        else:
            name = f"llvm.masked.store.{mangled(at.element)}.p0"
            external(at.builder, name, ir.VoidType(), value.code, at.pointer, WORD(1), self.mask.code)


class Function:
    """Writes one function's body."""

    def __init__(self, function: ir.Function, form: Form) -> None:
        self.builder, self.form = ir.IRBuilder(function.append_basic_block()), form
        self.width, self.lanes, self.real = form.width, form.lanes, TYPES[form.dtype]
        self.vector = ir.VectorType(self.real, form.lanes)
        self.registers = form.cpu.registers // form.spread  # for vectors of samples
        self.zero = self.zeros(form.lanes)
        self.callees: set[str] = set()

    def zeros(self, count: int) -> Value:
        return Value(self.builder, ir.VectorType(self.real, count)(None))

    def index(self, value: Place) -> Index:
        """A routine takes an Index as it runs, and is compiled anew for each int."""
        return value if isinstance(value, Index) else Index(self.builder, INT(value))

    def counting(self, count: int) -> Value:
        """0, 1, 2 and so on."""
        return Value(self.builder, ir.VectorType(WORD, count)(list(range(count))))

    def local(self, element: Any, count: int = 1) -> Array:
        with self.builder.goto_entry_block():
            pointer = self.builder.alloca(element, count)
        pointer.type = ir.PointerType()
        return Array(self.builder, pointer, element)

    def when(self, condition: Value) -> AbstractContextManager[Any]:
        return self.builder.if_then(condition.code)

    def loop(self, stop: Place, body: Callable[..., Any], carried: Sequence[Value] = (), start: Place = 0) -> list[Any]:
        """`for i in range(start, stop): carried = body(i, *carried)`, with what is carried kept in registers."""
        if isinstance(stop, int) and isinstance(start, int) and stop <= start:
            return list(carried)
        builder, entering = self.builder, [value.code for value in (self.index(start), *carried)]
        last, before = self.index(stop).code, builder.block
        test, inside, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        counter, *others = phis = [builder.phi(value.type) for value in entering]
        values = [type(value)(builder, phi) for value, phi in zip(carried, others)]
        builder.cbranch(builder.icmp_signed("<", counter, last), inside, after)
        builder.position_at_end(inside)
        results = [value.code for value in body(Index(builder, counter), *values) or ()]
        for phi, first, again in zip(phis, entering, (builder.add(counter, INT(1)), *results), strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(again, builder.block)
        builder.branch(test)
        builder.position_at_end(after)
        return values

    def loops(self, stops: Sequence[Place], body: Callable[..., Any], carried: Sequence[Value] = ()) -> list[Any]:
        """Nested loops. `body` gets every counter, and then what is carried."""
        if not stops:
            return body(*carried)
        return self.loop(
            stops[0], lambda i, *values: self.loops(stops[1:], functools.partial(body, i), values), carried
        )

    def fill(self, array: Array, count: Place, value: Callable[[Index], Value | float]) -> None:
        self.loop(count, lambda index: array.__setitem__(index, value(index)))

    def sum(self, count: Place, term: Callable[[Index], Value], start: Value) -> Value:
        return self.loop(count, lambda index, total: [total + term(index)], [start])[0]

    def tiles(self, count: int, most: int, body: Callable[[Any, int], object]) -> None:
        """Calls `body(start, size)` over `count` things, in tiles as even as `most` allows."""
        size = even(count, most)

        def tile(index: Index) -> None:
            body(index * size, size)

        self.loop(count // size, tile)
        if count % size:
            body(count - count % size, count % size)

    def along(self, count: Place, body: Callable[[Stretch], None]) -> None:
        """Over `count` scalars, a register at a time."""
        whole = count // self.width
        self.loop(whole, lambda index: body(Stretch(index * self.width, self.width, None)))
        start, left = self.index(whole * self.width), self.index(count - whole * self.width)
        with self.when(left > 0):
            body(Stretch(start, self.width, self.counting(self.width) < left.to(WORD)))


def even(count: int, most: int) -> int:
    """The size of the fewest equal tiles, of at most `most`, that cover `count`."""
    return math.ceil(count / math.ceil(count / max(most, 1)))
