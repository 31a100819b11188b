"""A function that Python calls, on one thread or on several at once."""

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from torch import Tensor

from trainkit.engines.fast.native.codegen import Function
from trainkit.engines.fast.native.cpu import Form
from trainkit.engines.fast.native.library import library, routine
from trainkit.engines.fast.native.values import INT, POINTER, WORD, Array, Index, Place, external

# The first slots of every call. The barrier's counter has cache lines to itself.
ARRIVED, THREADS, MY_NUMBER, OUR_COUNT, NAMED = 8, *range(24, 28)
SPINS = 2000  # before a waiting thread offers its core to the one that it waits for
FLUSH_TO_ZERO = 0x8040  # in x86's MXCSR
COMPILING = threading.Lock()  # the library takes one thread at a time


def allocate(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Every array that a program is given to write comes from here."""
    return torch.empty(shape, dtype=dtype)


class Team:
    """Inside a program: its named arguments, and the threads that run it. No result depends on how many those are."""

    def __init__(self, f: Function, slots: Array, names: Sequence[str]) -> None:
        self.f, self.slots, self.names = f, slots, names
        asked = f.local(INT, 2)
        asked[0], asked[1] = 0, 1
        with f.when(slots[THREADS] > 1):  # OpenMP may give fewer than it is asked for
            for place, slot in enumerate((MY_NUMBER, OUR_COUNT)):
                function = f.builder.inttoptr(slots[slot].code, ir.FunctionType(WORD, []).as_pointer())
                asked[place] = Index(f.builder, f.builder.sext(f.builder.call(function, []), INT))
        self.number, self.size = asked[0], asked[1]

    def integer(self, name: str) -> Index:
        return self.slots[NAMED + self.names.index(name)]

    def array(self, name: str, element: Any) -> Array:
        return self.slots.array(NAMED + self.names.index(name), element)

    def part(self, count: Place) -> list[Index]:
        """Where this thread's starts and stops. It is the same every time, and so stays in that thread's cache."""
        return [self.f.index(count) * (self.number + end) // self.size for end in (0, 1)]

    def share(self, count: Place, body: Callable[[Index], None]) -> None:
        start, stop = self.part(count)
        self.f.loop(stop, body, start=start)

    def wait(self) -> None:
        """Until all are here."""
        with self.f.when(self.size > 1):
            _barrier(self.f, self.slots + ARRIVED, self.size)


@routine
def _barrier(f: Function, arrived: Array, threads: Index) -> None:
    builder, spins = f.builder, f.local(INT)
    ticket = Index(builder, builder.atomic_rmw("add", arrived.pointer, INT(1), "acq_rel"))
    everyone, spins[0] = (ticket // threads + 1) * threads, 0
    look, idle, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(look)
    builder.position_at_end(look)
    now = Index(builder, builder.load_atomic(arrived.pointer, "acquire", 8, typ=INT))
    builder.cbranch((now < everyone).code, idle, done)
    builder.position_at_end(idle)
    spins[0] += 1
    if f.form.cpu.is_x86:
        external(builder, "llvm.x86.sse2.pause", ir.VoidType())
    with f.when(spins[0] > SPINS):
        external(builder, "sched_yield", WORD)
    builder.branch(look)
    builder.position_at_end(done)


class Program:
    """Code, with one set of arguments. `plan` is frozen, lists its `ARGUMENTS`, and has a method named `entry`.

    It has no other state, and a call lets go of the interpreter: several programs can run side by side.
    """

    def __init__(self, plan: Any, entry: str, form: Form) -> None:
        self.names: Sequence[str] = plan.ARGUMENTS
        self.places = {name: NAMED + place for place, name in enumerate(self.names)}
        self.slots = (ctypes.c_int64 * (NAMED + len(self.names)))()
        self.held: dict[str, Any] = {}
        with COMPILING:
            self.address = _compiled(plan, entry, form)
        self.alone = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)
        self.parallel, self.slots[MY_NUMBER], self.slots[OUR_COUNT] = _openmp()

    def give(self, **values: Any) -> None:
        """Whole numbers; contiguous tensors and arrays; or lists of those, which become tables. All are kept alive."""
        for name, value in values.items():
            table = (ctypes.c_int64 * len(value))(*map(_address, value)) if type(value) is list else None
            self.held[name] = value, table
            self.slots[self.places[name]] = _address(value) if table is None else ctypes.addressof(table)

    def __call__(self, threads: int) -> None:
        self.slots[ARRIVED], self.slots[THREADS] = 0, threads if self.parallel else 1
        if threads > 1 and self.parallel:
            self.parallel(self.address, self.slots, threads, 0)
        else:
            self.alone(self.slots)

    def once(self, threads: int, **values: Any) -> None:
        """Calls it with these arguments too, and lets go of them."""
        self.give(**values)
        self(threads)
        for name in values:
            del self.held[name]


def _address(value: Any) -> int:
    if type(value) is int or value is None:
        return value or 0
    return value.ctypes.data if isinstance(value, np.ndarray) else value.data_ptr()


@functools.lru_cache(256)
def _compiled(plan: Any, entry: str, form: Form) -> int:
    def body(f: Function, slots: Any) -> None:
        # A dead unit's moments decay into denormal numbers, on which some CPUs are a hundred times slower.
        modes = f.local(WORD, 2)
        if form.cpu.is_x86:
            external(f.builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), modes.pointer)
            modes[1] = modes[0] | FLUSH_TO_ZERO
            external(f.builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), (modes + 1).pointer)
        getattr(plan, entry)(f, Team(f, Array(f.builder, slots, INT), plan.ARGUMENTS))
        if form.cpu.is_x86:
            external(f.builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), modes.pointer)

    return library(form.cpu).address(library(form.cpu).have((plan, entry), form, [POINTER], body))


@functools.cache
def _openmp() -> tuple[Callable[..., None] | None, int, int]:
    """Runs a function on torch's own threads. A second pool would fight them for the cores, since both spin."""
    with suppress(OSError, AttributeError):
        found = ctypes.CDLL(torch._C.__file__)
        parallel, asking = found.GOMP_parallel, (found.omp_get_thread_num, found.omp_get_num_threads)
        parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
        number, count = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in asking)
        return parallel, number, count
    return None, 0, 0
