"""Numbers and arrays of the generated code, with Python's operators."""

from typing import Any

import torch
from llvmlite import ir

INT, WORD, DOUBLE, POINTER = ir.IntType(64), ir.IntType(32), ir.DoubleType(), ir.PointerType()
TYPES = {torch.float32: ir.FloatType(), torch.float64: DOUBLE}
TYPES |= {kind: ir.IntType(8 * kind.itemsize) for kind in (torch.uint8, torch.int16, torch.int32, torch.int64)}


def bits_in(element: Any) -> int:
    return element.width if isinstance(element, ir.IntType) else 64 if element == DOUBLE else 32


def mangled(kind: Any) -> str:
    """As in the names of LLVM's intrinsics."""
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


def external(builder: ir.IRBuilder, name: str, result: Any, *arguments: Any) -> Any:
    """Calls an intrinsic, a function of the C library, or another routine."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), arguments)


class _Splat(ir.Constant):
    """llvmlite would spell out every lane, which takes longer than compiling it."""

    def __init__(self, kind: Any, scalar: Any) -> None:
        self.type, self.constant = kind, scalar

    def get_reference(self) -> str:
        return f"splat ({self.constant})"


def _operator(real: str, whole: str, swapped: bool = False) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        a, b = self.paired(other)[:: -1 if swapped else 1]
        if self.is_real:  # `contract` lets a product and a sum become one instruction
            return Value(self.builder, getattr(self.builder, real)(a, b, flags=["contract"]))
        return Value(self.builder, getattr(self.builder, whole)(a, b))

    return apply


def _comparison(sign: str) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        compare = self.builder.fcmp_ordered if self.is_real else self.builder.icmp_signed
        return Value(self.builder, compare(sign, *self.paired(other)))

    return apply


class Value:
    """A scalar or a vector. Python's numbers and scalars are broadcast. A comparison with NaN is false."""

    def __init__(self, builder: ir.IRBuilder, code: Any) -> None:
        self.builder, self._code = builder, code

    @property
    def code(self) -> Any:
        return self._code

    @property
    def count(self) -> int:
        """0 for a scalar."""
        return getattr(self._code.type, "count", 0)

    @property
    def element(self) -> Any:
        return self._code.type.element if self.count else self._code.type

    @property
    def is_real(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    def like(self, number: float) -> "Value":
        scalar = self.element(float(number) if self.is_real else number)
        return Value(self.builder, _Splat(self._code.type, scalar) if self.count else scalar)

    def splat(self, count: int) -> "Value":
        if self.count or not count:
            return self
        first = self.builder.insert_element(ir.VectorType(self.element, 1)(None), self.code, WORD(0))
        return Value(self.builder, self.builder.shuffle_vector(first, first, ir.VectorType(WORD, count)(None)))

    def paired(self, other: "Value | float") -> tuple[Any, Any]:
        other = other if isinstance(other, Value) else self.like(other)
        return self.splat(other.count).code, other.splat(self.count).code

    def shuffled(self, picks: Any, other: "Value | None" = None) -> "Value":
        order = ir.VectorType(WORD, len(picks))(list(picks))
        return Value(
            self.builder, self.builder.shuffle_vector(self.code, (self if other is None else other).code, order)
        )

    def to(self, element: Any) -> Any:
        """The same number in another type. Bytes and truths have no sign."""
        if element == self.element:
            return self
        wider, signed = bits_in(element) > bits_in(self.element), bits_in(self.element) > 8
        if isinstance(element, ir.IntType):
            name = "fptosi" if self.is_real else "trunc" if not wider else "sext" if signed else "zext"
        else:
            name = ("fpext" if wider else "fptrunc") if self.is_real else "sitofp" if signed else "uitofp"
        kind = Index if self._shaped(element) == INT else Value
        return kind(self.builder, getattr(self.builder, name)(self.code, self._shaped(element)))

    def read_as(self, element: Any) -> "Value":
        """The same bits."""
        return Value(self.builder, self.builder.bitcast(self.code, self._shaped(element)))

    def _shaped(self, element: Any) -> Any:
        return ir.VectorType(element, self.count) if self.count else element

    def intrinsic(self, name: str, *more: "Value") -> "Value":
        name, arguments = f"llvm.{name}.{mangled(self._code.type)}", [each.code for each in (self, *more)]
        return Value(self.builder, external(self.builder, name, self._code.type, *arguments))

    def where(self, then: "Value | float", otherwise: "Value | float") -> "Value":
        """`then if self else otherwise`, in each lane. One of the two must be a Value."""
        model = then if isinstance(then, Value) else otherwise
        assert isinstance(model, Value)
        count = max(getattr(each, "count", 0) for each in (self, then, otherwise))
        pair = [(each if isinstance(each, Value) else model.like(each)).splat(count) for each in (then, otherwise)]
        return type(model)(self.builder, self.builder.select(self.code, pair[0].code, pair[1].code))

    def at_most(self, bound: "Value | float") -> Any:
        return (self > bound).where(bound, self)  # NaN stays NaN

    def at_least(self, bound: "Value | float") -> Any:
        return (self < bound).where(bound, self)

    def is_nan(self) -> "Value":
        return Value(self.builder, self.builder.fcmp_unordered("uno", self.code, self.code))

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs")

    def __neg__(self) -> "Value":
        return self * -1

    def __invert__(self) -> "Value":
        return self ^ 1

    def __bool__(self) -> bool:
        raise TypeError("a value of the generated code is not known yet: use `where` or `Function.when`")

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swapped=True)
    __and__, __or__, __xor__ = _operator("", "and_"), _operator("", "or_"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ["<", "<=", ">", ">=", "=="])


class Index(Value):
    """A whole number of 64 bits. A constant part stays apart, to become an instruction's offset."""

    def __init__(self, builder: ir.IRBuilder, code: Any, constant: int = 0) -> None:
        super().__init__(builder, code)
        self.constant = constant

    @property
    def code(self) -> Any:
        return self.builder.add(self._code, INT(self.constant)) if self.constant else self._code

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.builder, self._code, self.constant + other)
        return Index(self.builder, self.builder.add(self._code, other._code), self.constant + other.constant)

    def __mul__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.builder, self.builder.mul(self._code, INT(other)), self.constant * other)
        return Index(self.builder, self.builder.mul(self.code, other.code))

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    def __floordiv__(self, other: "Index | int") -> "Index":
        """For numbers that are not negative."""
        return Index(self.builder, self.builder.udiv(*self.paired(other)))

    __radd__, __rmul__ = __add__, __mul__


Place = Index | int


class Array:
    """Scalars or vectors at an address. Adding to it moves it by whole elements."""

    def __init__(self, builder: ir.IRBuilder, pointer: Any, element: Any) -> None:
        self.builder, self.pointer, self.element = builder, pointer, element

    def __add__(self, index: Place) -> "Array":
        return Array(self.builder, self._at(index), self.element)

    def __getitem__(self, index: Place) -> Any:
        kind = Index if self.element == INT else Value
        return kind(self.builder, self.builder.load(self._at(index), typ=self.element, align=1))

    def __setitem__(self, index: Place, value: Value | float) -> None:
        if not isinstance(value, Value):
            value = Value(self.builder, self.element(None)).like(value)
        self.builder.store(value.splat(getattr(self.element, "count", 0)).code, self._at(index), align=1)

    def of(self, element: Any) -> "Array":
        return Array(self.builder, self.pointer, element)

    def scalars(self) -> "Array":
        return self.of(getattr(self.element, "element", self.element))

    def vectors(self, count: int) -> "Array":
        return self.of(ir.VectorType(self.scalars().element, count))

    def array(self, index: Place, element: Any) -> "Array":
        """The one whose address this holds at `index`."""
        return Array(self.builder, self.builder.load(self._at(index), typ=POINTER, align=1), element)

    def unless(self, condition: Value, other: "Array") -> "Array":
        return Array(self.builder, self.builder.select(condition.code, other.pointer, self.pointer), self.element)

    def prefetch(self, index: Place, to_write: bool = False) -> None:
        """Never faults, wherever it points."""
        external(self.builder, "llvm.prefetch.p0", ir.VoidType(), self._at(index), *map(WORD, (int(to_write), 2, 1)))

    def _at(self, index: Place) -> Any:
        steps = [INT(index)] if isinstance(index, int) else [index._code, INT(index.constant)]
        pointer = self.pointer
        for step in (step for step in steps if getattr(step, "constant", True)):
            pointer = self.builder.gep(pointer, [step], source_etype=self.element)
        return pointer
