"""Python values as values of kernel types: checking them, and turning them to bytes and back."""

from __future__ import annotations

import numbers
import struct
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from treadle.types.arrays import ArrayLikeType, ArrayType, IndexedArrayType
from treadle.types.composites import Composite, is_composite
from treadle.types.generics import as_type, type_name
from treadle.types.scalars import ScalarValue, dtype_from_numpy, is_scalar

if TYPE_CHECKING:
    from treadle.types.datatypes import StoredType
    from treadle.types.structs import StructType


def type_of(value: Any) -> Any:
    """The type that `value` has in a kernel, or None if it has none."""
    if isinstance(value, np.generic):
        return dtype_from_numpy(value.dtype)
    for number in (bool, int, float):
        if isinstance(value, number):
            return as_type(number)
    if isinstance(value, type):
        return None
    return as_type(type(value)) if hasattr(type(value), "_leaves_") else getattr(value, "_kernel_type_", None)


def coerce(value: Any, dtype: StoredType) -> Any:
    """Return `value` as a Python value of `dtype`. Raise TypeError where that would lose more than precision."""
    if is_scalar(dtype):
        number = value.value if isinstance(value, ScalarValue) else value
        if isinstance(number, (numbers.Real if dtype.kind in "fb" else numbers.Integral, np.bool_)):
            return dtype.to_python(dtype.convert(number))
    elif isinstance(dtype, ArrayType | IndexedArrayType):
        if value is None or type_of(value) is dtype:
            return value
    elif type(value) is dtype:
        return value
    elif isinstance(value, int) and value == 0:
        return dtype(0) if is_composite(dtype) else dtype()
    elif is_composite(dtype) and not (isinstance(value, Composite) and value._shape_ != dtype._shape_):
        try:
            return dtype(value)
        except (TypeError, ValueError):
            pass
    raise TypeError(f"expected {type_name(dtype)}, but got {describe(value)}")


def describe(value: Any) -> str:
    if value is None or isinstance(value, int | float | np.generic):
        return f"{type(value).__name__} {value}" if value is not None else "None"
    return type_name(type_of(value) or type(value))


def to_bytes(value: Any, dtype: StoredType) -> bytes:
    """The bytes of a value that `coerce` has returned."""
    if is_scalar(dtype):
        return bytes(dtype(value))
    return bytes(dtype._size_ if value is None else value)


def to_leaves(value: Any, dtype: StoredType) -> list[Any]:
    packed = to_bytes(value, dtype)
    return [scalar.from_storage(struct.unpack_from(scalar.code, packed, at)[0]) for at, scalar in dtype._leaves_]


def from_bytes(dtype: StoredType, packed: Any, offset: int = 0) -> Any:
    if is_scalar(dtype):
        return dtype.to_python(dtype.from_storage(struct.unpack_from(dtype.code, packed, offset)[0]))
    if is_composite(dtype):
        return dtype.from_buffer_copy(packed, offset)
    if isinstance(dtype, ArrayType | IndexedArrayType):
        raise TypeError("an array cannot be returned to Python")
    fields = cast("StructType", dtype)._fields_
    return dtype(*(from_bytes(field.type, packed, offset + field.offset) for field in fields.values()))


def numpy_dtype(dtype: StoredType) -> np.dtype[Any]:
    """The NumPy dtype of one element. That of a composite has a shape, which NumPy adds to an array's."""
    if is_scalar(dtype):
        return dtype.storage
    if is_composite(dtype):
        return np.dtype((dtype._wp_scalar_type_.storage, dtype._shape_))
    fields = cast("StructType | ArrayLikeType", dtype)._fields_
    formats = [numpy_dtype(field.type) for field in fields.values()]
    offsets = [field.offset for field in fields.values()]
    return np.dtype({"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": dtype._size_})
