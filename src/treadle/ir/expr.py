"""Operator syntax for emitting IR, in which partial derivatives and elementary functions are written."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.core import Op, Value, const
from treadle.types.scalars import UNSIGNED, ScalarType

Operand: TypeAlias = "Expr | Value | float"


def _forward(op: Op) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: self.apply(op, other)


def _reflected(op: Op) -> Callable[[Expr, Operand], Expr]:
    return lambda self, other: self.like(other).apply(op, self)


class Expr:
    """A value together with the builder that emits what is computed from it. Python numbers take its type."""

    __slots__ = ("builder", "value")

    def __init__(self, builder: Builder, value: Value) -> None:
        self.builder = builder
        self.value = value

    @property
    def type(self) -> ScalarType:
        return self.value.type

    def like(self, other: Operand) -> Expr:
        if isinstance(other, Expr):
            return other
        return Expr(self.builder, other if isinstance(other, Value) else const(self.type, other))

    def apply(self, op: Op, *others: Operand, attr: ops.Attribute = None) -> Expr:
        operands = [self.like(other).value for other in others]
        return Expr(self.builder, self.builder.apply(op, self.value, *operands, attr=attr))

    def where(self, a: Operand, b: Operand) -> Expr:
        """`a` where this condition holds, and `b` elsewhere. One of them must be an `Expr`."""
        typed = a if isinstance(a, Expr) else b
        assert isinstance(typed, Expr)
        return self.apply(ops.SELECT, typed.like(a), typed.like(b))

    def rarely(self, special: Callable[[], Expr], usual: Expr) -> Expr:
        """What `special` emits where this condition holds, which is seldom, and `usual` elsewhere."""
        [value] = self.builder.branch(self.value, lambda: [special().value], lambda: [usual.value], ops.Hint.RARE)
        return self.like(value)

    def cast(self, dtype: ScalarType) -> Expr:
        return self.apply(ops.CAST, attr=dtype)

    def detached(self) -> Expr:
        """The same number as a constant to autodiff: no derivative passes through its bits."""
        return self.bitcast(UNSIGNED[self.type.bits]).bitcast(self.type) if self.type.kind == "f" else self

    def bitcast(self, dtype: ScalarType) -> Expr:
        return self.apply(ops.BITCAST, attr=dtype)

    __add__ = _forward(ops.ADD)
    __radd__ = _reflected(ops.ADD)
    __sub__ = _forward(ops.SUB)
    __rsub__ = _reflected(ops.SUB)
    __mul__ = _forward(ops.MUL)
    __rmul__ = _reflected(ops.MUL)
    __truediv__ = _forward(ops.DIV)
    __rtruediv__ = _reflected(ops.DIV)
    __lt__ = _forward(ops.LT)
    __gt__ = _reflected(ops.LT)
    __le__ = _forward(ops.LE)
    __ge__ = _reflected(ops.LE)
    __and__ = _forward(ops.AND)
    __or__ = _forward(ops.OR)
    __xor__ = _forward(ops.XOR)
    __lshift__ = _forward(ops.SHL)
    __rshift__ = _forward(ops.SHR)

    def __neg__(self) -> Expr:
        return self.apply(ops.NEG)

    def __invert__(self) -> Expr:
        return self.apply(ops.NOT)

    def __abs__(self) -> Expr:
        return self.apply(ops.ABS)
