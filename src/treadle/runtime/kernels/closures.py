"""Plain Python functions as functions of the kernel language, compiled again only when what they read has changed."""

from __future__ import annotations

import contextlib
import dis
import enum
import hashlib
import inspect
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from treadle.frontend.operators import BINARY
from treadle.types.composites import Composite
from treadle.types.functions import Definition, Function
from treadle.types.scalars import ScalarValue
from treadle.types.structs import Struct
from treadle.types.values import describe

_CACHE_SIZE = 512
_OPERATOR_NAMES = [name for _, name in BINARY.values()]
"""An operator may mean a function of the user's that has such a name."""
_STATELESS_PACKAGES = ("builtins", "math", "_operator", "treadle")


class _Opaque(Exception):
    """A function reads something whose state cannot be compared, so its code cannot be used again."""


class _Seen:
    """The functions and containers that a closure leads to, in the order in which they are found."""

    def __init__(self, first: object) -> None:
        self.objects = [first]
        self._positions = {id(first): 0}

    def position(self, value: object) -> int:
        if id(value) not in self._positions:
            self._positions[id(value)] = len(self.objects)
            self.objects.append(value)
        return self._positions[id(value)]


class _Closure:
    """Equal for Python functions that would compile alike: a lambda is a new object each time that its line runs."""

    def __init__(self, python: Any) -> None:
        self.python = python
        seen = _Seen(python)
        # The list grows meanwhile, so each function and container is described once, even if it holds itself.
        self.key = tuple(_contents(value, seen) for value in seen.objects)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Closure) and self.key == other.key


def _fingerprint(value: Any, seen: _Seen) -> object:
    """The present state of a value. That of a function or a container is its position in `seen`."""
    if value is None or isinstance(value, enum.Enum) or (type(value) is Function and value.is_builtin):
        return value
    if type(value) is tuple:
        return tuple, *[_fingerprint(part, seen) for part in value]
    if isinstance(value, (int, float, str, bytes, range)):
        return type(value), repr(value)
    if isinstance(value, (ScalarValue, Composite, Struct)):
        return type(value), bytes(value)
    if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
        return type(value), value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if _is_stateless(value):
        return value
    if type(value) is frozenset or hasattr(value, "_asdict"):
        return type(value), *[_fingerprint(part, seen) for part in value]
    return seen.position(value)


def _contents(value: Any, seen: _Seen) -> object:
    if type(value) in (list, set, dict):
        parts = value.items() if isinstance(value, dict) else value
        return type(value), *[_fingerprint(part, seen) for part in parts]
    if isinstance(value, Function):
        return value, *[_fingerprint(definition.python, seen) for definition in value.overloads]
    if isinstance(value, FunctionType):
        annotations = [text if isinstance(text, str) else id(text) for text in value.__annotations__.values()]
        values = [_fingerprint(part, seen) for part in _values_read(value)]
        return value.__code__, value.__code__.co_filename, *annotations, *values
    raise _Opaque


def _is_stateless(value: Any) -> bool:
    if isinstance(value, type) and (hasattr(value, "_leaves_") or issubclass(value, np.generic | enum.Enum)):
        return True
    if isinstance(value, type | ModuleType | FunctionType | BuiltinFunctionType):
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
        return module.partition(".")[0] in _STATELESS_PACKAGES
    return isinstance(value, np.ufunc)


def _values_read(python: FunctionType) -> Iterator[Any]:
    """The defaults of a function, and the values of the dotted names that it reads from around it."""
    yield python.__defaults__
    yield tuple((python.__kwdefaults__ or {}).items())
    cells = {}
    for name, cell in zip(python.__code__.co_freevars, python.__closure__ or ()):
        with contextlib.suppress(ValueError):
            cells[name] = cell.cell_contents
    for name, *attributes in _dotted_names(python.__code__):
        value = cells[name] if name in cells else python.__globals__.get(name)
        for attribute in attributes:
            if not hasattr(value, attribute):
                break
            value = getattr(value, attribute)
        yield value
    yield tuple([value for value in map(python.__globals__.get, _OPERATOR_NAMES) if type(value) is Function])


@lru_cache(maxsize=_CACHE_SIZE)
def _dotted_names(code: CodeType) -> list[list[str]]:
    """Each outer variable that some code or its comprehensions read, followed by the attributes taken of it."""
    paths: list[list[str]] = []
    is_in_path = False
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            paths.append([instruction.argval])
            is_in_path = True
        elif is_in_path and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            is_in_path = False
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            paths += _dotted_names(constant)
    return paths


def as_function(func: Callable[..., Any]) -> Function:
    if isinstance(func, Function):
        return func
    if not hasattr(func, "__code__"):
        raise TypeError(f"expected a builtin, a `func`, a Python function or a lambda, not {describe(func)}")
    python = inspect.unwrap(func) if hasattr(func, "__wrapped__") else func
    try:
        function = _function_for(_Closure(python))
    except _Opaque:
        return Function(Definition(python))
    # It may yet be lowered for other types, and the variables of the closure that it was made for may have changed.
    function.overloads[0].source.python = python
    return function


@lru_cache(maxsize=_CACHE_SIZE)
def _function_for(closure: _Closure) -> Function:
    return Function(Definition(closure.python))
