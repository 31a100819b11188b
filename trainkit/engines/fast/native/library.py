"""Compiles each routine once, keeps its machine code for each user, and links it into this process.

Models share whatever routines they have in common, so another loss, optimizer or layer compiles only itself.
"""

import functools
import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
from llvmlite import binding, ir

from trainkit.engines.fast.native.codegen import Function
from trainkit.engines.fast.native.cpu import Cpu, Form
from trainkit.engines.fast.native.values import Array, Value, external
from trainkit.errors import RunFailed
from trainkit.files import cache_folder, write

Writer = TypeVar("Writer", bound=Callable[..., None])


def routine(write_body: Writer) -> Writer:
    """Makes what a function writes a routine of its own, which is then called.

    One of its arguments is the Function. Arrays and Values, also inside tuples, are passed as it runs. Any other is a
    constant of the code, and must have a repr that says all about it.
    """

    @functools.wraps(write_body)
    def call(*arguments: Any) -> None:
        caller = next(argument for argument in arguments if isinstance(argument, Function))
        passed: list[Any] = []

        def note(leaf: Any) -> Any:
            if isinstance(leaf, Function):
                return leaf.form
            passed.append(leaf.pointer if isinstance(leaf, Array) else leaf.code)
            return type(leaf).__name__, str(leaf.element), str(passed[-1].type)

        def body(f: Function, *given: Any) -> None:
            left = iter(given)

            def inside(leaf: Any) -> Any:
                if isinstance(leaf, Array):
                    return Array(f.builder, next(left), leaf.element)
                return f if isinstance(leaf, Function) else type(leaf)(f.builder, next(left))

            write_body(*_mapped(arguments, inside))

        key = write_body.__module__, write_body.__qualname__, _mapped(arguments, note)
        name = library(caller.form.cpu).have(key, caller.form, [value.type for value in passed], body)
        caller.callees.add(name)
        external(caller.builder, name, ir.VoidType(), *passed)

    return cast(Writer, call)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple):
        items = [_mapped(item, change) for item in value]
        return getattr(value, "_make", tuple)(items)
    return change(value) if isinstance(value, Array | Value | Function) else value


class Library:
    def __init__(self, cpu: Cpu) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        target = binding.Target.from_triple(binding.get_process_triple())
        self.machine = target.create_target_machine(cpu.name, cpu.features, opt=2, jit=True)
        self.engine = binding.create_mcjit_compiler(binding.parse_assembly(""), self.machine)
        self.linked: set[str] = set()

    def have(self, key: object, form: Form, takes: list[Any], body: Callable[..., None]) -> str:
        """The name of the routine that `key` stands for."""
        name = "trainkit_" + hashlib.sha256(repr((key, form, _version())).encode()).hexdigest()[:40]
        if not self._load(name):
            module = ir.Module()
            module.triple = self.machine.triple
            function = ir.Function(module, ir.FunctionType(ir.VoidType(), takes), name)
            function.attributes.add("nounwind")
            body(f := Function(function, form), *function.args)
            f.builder.ret_void()
            code = self.machine.emit_object(binding.parse_assembly(str(module)))
            content = " ".join(sorted(f.callees)).encode() + b"\n" + code
            with suppress(RunFailed):  # with nowhere to keep it, it is compiled each time
                write(_file(name), hashlib.sha256(content).digest() + content)
            self._link(name, code)
        return name

    def address(self, name: str) -> int:
        self.engine.finalize_object()
        return self.engine.get_function_address(name)

    def _load(self, name: str) -> bool:
        """With all that it calls. Damaged machine code would crash the process, hence the checksum."""
        if name not in self.linked:
            with suppress(OSError):
                content = _file(name).read_bytes()
                callees, _, code = content[32:].partition(b"\n")
                sound = hashlib.sha256(content[32:]).digest() == content[:32]
                if sound and all(map(self._load, callees.decode().split())):
                    self._link(name, code)
        return name in self.linked

    def _link(self, name: str, code: bytes) -> None:
        self.engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self.linked.add(name)


library = functools.cache(Library)


def _file(name: str) -> Path:
    return cache_folder() / "kernels" / name


@functools.cache
def _version() -> str:
    sources = (file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return llvmlite.__version__ + hashlib.sha256(b"".join(sources)).hexdigest()
