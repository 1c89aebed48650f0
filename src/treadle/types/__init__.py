"""The types of the kernel language, their layout in memory, and their values in Python.

Every type describes itself by three attributes: `_size_`, `_align_`, and `_leaves_`, which lists the offset and the
type of each scalar in it. The compiler sees a value of any type as that list of scalars.
"""

from treadle.types.arrays import ArrayType, IndexedArrayType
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
from treadle.types.generics import Float, Int, Scalar, as_type, type_name, type_size_in_bytes, types_equal
from treadle.types.structs import Struct

__all__ = [
    "ArrayType",
    "Composite",
    "Float",
    "IndexedArrayType",
    "Int",
    "Matrix",
    "Quaternion",
    "Scalar",
    "Struct",
    "Transform",
    "Vector",
    "as_type",
    "matrix",
    "quaternion",
    "transformation",
    "type_name",
    "type_size_in_bytes",
    "types_equal",
    "vector",
]
