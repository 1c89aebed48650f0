"""Conditional atomics, which may leave memory as it was. Both modes differentiate them as an exchange or a load."""

from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import Op, Value
from treadle.ir.expr import Expr
from treadle.types.scalars import UNSIGNED


def replaced_old_value(op: Op, old: Expr, values: Values) -> Value:
    """Whether this thread's value, the first of the op's `values`, replaced `old`. A swap compares bits."""
    if op is ops.COMPARE_EXCHANGE:
        bits = UNSIGNED[old.type.bits]
        return old.bitcast(bits).apply(ops.EQ, old.like(values[1]).bitcast(bits)).value
    return old.apply(ops.COMBINER[op], values[0]).apply(ops.NE, old).value
