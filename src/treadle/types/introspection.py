"""Questions that programs ask about types (`type_is_vector`) and about values (`is_vector`)."""

import inspect
from typing import Any

from treadle.types import scalars
from treadle.types.arrays import ArrayType, IndexedArrayType
from treadle.types.composites import Composite, Matrix, Quaternion, Transform, Vector
from treadle.types.generics import as_type, type_name
from treadle.types.structs import Struct


def _derives(t: Any, base: type) -> bool:
    return isinstance(t, type) and issubclass(t, base)


def _kind(t: Any) -> str:
    return as_type(t).kind if scalars.is_scalar(as_type(t)) else ""


def type_is_int(t: Any) -> bool:
    """Whether `t` is an integer type, signed or not."""
    return _kind(t) in ("i", "u")


def type_is_float(t: Any) -> bool:
    """Whether `t` is a float type."""
    return _kind(t) == "f"


def type_is_scalar(t: Any) -> bool:
    """Whether `t` is an integer or a float type. `bool` is neither."""
    return type_is_int(t) or type_is_float(t)


def type_is_vector(t: Any) -> bool:
    """Whether `t` is a vector type."""
    return _derives(t, Vector)


def type_is_matrix(t: Any) -> bool:
    """Whether `t` is a matrix type."""
    return _derives(t, Matrix)


def type_is_quaternion(t: Any) -> bool:
    """Whether `t` is a quaternion type."""
    return _derives(t, Quaternion)


def type_is_transformation(t: Any) -> bool:
    """Whether `t` is a transform type."""
    return _derives(t, Transform)


def type_is_composite(t: Any) -> bool:
    """Whether `t` is a vector, matrix, quaternion or transform type."""
    return _derives(t, Composite)


def type_is_value(t: Any) -> bool:
    """Whether `t` is `bool`, a scalar type or a composite one."""
    return bool(_kind(t)) or type_is_composite(t)


def type_is_struct(t: Any) -> bool:
    """Whether `t` was made by `struct`."""
    return _derives(t, Struct)


def type_is_array(t: Any) -> bool:
    """Whether `t` is a class of arrays, such as `array` itself. For `array[float]`, see `is_array`."""
    return isinstance(t, type) and any("_kernel_type_" in inspect.get_annotations(base) for base in t.__mro__)


def is_array(x: Any) -> bool:
    """Whether `x` is an array, or an annotation that stands for one."""
    return not isinstance(x, type) and isinstance(as_type(x), ArrayType | IndexedArrayType)


def type_is_tile(t: Any) -> bool:
    """Whether `t` is `tile` itself. For `tile[float, 8]`, see `is_tile`."""
    return getattr(t, "__name__", None) == "tile" and not isinstance(t, type)


def is_tile(x: Any) -> bool:
    """Whether `x` is an annotation that stands for a tile."""
    return hasattr(x, "_admits_") and type_name(x).startswith("tile[")


def is_int(x: Any) -> bool:
    """Whether `x` is an integer of Python's or of a kernel type."""
    return type_is_int(type(x))


def is_float(x: Any) -> bool:
    """Whether `x` is a float of Python's or of a kernel type."""
    return type_is_float(type(x))


def is_scalar(x: Any) -> bool:
    """Whether `x` is an integer or a float."""
    return type_is_scalar(type(x))


def is_vector(x: Any) -> bool:
    """Whether `x` is a vector."""
    return isinstance(x, Vector)


def is_matrix(x: Any) -> bool:
    """Whether `x` is a matrix."""
    return isinstance(x, Matrix)


def is_quaternion(x: Any) -> bool:
    """Whether `x` is a quaternion."""
    return isinstance(x, Quaternion)


def is_transformation(x: Any) -> bool:
    """Whether `x` is a transform."""
    return isinstance(x, Transform)


def is_composite(x: Any) -> bool:
    """Whether `x` is a vector, a matrix, a quaternion or a transform."""
    return isinstance(x, Composite)


def is_value(x: Any) -> bool:
    """Whether `x` is a truth value, a scalar or a composite."""
    return type_is_value(type(x))


def is_struct(x: Any) -> bool:
    """Whether `x` is an instance of a struct."""
    return isinstance(x, Struct)


def type_size(dtype: Any) -> int:
    """The number of components of a composite type, and 1 for any other."""
    return dtype._length_ if type_is_composite(dtype) else 1


def type_ctype(dtype: Any) -> Any:
    """The ctypes type in which a scalar or a composite is stored."""
    if not type_is_value(dtype):
        raise TypeError(f"no ctypes type corresponds to {type_name(dtype)}")
    return dtype if type_is_composite(dtype) else as_type(dtype)._type_


def type_repr(t: Any) -> str:
    """The name by which messages speak of a type."""
    return type_name(t)
