"""The elements of an array as Python values."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle.runtime.arrays.array import array
from treadle.runtime.arrays.indexed import indexedarray
from treadle.runtime.memory.spans import raw_elements
from treadle.types.arrays import ArrayType, IndexedArrayType
from treadle.types.composites import is_composite
from treadle.types.scalars import bfloat16, is_scalar
from treadle.types.structs import array_fields
from treadle.types.values import from_bytes


def as_list(given: Any) -> list[Any]:
    dtype, data = given.dtype, given if isinstance(given, array) else given.data
    if is_scalar(dtype) and dtype is not bfloat16:
        return list(given.numpy().ravel().tolist())
    raw = np.asarray(raw_elements(data))
    packed = (raw if given is data else raw[np.ix_(*given._host_indices())]).tobytes()
    values = [_read(dtype, packed, k * dtype._size_, data._memory.references) for k in range(given.size)]
    return list(map(float, values)) if dtype is bfloat16 else values


def as_pointer(given: array[Any]) -> Any:
    if given.device.is_cuda:
        raise RuntimeError(f"Python cannot follow a pointer to the memory of {given.device!r}")
    if not given.is_contiguous:
        raise RuntimeError("only a contiguous array has a pointer to its elements")
    return ctypes.cast(given._address, ctypes.POINTER(_ctype(given.dtype)))


def _ctype(dtype: Any) -> Any:
    if is_scalar(dtype):
        return dtype._type_
    if is_composite(dtype):
        return dtype
    fields = [(name, _ctype(field.type)) for name, field in dtype._fields_.items()]
    return type(dtype.__name__, (ctypes.Structure,), {"_fields_": fields})


def _read(dtype: Any, packed: bytes, offset: int, known: Mapping[bytes, array[Any]]) -> Any:
    if isinstance(dtype, ArrayType):
        return _read_array(dtype, packed[offset : offset + dtype.descriptor.size], known)
    if not any(array_fields(dtype)):
        return from_bytes(dtype, packed, offset)
    fields = [_read(field.type, packed, offset + field.offset, known) for field in dtype._fields_.values()]
    if isinstance(dtype, IndexedArrayType):
        return None if fields[0] is None else indexedarray(fields[0], fields[1:])
    return dtype(*fields)


def _read_array(dtype: ArrayType, descriptor: bytes, known: Mapping[bytes, array[Any]]) -> array[Any] | None:
    data, grad, offset, *extents = dtype.descriptor.unpack(descriptor)
    if not data or descriptor in known:
        return known.get(descriptor)

    def at(address: int) -> array[Any]:  # A view that a kernel has made and stored.
        return array(None, dtype.dtype, extents[: dtype.ndim], extents[dtype.ndim :], address + offset)

    return at(data)._with_grad(at(grad) if grad else None)
