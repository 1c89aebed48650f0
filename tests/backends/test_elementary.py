"""The errors of the elementary functions, in units in the last place. With `-s`, this prints what it measures."""

import itertools
import math
from functools import cache

import numpy as np
import pytest
from running import run_native, target_for

from treadle.backends.cpu.lowering import Variant
from treadle.ir import ops
from treadle.ir.builder import Builder
from treadle.ir.core import NULL, Program, Value, const
from treadle.types.scalars import float32, float64, int32, int64, pointer

# The bounds that docs/limits.md states
ULPS = {
    ops.SQRT: 0.501,
    **dict.fromkeys([ops.LOG, ops.LOG2, ops.POW], 1),
    **dict.fromkeys([ops.EXP, ops.LOG10, ops.SIN, ops.COS, ops.COSH], 2),
    **dict.fromkeys([ops.ASIN, ops.ACOS, ops.ATAN, ops.ATAN2, ops.SINH, ops.TANH], 3),
    ops.TAN: 4,
}
HAS_LONG_DOUBLE = np.finfo(np.longdouble).nmant > 60


def compute(op, dtype, level, *columns):
    arrays = [np.ascontiguousarray(column) for column in (*columns, np.empty_like(columns[0]))]
    builder, target = Builder([Value(pointer) for _ in arrays]), target_for(level)
    sizes = const(int32, len(columns[0])), const(int64, dtype._size_)
    at = builder.apply(
        ops.INDEX, const(int64, 0), builder.apply(ops.TID, attr=0), *sizes, attr=ops.Fault(IndexError, "")
    )
    *inputs, output = builder.block.params
    operands = [builder.effect(ops.LOAD, (base, NULL, at), (0,), [dtype])[0] for base in inputs]
    builder.effect(ops.STORE, (output, NULL, at, builder.apply(op, *operands)), (0,))
    program, addresses = Program(op.name, builder.finish()), [array.ctypes.data for array in arrays]
    run_native(program, addresses, len(columns[0]), Variant(target.width, 1, 0), target)
    return arrays[-1]


@cache
def samples(dtype, count, stream):
    """Every magnitude, the ranges in common use, and the places where a reduced argument cancels."""
    rng, info = np.random.default_rng(stream), np.finfo(dtype.storage)
    magnitudes = [
        2.0 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 1e-3, count),
        2.0 ** rng.uniform(-12, 32, count),
        *(rng.uniform(0, high, count) for high in (1, 4, 20, 110, 760)),
        1 + rng.uniform(-1, 1, count) * 2.0 ** rng.uniform(-info.nmant, 0, count),
        np.rint(2.0 ** rng.uniform(0, 30, count)) * (math.pi / 2),
    ]
    values = np.concatenate(magnitudes)
    return (values * rng.choice([-1, 1], len(values))).astype(dtype.storage)


def special_values(dtype):
    info = np.finfo(dtype.storage)
    sizes = [0.0, info.smallest_subnormal, info.tiny, 0.5, 1.0, 2.0, 3.0, 1000.0, info.max, math.inf]
    return [math.nan, *map(float, sizes), *(-float(size) for size in sizes)]


def errors(op, dtype, actual, columns):
    with np.errstate(all="ignore"):
        exact = op.fold(*(column.astype(np.float64 if dtype is float32 else np.longdouble) for column in columns))
        rounded = exact.astype(dtype.storage)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite])
        if op not in (ops.SIN, ops.TAN, ops.POW):  # These may lose the sign of a zero.
            np.testing.assert_array_equal(np.signbit(actual[exact == 0]), np.signbit(exact[exact == 0]))
        unit = np.spacing(np.minimum(abs(rounded), np.finfo(dtype.storage).max / 1.5))
        return np.where(finite, abs(actual - exact) / unit, 0.0)


@pytest.mark.parametrize("level", ["host", "x86-64"])
@pytest.mark.parametrize("dtype", [float32, float64])
@pytest.mark.parametrize("op", ULPS, ids=str)
def test_errors_are_within_the_stated_bounds(op, dtype, level, pytestconfig):
    if dtype is float64 and not HAS_LONG_DOUBLE:
        pytest.skip("NumPy has nothing more precise than float64 on this platform")
    special = np.array(list(itertools.product(special_values(dtype), repeat=op.arity)), dtype.storage).T
    columns = [
        np.concatenate([special[k], samples(dtype, pytestconfig.getoption("samples"), k)]) for k in range(op.arity)
    ]
    actual = compute(op, dtype, level, *columns)
    found = errors(op, dtype, actual, columns)
    worst = np.argmax(found)
    print(f"{op} {dtype.__name__} {level}: {found[worst]:.2f} ulp at {[float(column[worst]) for column in columns]}")
    assert found[worst] <= ULPS[op]
