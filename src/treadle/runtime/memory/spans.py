"""The bytes that an array covers, whatever the type of its elements."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.passes.footprints import Box
from treadle.runtime.arrays.array import array


def raw_elements(given: array[Any]) -> NDArray[Any]:
    """A NumPy view of an array in which each element is opaque."""
    size = given.dtype._size_
    return given._memory.view(
        given._address, given.shape, given.strides, f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"
    )


def overlap(a: array[Any], b: array[Any]) -> bool:
    if a._memory is not b._memory or span(a)[1] <= span(b)[0] or span(b)[1] <= span(a)[0]:
        return False
    try:
        return np.shares_memory(raw_elements(a), raw_elements(b), max_work=10_000)  # type: ignore[arg-type]
    except RuntimeError:
        return True


def span(given: array[Any], box: Box | None = None) -> tuple[int, int]:
    """The addresses at which an array, or a box of its elements, starts and ends."""
    if box is None:
        return given._address + given._layout.low, given._address + given._layout.high
    low = high = given._address
    for (first, last), stride in zip(box, given._layout.strides):
        if last < first:
            return low, low
        low, high = (
            (low + first * stride, high + last * stride) if stride > 0 else (low + last * stride, high + first * stride)
        )
    return low, high + given._kernel_type_.dtype._size_


def whole_box(given: array[Any]) -> Box:
    return [(0, size - 1) for size in given.shape]


def raw_box(given: array[Any], box: Box) -> NDArray[Any]:
    """The part of `raw_elements` that lies in a box."""
    return raw_elements(given)[tuple(slice(first, last + 1) for first, last in box)]


def checksum_of(raw: NDArray[Any]) -> int:
    return zlib.crc32(np.ascontiguousarray(np.asarray(raw)).view(np.uint8).data)
