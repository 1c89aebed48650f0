"""What the CPU leaves to the C library, which a GPU does not have: rare arguments, and a few whole functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from pathlib import Path

from treadle.backends.llvm.elementary import LOG_TWO, expand_elementary, polynomial
from treadle.ir import ops
from treadle.ir.builder import Builder, Values
from treadle.ir.core import Block, Inst, Op, Program, Value, const
from treadle.ir.expr import Expr
from treadle.ir.rewriter import Rewriter
from treadle.passes.dead_code import remove_dead_code
from treadle.types.scalars import float32, float64, int64, uint32, uint64

_LOG_TEN = Fraction("2.302585092994045684017991454684364207601101488628772976033327900")
Pair = tuple[Expr, Expr]
"""A number as the sum of a double and a far smaller one."""


def replace_library_calls(program: Program) -> Program:
    return _Replacer().run(program)


class _Replacer(Rewriter):
    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is not ops.LIBM or inst.library_op is ops.REDUCE_ANGLE:
            return super().rewrite(inst, operands)
        dtype = operands[0].type
        return self.builder.append(ops.CALL, operands, [Value(dtype)], _function(inst.library_op, dtype is float64))


class _WithoutRareArms(Rewriter):
    """The functions here give only ordinary arguments to the other elementary functions."""

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is ops.IF and inst.hint is ops.Hint.RARE:
            return self.inline(inst.blocks[1])
        return super().rewrite(inst, operands)


@cache
def _function(op: Op, is_double: bool) -> Block:
    dtype = float64 if is_double else float32
    builder = Builder([Value(dtype) for _ in op.partials])
    precision = dtype if op in (ops.SIN, ops.COS, ops.TAN, ops.REM, ops.CBRT, ops.ERF, ops.ERFC) else float64
    result = _FUNCTIONS[op](*(Expr(builder, param).cast(precision) for param in builder.block.params))
    program = expand_elementary(Program(op.name, builder.finish([result.cast(dtype).value])), True)
    return remove_dead_code(_WithoutRareArms().run(program)).block


def _equal(x: Expr, y: Expr | float) -> Expr:
    return x.apply(ops.EQ, y)


def _choose(condition: Expr, then: Callable[[], Expr], otherwise: Callable[[], Expr]) -> Expr:
    [value] = condition.builder.branch(condition.value, lambda: [then().value], lambda: [otherwise().value])
    return condition.like(value)


def _sine(x: Expr, quarters: int) -> Expr:
    angle = _reduce_single(x, quarters) if x.type is float32 else x.apply(ops.LIBM, quarters, attr=ops.REDUCE_ANGLE)
    return (abs(x) < math.inf).where(angle.apply(ops.SIN), math.nan)


def _reduce_single(x: Expr, quarters: int) -> Expr:
    """As `reduce_angle_text`, with a window of 96 bits, for x of 1 or more. That one takes far more registers."""
    bits = abs(x).bitcast(uint32)
    integer = (bits & 2**23 - 1 | 2**23).cast(uint64)
    shift = 254 - (bits >> 23)

    def word(k: int) -> Expr:
        a, b, c, d = (bits.like(_one_over_pi(104 + 95) >> 32 * (k + n) & 2**32 - 1) for n in range(4))
        return (shift < 64).where((shift < 32).where(a, b), (shift < 96).where(c, d)).cast(uint64)

    low, middle, high = (
        ((word(k + 1) << 32 | word(k)) >> (shift & 31).cast(uint64) & 2**32 - 1) * integer for k in range(3)
    )
    size = (high << 32) + middle + (low >> 32)
    half_turns = ((x < 0.0).where(0 - size, size) + (quarters << 62)).bitcast(int64)
    rest = half_turns << 1
    angle = (rest.cast(float64) * (math.pi * 2.0**-64)).cast(float32)
    return ((rest ^ half_turns) < 0).where(-angle, angle)


def _half_exponential(x: Expr) -> Expr:
    root = (abs(x) * 0.5).apply(ops.EXP)
    return root * 0.5 * root


def _atan2(y: Expr, x: Expr) -> Expr:
    def size(own: Expr, other: Expr) -> Expr:
        larger = (abs(own) > abs(other)).where(abs(own), abs(other))
        scaled = abs(own) * (larger > 1.0).where(own.like(2.0**-2), 2.0**600)
        return _equal(abs(own), math.inf).where(1.0, _equal(larger, math.inf).where(own * 0.0, scaled))

    angle = _equal(abs(x) + abs(y), 0.0).where(0.0, abs(size(y, x).apply(ops.ATAN2, size(x, y))))
    return (x.bitcast(int64) < 0).where(math.pi - angle, angle).apply(ops.COPYSIGN, y)


def _remainder(x: Expr, y: Expr) -> Expr:
    """Long division with digits of 20 bits, each of which a fused multiply-add subtracts exactly."""
    builder, base, limit = x.builder, 2.0**20, const(int64, 128)

    def scale_up(iteration: Value, divisor: Value) -> Values:
        is_short = abs(x) / x.like(divisor) > base
        return [is_short.value, is_short.where(x.like(divisor) * base, divisor).value]

    def subtract(iteration: Value, *state: Value) -> Values:
        rest, divisor = map(x.like, state)
        rest = (-(rest / divisor).apply(ops.TRUNC)).apply(ops.FMA, divisor, rest)
        return [(divisor > abs(y)).value, (rest < 0.0).where(rest + divisor, rest).value, (divisor * (1 / base)).value]

    def divide() -> Expr:
        _, divisor = builder.loop(limit, [abs(y).value], scale_up)
        return x.like(builder.loop(limit, [abs(x).value, divisor], subtract)[1]).apply(ops.COPYSIGN, x)

    is_defined = (abs(x) < math.inf) & (abs(y) > 0.0)
    return _choose(is_defined & (abs(x) >= abs(y)), divide, lambda: is_defined.where(x, math.nan))


def _cube_root(x: Expr) -> Expr:
    factor = (abs(x) < 1.0).where(x.like(2.0**16), 2.0**-16)
    size = abs(x) * factor * factor * factor
    root = (size.apply(ops.LOG) * (1 / 3)).apply(ops.EXP)
    square, square_error = _product(root, root)
    root = root - root.apply(ops.FMA, square_error, root.apply(ops.FMA, square, -size)) / (3.0 * square)
    return ((abs(x) > 0.0) & (abs(x) < math.inf)).where((root / factor).apply(ops.COPYSIGN, x), x)


def _product(a: Expr, b: Expr) -> Pair:
    return a * b, a.apply(ops.FMA, b, -(a * b))


def _sum(a: Expr, b: Expr) -> Pair:
    part_of_b = a + b - a
    return a + b, (a - (a + b - part_of_b)) + (b - part_of_b)


def _times(pair: Pair, factor: Fraction) -> Pair:
    high, low = _product(pair[0], pair[0].like(float(factor)))
    return high, low + pair[0] * float(factor - Fraction(float(factor))) + pair[1] * float(factor)


def _long_log(x: Expr) -> Pair:
    """The logarithm of a positive, finite double, to about 65 bits: 2 atanh(s) plus a multiple of log(2)."""
    is_subnormal = x < 2.0**-1022
    bits = is_subnormal.where(x * 2.0**60, x).bitcast(int64)
    exponent = (bits - x.like(math.sqrt(0.5)).bitcast(int64)) >> 52
    f = (bits - (exponent << 52)).bitcast(float64) - 1.0
    s = f / (f + 2.0)
    s_error = (-s).apply(ops.FMA, f, s.apply(ops.FMA, -2.0, f)) / (f + 2.0)
    square, square_error = _product(s, s)
    cube, cube_error = _product(square, s)
    third = _times((cube, cube_error + square_error * s), Fraction(2, 3))
    tail = cube * square * polynomial(square, (2 / (2 * k + 5) for k in range(12)))
    whole = _times((exponent.cast(float64) - is_subnormal.where(x.like(60.0), 0.0), x.like(0.0)), LOG_TWO)
    series, series_error = _sum(2.0 * s, third[0])
    high, error = _sum(whole[0], series)
    return _sum(high, error + series_error + whole[1] + third[1] + 2.0 * s_error / (1.0 - square) + tail)


def _logarithm(x: Expr, log_of_base: Fraction) -> Expr:
    high, low = _times(_long_log(x), 1 / log_of_base)
    return ((x > 0.0) & (x < math.inf)).where(high + low, x.apply(ops.LOG))


def _power(x: Expr, y: Expr) -> Expr:
    log, log_error = _long_log(abs(x))
    high, low = _product(y, log)
    rough = (y * abs(x).apply(ops.LOG)).apply(ops.EXP)
    is_ordinary = (abs(x) > 0.0) & (abs(x) < math.inf) & (abs(high) < 760.0)
    size = high.apply(ops.EXP)
    size = is_ordinary.where((size < math.inf).where(size.apply(ops.FMA, low + y * log_error, size), size), rough)
    is_whole = _equal(y.apply(ops.TRUNC), y)
    is_odd = is_whole & ~_equal((y * 0.5).apply(ops.TRUNC), y * 0.5)
    size = (_equal(y, 0.0) | _equal(x, 1.0) | (_equal(x, -1.0) & is_whole)).where(1.0, size)
    is_complex = (x < 0.0) & (x > -math.inf) & ~is_whole
    return is_complex.where(math.nan, is_odd.where(size.apply(ops.COPYSIGN, x), size))


def _erf_series(x: Expr) -> Expr:
    terms = range(1, 11 if x.type is float32 else 19)
    series = polynomial(x * x, ((-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in terms))
    return (x * x * x).apply(ops.FMA, series, x) * (2 / math.sqrt(math.pi))


def _erfc_of_large(x: Expr) -> Expr:
    """The trapezoidal rule on an integral for erfc, with the term that makes up for the integrand's pole."""
    step, count = (0.6875, 6) if x.type is float32 else (0.5, 12)
    x = (x > 28.0).where(28.0, x)
    square, square_error = _product(x, x)
    total = x.like(0.0)
    for n in range(count, 0, -1):
        total = total + math.exp(-((n * step) ** 2)) / (square + (n * step) ** 2)
    scaled = (total * x + 0.5 / x) * (2 * step / math.pi)
    pole = (x < math.pi / step).where(2.0 / (1.0 - (x * (2 * math.pi / step)).apply(ops.EXP)), 0.0)
    return (-scaled).apply(ops.FMA, square_error, scaled).apply(ops.FMA, (-square).apply(ops.EXP), pole)


def _erf(x: Expr) -> Expr:
    return _choose(abs(x) < 1.0, lambda: _erf_series(x), lambda: (1.0 - _erfc_of_large(abs(x))).apply(ops.COPYSIGN, x))


def _erfc(x: Expr) -> Expr:
    def large() -> Expr:
        tail = _erfc_of_large(abs(x))
        return (x < 0.0).where(2.0 - tail, tail)

    return _choose(abs(x) < 0.5, lambda: 1.0 - _erf_series(x), large)


_FUNCTIONS: dict[Op, Callable[..., Expr]] = {
    ops.SIN: lambda x: _sine(x, 0),
    ops.COS: lambda x: _sine(x, 1),
    ops.TAN: lambda x: _sine(x, 0) / _sine(x, 1),
    ops.SINH: lambda x: _half_exponential(x).apply(ops.COPYSIGN, x),
    ops.COSH: _half_exponential,
    ops.ATAN2: _atan2,
    ops.LOG2: lambda x: _logarithm(x, LOG_TWO),
    ops.LOG10: lambda x: _logarithm(x, _LOG_TEN),
    ops.POW: _power,
    ops.REM: _remainder,
    ops.CBRT: _cube_root,
    ops.ERF: _erf,
    ops.ERFC: _erfc,
}


@cache
def _one_over_pi(fraction_bits: int) -> int:
    unit = 1 << 1300
    arctangents = [sum((-1) ** k * (unit // (n ** (2 * k + 1) * (2 * k + 1))) for k in range(300)) for n in (5, 239)]
    return int((unit << fraction_bits) // (16 * arctangents[0] - 4 * arctangents[1]))


@cache
def reduce_angle_text() -> str:
    """Payne and Hanek's method, on x / pi modulo 2 in fixed point. Only a window of the bits of 1 / pi matters."""
    table = "".join(f"\\{byte:02x}" for byte in _one_over_pi(971 + 191).to_bytes(288, "little"))
    return Path(__file__).with_name("reduce_angle.ll").read_text().replace("$table", table)
