"""Functions that make arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.runtime.api.array import array
from treadle.runtime.api.transfers import blank_like
from treadle.runtime.devices.device import DeviceLike, get_device
from treadle.runtime.memory.layout import as_extents, layout_of
from treadle.types.composites import matrix, vector
from treadle.types.generics import as_type, is_element
from treadle.types.scalars import dtype_from_numpy
from treadle.types.values import type_of

Shape = int | Sequence[int]


def empty(
    shape: Shape | None = None,
    dtype: Any = float,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pinned: bool = False,
    **options: Any,
) -> array[Any]:
    """Return an array whose elements will be set later. `options` are those of `array`, such as `retain_grad`."""
    shape = options.pop("n", 0) if shape is None else shape
    if not (pinned or options) and is_element(element := as_type(dtype)):
        return array._blank(layout_of(element, as_extents(shape, "shape")), get_device(device), requires_grad)
    return array(dtype=dtype, shape=shape, device=device, requires_grad=requires_grad, pinned=pinned, **options)


def zeros(
    shape: Shape | None = None,
    dtype: Any = float,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pinned: bool = False,
    **options: Any,
) -> array[Any]:
    """Return an array of zeros."""
    result = empty(shape, dtype, device, requires_grad, pinned, **options)
    result._clear_at_each_replay()
    return result


def full(
    shape: Shape | None = None,
    value: Any = 0,
    dtype: Any = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pinned: bool = False,
    **options: Any,
) -> array[Any]:
    """Return an array with `value` in every element, and by default of its type."""
    result = empty(shape, dtype or type_of(value) or _type_of_nested(value), device, requires_grad, pinned, **options)
    result.fill_(value)
    return result


def ones(
    shape: Shape | None = None,
    dtype: Any = float,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pinned: bool = False,
    **options: Any,
) -> array[Any]:
    """Return an array with 1 in every component."""
    return full(shape, 1, dtype, device, requires_grad, pinned, **options)


def empty_like(
    src: Any, device: DeviceLike = None, requires_grad: bool | None = None, pinned: bool | None = None, **options: Any
) -> array[Any]:
    """Return an array of the shape and type of `src`, by default on its device and with a gradient if that has one."""
    result: array[Any] = blank_like(src, device, requires_grad, pinned, options)
    return result


def zeros_like(
    src: Any, device: DeviceLike = None, requires_grad: bool | None = None, pinned: bool | None = None, **options: Any
) -> array[Any]:
    """Return an array like `src` of zeros."""
    result = empty_like(src, device, requires_grad, pinned, **options)
    result._clear_at_each_replay()
    return result


def full_like(
    src: Any,
    value: Any,
    device: DeviceLike = None,
    requires_grad: bool | None = None,
    pinned: bool | None = None,
    **options: Any,
) -> array[Any]:
    """Return an array like `src` with `value` in every element."""
    result = empty_like(src, device, requires_grad, pinned, **options)
    result.fill_(value)
    return result


def ones_like(
    src: Any, device: DeviceLike = None, requires_grad: bool | None = None, pinned: bool | None = None, **options: Any
) -> array[Any]:
    """Return an array like `src` with 1 in every component."""
    return full_like(src, 1, device, requires_grad, pinned, **options)


def from_numpy(
    arr: Any,
    dtype: Any = None,
    shape: Shape | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    **options: Any,
) -> array[Any]:
    """Copy a NumPy array. Without a `dtype`, one of two dimensions gives vectors, and one of three matrices."""
    if dtype is None:
        scalar = dtype_from_numpy(arr.dtype)
        dtype = (
            vector(arr.shape[1], scalar)
            if arr.ndim == 2
            else matrix(arr.shape[1:], scalar)
            if arr.ndim == 3
            else scalar
        )
    return array(arr, dtype, shape, device=device, requires_grad=requires_grad, **options)


def from_ptr(
    ptr: int, length: int, dtype: Any = None, shape: Shape | None = None, device: DeviceLike = None
) -> array[Any]:
    """Return an array on memory that someone else owns and keeps alive: `length` elements, or those of `shape`."""
    return array(dtype=dtype, shape=length if shape is None else shape, ptr=ptr, device=device)


def _type_of_nested(value: Any) -> Any:
    numbers = np.asarray(value)
    if numbers.ndim not in (1, 2) or not numbers.size:
        raise ValueError(f"cannot tell the type of the value {value!r}: give a `dtype`")
    scalar = type_of(numbers.flat[0] if isinstance(value, np.ndarray) else numbers.item(0))
    return vector(len(numbers), scalar) if numbers.ndim == 1 else matrix(numbers.shape, scalar)
