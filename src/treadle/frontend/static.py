"""`static(expression)`: Python, evaluated while the kernel is compiled."""

import ast
from typing import Any, NoReturn, get_args

from treadle.errors import CompileError
from treadle.frontend.objects import NotConstant, Tree, captured, known
from treadle.frontend.scope import Scope
from treadle.types.datatypes import DataType
from treadle.types.generics import admits
from treadle.types.source import names_in


class _RunTimeValue:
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
    return value.type if isinstance(value, _RunTimeValue) else type(value)


def _isinstance(value: Any, wanted: Any) -> bool:
    if not isinstance(value, _RunTimeValue):
        return isinstance(value, wanted)
    options = wanted if isinstance(wanted, tuple) else get_args(wanted) or (wanted,)
    return any(admits(option, value.type, {}) for option in options)


_ASK_THE_TYPE = {"type": (type, _type), "isinstance": (isinstance, _isinstance)}


def evaluate_static(scope: Scope, call: ast.Call) -> Any:
    source = scope.definition.source
    mentioned = names_in(call.args[0])
    names = {name: scope.names[name] for name in mentioned if name in scope.names}
    names |= {name: _in_python(scope.read(name)) for name in mentioned if name in scope.variables}
    unknown = sorted(name for name, value in names.items() if isinstance(value, _RunTimeValue))
    if unknown:
        names |= {name: own for name, (python, own) in _ASK_THE_TYPE.items() if names.get(name) is python}
    try:
        result = source.evaluate(call.args[0], names)
    except Exception as error:
        if not unknown:
            raise CompileError(f"a static expression raised {type(error).__name__}: {error}") from None
    else:
        if not isinstance(result, _RunTimeValue):
            return captured(result)
    raise NotConstant(f"`{unknown[0]}` must be known at compile time to be used in a static expression")


def _in_python(thing: Any) -> Any:
    if isinstance(thing, tuple):
        return tuple(map(_in_python, thing))
    try:
        return known(thing)
    except NotConstant:
        assert isinstance(thing, Tree)
        return _RunTimeValue(thing.type)
