"""`static(expression)`: Python, evaluated while the kernel is compiled."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn, get_args

from treadle.errors import CompileError
from treadle.frontend.objects import NotConstant, Tree, captured, known
from treadle.types.datatypes import DataType
from treadle.types.generics import admits
from treadle.types.source import Source, names_in

if TYPE_CHECKING:
    from treadle.frontend.scope import Scope

Outcome = tuple[Any, Exception | None]
"""What an expression gave, or else what it raised."""


class RunTimeValue:
    """Stands for a variable whose value is not known. Its type and its length are."""

    def __init__(self, dtype: DataType) -> None:
        self.type = dtype
        self.dtype = getattr(dtype, "dtype", dtype)

    def __len__(self) -> int:
        shape: tuple[int, ...] = getattr(self.type, "_shape_", ())
        return shape[0]

    def _refuse(self, *other: Any) -> NoReturn:
        raise TypeError

    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __format__ = _refuse


def _type(value: Any) -> Any:
    return value.type if isinstance(value, RunTimeValue) else type(value)


def _isinstance(value: Any, wanted: Any) -> bool:
    if not isinstance(value, RunTimeValue):
        return isinstance(value, wanted)
    options = wanted if isinstance(wanted, tuple) else get_args(wanted) or (wanted,)
    return any(admits(option, value.type, {}) for option in options)


_ASK_THE_TYPE = {"type": (type, _type), "isinstance": (isinstance, _isinstance)}


def evaluate_static(scope: Scope, call: ast.Call) -> Any:
    node = call.args[0]
    variables = {name: _in_python(scope.read(name)) for name in sorted(names_in(node)) if name in scope.variables}
    if inputs := scope.compilation.inputs:
        result, error = inputs.evaluate(scope.definition, node, variables)
    else:
        result, error = outcome_of(scope.definition.source, node, variables)
    if error is None and not isinstance(result, RunTimeValue):
        return captured(result)
    if unknown := _unknown(variables):
        raise NotConstant(f"`{unknown[0]}` must be known at compile time to be used in a static expression")
    raise CompileError(f"a static expression raised {type(error).__name__}: {error}")


def outcome_of(source: Source, node: ast.expr, variables: Mapping[str, Any]) -> Outcome:
    """Evaluate an expression, given those of the kernel's variables that it names."""
    around = source.names()
    names = {name: around[name] for name in names_in(node) if name in around} | dict(variables)
    if _unknown(variables):
        names |= {name: own for name, (python, own) in _ASK_THE_TYPE.items() if names.get(name) is python}
    try:
        return source.evaluate(node, names), None
    except Exception as error:
        return None, error


def _unknown(variables: Mapping[str, Any]) -> list[str]:
    return [name for name, value in variables.items() if isinstance(value, RunTimeValue)]


def _in_python(thing: Any) -> Any:
    if isinstance(thing, tuple):
        return tuple(map(_in_python, thing))
    try:
        return known(thing)
    except NotConstant:
        assert isinstance(thing, Tree)
        return RunTimeValue(thing.type)
