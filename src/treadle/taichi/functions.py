"""Taichi's functions of numbers. Each acts on every component of a vector or a matrix, in a kernel or in Python."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from treadle.ir import ops
from treadle.ir.core import Op, const
from treadle.ir.expr import Expr
from treadle.taichi.matrices import Matrix, componentwise, shaped, spread
from treadle.taichi.settings import current_scope, scalar_type
from treadle.taichi.structs import Struct
from treadle.taichi.symbols import Symbol, apply, choose, convert, is_float, is_number, lift
from treadle.taichi.values import assembled, from_python, scalars_for
from treadle.types.scalars import UNSIGNED, float16, float32, uint64

_PRECISION = {float16: 11, float32: 24}


def _of_op(op: Op) -> Callable[..., Any]:
    def function(*operands: Any) -> Any:
        if len(operands) != op.arity:
            raise TypeError(f"`{op.name}` takes {op.arity} argument(s), not {len(operands)}")
        return componentwise(partial(apply, op), *operands)

    function.__name__ = op.name
    return function


sin, cos, tan, tanh = map(_of_op, (ops.SIN, ops.COS, ops.TAN, ops.TANH))
asin, acos, atan2 = map(_of_op, (ops.ASIN, ops.ACOS, ops.ATAN2))
exp, log, log2, sqrt = map(_of_op, (ops.EXP, ops.LOG, ops.LOG2, ops.SQRT))


def rsqrt(x: Any) -> Any:
    return 1 / sqrt(x)


def abs(x: Any) -> Any:
    """The derivative at 0 is 0."""
    return componentwise(builtins.abs, x)


def pow(base: Any, exponent: Any) -> Any:
    return componentwise(operator.pow, base, exponent)


def min(*args: Any) -> Any:
    """The gradient of a tie goes to the later argument."""
    return reduce(_of_op(ops.MIN), args)


def max(*args: Any) -> Any:
    """The gradient of a tie goes to the later argument."""
    return reduce(_of_op(ops.MAX), args)


def _rounding(rounded: Callable[[Any], Any], x: Any, dtype: Any) -> Any:
    result = componentwise(lambda number: rounded(number) if is_float(number) else number, x)
    return result if dtype is None else cast(result, dtype)


def floor(x: Any, dtype: Any = None) -> Any:
    return _rounding(partial(apply, ops.FLOOR), x, dtype)


def ceil(x: Any, dtype: Any = None) -> Any:
    return _rounding(partial(apply, ops.CEIL), x, dtype)


def round(x: Any, dtype: Any = None) -> Any:
    """Halves go away from zero."""

    def nearest(number: Any) -> Any:
        whole = apply(ops.TRUNC, number)
        return whole + (number - whole >= 0.5) - (number - whole <= -0.5)

    return _rounding(nearest, x, dtype)


def stop_gradient(x: Any) -> Any:
    """Return a value as a constant, through which no derivative passes. Taichi itself has only `stop_grad`."""
    if isinstance(x, Struct):
        return Struct.of_type(x._type, {name: stop_gradient(member) for name, member in x.entries.items()})
    return componentwise(_detached, x)


def _detached(number: Any) -> Any:
    if isinstance(number, Symbol):
        return Symbol(Expr(current_scope("`stop_gradient`").builder, number.value).detached().value)
    if not is_number(number):
        raise TypeError(f"`stop_gradient` takes numbers, vectors, matrices and structs, not a {type(number).__name__}")
    return number


def raw_div(x1: Any, x2: Any) -> Any:
    """Divide as C does: integers toward zero."""
    return componentwise(partial(apply, ops.DIV), x1, x2)


def raw_mod(x1: Any, x2: Any) -> Any:
    """The remainder as C has it, with the sign of `x1`."""
    return componentwise(partial(apply, ops.REM), x1, x2)


def cast(obj: Any, dtype: Any) -> Any:
    """Convert to a scalar type. Floats become integers by rounding toward zero."""
    return componentwise(lambda number: convert(number, getattr(dtype, "dtype", dtype)), obj)


def bit_cast(obj: Any, dtype: Any) -> Any:
    """Return the same bits as another type of the same size."""
    builder = current_scope("`bit_cast`").builder
    target = scalar_type(dtype)

    def reinterpret(number: Any) -> Symbol:
        if (value := lift(number)).type.bits != target.bits:
            raise TypeError(f"cannot reinterpret {value.type.__name__} as {target.__name__}, which has another size")
        return Symbol(builder.apply(ops.BITCAST, value, attr=target))

    return componentwise(reinterpret, obj)


def bit_shr(x1: Any, x2: Any) -> Any:
    """Shift to the right, filling with zeros whatever the sign."""

    def shift(number: Any, count: Any) -> Any:
        dtype = lift(number).type
        return convert(convert(number, UNSIGNED[dtype.bits]) >> count, dtype)

    return componentwise(shift, x1, x2)


def select(cond: Any, x1: Any, x2: Any) -> Any:
    """Choose between two values. A NaN or a bad index on the side that is not taken does no harm."""
    if isinstance(cond, Matrix):
        return componentwise(select, cond, x1, x2)
    if isinstance(x1, Struct):
        dtype = from_python(x1).type
        return assembled(dtype, choose(cond, scalars_for(dtype, x1), scalars_for(dtype, x2)))
    model = componentwise(lambda a, b: a, x1, x2)
    if not isinstance(model, Matrix):
        return choose(cond, [x1], [x2])[0]
    shape = model.get_shape()
    return shaped(shape, choose(cond, model.entries, spread(x2, shape)))


def zero(x: Any) -> Any:
    """Return zeros of the type of `x`."""
    return componentwise(lambda number: convert(0, lift(number).type), x)


def one(x: Any) -> Any:
    """Return ones of the type of `x`."""
    return componentwise(lambda number: convert(1, lift(number).type), x)


def assume_in_range(val: Any, base: Any, low: int, high: int) -> Any:
    return val


def random(dtype: Any = float) -> Any:
    """Return a float in [0, 1), or an integer with random bits.

    The number is a hash of the call's seed, of this place in the kernel, and of the counters of the loops around it.
    With no state to advance, it does not depend on the order of threads, and a backward pass finds it again.
    """
    scope = current_scope("`random`")
    dtype = scalar_type(dtype)
    compilation = scope.compilation
    compilation.draws += 1
    bits = _mixed(Expr(scope.builder, compilation.seed))
    for counter in (const(uint64, compilation.draws), *compilation.iterations):
        bits = _mixed(bits + bits.like(counter).cast(uint64) * 0x9E3779B97F4A7C15)
    if dtype.kind != "f":
        return Symbol((bits >> 64 - dtype.bits).cast(dtype).value)
    digits = _PRECISION.get(dtype, 53)
    return Symbol(((bits >> 64 - digits).cast(UNSIGNED[dtype.bits]).cast(dtype) * 2.0**-digits).value)


def _mixed(bits: Expr) -> Expr:
    """The finaliser of SplitMix64."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


def randn(dt: Any = float) -> Any:
    """Return a float from the standard normal distribution."""
    radius = sqrt(-2 * log(1 - random(dt or float)))
    return radius * cos(convert(2 * math.pi, dt or float) * random(dt or float))
