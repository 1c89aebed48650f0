"""DLPack, by which array libraries share memory."""

from __future__ import annotations

from typing import Any

from treadle.interop.foreign import Foreign, check_shareable
from treadle.runtime.arrays import array
from treadle.runtime.capsules import check_device, from_capsule, to_capsule
from treadle.types.composites import scalar_of


def from_dlpack(source: Any, dtype: Any = None) -> array[Any]:
    """Return an array on the memory of a DLPack capsule, or of an object that has `__dlpack__`.

    With a vector or a matrix as `dtype`, the last axes are its components.
    """
    if hasattr(source, "__dlpack__"):
        check_device(source.__dlpack_device__())
        try:
            source = source.__dlpack__(max_version=(1, 0))
        except TypeError:  # It predates the versions of DLPack.
            source = source.__dlpack__()
    host, scalar, is_writable = from_capsule(source)
    return Foreign.of(host, scalar).as_array(dtype, is_writable)


def to_dlpack(wp_array: array[Any]) -> Any:
    """Return a DLPack capsule for an array's memory, which one consumer can use."""
    check_shareable(wp_array, "to_dlpack")
    return to_capsule(wp_array.numpy(), scalar_of(wp_array.dtype))
