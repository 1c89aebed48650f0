"""The generic types by which builtins declare their parameters. One letter stands for one type in a signature."""

from typing import Any, TypeVar

from treadle.types.composites import (
    Composite,
    Matrix,
    Quaternion,
    Transform,
    Vector,
    matrix,
    quaternion,
    transformation,
    vector,
)
from treadle.types.generics import Float, Scalar
from treadle.types.scalars import ScalarValue

Numbers = TypeVar("Numbers", ScalarValue, Composite)
"""A scalar, or any composite of them."""
C = TypeVar("C", bound=Composite)
V = TypeVar("V", bound=Vector)
M = TypeVar("M", bound=Matrix)
Q = TypeVar("Q", bound=Quaternion)
T = TypeVar("T", bound=Transform)
VectorLike = TypeVar("VectorLike", Vector, Quaternion)

AnyVector, AnyMatrix = vector(Any, Scalar), matrix((Any, Any), Scalar)
Scaled = TypeVar("Scaled", AnyVector, AnyMatrix, quaternion(Scalar), transformation(Scalar))  # type: ignore[valid-type, misc]
"""Any composite of the signature's `Scalar`."""
FloatVector = vector(Any, Float)
Vec2, Vec3, Vec6 = (vector(n, Float) for n in (2, 3, 6))
Mat22, Mat33, Mat44, Mat66 = (matrix((n, n), Float) for n in (2, 3, 4, 6))
Quat, Pose = quaternion(Float), transformation(Float)
