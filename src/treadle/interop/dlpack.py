"""DLPack, by which array libraries share memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.interop.foreign import Foreign, check_shareable
from treadle.interop.torch import guard, is_tensor
from treadle.runtime.api.array import array
from treadle.runtime.api.capsules import CUDA, check_device, device_in, from_capsule
from treadle.runtime.api.exchange import from_gpu_capsule
from treadle.runtime.devices.device import get_device
from treadle.types.scalars import dtype_from_numpy


def from_dlpack(source: Any, dtype: type | None = None) -> array[Any]:
    """Return an array on the memory of a DLPack capsule, or of an object that has `__dlpack__`.

    With a vector or a matrix as `dtype`, the last axes are its components.
    """
    shared = _from_exporter(source, dtype)
    if is_tensor(source):
        guard(shared, source)
    return shared


def _from_exporter(source: Any, dtype: type | None) -> array[Any]:
    # NumPy exports truth values only from version 1.25 on, and read-only arrays from 2.1.
    if isinstance(source, np.ndarray) and (source.dtype == bool or not source.flags.writeable):
        return Foreign.of(source, dtype_from_numpy(source.dtype)).as_array(dtype, source.flags.writeable)
    if hasattr(source, "__dlpack__"):
        device_id = source.__dlpack_device__()
        kind, ordinal = device_id
        if kind != CUDA:
            check_device(device_id)
        options = {"stream": get_device(f"cuda:{ordinal}").stream.cuda_stream} if kind == CUDA else {}
        try:
            source = source.__dlpack__(max_version=(1, 0), **options)
        except TypeError:  # It predates the versions of DLPack.
            source = source.__dlpack__(**options)
    if device_in(source)[0] == CUDA:
        memory, scalar, is_writable, device = from_gpu_capsule(source)
        foreign = Foreign(memory.address, scalar, memory.shape, memory.strides, device.borrow(memory, None), device)
        return foreign.as_array(dtype, is_writable)
    host, scalar, is_writable = from_capsule(source)
    return Foreign.of(host, scalar).as_array(dtype, is_writable)


def to_dlpack(wp_array: array[Any]) -> Any:
    """Return a DLPack capsule for an array's memory, which one consumer can use."""
    check_shareable(wp_array, "to_dlpack")
    return wp_array.__dlpack__()
