"""Whether the Python of a function does nothing but submit commands, so that a trace can stand for it unnoticed.

`jit` is asked for, and may drop a `print`. Here nobody has asked, so whatever is not known to be harmless is refused.
"""

from __future__ import annotations

import dis
import enum
import math
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from treadle.functions.guards import Guard, Surroundings
from treadle.functions.libraries import is_library
from treadle.functions.reads import names_in, nested
from treadle.functions.transformed import Transformed
from treadle.runtime.devices.device import Device
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.memory.buffers import Buffer
from treadle.types.arrays import ArrayType
from treadle.types.composites import Composite
from treadle.types.functions import Function
from treadle.types.scalars import ScalarValue
from treadle.types.structs import Struct

_CONSTANTS = int | float | str | range | None | enum.Enum | np.number | ScalarValue
_HARMLESS = _CONSTANTS | CodeType | Kernel | Function | ArrayType | Device
_WRAPPERS = Buffer, MethodType, partial, property, staticmethod
_BUILTINS = re.compile(
    "abs|all|any|bool|dict|divmod|enumerate|float|int|isinstance|len|list|max|min|pow|range|reversed|round|slice|"
    r"sorted|sum|tuple|zip|\w+Error"
)
_IMPURE_NAMES = re.compile(
    r"__\w+|(set|clear|expect|timing|to)_\w+|\w*ptr|alias|distributed|explain|optim|printf?|ScopedTimer|taichi|Tape"
)
"""Attributes, and names of Treadle's, that lead to its settings, to addresses, to output or to `.grad`."""
_MUTATORS = {
    "append",
    "clear",
    "extend",
    "insert",
    "pop",
    "popitem",
    "remove",
    "reverse",
    "setdefault",
    "sort",
    "update",
}
_NEVER_CALLED = {"__init__", "__post_init__", "__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__"}
"""By a function that makes no instance, and only reads those that it finds."""


class _Impure(Exception):
    pass


def guards_of(function: Callable[..., Any]) -> list[Guard] | None:
    """While these hold, the function does the same for the same arguments. None if it may have side effects."""
    try:
        return _PureSurroundings(function).guards
    except _Impure:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _Impure


class _PureSurroundings(Surroundings):
    """Code may change lists, dictionaries and structs only if it reaches none but those that it makes."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._has_containers = self._has_objects = False
        self._stores = self._mutates = False
        self._stored_attributes: set[str] = set()
        self._fields = {"requires_grad"}
        super().__init__({"the function": function})
        _require(self._stored_attributes <= self._fields)
        _require(not (self._has_objects and self._stores))
        _require(not (self._has_containers and (self._stores or self._mutates)))

    def _bind(self, subject: str, read: Callable[[], object], is_guarded: bool = True) -> None:
        value = read()
        _require(not isinstance(value, type) or hasattr(value, "_leaves_") or is_library(str(value.__module__)))
        super()._bind(subject, read, is_guarded)

    def _bind_log(self, subject: str, read: Callable[[], object]) -> None:
        raise _Impure

    def _visit(self, subject: str, value: Any) -> None:
        if isinstance(value, Buffer | Kernel | Function):  # A program may keep attributes of its own on these.
            _require(is_library(type(value).__module__))
            _require(not (isinstance(value, Function) and _IMPURE_NAMES.fullmatch(value.key)))
            self._follow_additions(subject, value)
        if isinstance(value, _HARMLESS) or value is object.__new__ or getattr(value, "__self__", value) is math:
            return
        if isinstance(value, type) and hasattr(value, "_leaves_"):
            self._fields.update(getattr(value, "_fields_", ()) if issubclass(value, Struct) else ())
        elif isinstance(value, type | FunctionType | ModuleType):
            self._visit_definition(subject, value)
        else:
            is_object = isinstance(value, Composite | Struct | SimpleNamespace) or not is_library(
                type(value).__module__
            )
            is_container = type(value) in (list, dict)
            is_wrapper = isinstance(value, _WRAPPERS) or (isinstance(value, Transformed) and value.is_staged)
            _require(is_object or is_container or is_wrapper or type(value) is tuple)
            self._has_objects |= is_object
            self._has_containers |= is_container
            if not is_object or isinstance(value, SimpleNamespace):
                self.seen[id(type(value))] = type(value)
            super()._visit(subject, value)

    def _visit_definition(self, subject: str, value: Any) -> None:
        names = vars(value) if isinstance(value, ModuleType) else getattr(value, "__globals__", {})
        module = str(names.get("__name__") or value.__module__)
        if value.__name__ in _NEVER_CALLED or value in (int, float, bool):
            return
        if is_library(module):
            words = [*module.split("."), value.__name__]
            _require(words[0] == "treadle" and not any(map(_IMPURE_NAMES.fullmatch, words)))
            return
        self._has_objects |= not isinstance(value, FunctionType) or bool(vars(value))
        if isinstance(value, FunctionType):
            self._check_code(value)
        super()._visit(subject, value)

    def _check_code(self, function: FunctionType) -> None:
        code = function.__code__
        names = names_in(code)
        _require(not (names.modules or any(map(_IMPURE_NAMES.fullmatch, names.attributes))))
        self._mutates |= not _MUTATORS.isdisjoint(names.attributes)
        steps = [step for inner in nested(code) for step in dis.get_instructions(inner)]
        # An `except` could swallow the error that ends a trace.
        counts = Counter(step.opname for step in steps)
        _require(counts["PUSH_EXC_INFO"] <= counts["WITH_EXCEPT_START"] and not counts["SETUP_FINALLY"])
        for step in steps:
            action, _, place = step.opname.partition("_")
            if place in ("GLOBAL", "NAME") or (place == "DEREF" and step.argval in code.co_freevars):
                is_builtin = place != "DEREF" and step.argval not in function.__globals__
                _require(action == "LOAD" and step.argval in names.variables)
                _require(not is_builtin or _BUILTINS.fullmatch(step.argval))
            elif action in ("STORE", "DELETE") and place in ("ATTR", "SUBSCR", "SLICE"):
                self._stores = True
                self._stored_attributes.update([step.argval] if place == "ATTR" else [])
            elif action == "INPLACE" or (step.opname == "BINARY_OP" and step.argrepr.endswith("=")):
                self._mutates = True
