"""The shape and the strides of arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from treadle.types.arrays import MAX_DIMENSIONS, array_type
from treadle.types.composites import is_composite, scalar_of
from treadle.types.datatypes import StoredType
from treadle.types.generics import type_name
from treadle.types.scalars import is_scalar, uint8
from treadle.types.structs import array_fields
from treadle.types.values import numpy_dtype

MAX_EXTENT = 2**31 - 1


def dense_strides(shape: Sequence[int], item_size: int) -> tuple[int, ...]:
    return tuple(item_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def byte_range(shape: Sequence[int], strides: Sequence[int], item_size: int) -> tuple[int, int]:
    """Where a strided view starts and ends, counted from its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides)]
    return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0) + item_size


class Layout:
    """Everything about an array but its address. Launches find their plans by the identity of these."""

    def __init__(
        self,
        dtype: StoredType,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
        is_writable: bool,
        ordinal: int = -1,
    ) -> None:
        self.type = array_type(dtype, len(shape))
        self.shape = shape
        self.size = math.prod(shape)
        self.item_size: int = dtype._size_
        self.is_writable = is_writable
        self.ordinal = ordinal
        """That of the device."""
        dense = dense_strides(shape, self.item_size)
        self.strides = strides or dense
        self.is_contiguous = all(extent == 1 or a == b for extent, a, b in zip(shape, self.strides, dense))
        self.low, self.high = byte_range(shape, self.strides, self.item_size)
        self.overlaps_itself = False
        self.run_size = reach = self.item_size
        """The bytes that lie together with no gap."""
        self.period = 0
        """Such runs start a multiple of this apart. It is 0 if there is only one."""
        for stride, extent in sorted(zip(map(abs, self.strides), shape)):
            if extent > 1:
                self.overlaps_itself |= stride < reach and self.size > 0
                self.period = math.gcd(self.period, stride) if self.period or stride > reach else 0
                reach += stride * (extent - 1)
                self.run_size = self.run_size if self.period else reach

    @cached_property
    def dense(self) -> Layout:
        """That of a writable, contiguous copy."""
        return layout_of(self.type.dtype, self.shape)

    @cached_property
    def scalar_axes(self) -> tuple[tuple[int, ...], tuple[int, ...], np.dtype[Any]]:
        """The shape, the strides and the dtype that NumPy sees: those of a vector or a matrix come last."""
        element = numpy_dtype(self.type.dtype)
        strides = (*self.strides, *dense_strides(element.shape, element.base.itemsize))
        return (*self.shape, *element.shape), strides, element.base

    @cached_property
    def descriptor_tail(self) -> bytes:
        """What follows the addresses of the data and the gradient."""
        return self.type.descriptor.pack(0, 0, 0, *self.shape, *self.strides)[16:]

    def on(self, ordinal: int, address: int) -> Layout:
        """The same layout on another device, if elements can lie there at this address."""
        dtype = self.type.dtype
        steps = [address, *(stride for stride, extent in zip(self.strides, self.shape) if extent > 1)]
        if ordinal < 0:
            return layout_of(dtype, self.shape, self.strides, self.is_writable)
        if any(step % dtype._align_ for step in steps):
            raise ValueError(
                f"on a GPU, the address and the strides of this array must be multiples of {dtype._align_}, "
                f"but are {address:#x} and {self.strides}"
            )
        return _layouts(dtype, self.shape, self.strides, self.is_writable, ordinal)


_layouts = lru_cache(maxsize=4096)(Layout)


def layout_of(
    dtype: StoredType, shape: Sequence[int], strides: Sequence[int] | None = None, is_writable: bool = True
) -> Layout:
    if strides is None:
        return _layouts(dtype, tuple(shape), None, is_writable)
    strides = tuple(map(operator.index, strides))
    if len(strides) != len(shape):
        raise ValueError(f"the strides {strides} do not fit the shape {tuple(shape)}")
    return _layouts(
        dtype, tuple(shape), None if strides == dense_strides(shape, dtype._size_) else strides, is_writable
    )


def bytes_layout(size: int) -> Layout:
    return _layouts(uint8, (size,), None, True)


@lru_cache(maxsize=4096)
def holds_floats(dtype: StoredType) -> bool:
    return any(leaf.kind == "f" for _, leaf in dtype._leaves_)


@lru_cache(maxsize=4096)
def holds_arrays(dtype: StoredType) -> bool:
    return any(array_fields(dtype))


def selected(layout: Layout, parts: Sequence[Any]) -> tuple[list[int], list[int] | None, int]:
    """The shape, the strides and the offset that some indices and slices choose."""
    if len(parts) > len(layout.shape):
        raise IndexError(f"the array has {len(layout.shape)} dimension(s), but was given {len(parts)} indices")
    shape, strides, offset = [], [], 0
    for axis, (size, stride) in enumerate(zip(layout.shape, layout.strides)):
        part = parts[axis] if axis < len(parts) else slice(None)
        if isinstance(part, slice):
            chosen = range(size)[part]
            shape.append(len(chosen))
            strides.append(stride * chosen.step)
            offset += stride * chosen.start if chosen else 0
        elif -size <= operator.index(part) < size:
            offset += stride * (operator.index(part) % size)
        else:
            raise IndexError(f"index {part} is out of bounds for axis {axis}, whose size is {size}")
    return shape or [1], strides or None, offset


def reinterpreted(layout: Layout, dtype: StoredType) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and the strides of the same bytes as another type."""
    own, shape, strides = layout.type.dtype, layout.shape, layout.strides
    if is_composite(own) and is_scalar(dtype) and dtype._size_ == scalar_of(own)._size_:
        return (*shape, *own._shape_), (*strides, *dense_strides(own._shape_, dtype._size_))
    if dtype._size_ == own._size_:
        return shape, strides
    if not (is_composite(dtype) and is_scalar(own) and own._size_ == scalar_of(dtype)._size_):
        raise TypeError(f"cannot view {type_name(own)} as {type_name(dtype)}, which has another size")
    depth = len(dtype._shape_)
    if (shape[-depth:], strides[-depth:]) != (dtype._shape_, dense_strides(dtype._shape_, own._size_)):
        raise TypeError(f"the last axes of an array of shape {shape} are not those of a contiguous {type_name(dtype)}")
    return shape[:-depth] or (1,), strides[:-depth] or (dtype._size_,)


def as_extents(sizes: Any, name: str) -> tuple[int, ...]:
    """Check the shape of an array or the size of a launch."""
    if type(sizes) is int and 0 <= sizes <= MAX_EXTENT:
        return (sizes,)
    try:
        extents = tuple(
            map(operator.index, sizes if hasattr(sizes, "__len__") and getattr(sizes, "ndim", 1) > 0 else [sizes])
        )
    except TypeError:
        raise TypeError(f"`{name}` must be an integer or a sequence of integers, not {sizes!r}") from None
    if not 1 <= len(extents) <= MAX_DIMENSIONS:
        raise ValueError(f"`{name}` must have 1 to {MAX_DIMENSIONS} dimensions, but is {extents}")
    if min(extents) < 0:
        raise ValueError(f"`{name}` cannot be negative, but is {sizes}")
    if max(extents) > MAX_EXTENT or math.prod(extents) >= 2**62:
        raise ValueError(f"`{name}` is too large: it is {sizes}, and the limit in each dimension is {MAX_EXTENT}")
    return extents
