"""Calling builtins and users' functions from Python. Each is compiled for its arguments, as a kernel of one thread."""

from __future__ import annotations

import contextlib
import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

import treadle.library  # noqa: F401  (It defines the builtins.)
from treadle import config
from treadle.autodiff.gradients import expand_gradients
from treadle.autodiff.log import Log, forward_program
from treadle.autodiff.spectral.rules import without_markers
from treadle.backends.cpu.lowering import Variant
from treadle.backends.cpu.pool import ARGUMENTS, Failure
from treadle.errors import warn_of_gradient
from treadle.frontend.calls import call
from treadle.frontend.functions import FunctionScope, parameter_tree
from treadle.frontend.objects import Fixed, Tree, default_type, is_literal, structure, typed
from treadle.frontend.overloads import NoOverload, bind, choose
from treadle.frontend.places import whole
from treadle.frontend.scope import Compilation
from treadle.ir import ops
from treadle.ir.builder import Builder, zero
from treadle.ir.core import NULL, Program, Value
from treadle.library.intrinsics import stop_gradient, where
from treadle.passes.pipeline import optimise
from treadle.runtime.api import mapping
from treadle.runtime.api.transfers import clone
from treadle.runtime.commands.command import Custom
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import Pause, active, check_host_read, paused, stack
from treadle.runtime.devices import CPU
from treadle.runtime.devices.cpu.code import CpuCode
from treadle.runtime.kernels.cache import thread_pool
from treadle.runtime.kernels.compiling import remembered
from treadle.runtime.kernels.kernel import on_code_change
from treadle.runtime.kernels.plans import report_fault
from treadle.runtime.memory.buffers import Buffer, IndexedBuffer
from treadle.runtime.transforms.capture import Capture
from treadle.types.composites import is_composite
from treadle.types.functions import Definition, Function
from treadle.types.layout import round_up
from treadle.types.scalars import int32, int64, is_scalar, pointer
from treadle.types.structs import arrays_in
from treadle.types.values import from_bytes, type_of

_calls: WeakKeyDictionary[Function, dict[Any, Any]] = WeakKeyDictionary()


def _forget_compiled_calls() -> None:
    for function in list(_calls):
        if not function.is_builtin:
            del _calls[function]


on_code_change.append(_forget_compiled_calls)


def call_from_python(function: Function, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    values = (*args, *named.values()) if named else args
    table = _calls.get(function) or _calls.setdefault(function, {})
    key = (*map(_kind, values), *named)
    if (compiled := table.get(key)) is None:
        try:
            compiled = remembered(table, key, lambda: _compile_call(function, args, named))
        except NoOverload:
            if any(isinstance(value, np.number) for value in args):  # Then they count as Python's own numbers.
                return call_from_python(
                    function, tuple(x.item() if isinstance(x, np.number) else x for x in args), named
                )
            # The first overload's names for its parameters serve the others too.
            if not (named and function.is_builtin and (bound := bind(function.overloads[0], args, named))):
                raise
            return call_from_python(function, tuple(bound.values()), {})
    if compiled.fixed:
        key = (key, *(values[position] for position in compiled.fixed))
        compiled = remembered(table, key, lambda: _Call(function, args, named))
    return compiled.run(values)


Function.call_from_python = staticmethod(call_from_python)


def _constant_copy(x: Any) -> Any:
    if not isinstance(x, Buffer | IndexedBuffer):
        return call_from_python(stop_gradient, (x,), {})
    with paused(Pause.TAPES | Pause.TANGENTS):
        return clone(x, requires_grad=False)


stop_gradient.in_python = _constant_copy


def _compile_call(function: Function, args: Sequence[Any], named: dict[str, Any]) -> _Call | _MappedCall:
    """A builtin maps over arrays, unless it takes them as they are."""
    has_arrays = any(isinstance(value, Buffer | IndexedBuffer) for value in (*args, *named.values()))
    if not (has_arrays and function.is_builtin):
        return _Call(function, args, named)
    if function is not where:
        with contextlib.suppress(NoOverload):
            return _Call(function, args, named)
    if named:
        raise NoOverload(f"`{function.key}` cannot take the arguments {', '.join(named)} by name")
    return _MappedCall(function)


class _MappedCall(NamedTuple):
    function: Function
    fixed: Sequence[int] = ()

    def run(self, values: Sequence[Any]) -> Any:
        return mapping.map(self.function, *values)


def _kind(value: Any) -> Any:
    """What about an argument decides which code is needed."""
    cls = value.__class__
    if cls is float or hasattr(cls, "_leaves_"):
        return cls
    if isinstance(value, Buffer):
        return value._kernel_type_
    if cls is int:
        return int, int32 if -(2**31) <= value < 2**31 else default_type(value)
    if isinstance(value, tuple | list):
        return tuple(map(_kind, value))
    return type_of(value) or Fixed(value)


class _Call:
    def __init__(self, function: Function, args: Sequence[Any], named: dict[str, Any]) -> None:
        self.name = function.key
        given = _typed_arguments(
            function, [*map(_stand_in, args)], {name: _stand_in(value) for name, value in named.items()}
        )
        self.fixed = [position for position, value in enumerate(given) if is_literal(value)]
        """The positions of the numbers that the function takes at compile time."""
        self.shapes = structure(tuple(given))
        self.packers = list(map(_packer, self.shapes))
        out = Value(pointer, "result")
        offsets, self.size = {out: ARGUMENTS}, ARGUMENTS + 8

        def parameter(shape: Any) -> Any:
            if isinstance(shape, tuple | Fixed):
                return tuple(map(parameter, shape)) if isinstance(shape, tuple) else shape.content
            tree = parameter_tree("argument", shape)
            offsets.update({leaf: self.size + at for leaf, (at, _) in zip(tree.leaves, shape._leaves_)})
            self.size += shape._size_
            return tree

        arguments = parameter(self.shapes)
        scope = FunctionScope(Compilation(config.mode == "debug"), _CALLER, Builder(list(offsets)), in_rule=False)
        # A composite is mutable in Python, so a parameter that is a reference can change it.
        mutable = {position: arguments[position] for position, shape in enumerate(self.shapes) if is_composite(shape)}
        scope.variables |= {str(position): tree for position, tree in mutable.items()}
        origins = {id(tree): whole(str(position), tree.type) for position, tree in mutable.items()}
        keywords = dict(zip(named, arguments[len(args) :]))
        result = typed(call(scope, function, arguments[: len(args)], keywords, origins))
        self.writes = any(inst.op in ops.MEMORY and inst.op is not ops.LOAD for inst in scope.builder.block.walk())
        self.touches_memory = any(inst.op in ops.MEMORY for inst in scope.builder.block.walk())
        self.result_size = 0
        self.read = self._store(scope.builder, out, result)
        self.changed = {
            position: self._store(scope.builder, out, scope.variables[str(position)])
            for position, tree in mutable.items()
            if scope.variables[str(position)] is not tree
        }
        program = expand_gradients(optimise(Program(self.name, scope.builder.finish())))
        self.code = CpuCode(without_markers(forward_program(program, Log())), Variant(1, 1, 0), offsets)
        self.plan = thread_pool().plan(self.code.address, 1, 1, 1)
        self.launch, self.prefix = thread_pool().run, struct.pack("QQ", ctypes.addressof(self.plan), 0)
        self.buffer_type = ctypes.c_char * self.result_size

    def _store(self, builder: Builder, out: Value, result: Any) -> Callable[[Any], Any]:
        """Emit the stores of a result, and return the function that reads it back."""
        if isinstance(result, tuple):
            readers = [self._store(builder, out, part) for part in result]
            return lambda buffer: tuple(read(buffer) for read in readers)
        if not isinstance(result, Tree):
            return lambda buffer: result
        dtype, start = result.type, round_up(self.result_size, 8)
        self.result_size = start + dtype._size_
        builder.effect(
            ops.STORE, (out, NULL, zero(int64), *result.leaves), tuple(start + at for at, _ in dtype._leaves_)
        )
        if is_composite(dtype):
            return lambda buffer: dtype.from_buffer_copy(buffer, start)
        return lambda buffer: from_bytes(dtype, buffer, start)

    def _submit(self, buffers: Sequence[Buffer], run: Callable[[], None]) -> None:
        for buffer in buffers:
            if buffer.size and buffer._memory.device is not CPU:
                raise TypeError(f"`{self.name}` runs on the CPU when Python calls it, and cannot take {buffer!r}")
        targets = [buffer for buffer in buffers if buffer._layout.is_writable] if self.writes else []
        if targets and stack.top.records and any(buffer.grad is not None for buffer in buffers):
            fact = f"the open tape does not record what `{self.name}` writes when it is called from Python"
            warn_of_gradient(f"{fact}: call it in a kernel")
        command = Custom(f"a call of `{self.name}` from Python that writes to an array", run, buffers, targets)
        if buffers:
            check_host_read()
        # Python waits for the result, so this cannot be left to a replay.
        if any(target._memory in capture.written for capture in active(Capture) for target in targets):
            raise RuntimeError(f"{command.name} would run before the captured work on it: call it in a kernel")
        handler = stack.top if targets and not stack.top.is_deferred else EXECUTOR
        handler.submit(command)

    def _launch(self, block: bytes) -> None:
        if report := self.launch(block):
            failure = Failure.read(report)
            report_fault(
                self.code.sites[failure.site], failure.value, failure.size, f"`{self.name}`, called from Python"
            )

    def run(self, values: Sequence[Any]) -> Any:
        buffer = self.buffer_type()
        pieces = [pack(value) for pack, value in zip(self.packers, values)]
        block = b"".join([self.prefix, _pack_address(ctypes.addressof(buffer)), *pieces])
        if self.touches_memory:
            arrays = [
                found for pair in zip(values, self.shapes) for found in arrays_in(*pair) if isinstance(found, Buffer)
            ]
            self._submit(arrays, lambda: self._launch(block))
        else:
            self._launch(block)
        for position, read in self.changed.items():
            values[position][:] = read(buffer)
        return self.read(buffer)


_pack_address = struct.Struct("Q").pack


def _python() -> None:
    """Stands for the Python code that makes a call."""


_CALLER = Definition(_python, is_builtin=True)


def _stand_in(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_stand_in, value))
    if is_literal(value) or (dtype := type_of(value)) is None:
        return value
    return parameter_tree("argument", dtype)


def _typed_arguments(function: Function, args: list[Any], named: dict[str, Any]) -> list[Any]:
    """The arguments, with the types that their literals take in this call."""
    if function.overloads[0].is_intrinsic:
        return list(typed((*args, *named.values())))
    definition, arguments = choose(function, args, named)
    positional = list(arguments.values())[: definition.source.code.co_argcount]
    rest = [
        item for value in list(arguments.values())[len(positional) :][:1] if isinstance(value, tuple) for item in value
    ]
    return [*[*positional, *rest][: len(args)], *(arguments[name] for name in named)]


def _packer(shape: Any) -> Callable[[Any], Any]:
    """The function from an argument to a buffer of its bytes."""
    if isinstance(shape, tuple):
        packers = list(map(_packer, shape))
        return lambda values: b"".join(pack(value) for pack, value in zip(packers, values))
    if isinstance(shape, Fixed):
        return lambda value: b""
    return (lambda value: shape._type_(shape.to_storage(value))) if is_scalar(shape) else bytes
