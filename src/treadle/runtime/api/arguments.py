"""Converting Python's values to the arguments of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from treadle.passes.accesses import INDIRECT
from treadle.runtime.api.array import array
from treadle.runtime.api.base import ArrayBase
from treadle.runtime.api.exchange import borrow
from treadle.runtime.api.indexed import indexedarray
from treadle.runtime.api.transfers import clone, data_of
from treadle.runtime.devices import CPU
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.kernels.loaded_parameters import loading_parameters
from treadle.runtime.kernels.packers import null_buffer
from treadle.runtime.kernels.signatures import ArgumentError, check_count
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.references import reachable_buffers
from treadle.runtime.memory.regions import overlap
from treadle.types.arrays import ArrayType, IndexedArrayType
from treadle.types.composites import is_composite
from treadle.types.generics import type_name
from treadle.types.scalars import is_scalar
from treadle.types.structs import arrays_in
from treadle.types.values import coerce, describe, type_of

ADAPTERS: list[Callable[[Any, ArrayType], Any]] = []
"""Each returns an array on the memory of another library's value, or None if it does not know the value."""


def convert_arguments(compiled: Compiled, args: Sequence[Any], may_copy: bool = True) -> tuple[Compiled, list[Any]]:
    """Return the arguments in the form that `Signature.pack` takes, or say what is wrong with them.

    Before them comes the kernel that takes them, which is another if an array is given for a value.
    """
    signature = compiled.signature
    check_count(signature.name, signature.names, args)
    values = [convert_argument(signature.name, *argument) for argument in zip(signature.names, args, signature.types)]
    loaded = [k for k, dtype in enumerate(signature.types) if isinstance(dtype, type) and isinstance(values[k], array)]
    if not loaded:
        return compiled, values
    compiled = loading_parameters(compiled, frozenset(loaded))
    buffers: list[Any] = []
    for value, dtype in zip(values, signature.types):
        if isinstance(value, Buffer):
            buffers.append(value)
        elif hasattr(dtype, "_fields_"):
            buffers += arrays_in(value, dtype)
    written = [buffers[k] for k in compiled.effects.positions(compiled.effects.written) if buffers[k] is not None]
    if INDIRECT in compiled.effects.written:
        written += reachable_buffers(buffer for buffer in buffers if buffer is not None)
    for k in loaded:
        values[k] = unwritten(signature.name, signature.names[k], values[k], written, may_copy)
    return compiled, values


def unwritten(kernel: str, name: str, value: array[Any], written: Iterable[Buffer], may_copy: bool) -> Any:
    """All threads get the value from before the launch, even if that writes to it."""
    for target in written:
        if overlap(value, target):
            if may_copy:
                return clone(value)
            fact = f"the adjoint of kernel `{kernel}` needs its argument `{name}`, which the kernel overwrites"
            raise ArgumentError(f"{fact}: pass a clone, or use a tape")
    return value


def as_value(value: Any, dtype: Any) -> Any:
    """An array that is given for a value of `dtype`, in one dimension."""
    if value.dtype is not dtype or not hasattr(data_of(value), "_layout") or value.size != 1:
        raise TypeError(f"expected {type_name(dtype)}, or an array of one {type_name(dtype)}, but got {value!r}")
    return value if isinstance(value, array) and value.ndim == 1 else value.contiguous().flatten()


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
    elif isinstance(value, ArrayBase):
        return as_value(value, dtype)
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
