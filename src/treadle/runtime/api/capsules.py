"""DLPack capsules. NumPy makes and consumes them, and the types that it may not know are relabelled as unsigned."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.types import scalars
from treadle.types.scalars import ScalarType, bfloat16, dtype_from_numpy

CPU_DEVICE, CUDA = (1, 0), 2
_UNSIGNED = 1
_RELABELLED = {bfloat16: 4, scalars.bool: 6}
"""DLPack's codes. NumPy has one for truth values from version 1.25 on."""
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    """The start of DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_content = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def to_capsule(host: NDArray[Any], scalar: Any, stream: Any = None, **options: Any) -> Any:
    """`options` are those of `__dlpack__`."""
    if stream not in (None, -1):
        raise TypeError(f"the stream for DLPack must be None or -1 on the CPU, but is {stream!r}")
    if host.dtype.names is not None:
        raise BufferError("an array of structs cannot be shared by DLPack: use `.numpy()`")
    options = {name: value for name, value in options.items() if value is not None}
    capsule = (host.view(f"u{host.itemsize}") if scalar in _RELABELLED else host).__dlpack__(**options)
    if scalar in _RELABELLED:
        _open(capsule)[0].code = _RELABELLED[scalar]
    return capsule


def from_capsule(capsule: Any) -> tuple[NDArray[Any], ScalarType, bool]:
    """Consume a capsule. Return its memory, the type of its scalars, and whether they may be written."""
    tensor, is_writable = _open(capsule)
    check_device(tuple(tensor.device))
    scalar = next((s for s, code in _RELABELLED.items() if (tensor.code, tensor.bits) == (code, 8 * s._size_)), None)
    if scalar is not None:
        tensor.code = _UNSIGNED
    host = np.from_dlpack(_Offer(capsule))
    return host, scalar or dtype_from_numpy(host.dtype), is_writable


def device_in(capsule: Any) -> tuple[int, ...]:
    return tuple(_open(capsule)[0].device)


def relabel(capsule: Any, device: tuple[int, ...]) -> Any:
    """NumPy only copies the addresses in a capsule, so it serves for a GPU too if it is told that this is the CPU."""
    tensor = _open(capsule)[0]
    tensor.device[:] = device
    return tensor


def check_device(device: tuple[int, ...]) -> None:
    if device[0] not in (1, 3):  # The CPU's memory, plain or pinned for CUDA.
        raise TypeError(
            f"expected memory of the CPU or of CUDA, but got DLPack's device type {int(device[0])}, number {device[1]}"
        )


def _open(capsule: Any) -> tuple[_Tensor, bool]:
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_content(capsule, b"dltensor")), True
    if _is_named(capsule, b"dltensor_versioned"):
        managed = _Versioned.from_address(_content(capsule, b"dltensor_versioned"))
        return managed.tensor, not managed.flags & _READ_ONLY
    raise TypeError(f"expected a DLPack capsule that has not been used yet, but got {type(capsule).__name__}")


class _Offer:
    def __init__(self, capsule: Any) -> None:
        self.capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return CPU_DEVICE
