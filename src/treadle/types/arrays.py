"""The types of arrays. To a kernel an array is a record of scalars like any other, called its descriptor."""

from __future__ import annotations

import struct
from functools import cache
from typing import Any

from treadle.types.composites import vector
from treadle.types.layout import Field, lay_out
from treadle.types.scalars import int32, int64, pointer

MAX_DIMENSIONS = 4


class _ArrayLike:
    _fields_: dict[str, Field]
    _leaves_: tuple[Any, ...]
    _size_: int
    _align_: int
    dtype: Any
    ndim: int
    stem: str

    @property
    def __name__(self) -> str:
        return f"{self.stem}{f'{self.ndim}d' if self.ndim != 1 else ''}[{getattr(self.dtype, '__name__', 'Any')}]"

    def __repr__(self) -> str:
        return self.__name__

    def __or__(self, other: None) -> _ArrayLike:
        """Any array argument may be None, so `array[float] | None` says nothing more."""
        return self


class ArrayType(_ArrayLike):
    """Element `i` lies `offset + i * strides[0]` bytes after `data`, and its gradient as far after `grad`."""

    stem = "array"

    def __init__(self, dtype: Any, ndim: int, may_be_absent: bool) -> None:
        self.dtype, self.ndim = dtype, ndim
        self.may_be_absent = may_be_absent
        """Whether a null array reads as zeros and ignores writes, as the gradient of a constant array does."""
        extents = {"shape": vector(ndim, int32), "strides": vector(ndim, int64)}
        lay_out(self, {"data": pointer, "grad": pointer, "offset": int64, **extents})
        self.descriptor = struct.Struct(f"QQq{ndim}i{ndim}q")


class IndexedArrayType(_ArrayLike):
    """An array seen through one array of indices for each axis. A null index array leaves its axis as it is."""

    stem = "indexedarray"

    def __init__(self, dtype: Any, ndim: int) -> None:
        self.dtype, self.ndim = dtype, ndim
        indices = {f"indices{axis}": array_type(int32, 1) for axis in range(ndim)}
        lay_out(self, {"data": array_type(dtype, ndim), **indices})


def array_type(dtype: Any, ndim: int, may_be_absent: bool = False) -> ArrayType:
    if not 1 <= ndim <= MAX_DIMENSIONS:
        raise ValueError(f"an array has 1 to {MAX_DIMENSIONS} dimensions, not {ndim}")
    return _array_type(dtype, ndim, may_be_absent)


_array_type = cache(ArrayType)
indexed_array_type = cache(IndexedArrayType)
