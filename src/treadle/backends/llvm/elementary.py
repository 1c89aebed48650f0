"""Replace elementary functions by arithmetic, which vectorises where a call to the C library would not.

Each function reduces its argument to a short interval and sums a Taylor series there. Rare arguments, and a few
whole functions, go to the C library. The manual states the errors, and the tests measure them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import TypeVar

from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import Inst, Op, Program, Value
from treadle.ir.expr import Expr
from treadle.ir.rewriter import Rewriter
from treadle.types.scalars import HALVES, SIGNED, ScalarType, float32, float64

_Choice = TypeVar("_Choice")

_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472296")
LOG_TWO = Fraction("0.693147180559945309417232121458176568075500134360255254120680009")
_LOG_TWO_HEAD = Fraction(22713, 32768)
"""So few bits that its product with an exponent is exact."""


def expand_elementary(program: Program, has_fma: bool) -> Program:
    """Return a copy of the program."""
    return _Expander(has_fma).run(program)


class _Expander(Rewriter):
    def __init__(self, has_fma: bool) -> None:
        super().__init__()
        self.has_fma = has_fma

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        op = inst.op
        if op is ops.CAST and inst.target_type in HALVES:
            operands = [_before_widening(operands[0], inst.target_type)]
        if op not in _EXPANSIONS or operands[0].type.kind != "f" or all(x.constant is not None for x in operands):
            return super().rewrite(inst, operands)
        dtype = operands[0].type
        arguments = [Expr(self.builder, x).cast(float64 if dtype is float64 else float32) for x in operands]
        # Reducing an angle is exact only with a fused multiply-add.
        expansion = _EXPANSIONS[op] if self.has_fma or op not in (ops.SIN, ops.COS, ops.TAN) else None
        return ((expansion(*arguments) if expansion else _library(op, *arguments)).cast(dtype).value,)


def _before_widening(value: Value, half: ScalarType) -> Value:
    """What gives the same `half` more quickly. Before autodiff, this would narrow derivatives too."""
    source = value.made_by(ops.CAST) or value.made_by(ops.ROUNDING[half])
    is_exact = source and (source.op is not ops.CAST or source.operands[0].type is half)
    return source.operands[0] if source and is_exact else value


def _library(op: Op, x: Expr, *others: Expr) -> Expr:
    return x.apply(ops.LIBM, *others, attr=op)


def _unless(rare: Expr, result: Expr, op: Op, *arguments: Expr) -> Expr:
    return rare.rarely(lambda: _library(op, *arguments), result)


def _by_precision(x: Expr, single: _Choice, double: _Choice) -> _Choice:
    return single if x.type is float32 else double


def polynomial(x: Expr, coefficients: Iterable[float]) -> Expr:
    highest, *rest = reversed(list(coefficients))
    total = x.like(highest)
    for coefficient in rest:
        total = total.apply(ops.FMA, x, coefficient)
    return total


def _at_most(x: Expr, limit: float) -> Expr:
    return (x > limit).where(limit, x)  # Unlike `min`, this keeps a NaN.


def _power_of_two(exponent: Expr, like: Expr) -> Expr:
    fraction_bits, bias = _by_precision(like, (23, 127), (52, 1023))
    return exponent.cast(SIGNED[like.type.bits]).apply(ops.ADD, bias).apply(ops.SHL, fraction_bits).bitcast(like.type)


def _split_exponential(x: Expr) -> tuple[Expr, Expr]:
    """`n` and `m` such that exp(x) = 2**n * (1 + m)."""
    n = (x * float(1 / LOG_TWO)).apply(ops.RINT)
    r = n.apply(ops.FMA, float(_LOG_TWO_HEAD - LOG_TWO), n.apply(ops.FMA, -float(_LOG_TWO_HEAD), x))
    series = polynomial(r, (1 / math.factorial(k) for k in range(2, _by_precision(x, 8, 14))))
    return n, (r * r).apply(ops.FMA, series, r)


def _exp(x: Expr) -> Expr:
    limit = _by_precision(x, 110.0, 760.0)
    n, m = _split_exponential(_at_most((x < -limit).where(-limit, x), limit))
    return (m + 1.0).apply(ops.SCALE, n)


def _exp_minus_one(x: Expr) -> Expr:
    n, m = _split_exponential(x)
    scale = _power_of_two(n.cast(SIGNED[32]), x)
    return m.apply(ops.FMA, scale, scale - 1.0)


def _tanh(x: Expr) -> Expr:
    t = _exp_minus_one(_at_most(abs(x), 20.0) * 2.0)
    return (t / (t + 2.0)).apply(ops.COPYSIGN, x)


def _sinh(x: Expr) -> Expr:
    t = _exp_minus_one(_at_most(abs(x), 80.0))
    return _unless(abs(x) > 80.0, ((t + t / (t + 1.0)) * 0.5).apply(ops.COPYSIGN, x), ops.SINH, x)


def _cosh(x: Expr) -> Expr:
    t = _exp(abs(x))
    return _unless(abs(x) > 80.0, (t + 1.0 / t) * 0.5, ops.COSH, x)


def _log(x: Expr) -> Expr:
    integer, fraction_bits = SIGNED[x.type.bits], _by_precision(x, 23, 52)
    subnormal = x < _by_precision(x, 2.0**-126, 2.0**-1022)
    bits = subnormal.where(x * 2.0**60, x).bitcast(integer)
    exponent = (bits - x.like(math.sqrt(0.5)).bitcast(integer)) >> fraction_bits
    f = (bits - (exponent << fraction_bits)).bitcast(x.type) - 1.0
    n = exponent.cast(SIGNED[32]).cast(x.type) - subnormal.where(x.like(60.0), 0.0)
    # log(1 + f) = 2 atanh(s), arranged so that the exact `f` carries most of the result.
    s, half_square = f / (f + 2.0), f * f * 0.5
    tail = s * s * polynomial(s * s, (2 / (2 * k + 3) for k in range(_by_precision(x, 4, 10))))
    small = s.apply(ops.FMA, half_square + tail, n * float(LOG_TWO - _LOG_TWO_HEAD)) - half_square
    result = n.apply(ops.FMA, float(_LOG_TWO_HEAD), small + f)
    special = x.apply(ops.EQ, 0.0).where(-math.inf, (x < 0.0).where(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).where(result, special)


def _logarithm(op: Op, base: float) -> Callable[[Expr], Expr]:
    return lambda x: _library(op, x) if x.type is float64 else _log(x.cast(float64)) * (1 / math.log(base))


def _pow(x: Expr, y: Expr) -> Expr:
    exponent = y.value.constant
    if exponent in (0, 1, 2, 3, 4, -1, -2):
        product = math.prod([x] * int(abs(exponent)), start=x.like(1.0))
        return product if exponent >= 0 else 1.0 / product
    if x.type is float64:
        return _library(ops.POW, x, y)
    result = _exp(y.cast(float64) * _log(x.cast(float64))).cast(float32)
    return _unless(~((x >= 0.0) & (abs(y) < math.inf) & (abs(result) < math.inf)), result, ops.POW, x, y)


def _circular(op: Op) -> Callable[[Expr], Expr]:
    def expand(x: Expr) -> Expr:
        turns = (x * float(1 / _HALF_PI)).apply(ops.RINT)
        r, rest = x, _HALF_PI
        for _ in range(3):
            part = x.type.convert(float(rest))
            r, rest = turns.apply(ops.FMA, -part, r), rest - Fraction(part)
        square, terms = r * r, _by_precision(x, 4, 8)
        series = polynomial(square, ((-1) ** k / math.factorial(2 * k + 1) for k in range(1, terms + 1)))
        sine = (r * square).apply(ops.FMA, series, r)
        cosine = polynomial(square, ((-1) ** k / math.factorial(2 * k) for k in range(terms + 2)))
        quadrant = turns.cast(SIGNED[32]) + int(op is ops.COS)
        odd = (quadrant & 1).apply(ops.NE, 0)
        result = odd.where(cosine, sine)
        if op is ops.TAN:
            result = result / odd.where(-sine, cosine)
        else:
            result = (quadrant & 2).apply(ops.NE, 0).where(-result, result)
        return _unless(abs(x) > _by_precision(x, 1e5, 1e9), result, op, x)

    return expand


def _angle(rise: Expr, run: Expr) -> Expr:
    """The angle of a point with no negative coordinate, other than the origin."""
    steep, middle = rise > run * (math.sqrt(2) + 1), rise > run * (math.sqrt(2) - 1)
    t = steep.where(-run, middle.where(rise - run, rise)) / steep.where(rise, middle.where(rise + run, run))
    series = polynomial(t * t, ((-1) ** k / (2 * k + 1) for k in range(1, _by_precision(t, 9, 21))))
    eighths = steep.where(2.0, middle.where(t.like(1.0), 0.0))
    head = t.type.convert(math.pi / 4)
    rest = eighths.apply(ops.FMA, float(_HALF_PI / 2 - Fraction(head)), (t * t * t).apply(ops.FMA, series, t))
    return eighths.apply(ops.FMA, head, rest)


def _angle_of_any_run(rise: Expr, run: Expr) -> Expr:
    angle = _angle(rise, abs(run))
    return (run < 0.0).where(math.pi - angle, angle)


def _atan2(y: Expr, x: Expr) -> Expr:
    size = abs(x) + abs(y)
    ordinary = (size > 1e-30) & (size < 1e30)
    return _unless(~ordinary, _angle_of_any_run(abs(y), x).apply(ops.COPYSIGN, y), ops.ATAN2, y, x)


def _other_side(x: Expr) -> Expr:
    return ((1.0 - x) * (1.0 + x)).apply(ops.SQRT)


_EXPANSIONS: dict[Op, Callable[..., Expr] | None] = {
    ops.EXP: _exp,
    ops.LOG: _log,
    ops.LOG2: _logarithm(ops.LOG2, 2),
    ops.LOG10: _logarithm(ops.LOG10, 10),
    ops.POW: _pow,
    ops.SIN: _circular(ops.SIN),
    ops.COS: _circular(ops.COS),
    ops.TAN: _circular(ops.TAN),
    ops.ASIN: lambda x: _angle(abs(x), _other_side(x)).apply(ops.COPYSIGN, x),
    ops.ACOS: lambda x: _angle_of_any_run(_other_side(x), x),
    ops.ATAN: lambda x: _angle(abs(x), x.like(1.0)).apply(ops.COPYSIGN, x),
    ops.ATAN2: _atan2,
    ops.SINH: _sinh,
    ops.COSH: _cosh,
    ops.TANH: _tanh,
    **dict.fromkeys([ops.REM, ops.CBRT, ops.ERF, ops.ERFC]),
}
