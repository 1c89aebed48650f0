"""Jacobi's method: plane rotations that make a small matrix diagonal, or its columns orthogonal."""

from typing import Any

from treadle.library.annotations import AnyMatrix, Mat22, Mat33, Vec3
from treadle.library.definitions import helper
from treadle.library.intrinsics import components, where
from treadle.library.linear_algebra import cross, dot, identity, matrix_from_cols, normalize, transpose
from treadle.library.scalar_math import copysign, sqrt
from treadle.types.generics import Float, Scalar

MAX_SWEEPS = 12
"""Convergence is quadratic, so three or four sweeps are usual. This limit only ensures an end."""


@helper
def largest_entry(A: AnyMatrix) -> Scalar:
    """Return a divisor for ``A`` after which squares of its entries neither overflow nor all vanish."""
    largest = A.dtype(0.0)
    for entry in components(A):
        largest = max(largest, abs(entry))
    return where(largest > 0.0, largest, 1.0)


@helper
def rotation(first: Float, second: Float, coupling: Float) -> Any:
    """Return the cosine and sine of the least rotation that removes the coupling of a symmetric 2x2 matrix."""
    half_gap = 0.5 * (second - first)
    divisor = abs(half_gap) + sqrt(half_gap * half_gap + coupling * coupling)
    # The divisor is below the coupling only where the squares have underflowed.
    tangent = where(divisor >= abs(coupling) and coupling != 0.0, coupling / copysign(divisor, half_gap), 0.0)
    cosine = 1.0 / sqrt(1.0 + tangent * tangent)
    return cosine, cosine * tangent


@helper
def turned(a: Any, b: Any, cosine: Float, sine: Float) -> Any:
    return a * cosine - b * sine, a * sine + b * cosine


@helper
def orthogonalized(a: Any, b: Any, v: Any, w: Any) -> Any:
    """Rotate two columns until they are orthogonal, and the columns ``v`` and ``w`` along with them."""
    cosine, sine = rotation(dot(a, a), dot(b, b), dot(a, b))
    return (*turned(a, b, cosine, sine), *turned(v, w, cosine, sine))


@helper
def are_oblique(a: Vec3, b: Vec3) -> bool:
    tolerance = 2.0 * a.dtype(a.dtype.epsilon)
    return dot(a, b) * dot(a, b) > tolerance * tolerance * max(dot(a, a), dot(b, b))


@helper
def longer_first(a: Any, b: Any, v: Any, w: Any) -> Any:
    """Order two columns by a quarter turn, which unlike an exchange keeps the determinant."""
    return where(dot(a, a) < dot(b, b), (b, -a, w, -v), (a, b, v, w))


@helper
def frame(a: Vec3, b: Vec3) -> Any:
    """Return right-handed orthonormal axes: the first along ``a``, and the second in the plane of ``a`` and ``b``."""
    vec = type(a)
    noise = 4.0 * a.dtype(a.dtype.epsilon)
    x = where(dot(a, a) > 0.0, normalize(a), vec(1, 0, 0))
    normal = cross(x, b)
    if dot(normal, normal) <= noise * noise * dot(b, b):
        normal = cross(x, where(abs(x.y) < 0.8, vec(0, 1, 0), vec(0, 0, 1)))
    y = normalize(cross(normal, x))
    return x, y, cross(x, y)


@helper
def singular_factors2(A: Mat22) -> Any:
    scale = largest_entry(A)
    a, b = transpose(A / scale)
    a, b, v, w = longer_first(*orthogonalized(a, b, *identity(2, A.dtype)))
    x = where(dot(a, a) > 0.0, normalize(a), type(a)(1, 0))
    y = type(a)(-x.y, x.x)
    first, second = dot(x, a), dot(y, b)
    sigma = type(a)(first, min(abs(second), first)) * scale
    return matrix_from_cols(x, where(second < 0.0, -y, y)), sigma, matrix_from_cols(v, w)


@helper
def singular_factors3(A: Mat33) -> Any:
    """Rotate the columns of ``A`` itself. To diagonalize ``transpose(A) * A`` would lose half the digits."""
    scale = largest_entry(A)
    a, b, c = transpose(A / scale)
    u, v, w = identity(3, A.dtype)
    for _ in range(MAX_SWEEPS):
        a, b, u, v = orthogonalized(a, b, u, v)
        a, c, u, w = orthogonalized(a, c, u, w)
        b, c, v, w = orthogonalized(b, c, v, w)
        if not (are_oblique(a, b) or are_oblique(a, c)):
            break
    a, b, u, v = longer_first(a, b, u, v)
    b, c, v, w = longer_first(b, c, v, w)
    a, b, u, v = longer_first(a, b, u, v)
    x, y, z = frame(a, b)
    # Rounding must not undo the order of equal values.
    first = dot(x, a)
    second = min(abs(dot(y, b)), first)
    third = copysign(min(abs(dot(z, c)), second), dot(z, c))
    return matrix_from_cols(x, y, z), type(a)(first, second, third) * scale, matrix_from_cols(u, v, w)


@helper
def decoupled(first: Float, second: Float, coupling: Float, p: Float, q: Float, v: Vec3, w: Vec3) -> Any:
    """Rotate away one coupling of a symmetric matrix. ``p`` and ``q`` couple the same two axes to the third."""
    cosine, sine = rotation(first, second, coupling)
    shift = coupling * sine / cosine
    return (first - shift, second + shift, 0.0 * shift, *turned(p, q, cosine, sine), *turned(v, w, cosine, sine))


@helper
def greater_first(a: Float, b: Float, v: Vec3, w: Vec3) -> Any:
    return where(a < b, (b, a, w, -v), (a, b, v, w))


@helper
def eigen_factors3(A: Mat33) -> Any:
    scale = largest_entry(A)
    S = (A / scale + transpose(A) / scale) * 0.5
    xx, yy, zz, xy, xz, yz = S[0, 0], S[1, 1], S[2, 2], S[0, 1], S[0, 2], S[1, 2]
    u, v, w = identity(3, A.dtype)
    for _ in range(MAX_SWEEPS):
        xx, yy, xy, xz, yz, u, v = decoupled(xx, yy, xy, xz, yz, u, v)
        xx, zz, xz, xy, yz, u, w = decoupled(xx, zz, xz, xy, yz, u, w)
        yy, zz, yz, xy, xz, v, w = decoupled(yy, zz, yz, xy, xz, v, w)
        if not abs(xy) + abs(xz) > A.dtype.epsilon:
            break
    xx, yy, u, v = greater_first(xx, yy, u, v)
    yy, zz, v, w = greater_first(yy, zz, v, w)
    xx, yy, u, v = greater_first(xx, yy, u, v)
    return matrix_from_cols(u, v, w), type(u)(xx, yy, zz) * scale
