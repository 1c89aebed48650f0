"""Functions of scalars, and those that apply one to each component."""

import math

from treadle.ir import ops
from treadle.library.annotations import Numbers, Scaled, V
from treadle.library.intrinsics import components, primitive, static
from treadle.types.functions import builtin
from treadle.types.generics import Float, Scalar


@builtin
def sqrt(x: Float) -> Float:
    """Return the square root of ``x``. Its derivative at 0 is infinite."""
    return primitive(ops.SQRT, x)


@builtin
def cbrt(x: Float) -> Float:
    """Return the cube root of ``x``."""
    return primitive(ops.CBRT, x)


@builtin
def exp(x: Float) -> Float:
    """Return e to the power ``x``."""
    return primitive(ops.EXP, x)


@builtin
def log(x: Float) -> Float:
    """Return the natural logarithm of ``x``."""
    return primitive(ops.LOG, x)


@builtin
def log2(x: Float) -> Float:
    """Return the logarithm of ``x`` to base 2."""
    return primitive(ops.LOG2, x)


@builtin
def log10(x: Float) -> Float:
    """Return the logarithm of ``x`` to base 10."""
    return primitive(ops.LOG10, x)


@builtin
def sin(x: Float) -> Float:
    """Return the sine of ``x``, in radians."""
    return primitive(ops.SIN, x)


@builtin
def cos(x: Float) -> Float:
    """Return the cosine of ``x``, in radians."""
    return primitive(ops.COS, x)


@builtin
def tan(x: Float) -> Float:
    """Return the tangent of ``x``, in radians."""
    return primitive(ops.TAN, x)


@builtin
def atan(x: Float) -> Float:
    """Return the arctangent of ``x``."""
    return primitive(ops.ATAN, x)


@builtin
def sinh(x: Float) -> Float:
    """Return the hyperbolic sine of ``x``."""
    return primitive(ops.SINH, x)


@builtin
def cosh(x: Float) -> Float:
    """Return the hyperbolic cosine of ``x``."""
    return primitive(ops.COSH, x)


@builtin
def tanh(x: Float) -> Float:
    """Return the hyperbolic tangent of ``x``."""
    return primitive(ops.TANH, x)


@builtin
def erf(x: Float) -> Float:
    """Return the error function of ``x``."""
    return primitive(ops.ERF, x)


@builtin
def erfc(x: Float) -> Float:
    """Return ``1 - erf(x)``, without its loss of digits."""
    return primitive(ops.ERFC, x)


@builtin
def floor(x: Float) -> Float:
    """Return the greatest whole number that is not above ``x``."""
    return primitive(ops.FLOOR, x)


@builtin
def ceil(x: Float) -> Float:
    """Return the least whole number that is not below ``x``."""
    return primitive(ops.CEIL, x)


@builtin
def trunc(x: Float) -> Float:
    """Return ``x`` without its fraction."""
    return primitive(ops.TRUNC, x)


@builtin
def rint(x: Float) -> Float:
    """Return the whole number nearest to ``x``; halves go to the even one."""
    return primitive(ops.RINT, x)


@builtin
def asin(x: Float) -> Float:
    """Return the arcsine of ``x``, which is first clamped to [-1, 1]."""
    return primitive(ops.ASIN, clamp(x, -1.0, 1.0))


@builtin
def acos(x: Float) -> Float:
    """Return the arccosine of ``x``, which is first clamped to [-1, 1]."""
    return primitive(ops.ACOS, clamp(x, -1.0, 1.0))


@builtin
def atan2(y: Float, x: Float) -> Float:
    """Return the angle of the point ``(x, y)``, between -pi and pi."""
    return primitive(ops.ATAN2, y, x)


@builtin
def pow(x: Float, y: Float) -> Float:
    """Return ``x ** y``."""
    return primitive(ops.POW, x, y)


@builtin
def copysign(x: Float, y: Float) -> Float:
    """Return the magnitude of ``x`` with the sign of ``y``."""
    return primitive(ops.COPYSIGN, x, y)


@builtin
def round(x: Float) -> Float:
    """Return the whole number nearest to ``x``; halves go away from zero."""
    whole = trunc(x)
    return whole + copysign(type(x)(abs(x - whole) >= 0.5), x)


@builtin
def frac(x: Float) -> Float:
    """Return the fraction of ``x``, which has its sign."""
    return x - trunc(x)


@builtin
def degrees(x: Float) -> Float:
    """Convert radians to degrees."""
    return x * static(180.0 / math.pi)


@builtin
def radians(x: Float) -> Float:
    """Convert degrees to radians."""
    return x * static(math.pi / 180.0)


@builtin
def abs(x: Numbers) -> Numbers:
    """Return the magnitude of ``x``, or of each component. Its derivative at 0 is 1."""
    return primitive(ops.ABS, x)


@builtin
def sign(x: Numbers) -> Numbers:
    """Return -1 where ``x`` is negative, and 1 elsewhere."""
    return primitive(ops.SELECT, primitive(ops.LT, x, 0), type(x)(-1), 1)


@builtin
def step(x: Scalar) -> Scalar:
    """Return 1 if ``x`` is negative, and 0 otherwise."""
    return type(x)(x < 0)


@builtin
def nonzero(x: Scalar) -> Scalar:
    """Return 0 if ``x`` is zero, and 1 otherwise."""
    return type(x)(x != 0)


@builtin
def min(a: Numbers, b: Numbers) -> Numbers:
    """Return the lesser of two values, by component, or the least component of one. A tie goes to ``b``."""
    return primitive(ops.MIN, a, b)


@builtin
def min(a: V) -> Scalar:
    least = a[0]
    for x in components(a)[1:]:
        least = min(x, least)
    return least


@builtin
def max(a: Numbers, b: Numbers) -> Numbers:
    """Return the greater of two values, by component, or the greatest component of one. A tie goes to ``b``."""
    return primitive(ops.MAX, a, b)


@builtin
def max(a: V) -> Scalar:
    greatest = a[0]
    for x in components(a)[1:]:
        greatest = max(x, greatest)
    return greatest


@builtin
def clamp(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    """Limit ``x`` to the range from ``low`` to ``high``. On a bound, the gradient goes to ``x``."""
    return min(high, max(low, x))


@builtin
def lerp(a: Scalar, b: Scalar, t: Scalar) -> Scalar:
    """Return ``a`` at ``t = 0``, ``b`` at ``t = 1``, and the line through them elsewhere."""
    return a * (1 - t) + b * t


@builtin
def lerp(a: Scaled, b: Scaled, t: Scalar) -> Scaled:
    return a * (1 - t) + b * t


@builtin
def smoothstep(a: Float, b: Float, x: Float) -> Float:
    """Rise smoothly from 0 at ``x = a`` to 1 at ``x = b``."""
    t = clamp((x - a) / (b - a), 0.0, 1.0)
    return t * t * (3.0 - 2.0 * t)


@builtin
def isnan(a: Numbers) -> bool:
    """Whether ``a``, or any component of it, is NaN."""
    return a != a


@builtin
def isinf(a: Numbers) -> bool:
    """Whether ``a``, or any component of it, is infinite."""
    return sum([int(abs(x) == math.inf) for x in components(a)]) > 0


@builtin
def isfinite(a: Numbers) -> bool:
    """Whether ``a`` is neither NaN nor infinite, in any component."""
    return not (isnan(a) or isinf(a))
