"""Taichi's arithmetic on scalars.

A `Symbol` stands for a run-time scalar while a kernel is lowered, and operators on it emit IR with Taichi's implicit
casts. Python numbers stay Python numbers until they are combined with one. So vectors, matrices and `taichi.math` are
written once, as plain Python that serves in a kernel and outside it.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from treadle.errors import CompileError
from treadle.frontend.objects import NotConstant, default_type
from treadle.ir import ops
from treadle.ir.core import TRUE, Op, Value, const
from treadle.ir.expr import Expr
from treadle.taichi.settings import cfg, lowering, scalar_type
from treadle.types import scalars
from treadle.types.scalars import ScalarType, ScalarValue

Operator = Callable[[Any, Any], Any]
MAX_UNROLLED_POWER = 64


def _forward(operation: Operator) -> Operator:
    return lambda self, other: self._combine(operation, self, other)


def _reflected(operation: Operator) -> Operator:
    return lambda self, other: self._combine(operation, other, self)


class Arithmetic:
    """Sends each binary operator to `_combine`."""

    __slots__ = ()
    __array_priority__ = 100

    def _combine(self, operation: Operator, left: Any, right: Any) -> Any:
        raise NotImplementedError

    __add__, __radd__ = _forward(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _forward(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _forward(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _forward(operator.truediv), _reflected(operator.truediv)
    __floordiv__, __rfloordiv__ = _forward(operator.floordiv), _reflected(operator.floordiv)
    __mod__, __rmod__ = _forward(operator.mod), _reflected(operator.mod)
    __pow__, __rpow__ = _forward(operator.pow), _reflected(operator.pow)
    __and__, __rand__ = _forward(operator.and_), _reflected(operator.and_)
    __or__, __ror__ = _forward(operator.or_), _reflected(operator.or_)
    __xor__, __rxor__ = _forward(operator.xor), _reflected(operator.xor)
    __lshift__, __rlshift__ = _forward(operator.lshift), _reflected(operator.lshift)
    __rshift__, __rrshift__ = _forward(operator.rshift), _reflected(operator.rshift)
    __lt__, __gt__ = _forward(operator.lt), _reflected(operator.lt)
    __le__, __ge__ = _forward(operator.le), _reflected(operator.le)
    __eq__, __ne__ = _forward(operator.eq), _forward(operator.ne)
    __hash__ = object.__hash__

    def __pos__(self) -> Any:
        return self


class Symbol(Arithmetic):
    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        self.value = value

    def _combine(self, operation: Operator, left: Any, right: Any) -> Any:
        if not (is_number(left) and is_number(right)):
            return NotImplemented
        return Symbol(_BINARY[operation](lift(left), lift(right)).value)

    def __neg__(self) -> Symbol:
        return Symbol((-_arithmetic(self.value)[0]).value)

    def __invert__(self) -> Symbol:
        return Symbol((~_bits(self.value)[0]).value)

    def __abs__(self) -> Symbol:
        [x] = _arithmetic(self.value)
        # Taichi's derivative at the kink is 0.
        return Symbol((x.apply(ops.EQ, 0).where(0, abs(x)) if x.type.kind == "f" else abs(x)).value)

    def known(self) -> Any:
        if self.value.constant is None:
            raise NotConstant("this value must be known at compile time")
        return self.value.constant

    def __bool__(self) -> bool:
        return bool(self.known())

    def __index__(self) -> int:
        return operator.index(self.known())

    def __float__(self) -> float:
        return float(self.known())

    def __format__(self, spec: str) -> str:
        return lowering.scope.compilation.placeholder(self.value, spec)  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return format(self)


def is_number(thing: Any) -> bool:
    return isinstance(thing, (Symbol, float, int, numbers.Real, np.bool_, ScalarValue))


def lift(number: Any) -> Value:
    """A number as a value of the IR. Python's have the default types."""
    if isinstance(number, Symbol):
        return number.value
    if isinstance(number, ScalarValue):
        return const(type(number), number.value)
    if isinstance(number, bool | np.bool_):
        return const(scalars.bool, bool(number))
    if isinstance(number, numbers.Integral):
        whole = int(number)
        return const(cfg.default_ip if cfg.default_ip.convert(whole) == whole else default_type(whole), whole)
    if isinstance(number, numbers.Real):
        return const(cfg.default_fp, float(number))
    raise CompileError(f"expected a number, not a {type(number).__name__}")


def promoted(a: ScalarType, b: ScalarType) -> ScalarType:
    """As in C, but that narrow integers are not widened first."""
    return a if a is b else max(a, b, key=lambda dtype: (dtype.kind == "f", dtype.bits, dtype.kind == "u"))


def unified(values: Sequence[Value], least: ScalarType | None = None) -> list[Expr]:
    builder = lowering.scope.builder
    dtype = reduce(promoted, [value.type for value in values], least or values[0].type)
    return [Expr(builder, value if value.type is dtype else builder.cast(value, dtype)) for value in values]


def _arithmetic(*values: Value) -> list[Expr]:
    return unified(values, cfg.default_ip if all(value.type.kind == "b" for value in values) else None)


def _floats(*values: Value) -> list[Expr]:
    return unified(values, None if any(value.type.kind == "f" for value in values) else cfg.default_fp)


def _bits(*values: Value) -> list[Expr]:
    if any(value.type.kind == "f" for value in values):
        raise CompileError("bitwise operators take integers, not floats")
    return unified(values)


def _simple(op: Op, prepare: Callable[..., list[Expr]]) -> Callable[[Value, Value], Expr]:
    def emit(a: Value, b: Value) -> Expr:
        x, y = prepare(a, b)
        return x.apply(op, y)

    return emit


def _divide(a: Value, b: Value) -> tuple[Expr, Expr]:
    """Python's quotient and remainder."""
    x, y = _arithmetic(a, b)
    if x.type.kind == "f":
        quotient = (x / y).apply(ops.FLOOR)
        return quotient, x - quotient * y
    y = y.apply(ops.NE, 0).apply(ops.CHECK, y, attr=ops.Fault(ZeroDivisionError, "integer division by zero"))
    divisor = y.value.constant or 0
    if x.type.kind == "u" or (divisor > 0 and x.value.made_by(ops.TID)):
        return x / y, x.apply(ops.REM, y)
    if divisor > 0 and divisor.bit_count() == 1:
        return x >> divisor.bit_length() - 1, x & divisor - 1
    rest = x.apply(ops.REM, y)
    overshot = (y < 0).where(-rest, rest) < 0
    return x / y - overshot.cast(x.type), overshot.where(rest + y, rest)


def _power(a: Value, b: Value) -> Expr:
    x, y = _arithmetic(a, b)
    exponent = y.value.constant
    is_float = x.type.kind == "f"
    if exponent is not None and abs(exponent) <= MAX_UNROLLED_POWER and exponent % 1 == 0:
        if exponent >= 0:
            return _whole_power(x, int(exponent))
        if is_float:
            return 1.0 / _whole_power(x, -int(exponent))
    if is_float:
        return x.apply(ops.SQRT) if exponent == 0.5 else x.apply(ops.POW, y)
    y = (y >= 0).apply(ops.CHECK, y, attr=ops.Fault(ValueError, "an integer cannot be raised to a negative power"))

    def step(iteration: Value, *carried: Value) -> list[Value]:
        product, square, rest = map(x.like, carried)
        product = (rest & 1).apply(ops.NE, 0).where(product * square, product)
        return [number.value for number in (rest > 1, product, square * square, rest >> 1)]

    return x.like(x.builder.loop(const(scalars.int64, 64), [const(x.type, 1), x.value, y.value], step)[1])


def _whole_power(x: Expr, exponent: int) -> Expr:
    if exponent < 2:
        return x if exponent else x.like(1)
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def _shift(op: Op) -> Callable[[Value, Value], Expr]:
    def emit(a: Value, b: Value) -> Expr:
        _bits(a, b)
        [x] = _arithmetic(a)
        return x.apply(op, x.like(b).cast(x.type) & x.type.bits - 1)

    return emit


def _alike(*values: Value) -> list[Expr]:
    return unified(values)


_BINARY: dict[Operator, Callable[[Value, Value], Expr]] = {
    operator.add: _simple(ops.ADD, _arithmetic),
    operator.sub: _simple(ops.SUB, _arithmetic),
    operator.mul: _simple(ops.MUL, _arithmetic),
    operator.truediv: _simple(ops.DIV, _floats),
    operator.floordiv: lambda a, b: _divide(a, b)[0],
    operator.mod: lambda a, b: _divide(a, b)[1],
    operator.pow: _power,
    operator.and_: _simple(ops.AND, _bits),
    operator.or_: _simple(ops.OR, _bits),
    operator.xor: _simple(ops.XOR, _bits),
    operator.lshift: _shift(ops.SHL),
    operator.rshift: _shift(ops.SHR),
    operator.lt: _simple(ops.LT, _arithmetic),
    operator.le: _simple(ops.LE, _arithmetic),
    operator.eq: _simple(ops.EQ, _alike),
    operator.ne: _simple(ops.NE, _alike),
}


def apply(op: Op, *operands: Any) -> Any:
    """Apply an op of the IR to numbers. Integers become floats if it takes only those."""
    if not any(isinstance(operand, Symbol) for operand in operands):
        assert op.fold is not None
        with np.errstate(all="ignore"):
            result = op.fold(*(map(float, operands) if op.kinds == "f" else operands))
        return float(result) if op.kinds == "f" else result
    first, *others = (_floats if op.kinds == "f" else _arithmetic)(*map(lift, operands))
    return Symbol(first.apply(op, *others).value)


def convert(number: Any, dtype: Any) -> Any:
    """A Python number that is converted in a kernel keeps all the digits that the type can hold."""
    dtype = scalar_type(dtype)
    if isinstance(number, Symbol):
        return Symbol(lowering.scope.builder.cast(number.value, dtype))
    if not is_number(number):
        raise TypeError(f"cannot convert a {type(number).__name__} to {dtype.__name__}")
    number = number.item() if isinstance(number, np.generic) else getattr(number, "value", number)
    if lowering.scope is not None:
        return Symbol(const(dtype, number))
    return float(number) if dtype.kind == "f" else dtype.convert(number)


def is_float(number: Any) -> bool:
    return lift(number).type.kind == "f"


def choose(condition: Any, these: Sequence[Any], those: Sequence[Any]) -> list[Any]:
    """One of two lists of numbers. What is computed for one side alone affects no thread that takes the other."""
    if not any(isinstance(number, Symbol) for number in (condition, *these, *those)):
        return list(these if condition else those)
    builder = lowering.scope.builder
    pairs = [unified([lift(a), lift(b)]) for a, b in zip(these, those)]
    holds = builder.cast(lift(condition), TRUE.type)
    chosen = builder.branch(
        holds, lambda: [a.value for a, _ in pairs], lambda: [b.value for _, b in pairs], ops.Hint.WHERE
    )
    return list(map(Symbol, chosen))
