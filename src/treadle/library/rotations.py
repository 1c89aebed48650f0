"""Quaternions, and rotations by them."""

from treadle.library.annotations import Mat33, Q, Quat, Vec3
from treadle.library.intrinsics import quaternion_type, vector_type
from treadle.library.linear_algebra import cross, dot, matrix_from_cols
from treadle.library.scalar_math import cos, sin, sqrt
from treadle.types.composites import Quaternion
from treadle.types.functions import builtin
from treadle.types.generics import Float, Static
from treadle.types.scalars import float32


@builtin
def quat_identity(dtype: Static = float32) -> Quaternion:
    """Return the quaternion that leaves every vector as it is."""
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
def quat_rpy(roll: Float, pitch: Float, yaw: Float) -> Quat:
    """Return the rotation about x by ``roll``, then about y by ``pitch``, then about z by ``yaw``."""
    cr, cp, cy = [cos(0.5 * angle) for angle in (roll, pitch, yaw)]
    sr, sp, sy = [sin(0.5 * angle) for angle in (roll, pitch, yaw)]
    return quaternion_type(type(roll))(
        cy * sr * cp - sy * cr * sp,
        cy * cr * sp + sy * sr * cp,
        sy * cr * cp - cy * sr * sp,
        cy * cr * cp + sy * sr * sp,
    )


@builtin
def quat_to_matrix(quat: Quat) -> Mat33:
    """Return the matrix that rotates as a unit quaternion does."""
    axis = vector_type(3, quat.dtype)
    return matrix_from_cols(*[quat_rotate(quat, unit) for unit in (axis(1, 0, 0), axis(0, 1, 0), axis(0, 0, 1))])
