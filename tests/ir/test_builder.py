import pytest

from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.core import NULL, Program, Value, const
from treadle.ir.expr import Expr
from treadle.ir.verifier import InvalidProgram, verify
from treadle.types import scalars
from treadle.types.scalars import float32, float64, int32, int64, pointer

ADDRESS = Value(pointer), NULL, const(int64, 0)


def test_identities_emit_nothing_new():
    builder = Builder()
    x, n = Expr(builder, Value(float32)), Expr(builder, Value(int32))
    assert (x * 1.0).value is (x - 0.0).value is (-(-x)).value is x.value  # noqa: B002
    assert (n + 3 - 3).value is n.value
    assert (x / 4.0).value is (0.25 * x).value


def test_what_is_no_identity_for_nan_or_a_negative_zero_stays():
    x = Expr(Builder(), Value(float32))
    assert [y.value.inst.op for y in (x * 0.0, x + 0.0, x - x, x / 3.0)] == [ops.MUL, ops.ADD, ops.SUB, ops.DIV]


def test_a_load_is_reused_until_something_is_stored():
    builder = Builder()
    first, second = (builder.effect(ops.LOAD, ADDRESS, (0,), [float32]) for _ in range(2))
    builder.effect(ops.STORE, (Value(pointer), *ADDRESS[1:], *first), (0,))
    assert first == second != builder.effect(ops.LOAD, ADDRESS, (0,), [float32])


def test_what_an_arm_computed_is_not_reused_outside_it():
    builder, x = Builder(), Value(float32)
    with builder.nested():
        inner = builder.apply(ops.SIN, x)
    assert builder.apply(ops.SIN, x) is not inner


def test_the_verifier_refuses_a_value_that_is_out_of_scope():
    builder = Builder([x := Value(float32), condition := Value(scalars.bool)])
    with builder.nested() as then:
        inner = builder.apply(ops.SIN, x)
    with builder.nested() as otherwise:
        pass
    builder.join(condition, then, otherwise)
    with pytest.raises(InvalidProgram, match="not visible"):
        verify(Program("leaky", builder.finish([inner])))


def test_the_verifier_refuses_mixed_types():
    builder = Builder([x := Value(float32), y := Value(float64)])
    builder.apply(ops.ADD, x, y)
    with pytest.raises(InvalidProgram, match="wrong types"):
        verify(Program("mixed", builder.finish()))
