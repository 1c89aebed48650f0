"""Evaluation of ops on numbers, and the algebra that the builder applies as it goes.

Every rule here keeps both the value, to the bit, and the derivative.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.ir import ops
from treadle.ir.core import FALSE, TRUE, Op, Value, const
from treadle.types import scalars
from treadle.types.scalars import Number, ScalarType

if TYPE_CHECKING:
    from treadle.ir.builder import Builder


def evaluate(op: Op, numbers: Sequence[Number], source: ScalarType, result: ScalarType) -> Any:
    """The value of a pure op whose last operand has the type `source`: the kind of number that `result` calls for."""
    if op is ops.BITCAST:
        return result.from_storage(struct.unpack(result.code, bytes(source(numbers[0])))[0])
    if op is ops.CAST and result.kind in "iu" and not math.isfinite(numbers[0]):
        return 0
    assert op.fold is not None
    if source.kind != "f":
        return result.convert(op.fold(*numbers))
    with np.errstate(all="ignore"):
        return result.convert(op.fold(*numbers))


def rounds_early(op: Op, numbers: Sequence[Number], result: ScalarType) -> bool:
    """Whether folding would round arithmetic on 16-bit floats, which `passes.halves` is yet to move to float32."""
    if result not in scalars.HALVES or not op.kinds or op in ops.ROUNDING.values():
        return False
    return bool(evaluate(op, numbers, result, result) != evaluate(op, numbers, scalars.float32, scalars.float32))


def _add(b: Builder, x: Value, y: Value) -> Value | None:
    if x.constant is not None:
        return b.apply(ops.ADD, y, x)
    if x.type.kind == "f":
        if negation := y.made_by(ops.NEG):
            return b.apply(ops.SUB, x, *negation.operands)
        return x if y is const(x.type, -0.0) else None
    (p, m), (q, n) = _constant_last(x), _constant_last(y)
    if y.constant is not None:
        return x if y.constant == 0 else b.apply(ops.ADD, p, const(x.type, m + y.constant)) if m else None
    return b.apply(ops.ADD, b.apply(ops.ADD, p, q), const(x.type, m + n)) if m or n else None


def _constant_last(x: Value) -> tuple[Value, int]:
    """A sum of integers adds its constant last, so that neighbouring indices are seen to be so."""
    inner = x.made_by(ops.ADD)
    return (inner.operands[0], inner.operands[1].constant) if inner and inner.operands[1].constant else (x, 0)


def _sub(b: Builder, x: Value, y: Value) -> Value | None:
    return None if y.constant is None else b.apply(ops.ADD, x, const(x.type, -y.constant))


def _mul(b: Builder, x: Value, y: Value) -> Value | None:
    if x.constant is not None:
        return b.apply(ops.MUL, y, x)
    if y.constant == 0 and x.type.kind != "f":
        return y
    if y.constant == -1:
        return b.apply(ops.NEG, x)
    return x if y.constant == 1 else None


def _div(b: Builder, x: Value, y: Value) -> Value | None:
    if y.constant and x.type.kind == "f" and abs(math.frexp(y.constant)[0]) == 0.5 and 1e-4 < abs(y.constant) < 1e4:
        return b.apply(ops.MUL, x, const(x.type, 1.0 / y.constant))
    return x if y.constant == 1 else None


def _involution(op: Op) -> Callable[[Builder, Value], Value | None]:
    return lambda b, x: inner.operands[0] if (inner := x.made_by(op)) else None


def _logic(absorbing: Value, neutral: Value) -> Callable[[Builder, Value, Value], Value | None]:
    def rule(b: Builder, x: Value, y: Value) -> Value | None:
        if absorbing in (x, y):
            return absorbing
        if x in (neutral, y):
            return y
        return x if y is neutral else None

    return rule


def _select(b: Builder, condition: Value, x: Value, y: Value) -> Value | None:
    if condition is TRUE or x is y:
        return x
    if condition is FALSE:
        return y
    if x.type is scalars.bool and x.constant is not None and y.constant is not None:
        return condition if x is TRUE else b.apply(ops.NOT, condition)
    return None


def _index(b: Builder, offset: Value, index: Value, size: Value, stride: Value) -> Value | None:
    if None in (index.constant, size.constant, stride.constant) or not -size.constant <= index.constant < size.constant:
        return None
    return b.apply(ops.ADD, offset, const(offset.type, index.constant % size.constant * stride.constant))


RULES: dict[Op, Callable[..., Value | None]] = {
    ops.ADD: _add,
    ops.SUB: _sub,
    ops.MUL: _mul,
    ops.DIV: _div,
    ops.REM: lambda b, x, y: const(x.type, 0) if y.constant == 1 and x.type.kind != "f" else None,
    ops.NEG: _involution(ops.NEG),
    ops.NOT: _involution(ops.NOT),
    ops.AND: _logic(FALSE, TRUE),
    ops.OR: _logic(TRUE, FALSE),
    ops.SELECT: _select,
    ops.INDEX: _index,
    ops.SAME: lambda b, x: None if x.constant is None else x,
    ops.REPORT: lambda b, condition, value, size: size if condition is TRUE else None,
    ops.CHECK: lambda b, condition, value: value if condition is TRUE else None,
}

_KEEPS_NON_NEGATIVE = {
    ops.ADD,
    ops.MUL,
    ops.DIV,
    ops.REM,
    ops.MIN,
    ops.MAX,
    ops.SHR,
    ops.AND,
    ops.TID,
    ops.LANE,
    ops.SAME,
}
"""The ops whose integer result is not negative if no operand is."""


def is_non_negative(op: Op, operands: Sequence[Value], result: ScalarType) -> bool:
    """Whether the result of an op is known not to be negative, short of overflow."""
    if result.kind == "i" and (op in _KEEPS_NON_NEGATIVE or (op is ops.CAST and result.bits >= 32)):
        return all(operand.non_negative and operand.type.kind == "i" for operand in operands)
    return result.kind == "u"
