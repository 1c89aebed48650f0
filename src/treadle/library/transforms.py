"""Rigid transforms."""

from treadle.library.annotations import Pose, Quat, T, Vec3
from treadle.library.intrinsics import transform_type
from treadle.library.rotations import quat_inverse, quat_rotate
from treadle.types.composites import Transform
from treadle.types.functions import builtin
from treadle.types.generics import Static
from treadle.types.scalars import float32


@builtin
def transform_identity(dtype: Static = float32) -> Transform:
    """Return the transform that moves nothing."""
    return transform_type(dtype)()


@builtin
def transform_get_translation(xform: Pose) -> Vec3:
    """Return ``xform.p``."""
    return xform.p


@builtin
def transform_get_rotation(xform: Pose) -> Quat:
    """Return ``xform.q``."""
    return xform.q


@builtin
def transform_point(xform: Pose, point: Vec3) -> Vec3:
    """Rotate a point, and then translate it."""
    return xform.p + quat_rotate(xform.q, point)


@builtin
def transform_vector(xform: Pose, vec: Vec3) -> Vec3:
    """Rotate a direction, which no translation changes."""
    return quat_rotate(xform.q, vec)


@builtin
def transform_multiply(a: T, b: T) -> T:
    """Return the transform that applies ``b`` and then ``a``."""
    return type(a)(transform_point(a, b.p), a.q * b.q)


@builtin
def mul(a: T, b: T) -> T:
    return transform_multiply(a, b)


@builtin
def transform_inverse(xform: T) -> T:
    """Return the transform that undoes ``xform``."""
    back = quat_inverse(xform.q)
    return type(xform)(-quat_rotate(back, xform.p), back)
