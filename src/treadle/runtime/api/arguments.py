"""Converting Python's values to the arguments of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from treadle.runtime.api.array import array
from treadle.runtime.api.exchange import borrow
from treadle.runtime.api.indexed import indexedarray
from treadle.runtime.devices import CPU
from treadle.runtime.kernels.packers import null_buffer
from treadle.runtime.kernels.signatures import ArgumentError, Signature, check_count
from treadle.types.arrays import ArrayType, IndexedArrayType
from treadle.types.composites import is_composite
from treadle.types.generics import type_name
from treadle.types.scalars import is_scalar
from treadle.types.values import coerce, describe, type_of

ADAPTERS: list[Callable[[Any, ArrayType], Any]] = []
"""Each returns an array on the memory of another library's value, or None if it does not know the value."""


def convert_arguments(signature: Signature, args: Sequence[Any]) -> list[Any]:
    """Return the arguments in the form that `Signature.pack` takes, or say what is wrong with them."""
    check_count(signature.name, signature.names, args)
    return [convert_argument(signature.name, *argument) for argument in zip(signature.names, args, signature.types)]


def convert_argument(kernel: str, name: str, value: Any, dtype: Any) -> Any:
    try:
        return _convert(value, dtype)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"kernel `{kernel}` cannot take its argument `{name}`: {error}") from None


def _convert(value: Any, dtype: Any) -> Any:
    if isinstance(dtype, IndexedArrayType):
        value = (
            indexedarray(_convert(value, dtype._fields_["data"].type)) if not isinstance(value, indexedarray) else value
        )
    elif isinstance(dtype, ArrayType):
        if value is None or value is null_buffer(dtype):
            return null_buffer(dtype)
        return value if isinstance(value, array) else _foreign_array(value, dtype)
    elif is_composite(dtype) and (type(value) in (int, float) or is_scalar(type(value))):
        raise TypeError(f"expected {type_name(dtype)}, but got a single value: to fill it, call its type")
    return coerce(value, dtype)


def _foreign_array(value: Any, dtype: ArrayType) -> Any:
    for adapt in ADAPTERS:
        if (adapted := adapt(value, dtype)) is not None:
            return adapted
    if hasattr(value, "__cuda_array_interface__"):
        return borrow(array, value, dtype.dtype)
    if not np.isscalar(value) and hasattr(value, "__array__") and type_of(value) is None:
        return _borrow(np.asarray(value), dtype)
    raise TypeError(f"expected {dtype}, but got {describe(value)}")


def _borrow(host: Any, dtype: ArrayType) -> array[Any]:
    """A kernel may write to its argument, so a copy will not do."""
    borrowed: array[Any] = array(host, dtype.dtype, copy=False, device=CPU)
    if host.size and borrowed.ptr != host.ctypes.data:
        raise TypeError(f"expected {dtype}, but got a NumPy array of {host.dtype} with strides {host.strides}")
    return borrowed
