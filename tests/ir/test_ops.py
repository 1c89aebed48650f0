"""Walk the op table, so that a new op is checked without a new test."""

import math
import random

import pytest
from differences import finite_differences

from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.core import Program, Value, const
from treadle.ir.expr import Expr
from treadle.ir.folding import evaluate
from treadle.ir.interpreter import interpret
from treadle.ir.verifier import verify
from treadle.types.scalars import float16, float32, float64, int8, int32, uint8

FLOAT_OPS = [op for op in ops.TABLE.values() if "f" in op.kinds and op.result is None]


def value(op, *numbers):
    return evaluate(op, [float(number) for number in numbers], float64, float64)


def partials(op, seed, *numbers):
    params = [Value(float64) for _ in range(1 + op.arity)]
    builder = Builder(params)
    d, *operands = (Expr(builder, param) for param in params)
    y = operands[0].apply(op, *operands[1:])
    terms = [partial(d, y, *operands).value if partial else const(float64, 0) for partial in op.partials]
    program = Program(op.name, builder.finish(terms))
    verify(program)
    return interpret(program, [seed, *numbers])


@pytest.mark.parametrize("op", [op for op in FLOAT_OPS if op not in ops.ROUNDING.values()], ids=str)
def test_partials_match_finite_differences(op):
    rng = random.Random(op.name)
    points = [[rng.uniform(-3, 3) for _ in range(op.arity)] for _ in range(60)]
    points = [point for point in points if math.isfinite(value(op, *point))]
    assert len(points) >= 10
    for point in points:
        expected = finite_differences(lambda *at: -1.7 * value(op, *at), *point, step=1e-7)
        assert partials(op, -1.7, *point) == pytest.approx(list(map(float, expected)), rel=1e-5, abs=1e-6), point


@pytest.mark.parametrize("op", FLOAT_OPS, ids=str)
def test_a_zero_adjoint_gives_zero_wherever_the_value_is_finite(op):
    for point in ([a, b, 1.0][: op.arity] for a in (0.0, 1.0, -1.0) for b in (0.0, 0.5, -2.0)):
        if math.isfinite(value(op, *point)):
            assert partials(op, 0.0, *point) == [0.0] * op.arity, point


@pytest.mark.parametrize(
    "op, point, expected",
    [
        (ops.ABS, [0.0], [1.0]),
        (ops.MIN, [2.0, 2.0], [0.0, 1.0]),
        (ops.MAX, [2.0, 2.0], [0.0, 1.0]),
        (ops.MAX, [2.0, math.nan], [1.0, 0.0]),
        (ops.SQRT, [0.0], [math.inf]),
        (ops.ASIN, [1.0], [0.0]),
        (ops.ATAN2, [0.0, 0.0], [0.0, 0.0]),
        (ops.POW, [0.0, 2.0], [0.0, 0.0]),
        (ops.POW, [0.0, 1.0], [1.0, 0.0]),
    ],
)
def test_partials_at_kinks(op, point, expected):
    assert partials(op, 1.0, *point) == expected


@pytest.mark.parametrize(
    "op, dtype, numbers, expected",
    [
        (ops.ADD, int8, [127, 1], -128),
        (ops.SUB, uint8, [0, 1], 255),
        (ops.DIV, int32, [-7, 2], -3),
        (ops.REM, int32, [-7, 2], -1),
        (ops.DIV, int32, [-(2**31), -1], -(2**31)),
        (ops.SHR, int8, [-128, 7], -1),
        (ops.SHR, uint8, [128, 7], 1),
        (ops.RINT, float32, [2.5], 2.0),
        (ops.DIV, float32, [-1.0, 0.0], -math.inf),
        (ops.ADD, float32, [2.0**24, 1.0], 2.0**24),
        (ops.MUL, float16, [30.0, 30.0], 900.0),
        (ops.MUL, float32, [1e30, 1e30], math.inf),
        (ops.FMA, float64, [1 + 2.0**-30, 1 - 2.0**-30, -1.0], -(2.0**-60)),
    ],
)
def test_constants_fold_in_their_own_type(op, dtype, numbers, expected):
    assert Builder().apply(op, *(const(dtype, number) for number in numbers)) is const(dtype, expected)
