"""Annotations: what type each one names, and which types a generic one admits."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

from treadle.types import scalars
from treadle.types.arrays import ArrayType, IndexedArrayType
from treadle.types.composites import is_composite
from treadle.types.scalars import PYTHON_TYPES, ScalarValue

if TYPE_CHECKING:
    from treadle.types.datatypes import DataType, ElementType, StoredType

Float = TypeVar("Float", bound=ScalarValue)
Int = TypeVar("Int", bound=ScalarValue)
Scalar = TypeVar("Scalar", bound=ScalarValue)
_KINDS: dict[Any, str] = {Float: "f", Int: "iu", Scalar: "fiub"}

Bindings = dict[Any, "DataType"]
"""The type that each type variable of a signature stands for."""


class Static:
    """Annotates a parameter of a builtin whose value must be known at compile time."""


@dataclass(frozen=True)
class ref:
    """`ref[T]` annotates a parameter whose changes reach the caller's variable or array element."""

    target: Any

    def __class_getitem__(cls, target: Any) -> ref:
        return cls(target)

    @property
    def dtype(self) -> Any:
        return as_type(self.target)


def as_type(annotation: Any) -> Any:
    """Return the type that an annotation or a `dtype` argument names."""
    if isinstance(annotation, type):
        if issubclass(annotation, enum.Enum):
            return scalars.int32
        return PYTHON_TYPES.get(annotation) or vars(annotation).get("_in_kernels_", annotation)
    return getattr(annotation, "_kernel_type_", annotation)


def is_concrete(dtype: object) -> bool:
    if isinstance(dtype, ArrayType | IndexedArrayType):
        return is_concrete(dtype.dtype) and isinstance(dtype.ndim, int)
    return hasattr(dtype, "_leaves_")


def is_stored(dtype: object) -> TypeGuard[StoredType]:
    return is_concrete(dtype) and hasattr(dtype, "_size_")


def is_element(dtype: object) -> TypeGuard[ElementType]:
    return isinstance(dtype, type) and hasattr(dtype, "_leaves_")


def admits(pattern: Any, dtype: DataType, bound: Bindings) -> bool:
    """Whether `dtype` is one of the types that `pattern` describes. A type variable stands for one type throughout."""
    pattern = as_type(pattern)
    if pattern is Any or pattern is dtype:
        return True
    if isinstance(pattern, TypeVar):
        if pattern in _KINDS:
            fits = scalars.is_scalar(dtype) and dtype.kind in _KINDS[pattern]
        else:
            fits = any(admits(option, dtype, bound) for option in pattern.__constraints__ or [pattern.__bound__ or Any])
        return fits and bound.setdefault(pattern, dtype) is dtype
    if hasattr(pattern, "_admits_"):
        return bool(pattern._admits_(dtype, bound))
    if isinstance(pattern, ArrayType | IndexedArrayType):
        return (
            isinstance(dtype, type(pattern))
            and pattern.ndim in (Any, dtype.ndim)
            and admits(pattern.dtype, dtype.dtype, bound)
        )
    if is_composite(pattern) and hasattr(pattern, "_shape_"):
        return (
            is_composite(dtype)
            and getattr(dtype, "family", None) is pattern.family
            and all(wanted in (Any, extent) for wanted, extent in zip(pattern._shape_, dtype._shape_))
            and admits(pattern._wp_scalar_type_, dtype._wp_scalar_type_, bound)
        )
    if not isinstance(pattern, type):
        return False
    return issubclass(dtype, pattern) if isinstance(dtype, type) else isinstance(dtype, pattern)


def type_name(annotation: object) -> str:
    dtype = as_type(annotation)
    return getattr(dtype, "__name__", None) or repr(dtype)


def types_equal(a: Any, b: Any) -> bool:
    """Whether two annotations name the same type."""
    return as_type(a) is as_type(b)


def type_size_in_bytes(dtype: Any) -> int:
    """The number of bytes from one array element of this type to the next."""
    return int(as_type(dtype)._size_)
