"""A few words for writing vector loops in Python, which LLVM then compiles for this CPU."""

import array
import ctypes
import functools
import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite
import torch
from llvmlite import binding, ir

from trainkit.errors import RunFailed
from trainkit.files import cache_folder, write

INT, FLOAT = ir.IntType(64), ir.FloatType()
Value = Any


@dataclass(frozen=True)
class Cpu:
    name: str
    features: str
    lanes: int  # floats in a vector register
    registers: int


@functools.cache
def this_cpu() -> Cpu | None:
    """None where there are no vector multiply-adds to build on."""
    name, features = binding.get_host_cpu_name(), ""
    with suppress(RuntimeError):
        features = binding.get_host_cpu_features().flatten()
    if "+avx512f" in features:
        return Cpu(name, features, 16, 32)
    if "+avx2" in features and "+fma" in features:
        return Cpu(name, features, 8, 16)
    return Cpu(name, features, 4, 32) if binding.get_process_triple().startswith(("aarch64", "arm64")) else None


class Index:
    """An integer of the generated code, with Python's arithmetic. A constant part stays apart, to become an offset."""

    def __init__(self, builder: ir.IRBuilder, value: Value, constant: int = 0) -> None:
        self.builder, self.variable, self.constant = builder, value, constant

    @property
    def value(self) -> Value:
        return self.builder.add(self.variable, INT(self.constant)) if self.constant else self.variable

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.builder, self.variable, self.constant + other)
        return Index(self.builder, self.builder.add(self.variable, other.variable), self.constant + other.constant)

    def __mul__(self, other: int) -> "Index":
        return Index(self.builder, self.builder.mul(self.variable, INT(other)), self.constant * other)

    def __sub__(self, other: "Index | int") -> "Index":
        return self + other * -1

    __radd__, __rmul__ = __add__, __mul__


class Array:
    """Floats or vectors at an address. Adding to it moves it by whole elements."""

    def __init__(self, builder: ir.IRBuilder, pointer: Value, element: Value) -> None:
        self.builder, self.element = builder, element
        self.pointer = builder.bitcast(pointer, element.as_pointer())

    def __add__(self, index: Index | int) -> "Array":
        return Array(self.builder, self._at(index), self.element)

    def __getitem__(self, index: Index | int) -> Value:
        return self.builder.load(self._at(index), align=4)

    def __setitem__(self, index: Index | int, value: Value) -> None:
        self.builder.store(value, self._at(index), align=4)

    def floats(self) -> "Array":
        return Array(self.builder, self.pointer, FLOAT)

    def vectors(self, lanes: int) -> "Array":
        return Array(self.builder, self.pointer, ir.VectorType(FLOAT, lanes))

    def _at(self, index: Index | int) -> Value:
        if isinstance(index, int):
            return self.builder.gep(self.pointer, [INT(index)])
        return self.builder.gep(self.builder.gep(self.pointer, [index.variable]), [INT(index.constant)])


class Function:
    """Writes `void name(int64 *arguments)`."""

    def __init__(self, module: ir.Module, name: str, lanes: int) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INT.as_pointer()]), name)
        function.attributes.add("nounwind")
        self.builder, self.arguments = ir.IRBuilder(function.append_basic_block()), function.args[0]
        self.lanes, self.vector = lanes, ir.VectorType(FLOAT, lanes)
        self.zero = self.vector(None)

    def integer(self, slot: int) -> Index:
        return Index(self.builder, self.builder.load(self.builder.gep(self.arguments, [INT(slot)])))

    def array(self, slot: int, vectors: bool = False) -> Array:
        pointer = self.builder.inttoptr(self.integer(slot).value, FLOAT.as_pointer())
        return Array(self.builder, pointer, self.vector if vectors else FLOAT)

    def take_ticket(self, slot: int) -> Index:
        """The value of a counter that all threads share, which goes up by one."""
        counter = self.builder.gep(self.arguments, [INT(slot)])
        return Index(self.builder, self.builder.atomic_rmw("add", counter, INT(1), "monotonic"))

    def _value(self, index: Index | int) -> Value:
        return INT(index) if isinstance(index, int) else index.value

    def less(self, a: Index | int, b: Index | int) -> Value:
        return self.builder.icmp_signed("<", self._value(a), self._value(b))

    def min(self, a: Index | int, b: Index | int) -> Index:
        return Index(self.builder, self.builder.select(self.less(a, b), self._value(a), self._value(b)))

    def max(self, a: Index | int, b: Index | int) -> Index:
        return Index(self.builder, self.builder.select(self.less(a, b), self._value(b), self._value(a)))

    def loop(
        self, stop: Index | int, body: Callable[..., Any], carried: Sequence[Value] = (), start: Index | int = 0
    ) -> list[Value]:
        """`for i in range(start, stop): carried = body(i, *carried)`, with what is carried kept in registers."""
        builder, first, last = self.builder, self._value(start), self._value(stop)
        before, (test, inside, after) = builder.block, (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        counter, *values = phis = [builder.phi(value.type) for value in (first, *carried)]
        builder.cbranch(builder.icmp_signed("<", counter, last), inside, after)
        builder.position_at_end(inside)
        results = body(Index(builder, counter), *values) or ()
        for phi, entering, again in zip(phis, (first, *carried), (builder.add(counter, INT(1)), *results)):
            phi.add_incoming(entering, before)
            phi.add_incoming(again, builder.block)
        builder.branch(test)
        builder.position_at_end(after)
        return values

    def loops(
        self, stops: Sequence[Index | int], body: Callable[..., Any], carried: Sequence[Value] = ()
    ) -> list[Value]:
        """Nested loops. `body` gets every counter, and then what is carried."""
        if not stops:
            return body(*carried)
        return self.loop(
            stops[0], lambda i, *values: self.loops(stops[1:], functools.partial(body, i), values), carried
        )

    def splat(self, scalar: Value | float) -> Value:
        if isinstance(scalar, int | float):
            return self.vector([float(scalar)] * self.lanes)
        first = self.builder.insert_element(self.zero, scalar, INT(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), self.lanes)(None))

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self.builder.fadd(self.builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

    def transposed(self, rows: list[Value]) -> list[Value]:
        """A square of vectors. Each round interleaves the two halves, as a riffle shuffle does."""
        half, order = self.lanes // 2, ir.VectorType(ir.IntType(32), self.lanes)
        picks = [order([start + i // 2 + i % 2 * self.lanes for i in range(self.lanes)]) for start in (0, half)]
        for _ in range(half.bit_length()):
            rows = [self.builder.shuffle_vector(a, b, pick) for a, b in zip(rows, rows[half:]) for pick in picks]
        return rows

    def total(self, vector: Value) -> Value:
        """The sum of a vector's lanes, added by halves."""
        while (half := vector.type.count // 2) > 0:
            picks = (ir.VectorType(ir.IntType(32), half)(list(range(start, start + half))) for start in (0, half))
            vector = self.builder.fadd(*(self.builder.shuffle_vector(vector, vector, pick) for pick in picks))
        return self.builder.extract_element(vector, INT(0))


class Library:
    """Compiled functions. The machine code is cached for each user, so a read-only install keeps it too."""

    def __init__(self, cpu: Cpu, key: object, write_code: Callable[[ir.Module], None]) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(cpu.name, cpu.features, opt=2, jit=True)
        file = cache_folder() / "kernels" / hashlib.sha256(repr((key, cpu, _version())).encode()).hexdigest()
        code = _read(file)
        if code is None:
            module = ir.Module()
            module.triple = machine.triple
            write_code(module)
            code = machine.emit_object(binding.parse_assembly(str(module)))
            with suppress(RunFailed):  # with nowhere to keep it, it is compiled each time
                write(file, hashlib.sha256(code).digest() + code)
        self.engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self.engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self.engine.finalize_object()

    def function(self, name: str) -> Callable[[Sequence[int], int], None]:
        """Calls `name` with some integers and addresses, on up to so many threads at once."""
        address = self.engine.get_function_address(name)
        alone, parallel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), _openmp()

        def call(arguments: Sequence[int], threads: int) -> None:
            block = array.array("q", arguments)
            if threads > 1 and parallel:
                parallel(address, block.buffer_info()[0], threads, 0)
            else:
                alone(block.buffer_info()[0])

        return call


def _read(file: Path) -> bytes | None:
    """Damaged machine code would crash the process, hence the checksum."""
    with suppress(OSError):
        content = file.read_bytes()
        if hashlib.sha256(content[32:]).digest() == content[:32]:
            return content[32:]
    return None


@functools.cache
def _version() -> str:
    sources = (file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return llvmlite.__version__ + hashlib.sha256(b"".join(sources)).hexdigest()


@functools.cache
def _openmp() -> Callable[..., None] | None:
    """Runs a function on torch's own threads. A second pool would fight them for the cores, since both spin."""
    with suppress(OSError, AttributeError):
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
        parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
        return parallel
    return None
