"""Rotations as three angles about fixed axes, and their twist about one axis."""

import math

from treadle.library.annotations import Quat, Vec3
from treadle.library.definitions import helper
from treadle.library.intrinsics import quaternion_type, vector_type, where
from treadle.library.linear_algebra import dot, length, normalize
from treadle.library.scalar_math import asin, atan2, cos, sin
from treadle.types.functions import builtin
from treadle.types.generics import Float
from treadle.types.scalars import int32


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
def quat_to_rpy(q: Quat) -> Vec3:
    """Return the roll, pitch and yaw of a unit quaternion. Near a pitch of a right angle, prefer `quat_to_euler`."""
    roll = atan2(2.0 * (q.w * q.x + q.y * q.z), 1.0 - 2.0 * (q.x * q.x + q.y * q.y))
    yaw = atan2(2.0 * (q.w * q.z + q.x * q.y), 1.0 - 2.0 * (q.y * q.y + q.z * q.z))
    return vector_type(3, q.dtype)(roll, asin(2.0 * (q.w * q.y - q.z * q.x)), yaw)


@helper
def turn_about(axis: int32, angles: Vec3) -> Quat:
    turn = quaternion_type(angles.dtype)(0, 0, 0, cos(0.5 * angles[axis]))
    turn[axis] = sin(0.5 * angles[axis])
    return turn


@builtin
def quat_from_euler(e: Vec3, i: int32, j: int32, k: int32) -> Quat:
    """Return the rotation about the fixed axis ``i`` by ``e[i]``, then about ``j`` by ``e[j]``, then likewise ``k``."""
    return turn_about(k, e) * turn_about(j, e) * turn_about(i, e)


@builtin
def quat_to_euler(q: Quat, i: int32, j: int32, k: int32) -> Vec3:
    """Return the angles about the fixed axes ``i``, ``j`` and ``k``, each at the index of its axis.

    If ``k`` is ``i``, the last angle is at the index that remains. In gimbal lock the first angle is 0.
    """
    # The method is that of Bernardes and Viollet (2022).
    third = 3 - i - j
    is_proper = i == k
    parity = q.dtype((i - j) * (j - third) * (third - i) / 2)
    a, b, c, d = q.w, q[i], q[j], q[third] * parity
    if not is_proper:
        a, b, c, d = a - c, b + d, c + a, d - b
    pair = vector_type(2, q.dtype)
    outer, inner = length(pair(c, d)), length(pair(a, b))
    half_sum, half_difference = atan2(b, a), atan2(d, c)
    noise = 4.0 * q.dtype(q.dtype.epsilon) * (outer + inner)
    if outer <= noise:
        half_difference = half_sum
    elif inner <= noise:
        half_sum = half_difference
    angles = vector_type(3, q.dtype)()
    angles[i] = half_sum - half_difference
    angles[j] = 2.0 * atan2(outer, inner) - where(is_proper, 0.0, 0.5 * q.dtype(math.pi))
    angles[third] = (half_sum + half_difference) * where(is_proper, 1.0, parity)
    return angles


@builtin
def quat_twist(axis: Vec3, q: Quat) -> Quat:
    """Return the part of a rotation that turns about a unit ``axis``. What remains turns about a perpendicular one."""
    return normalize(type(q)(axis * dot(axis, q[:3]), q.w))


@builtin
def quat_twist_angle(axis: Vec3, q: Quat) -> Float:
    """Return the size of the angle of `quat_twist`, from 0 to two pi."""
    return 2.0 * atan2(abs(dot(axis, q[:3])), q.w)


@builtin
def quat_twist_angle_signed(axis: Vec3, q: Quat) -> Float:
    """Return the angle of `quat_twist`, which is positive for a right-handed turn about ``axis``."""
    return 2.0 * atan2(dot(axis, q[:3]), q.w)
