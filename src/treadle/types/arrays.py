"""The types of arrays. To a kernel an array is a record of scalars like any other, called its descriptor."""

from __future__ import annotations

import struct
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn, Union

from treadle.pickles import Reduced, reduced
from treadle.types.composites import vector
from treadle.types.layout import Field, Leaves, lay_out
from treadle.types.scalars import int32, int64, pointer

if TYPE_CHECKING:
    from treadle.types.datatypes import ElementType

MAX_DIMENSIONS = 4


class ArrayLikeType:
    """In an annotation, `dtype` may be a pattern and `ndim` may be `Any`. Such a type has no layout."""

    _fields_: dict[str, Field]
    _leaves_: Leaves
    _size_: int
    _align_: int
    dtype: ElementType
    ndim: int
    stem: str

    @property
    def __name__(self) -> str:
        element = getattr(self.dtype, "__name__", "Any")
        if not isinstance(self.ndim, int):
            return f"{self.stem}[{element}, Any]"
        return f"{self.stem}[{element}]" if self.ndim == 1 else f"{self.stem}{self.ndim}d[{element}]"

    def __repr__(self) -> str:
        return self.__name__

    def __reduce__(self) -> Reduced:
        return reduced("dtype", self)

    def __or__(self, other: Any) -> Any:
        return Union[self, other]  # noqa: UP007

    def __ror__(self, other: Any) -> Any:
        return Union[other, self]  # noqa: UP007

    def __call__(self, *args: Any, **named: Any) -> NoReturn:
        # Python 3.10 takes only what is callable into a union.
        raise TypeError(f"{self} is an annotation: make an array with `{self.stem}(data, dtype=...)`")


class ArrayType(ArrayLikeType):
    """Element `i` lies `offset + i * strides[0]` bytes after `data`, and its gradient as far after `grad`."""

    stem = "array"

    def __init__(self, dtype: Any, ndim: Any, may_be_absent: bool) -> None:
        self.dtype, self.ndim = dtype, ndim
        self.may_be_absent = may_be_absent
        """Whether a null array reads as zeros and ignores writes, as the gradient of a constant array does."""
        if isinstance(ndim, int):
            extents = {"shape": vector(ndim, int32), "strides": vector(ndim, int64)}
            lay_out(self, {"data": pointer, "grad": pointer, "offset": int64, **extents})
            self.descriptor = struct.Struct(f"QQq{ndim}i{ndim}q")


class IndexedArrayType(ArrayLikeType):
    """An array seen through one array of indices for each axis. A null index array leaves its axis as it is."""

    stem = "indexedarray"

    def __init__(self, dtype: Any, ndim: Any) -> None:
        self.dtype, self.ndim = dtype, ndim
        if isinstance(ndim, int):
            indices = {f"indices{axis}": array_type(int32, 1) for axis in range(ndim)}
            lay_out(self, {"data": array_type(dtype, ndim), **indices})


def array_type(dtype: Any, ndim: Any, may_be_absent: bool = False) -> ArrayType:
    """With `Any` for `ndim`, the type serves only as an annotation, and has no layout."""
    if ndim is not Any and not 1 <= ndim <= MAX_DIMENSIONS:
        raise ValueError(f"an array has 1 to {MAX_DIMENSIONS} dimensions, not {ndim}")
    return _array_type(dtype, ndim, may_be_absent)


_array_type = cache(ArrayType)
indexed_array_type = cache(IndexedArrayType)
