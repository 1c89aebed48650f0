"""Spatial algebra. A twist is an angular and then a linear velocity; a wrench is a torque and then a force."""

from treadle.library.annotations import Mat33, Mat66, Pose, Vec3, Vec6
from treadle.library.intrinsics import matrix_type
from treadle.library.linear_algebra import cross, dot
from treadle.library.rotations import quat_rotate
from treadle.types.functions import builtin
from treadle.types.generics import Float


@builtin
def spatial_top(svec: Vec6) -> Vec3:
    """Return the first three components: the angular part."""
    return svec[:3]


@builtin
def spatial_bottom(svec: Vec6) -> Vec3:
    """Return the last three components: the linear part."""
    return svec[3:]


@builtin
def spatial_dot(a: Vec6, b: Vec6) -> Float:
    """Return the inner product, which for a twist and a wrench is their power."""
    return dot(a, b)


@builtin
def spatial_cross(a: Vec6, b: Vec6) -> Vec6:
    """Return the rate at which the twist ``b`` changes when it is carried along by the twist ``a``."""
    return type(a)(cross(a[:3], b[:3]), cross(a[3:], b[:3]) + cross(a[:3], b[3:]))


@builtin
def spatial_cross_dual(a: Vec6, b: Vec6) -> Vec6:
    """Return the rate at which the wrench ``b`` changes when it is carried along by the twist ``a``."""
    return type(a)(cross(a[:3], b[:3]) + cross(a[3:], b[3:]), cross(a[:3], b[3:]))


@builtin
def spatial_adjoint(r: Mat33, s: Mat33) -> Mat66:
    """Return the block matrix ``[[r, 0], [s, r]]``."""
    blocks = matrix_type((6, 6), r.dtype)()
    blocks[:3, :3], blocks[3:, :3], blocks[3:, 3:] = r, s, r
    return blocks


@builtin
def transform_twist(t: Pose, x: Vec6) -> Vec6:
    """Express a twist in the frame to which ``t`` maps."""
    angular = quat_rotate(t.q, x[:3])
    return type(x)(angular, quat_rotate(t.q, x[3:]) + cross(t.p, angular))


@builtin
def transform_wrench(t: Pose, x: Vec6) -> Vec6:
    """Express a wrench in the frame to which ``t`` maps."""
    force = quat_rotate(t.q, x[3:])
    return type(x)(quat_rotate(t.q, x[:3]) + cross(t.p, force), force)


@builtin
def velocity_at_point(qd: Vec6, r: Vec3) -> Vec3:
    """Return the velocity of the point at ``r`` of a body that moves with the twist ``qd``."""
    return qd[3:] + cross(qd[:3], r)
