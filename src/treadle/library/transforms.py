"""Rigid transforms, and the 4x4 matrices that act on points in homogeneous coordinates."""

from treadle.library.annotations import Mat44, Pose, Quat, T, Vec3
from treadle.library.intrinsics import matrix_type, transform_type, vector_type
from treadle.library.linear_algebra import length, matrix_from_cols, normalize, transpose
from treadle.library.precision import rounded
from treadle.library.rotations import quat_from_matrix, quat_identity, quat_inverse, quat_rotate, quat_to_matrix
from treadle.types.composites import Transform
from treadle.types.functions import builtin
from treadle.types.generics import Static, ref


@builtin
def transform_identity(dtype: Static = None) -> Transform:
    """Return the transform that moves nothing, in float32 unless ``dtype`` is another float type."""
    rotation = quat_identity(dtype)
    return transform_type(rotation.dtype)(0, 0, 0, rotation)


@builtin
def transform_get_translation(xform: Pose) -> Vec3:
    """Return ``xform.p``."""
    return xform.p


@builtin
def transform_get_rotation(xform: Pose) -> Quat:
    """Return ``xform.q``."""
    return xform.q


@builtin
def transform_set_translation(xform: ref[Pose], p: Vec3) -> None:
    """Do ``xform.p = p``."""
    xform.p = p


@builtin
def transform_set_rotation(xform: ref[Pose], q: Quat) -> None:
    """Do ``xform.q = q``."""
    xform.q = q


@builtin
def transform_point(xform: Pose, point: Vec3) -> Vec3:
    """Rotate a point, and then translate it. A matrix is applied without dividing by the fourth coordinate."""
    return xform.p + quat_rotate(xform.q, point)


@builtin
def transform_point(mat: Mat44, point: Vec3) -> Vec3:
    return mat[:3, :3] * point + mat[:3, 3]


@builtin
def transform_vector(xform: Pose, vec: Vec3) -> Vec3:
    """Rotate a direction, which no translation changes."""
    return quat_rotate(xform.q, vec)


@builtin
def transform_vector(mat: Mat44, vec: Vec3) -> Vec3:
    return mat[:3, :3] * vec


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


@builtin
def transform_compose(position: Vec3, rotation: Quat, scale: Vec3) -> Mat44:
    """Return the matrix that scales along each axis, then rotates, and then translates."""
    mat = matrix_type((4, 4), position.dtype)()
    axes = transpose(rounded(quat_to_matrix(rotation)))
    mat[:3, :3] = matrix_from_cols(*[axis * size for axis, size in zip(axes, scale)])
    mat[:3, 3] = position
    mat[3, 3] = 1.0
    return mat


@builtin
def transform_decompose(m: Mat44) -> tuple[Vec3, Quat, Vec3]:
    """Undo `transform_compose`: return the position, the rotation and the scale, which is taken to be positive."""
    axes = [m[:3, j] for j in range(3)]
    scale = vector_type(3, m.dtype)([length(axis) for axis in axes])
    return m[:3, 3], quat_from_matrix(matrix_from_cols(*[normalize(axis) for axis in axes])), scale


@builtin
def transform_to_matrix(xform: Pose) -> Mat44:
    """Return the matrix that moves points as a transform does."""
    return transform_compose(xform.p, xform.q, type(xform.p)(1))


@builtin
def transform_from_matrix(mat: Mat44) -> Pose:
    """Return the transform of a matrix that only rotates and translates."""
    return transform_type(mat.dtype)(mat[:3, 3], quat_from_matrix(mat))
