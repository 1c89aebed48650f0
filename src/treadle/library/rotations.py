"""Quaternions, and rotations by them."""

import math
from typing import Any

from treadle.library.annotations import Mat33, Mat44, Q, Quat, Vec3
from treadle.library.definitions import helper
from treadle.library.intrinsics import quaternion_type, refuse, static, vector_type, where
from treadle.library.linear_algebra import cross, dot, identity, length, matrix_from_cols, trace
from treadle.library.scalar_math import atan2, cos, sign, sin, sqrt
from treadle.types.composites import Quaternion
from treadle.types.functions import builtin
from treadle.types.generics import Float, Static, as_type, ref
from treadle.types.scalars import FLOATS, float32

# The Taylor series of sin(x) / x, cos(x) and atan(x) / x, in the square of x
SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(9))
COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in range(9))
ARCTANGENT = tuple((-1) ** k / (2 * k + 1) for k in range(11))


@helper
def series(x: Float, coefficients: Any) -> Float:
    """Sum a power series. Floats of up to 32 bits need only its first terms."""
    total = type(x)(0)
    for coefficient in reversed(coefficients[: len(coefficients) if type(x).bits == 64 else 6]):
        total = total * x + coefficient
    return total


@builtin
def quat_identity(dtype: Static = None) -> Quaternion:
    """Return the quaternion that leaves every vector as it is, in float32 unless ``dtype`` is another float type."""
    if dtype is None:
        return quat_identity(float32)
    if static(as_type(dtype) not in FLOATS):
        refuse("`dtype` must be a float type, not {}", dtype)
    return quaternion_type(dtype)(0, 0, 0, 1)


@builtin
def mul(a: Q, b: Q) -> Q:
    u, v = a[:3], b[:3]
    return type(a)(cross(u, v) + v * a.w + u * b.w, a.w * b.w - dot(u, v))


@builtin
def normalize(a: Q) -> Q:
    squared = dot(a, a)
    return quat_identity(a.dtype) if squared == 0.0 else a * (1.0 / sqrt(squared))


@builtin
def quat_inverse(quat: Q) -> Q:
    """Return the conjugate, which is the inverse of a unit quaternion."""
    return type(quat)(-quat[:3], quat.w)


@builtin
def quat_rotate(quat: Quat, vec: Vec3) -> Vec3:
    """Rotate a vector by a unit quaternion."""
    axis = quat[:3]
    return vec * (2.0 * quat.w * quat.w - 1.0) + cross(axis, vec) * (2.0 * quat.w) + axis * (2.0 * dot(axis, vec))


@builtin
def quat_rotate_inv(quat: Quat, vec: Vec3) -> Vec3:
    """Rotate a vector by the inverse of a unit quaternion."""
    return quat_rotate(quat_inverse(quat), vec)


@builtin
def quat_from_axis_angle(axis: Vec3, angle: Float) -> Quat:
    """Return the rotation by ``angle`` radians about a unit ``axis``."""
    return quaternion_type(axis.dtype)(axis * sin(0.5 * angle), cos(0.5 * angle))


@builtin
def quat_to_matrix(quat: Quat) -> Mat33:
    """Return the matrix that rotates as a unit quaternion does."""
    axis = vector_type(3, quat.dtype)
    return matrix_from_cols(*[quat_rotate(quat, unit) for unit in (axis(1, 0, 0), axis(0, 1, 0), axis(0, 0, 1))])


@builtin
def quat_from_matrix(mat: Mat33) -> Quat:
    """Return the unit quaternion of a rotation matrix, or of the upper left block of a 4x4 matrix."""
    # Each row of this table is the quaternion times four times one of its components. The longest is the most exact.
    quat = quaternion_type(mat.dtype)
    xy, xz, yz = mat[0, 1] + mat[1, 0], mat[0, 2] + mat[2, 0], mat[1, 2] + mat[2, 1]
    xw, yw, zw = mat[2, 1] - mat[1, 2], mat[0, 2] - mat[2, 0], mat[1, 0] - mat[0, 1]
    rest = 1.0 - trace(mat)
    if trace(mat) >= 0.0:
        row = quat(xw, yw, zw, 1.0 + trace(mat))
    elif mat[2, 2] > max(mat[0, 0], mat[1, 1]):
        row = quat(xz, yz, rest + 2.0 * mat[2, 2], zw)
    elif mat[1, 1] > mat[0, 0]:
        row = quat(xy, rest + 2.0 * mat[1, 1], yz, yw)
    else:
        row = quat(rest + 2.0 * mat[0, 0], xy, xz, xw)
    return normalize(row)


@builtin
def quat_from_matrix(mat: Mat44) -> Quat:
    return quat_from_matrix(mat[:3, :3])


@builtin
def quat_to_axis_angle(quat: Quat) -> tuple[Vec3, Float]:
    """Return a unit axis and an angle from 0 to pi, or store them in those arguments.

    No rotation at all has the axis zero. Neither result has a derivative there, and both gradients are zero.
    """
    return normalize(quat[:3]) * sign(quat.w), 2.0 * atan2(length(quat[:3]), abs(quat.w))


@builtin
def quat_to_axis_angle(quat: Quat, axis: ref[Vec3], angle: ref[Float]) -> None:
    axis, angle = quat_to_axis_angle(quat)


@builtin
def quat_from_rotation_vector(vec: Vec3) -> Quat:
    """Return the rotation about ``vec`` by its length, in radians. It is smooth at zero."""
    quat = quaternion_type(vec.dtype)
    squared = 0.25 * dot(vec, vec)
    # The derivatives of the quotient lose their digits long before it does, so the series goes far.
    if squared < 0.25:
        return quat(vec * (0.5 * series(squared, SINE)), series(squared, COSINE))
    half_angle = sqrt(squared)
    return quat(vec * (0.5 * sin(half_angle) / half_angle), cos(half_angle))


@builtin
def quat_to_rotation_vector(quat: Quat) -> Vec3:
    """Return the axis of a rotation times its angle, from 0 to pi. It is smooth at no rotation."""
    imaginary, real = quat[:3] * sign(quat.w), abs(quat.w)
    squared = dot(imaginary, imaginary)
    if squared < 0.015625 * real * real:
        return imaginary * (2.0 * series(squared / (real * real), ARCTANGENT) / real)
    if squared == 0.0:
        return type(imaginary)()
    return imaginary * (2.0 * atan2(sqrt(squared), real) / sqrt(squared))


@builtin
def quat_slerp(a: Quat, b: Quat, t: Float) -> Quat:
    """Turn from the unit quaternion ``a`` at ``t = 0`` to ``b`` at ``t = 1``, at constant speed and the shorter way."""
    whole = quat_inverse(a) * b
    imaginary, real = whole[:3] * sign(whole.w), abs(whole.w)
    squared = dot(imaginary, imaginary)
    if squared > a.dtype.epsilon * real * real:
        angle = t * atan2(sqrt(squared), real)
        return a * type(a)(imaginary * (sin(angle) / sqrt(squared)), cos(angle))
    # So small a turn has no reliable axis, but its series has the right gradient.
    part = imaginary * where(real > 0.0, t / real, 0.0)
    return a * type(a)(part, 1.0 - 0.5 * dot(part, part))


@builtin
def quat_between_vectors(a: Vec3, b: Vec3) -> Quat:
    """Return the least rotation that turns the direction of ``a`` into that of ``b``.

    For opposite directions this is a half turn about some perpendicular axis.
    """
    start, end = normalize(a), normalize(b)
    halfway = start + end
    if dot(halfway, halfway) < 64.0 * a.dtype(a.dtype.epsilon) * a.dtype.epsilon:
        across = where(abs(start.x) < 0.8, *identity(3, a.dtype)[:2])
        return normalize(quaternion_type(a.dtype)(cross(start, across), 0))
    # Unlike 1 + dot(start, end), this real part keeps its digits when the directions are nearly opposite.
    return normalize(quaternion_type(a.dtype)(cross(start, halfway), 0.5 * dot(halfway, halfway)))
