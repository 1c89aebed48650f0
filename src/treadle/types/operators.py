"""Operators on values in Python. Each calls the builtin that the same operator means in a kernel."""

from collections.abc import Callable
from typing import Any

from treadle.types.functions import BUILTINS


def _forward(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: _binary(name, self, other, other)


def _reflected(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: _binary(name, other, self, other)


def _binary(name: str, left: Any, right: Any, other: Any) -> Any:
    if not isinstance(other, Operators | int | float) and getattr(other, "ndim", None) != 0:
        return NotImplemented
    return BUILTINS[name](left, right)


class Operators:
    __slots__ = ()

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("sub"), _reflected("sub")
    __mul__, __rmul__ = _forward("mul"), _reflected("mul")
    __matmul__, __rmatmul__ = _forward("matmul"), _reflected("matmul")
    __truediv__, __rtruediv__ = _forward("div"), _reflected("div")
    __floordiv__, __rfloordiv__ = _forward("floordiv"), _reflected("floordiv")
    __mod__, __rmod__ = _forward("mod"), _reflected("mod")
    __pow__, __rpow__ = _forward("pow"), _reflected("pow")
    __and__, __rand__ = _forward("bit_and"), _reflected("bit_and")
    __or__, __ror__ = _forward("bit_or"), _reflected("bit_or")
    __xor__, __rxor__ = _forward("bit_xor"), _reflected("bit_xor")
    __lshift__, __rlshift__ = _forward("lshift"), _reflected("lshift")
    __rshift__, __rrshift__ = _forward("rshift"), _reflected("rshift")

    def __neg__(self) -> Any:
        return BUILTINS["neg"](self)

    def __pos__(self) -> Any:
        return BUILTINS["pos"](self)

    def __invert__(self) -> Any:
        return BUILTINS["invert"](self)
