"""From Python's lists and NumPy's arrays to elements of a kernel type."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.memory.layout import Layout, as_extents, layout_of
from treadle.types.composites import Composite, is_composite, scalar_of
from treadle.types.generics import type_name
from treadle.types.scalars import ScalarValue, bfloat16, dtype_from_numpy
from treadle.types.structs import Struct, array_fields, arrays_in, is_struct
from treadle.types.values import describe, numpy_dtype


class DataError(ValueError, RuntimeError):
    """Data does not fit the type or the shape of an array."""


def infer_dtype(data: Any) -> Any:
    if isinstance(data, np.ndarray):
        return dtype_from_numpy(data.dtype)
    first = next(_items(data), None) if isinstance(data, list | tuple | int) else None
    if isinstance(first, Composite | Struct | ScalarValue):
        return type(first)
    found = np.asarray(data).dtype
    # On Windows, NumPy 1 takes Python's integers for 32 bits.
    return dtype_from_numpy(np.dtype(np.int64) if type(first) is int and found.kind == "i" else found)


def as_elements(data: Any, dtype: Any, shape: tuple[int, ...] | None = None) -> NDArray[Any]:
    """Return `data` as a NumPy array whose last axes are those of one element. It is a copy only if it must be."""
    if is_struct(dtype):
        host = _as_structs(data, dtype)
        return host if shape is None else host.reshape(shape)
    scalar, inner = scalar_of(dtype), getattr(dtype, "_shape_", ())
    try:
        host = np.asarray(_plain(data))
        if scalar is bfloat16:
            host = _as_bfloat16(host)
        elif host.dtype != scalar.storage:
            if host.dtype.kind in "cSUV":
                raise TypeError(f"it holds {host.dtype}")
            with np.errstate(over="ignore", invalid="ignore"):
                exact = isinstance(data, list | tuple) and scalar.kind == "u" and host.dtype.kind == "f"
                host = np.array(_plain(data), object).astype(scalar.storage) if exact else host.astype(scalar.storage)
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"cannot make an array of {type_name(dtype)} from this data: {error}") from None
    if shape is not None and host.size == math.prod(shape) * math.prod(inner):
        return host.reshape(*shape, *inner)
    if shape is None:
        if not is_composite(dtype) or host.shape[-len(inner) :] == inner:
            return host if host.ndim > len(inner) else host[np.newaxis]
        if host.shape[-len(inner) - 1 :] == (*inner, 1):  # Columns
            return as_elements(host[..., 0], dtype)
        if host.ndim > 1 and host.shape[-1] == dtype._length_:
            return host.reshape(*host.shape[:-1], *inner)
        if host.ndim and host.shape[-1] % max(dtype._length_, 1) == 0:
            return host.reshape(*host.shape[:-1], host.shape[-1] // max(dtype._length_, 1), *inner)
    wanted = type_name(dtype) if shape is None else f"{type_name(dtype)} with shape {shape}"
    raise DataError(f"cannot make an array of {wanted} from data of shape {host.shape}")


@lru_cache(maxsize=4096)
def layout_as_it_is(dtype: Any, storage: np.dtype[Any], shape: tuple[int, ...]) -> Layout | None:
    """The layout of an array for some NumPy data, if that needs no conversion."""
    inner = getattr(dtype, "_shape_", ())
    ndim = len(shape) - len(inner)
    if is_struct(dtype) or storage != scalar_of(dtype).storage or ndim < 1 or shape[ndim:] != inner:
        return None
    return layout_of(dtype, as_extents(shape[:ndim], "shape"))


def arrays_within(data: Any, dtype: Any) -> list[Any]:
    """The arrays in the fields of some structs."""
    if isinstance(data, np.ndarray) or not any(array_fields(dtype)):
        return []
    return [array for item in _items(data) for array in arrays_in(item, dtype) if array is not None]


def _items(data: Any) -> Iterator[Any]:
    if isinstance(data, list | tuple):
        for part in data:
            yield from _items(part)
    else:
        yield data


def _plain(data: Any) -> Any:
    if isinstance(data, Composite):
        return data.numbers()
    if isinstance(data, list | tuple) and isinstance(next(_items(data), None), Composite | ScalarValue):
        return list(map(_plain, data))
    return data.value if isinstance(data, ScalarValue) else data


@cache
def bfloat16_in_numpy() -> Any:
    try:
        return importlib.import_module("ml_dtypes").bfloat16
    except ImportError:
        return np.uint16


def _as_bfloat16(host: NDArray[Any]) -> NDArray[np.uint16]:
    if host.dtype == np.uint16 or host.dtype.name == "bfloat16":
        return host.view(np.uint16)
    single = np.array(host, np.float32, ndmin=1)
    bits = single.view(np.uint32)
    return np.where(np.isnan(single), bits >> 16 | 64, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _as_structs(data: Any, dtype: Any) -> NDArray[Any]:
    wanted = numpy_dtype(dtype)
    if isinstance(data, np.ndarray) and data.dtype.names is not None:
        if data.dtype.names != wanted.names:
            raise ValueError(
                f"struct {dtype.__name__} has the fields {wanted.names}, but the data has {data.dtype.names}"
            )
        return np.atleast_1d(data.astype(wanted, copy=False))
    items = np.array(data, object, ndmin=1)
    for item in items.flat:
        if type(item) is not dtype:
            raise TypeError(f"cannot make an array of {dtype.__name__} from {describe(item)}")
    return np.frombuffer(bytearray(b"".join(map(bytes, items.flat))), wanted).reshape(items.shape)
