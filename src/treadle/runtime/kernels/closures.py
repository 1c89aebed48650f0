"""Plain Python functions as functions of the kernel language, compiled again only when what they read has changed."""

from __future__ import annotations

import dis
from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any

from treadle.types.functions import Definition, Function
from treadle.types.values import describe

_REMEMBERED = 512


class _Closure:
    """Equal for Python functions that would compile alike: a lambda is a new object each time that its line runs."""

    def __init__(self, python: Callable[..., Any]) -> None:
        self.python, self.values = python, [*(python.__defaults__ or ()), *python.__annotations__.values()]
        cells = dict(zip(python.__code__.co_freevars, python.__closure__ or ()))
        for name, *attributes in _names_used(python.__code__):
            value = cells[name].cell_contents if name in cells else python.__globals__.get(name)
            for attribute in attributes:
                value = getattr(value, attribute, None)
            self.values.append(value)
        self.key = python.__code__, python.__code__.co_filename, _fingerprint(tuple(self.values))

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Closure) and self.key == other.key


def _fingerprint(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_fingerprint(part) for part in value)
    if isinstance(value, int | float | str):
        return type(value), repr(value)
    return (type(value), bytes(value)) if hasattr(type(value), "_leaves_") else id(value)


@lru_cache(maxsize=_REMEMBERED)
def _names_used(code: CodeType) -> list[list[str]]:
    """Each outer variable that some code reads, followed by the attributes that it takes of that."""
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
    return paths


def as_function(func: Any) -> Function:
    if isinstance(func, Function):
        return func
    if not hasattr(func, "__code__"):
        raise TypeError(f"expected a builtin, a `func`, a Python function or a lambda, not {describe(func)}")
    return _function_for(_Closure(func))


@lru_cache(maxsize=_REMEMBERED)
def _function_for(closure: _Closure) -> Function:
    return Function(Definition(closure.python))
