"""Blocks of memory. All views of one block share one `Allocation`, which is how launches and tapes see overlap."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 64
_live: WeakSet[Allocation] = WeakSet()
_lock = threading.RLock()


class Allocation:
    __slots__ = ("__weakref__", "address", "bytes", "owners", "references", "retained", "version", "watchers")

    def __init__(self, address: int, content: NDArray[np.uint8], owners: Sequence[Any] = ()) -> None:
        self.address, self.bytes, self.owners = address, content, owners
        self.watchers: dict[Any, Any] = {}
        """What each tape's journal needs of the values here."""
        self.references: dict[Any, Any] = {}
        """The arrays whose descriptors are stored here. Kernels can reach them, so they must stay alive."""
        self.retained: Any = None
        self.version: Any = None
        """For memory that is shared with PyTorch, a function that counts PyTorch's writes to it."""
        with _lock:
            _live.add(self)

    def view(self, address: int, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> NDArray[Any]:
        if 0 in shape:
            return np.empty(shape, dtype)
        return np.ndarray(tuple(shape), dtype, self.bytes, address - self.address, tuple(strides))


def allocate(size: int) -> Allocation:
    """Return `size` bytes of zeros."""
    try:
        padded = np.zeros(size + _ALIGNMENT, np.uint8)
    except (MemoryError, ValueError, OverflowError):
        raise MemoryError(f"cannot allocate {size:,} bytes of memory for an array") from None
    start = padded.ctypes.data
    skipped = -start % _ALIGNMENT
    return Allocation(start + skipped, padded[skipped : skipped + size])


def adopt(low: int, high: int, owner: Any = None) -> Allocation:
    """Return the allocation for memory that belongs to `owner`: the one that it already has, if it overlaps any."""
    with _lock:
        known = next((a for a in _live if a.address < high and low < a.address + a.bytes.size), None)
        if known is None:
            return Allocation(low, _borrow(low, high, [owner]), [owner])
        if low < known.address or high > known.address + known.bytes.size:
            low, high = min(low, known.address), max(high, known.address + known.bytes.size)
            known.owners = [known.bytes, owner]
            known.address, known.bytes = low, _borrow(low, high, known.owners)
        elif owner is not None and known.owners and all(other is None for other in known.owners):
            known.owners = [owner]
        return known


def _borrow(low: int, high: int, owners: Sequence[Any]) -> NDArray[np.uint8]:
    memory: Any = (ctypes.c_uint8 * (high - low)).from_address(low)
    memory.owners = owners
    return np.frombuffer(memory, np.uint8)


def byte_range(shape: Sequence[int], strides: Sequence[int], item_size: int) -> tuple[int, int]:
    """Where a strided view starts and ends, counted from its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides)]
    return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0) + item_size
