"""The op table and the library at extreme arguments, in each type and mode, against a wider type."""

import itertools
import math
from fractions import Fraction
from typing import Any

import numpy as np
import pytest

import treadle as wp
from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.core import Program, Value, const
from treadle.ir.expr import Expr
from treadle.ir.interpreter import interpret

FLOAT_OPS = [op for op in ops.TABLE.values() if "f" in op.kinds and op.result is None and op is not ops.REM]
SIZES = {
    wp.float16: [2.0**-14, 2.0**-9, 0.75, 3.0, 12.0, 320.0, 2.0**14],
    wp.bfloat16: [2.0**-120, 2.0**-70, 2.0**-9, 0.75, 12.0, 96.0, 2.0**70, 2.0**120],
    wp.float32: [2.0**-120, 2.0**-70, 2.0**-9, 0.75, 12.0, 88.0, 96.0, 2.0**70, 2.0**120],
}
LARGEST = {wp.float16: 6e4, wp.bfloat16: 1e38, wp.float32: 1e38}
TOLERANCES = {wp.float16: 1e-2, wp.bfloat16: 6e-2, wp.float32: 1e-4}


def value_and_partials(op, dtype):
    builder = Builder([Value(dtype) for _ in range(op.arity)])
    operands = [Expr(builder, param) for param in builder.block.params]
    y = operands[0].apply(op, *operands[1:])
    terms = [partial(y.like(1.0), y, *operands).value if partial else const(dtype, 0) for partial in op.partials]
    return Program(op.name, builder.finish([y.value, *terms]))


@pytest.mark.parametrize("op", FLOAT_OPS, ids=str)
def test_partials_are_in_range_wherever_the_result_is(op):
    narrow, wide = (value_and_partials(op, dtype) for dtype in (wp.float32, wp.float64))
    numbers = [sign * size for size in SIZES[wp.float32] for sign in (1, -1)]
    for point in itertools.product(numbers[:: 5 if op.arity == 3 else 1], repeat=op.arity):
        y, *expected = interpret(wide, point)
        if 1e-37 < abs(y) < 1e38:
            for found, slope in zip(interpret(narrow, point)[1:], expected):
                if abs(slope) < 1e38:
                    assert found == pytest.approx(slope, rel=1e-4, abs=1e-7 if op is ops.TANH else 1e-37), point


@pytest.mark.parametrize("size", [1e-300, 1e-170, 1.0, 1e170, 1e300])
def test_partials_of_an_angle_in_float64(size):
    a, b = Fraction(size), Fraction(-3 * size)
    expected = [float(side / (a * a + b * b)) for side in (b, -a)]
    found = interpret(value_and_partials(ops.ATAN2, wp.float64), [size, -3 * size])[1:]
    assert found == pytest.approx(expected, rel=1e-14, abs=0)


@wp.func
def of_vector(v: Any, k: int):
    """The builtins whose intermediate values are squares or products."""
    w = type(v)(0.5, -1.0, 2.0)
    if k == 0:
        return wp.length(v)
    if k == 1:
        return wp.normalize(v)[0]
    if k == 2:
        return wp.atan2(v[0], v[1])
    if k == 3:
        return wp.norm_pseudo_huber(v, v.dtype(1.0))
    if k == 4:
        return wp.smooth_normalize(v, v.dtype(1.0))[1]
    if k == 5:
        return wp.normalize(wp.quaternion(v[0], v[1], v[2], v[0]))[1]
    if k == 6:
        return wp.quat_between_vectors(v, w)[3]
    if k == 7:
        return wp.inverse(wp.diag(v))[0, 0]
    return wp.norm_huber(v, v.dtype(1.0))


@wp.func
def of_number(x: Any, k: int):
    """Functions that level off, after an intermediate value has left the range."""
    if k == 0:
        return 1.0 / (1.0 + wp.exp(-x))
    if k == 1:
        return x / (1.0 + wp.exp(-4.0 * x))
    if k == 2:
        return wp.tanh(wp.exp(x))
    if k == 3:
        return wp.atan(wp.sinh(x))
    if k == 4:
        return wp.exp(-wp.exp(x))
    if k == 5:
        return 1.0 / wp.cosh(x)
    if k == 6:
        return wp.erf(wp.exp(x))
    return (1.0 + wp.exp(x)) ** -1.0


@wp.kernel
def on_vectors(x: wp.array2d[Any], y: wp.array2d[Any]):
    k, i = wp.tid()
    y[k, i] = of_vector(x[k, i], k)


@wp.kernel
def on_numbers(x: wp.array2d[Any], y: wp.array2d[Any]):
    k, i = wp.tid()
    y[k, i] = of_number(x[k, i], k)


def in_float64(array):
    wide = wp.zeros(array.shape, wp.float64 if array.dtype in (*SIZES, wp.float64) else wp.vec3d)
    wp.utils.array_cast(array, wide)
    return wide.numpy()


def in_both_modes(kernel, points, dtype):
    """The values, and their derivatives with respect to the first component."""
    element = dtype if points.ndim == 2 else wp.types.vector(3, dtype)
    x, y = wp.array(points, dtype=element, requires_grad=True), wp.zeros(points.shape[:2], dtype, requires_grad=True)
    way = wp.full(x.shape, element(1.0) if points.ndim == 2 else element(1.0, 0.0, 0.0))
    [tangent] = wp.autograd.jvp(lambda: wp.launch(kernel, x.shape, [x, y]), inputs=[x], tangents=[way], outputs=[y])
    with wp.Tape() as tape:
        wp.launch(kernel, x.shape, [x, y])
    tape.backward(grads={y: wp.ones_like(y)})
    return in_float64(y), in_float64(x.grad).reshape(*x.shape, -1)[..., 0], in_float64(tangent)


@pytest.mark.parametrize("dtype", SIZES, ids=lambda dtype: dtype.__name__)
def test_functions_of_short_and_long_vectors(dtype):
    sizes = SIZES[dtype] if dtype is wp.float16 else [2.0**power for power in (-56, -30, -9, 0, 9, 30, 56)]
    points = np.array([np.outer(sizes, [1.0, 0.5, -0.75])] * 9)
    points[7] = np.outer(np.clip(sizes, 2.0**-30, 2.0**30), [1.0, 0.5, -0.75])
    expected, slopes, _ = in_both_modes(on_vectors, points, wp.float64)
    smallest = 1e-7 if dtype is wp.float16 else 1e-37
    for found, wanted in zip(in_both_modes(on_vectors, points, dtype), (expected, slopes, slopes)):
        in_range = (abs(expected) < LARGEST[dtype]) & (abs(wanted) < LARGEST[dtype])
        close = np.isclose(found, wanted, rtol=TOLERANCES[dtype], atol=smallest)
        assert (close | ~in_range).all(), np.argwhere(in_range & ~close).tolist()


@pytest.mark.parametrize("dtype", [*SIZES, wp.float64], ids=lambda dtype: dtype.__name__)
def test_functions_that_level_off(dtype):
    x = np.array([sign * size for size in (0.75, 12.0, 22.0, 88.0, 96.0, 320.0, 1024.0) for sign in (1, -1)])
    with np.errstate(all="ignore"):
        logistic, steep, grown = 1 / (1 + np.exp(-x)), 1 / (1 + np.exp(-4 * x)), np.exp(np.minimum(x, 300))
        slopes = [
            logistic * (1 - logistic),
            steep + 4 * x * steep * (1 - steep),
            grown / np.cosh(grown) ** 2,
            1 / np.cosh(x),
            -grown * np.exp(-grown),
            -np.tanh(x) / np.cosh(x),
            2 / math.sqrt(math.pi) * grown * np.exp(-(grown**2)),
            -logistic * (1 - logistic),
        ]
    for found in in_both_modes(on_numbers, np.array([x] * len(slopes)), dtype)[1:]:
        np.testing.assert_allclose(found, slopes, rtol=TOLERANCES.get(dtype, 1e-9), atol=2e-5)
