"""`breakpoint()` in a kernel. The machine code calls back into Python, in a frame that stands for the user's."""

from __future__ import annotations

import ast
import builtins
import ctypes
import struct
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from treadle import config
from treadle.errors import CompileError
from treadle.frontend.objects import OwnSyntax, Range, Tree, leaves, rebuild, scalar, structure
from treadle.frontend.scope import Conflict, InMemory, Scope, set_flag
from treadle.ir import ops
from treadle.ir.core import TRUE, Value
from treadle.types.arrays import ArrayType
from treadle.types.composites import is_composite
from treadle.types.functions import Definition, intrinsic
from treadle.types.scalars import is_scalar
from treadle.types.values import numpy_dtype

_Callback = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)


@intrinsic
def breakpoint(scope: Scope) -> None:
    """Stop this thread in Python's debugger, as Python's own `breakpoint` does. It needs ``config.interpret``."""
    if not config.interpret:
        advice = "Set `wp.config.interpret = True` before the launch, or use `print`."
        raise CompileError("`breakpoint` cannot stop a kernel that is compiled as usual", advice)
    variables = {}
    for name, value in scope.variables.items():
        if name.isidentifier() and _can_be_shown(value):
            if isinstance(value, InMemory):
                value = Tree(value.type, value.element.access(scope.builder, ops.LOAD, value.positions))
            variables[name] = scope.variables.get(set_flag(name), scalar(TRUE)), value
    stop = _Stop(scope.definition, scope.node, variables)
    scope.builder.effect(ops.BREAKPOINT, leaves(tuple(variables.values())), stop)


breakpoint.in_python = builtins.breakpoint


def _can_be_shown(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_can_be_shown, value))
    return not isinstance(value, Conflict | Range) and not isinstance(structure(value), OwnSyntax)


class _RaisedAgain(Exception):
    """No exception can pass through machine code. So the launch fails with this, which gives the debugger's own."""

    pending: ClassVar[list[BaseException]] = []

    def __new__(cls, message: str) -> Any:
        return cls.pending.pop()


class _Stop(ops.Callback):
    """Each of the `variables` is a pair: whether the thread has assigned it, and its value."""

    fault = ops.Fault(_RaisedAgain, "the debugger has ended the launch")

    def __init__(self, definition: Definition, call: Any, variables: dict[str, tuple[Tree, Any]]) -> None:
        self.source = definition.source
        self.line = call.lineno
        self.names = list(variables)
        self.shapes = structure(tuple(variables.values()))
        self.types = [leaf.type for leaf in leaves(tuple(variables.values()))]
        self.callback = _Callback(self.run)
        self.address = ctypes.cast(self.callback, ctypes.c_void_p).value or 0

    def run(self, address: int) -> int:
        try:
            words = ctypes.string_at(address, 8 * len(self.types))
            values = iter([_constant_at(words, 8 * k, dtype) for k, dtype in enumerate(self.types)])
            pairs = zip(self.names, rebuild(self.shapes, values))
            shown = {name: _in_python(value) for name, (is_set, value) in pairs if _in_python(is_set)}
            shown = {**self.source.names().maps[0], **shown}
            self.stand_in(list(shown))(*shown.values())
        except BaseException as error:
            _RaisedAgain.pending.append(error)
            return 0
        return 1

    def stand_in(self, names: list[str]) -> Callable[..., None]:
        """A function with the user's file, name and variables, which calls `breakpoint` on the user's line."""
        source = self.source
        module: Any = ast.parse(f"def _({', '.join(names)}): __import__('builtins').breakpoint(); pass")
        [function] = module.body
        function.name = source.code.co_name
        # Before Python 3.13, a debugger stops at the next line that runs.
        later = [
            node.lineno for node in ast.walk(source.tree) if isinstance(node, ast.stmt) and node.lineno > self.line
        ]
        lines = source.code.co_firstlineno, self.line, min(later, default=self.line)
        for part, line in zip((function, *function.body), lines):
            for node in ast.walk(part):
                vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
        [code] = [item for item in compile(module, source.file, "exec").co_consts if hasattr(item, "co_code")]
        return FunctionType(code, source.python.__globals__)


def _constant_at(words: bytes, offset: int, dtype: Any) -> Value:
    value = Value(dtype)  # `const` would keep every number for ever.
    value.constant = dtype.from_storage(struct.unpack_from(dtype.code, words, offset)[0])
    return value


def _in_python(thing: Any) -> Any:
    if not isinstance(thing, Tree):
        return tuple(map(_in_python, thing)) if isinstance(thing, tuple) else thing
    numbers = [leaf.constant for leaf in thing.leaves]
    if is_scalar(thing.type):
        return numbers[0]
    if is_composite(thing.type):
        return thing.type(*numbers)
    if isinstance(thing.type, ArrayType):
        return _elements(thing.type, *numbers) if numbers[0] else None
    return SimpleNamespace(**{name: _in_python(thing.field(name)) for name in getattr(thing.type, "_fields_", ())})


def _elements(dtype: ArrayType, data: int, grad: int, offset: int, *layout: int) -> Any:
    """A copy, since the debugger may keep it for longer than the array lives."""
    interface = {
        "version": 3,
        "data": (data + offset, True),
        "typestr": f"|V{dtype.dtype._size_}",
        "shape": layout[: dtype.ndim],
        "strides": layout[dtype.ndim :],
    }
    return np.array(SimpleNamespace(__array_interface__=interface)).view(numpy_dtype(dtype.dtype))
