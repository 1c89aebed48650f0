"""The inverses of the error functions."""

import math
from typing import Any

from treadle.frontend.places import adjoint
from treadle.library.definitions import gradient_of, helper
from treadle.library.intrinsics import static, where
from treadle.library.precision import widened
from treadle.library.scalar_math import copysign, erf, erfc, exp, log, sqrt
from treadle.types.functions import builtin
from treadle.types.generics import Float


@helper
def erf_slope(z: Float) -> Float:
    return static(2.0 / math.sqrt(math.pi)) * exp(-z * z)


@helper
def erf_root(x: Float, rest: Float) -> Float:
    """Solve ``erf(z) = x``, where ``rest`` is ``1 - abs(x)`` with all its digits."""
    # Winitzki's approximation is good to three digits, and each of Halley's steps triples them.
    logarithm = min(log(rest * (2.0 - rest)), 0.0)
    middle = static(2.0 / (math.pi * 0.147)) + 0.5 * logarithm
    z = sqrt(sqrt(middle * middle - logarithm / 0.147) - middle)
    for _ in range(type(x).bits // 16):
        step = where(rest > 0.5, erf(z) - abs(x), rest - erfc(z)) / erf_slope(z)
        z -= where(abs(step) < 1.0, step / (1.0 + z * step), 0.0)
    return copysign(where(rest > 0.0, z, where(rest == 0.0, type(x)(math.inf), math.nan)), x)


@helper
def root_gradient(root_adj: Float, root: Any) -> Float:
    """The slope magnifies the root's error, so that has at least 32 bits."""
    return where(root_adj == 0.0, 0.0, type(root_adj)(widened(root_adj) / erf_slope(root)))


@builtin
def erfinv(x: Float) -> Float:
    """Return the inverse of `erf`: infinite at -1 and 1, and NaN beyond."""
    wide = widened(x)
    return type(x)(erf_root(wide, 1.0 - abs(wide)))


@gradient_of(erfinv)
def _(x: Float, result_adj: Float) -> None:
    adjoint[x] += root_gradient(result_adj, erfinv(widened(x)))


@builtin
def erfcinv(x: Float) -> Float:
    """Return the inverse of `erfc`: infinite at 0 and 2, and NaN beyond."""
    wide = widened(x)
    return type(x)(erf_root(1.0 - wide, where(wide > 1.0, 2.0 - wide, wide)))


@gradient_of(erfcinv)
def _(x: Float, result_adj: Float) -> None:
    adjoint[x] -= root_gradient(result_adj, erfcinv(widened(x)))
