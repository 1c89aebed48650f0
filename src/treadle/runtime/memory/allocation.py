"""Blocks of memory. All views of one block share one `Allocation`, which is how launches and tapes see overlap."""

from __future__ import annotations

import bisect
import ctypes
import operator
import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet, ref

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.devices import CPU, Accelerator, Device, get_cuda_devices
from treadle.runtime.memory.views import DeviceView

_ALIGNMENT = 64
_lock = threading.RLock()


class Allocation:
    """On a device, `bytes` and each `view` are a `DeviceView`."""

    __slots__ = ("__weakref__", "address", "bytes", "device", "owners", "references", "retained", "version", "watchers")

    def __init__(self, address: int, content: Any, owners: Sequence[Any] = (), device: Device = CPU) -> None:
        self.address, self.owners, self.device = address, owners, device
        self.bytes: NDArray[np.uint8] = content
        self.watchers: dict[Any, Any] = {}
        """What each tape's journal needs of the values here."""
        self.references: dict[Any, Any] = {}
        """The arrays whose descriptors are stored here. Kernels can reach them, so they must stay alive."""
        self.retained: Any = None
        self.version: Any = None
        """For memory that is shared with PyTorch, a function that counts PyTorch's writes to it."""
        with _lock:
            _index.recent.add(self)

    def view(self, address: int, shape: Sequence[int], strides: Sequence[int], dtype: Any) -> NDArray[Any]:
        if 0 in shape:
            return np.empty(shape, dtype)
        if self.device is not CPU:
            return self.bytes.at(address, shape, dtype, strides)  # type: ignore[attr-defined,no-any-return]
        return np.ndarray(tuple(shape), dtype, self.bytes, address - self.address, tuple(strides))


class _Index:
    """The allocations in the order of their addresses. It is sorted, and cleared of the dead, only when it is asked."""

    def __init__(self) -> None:
        self.recent: WeakSet[Allocation] = WeakSet()
        self._entries: list[tuple[int, ref[Allocation]]] = []
        self._limit = 0

    def take_overlapping(self, low: int, high: int) -> list[Allocation]:
        """Remove and return the allocations that meet a range."""
        entries, start_of = self._entries, operator.itemgetter(0)
        for memory in self.recent:
            if memory.bytes.size:
                bisect.insort(entries, (memory.address, ref(memory)), key=start_of)
        self.recent.clear()
        if len(entries) > self._limit:
            entries[:] = [entry for entry in entries if entry[1]() is not None]
            self._limit = 2 * len(entries) + 64
        found: list[Allocation] = []
        first = end = bisect.bisect_left(entries, high, key=start_of)
        while first and ((other := entries[first - 1][1]()) is None or low < other.address + other.bytes.size):
            found += [] if other is None else [other]
            first -= 1
        del entries[first:end]
        return found


_index = _Index()


def allocate(size: int, device: Device = CPU, pinned: bool = False) -> Allocation:
    """Return `size` bytes of zeros. Without a GPU there is nothing to pin them for."""
    if device is not CPU or pinned:
        if isinstance(gpu := device if device is not CPU else next(iter(get_cuda_devices()), None), Accelerator):
            content = gpu.pin(size) if device is CPU else gpu.zeros(size)
            return Allocation(content.ctypes.data, content, (), device)
    try:
        padded = np.zeros(size + _ALIGNMENT, np.uint8)
    except (MemoryError, ValueError, OverflowError):
        raise MemoryError(f"cannot allocate {size:,} bytes of memory for an array") from None
    start = padded.ctypes.data
    skipped = -start % _ALIGNMENT
    return Allocation(start + skipped, padded[skipped : skipped + size])


def adopt(low: int, high: int, owner: Any = None, device: Device = CPU) -> Allocation:
    """Return the allocation for memory that belongs to `owner`: the one that it already has, if it overlaps any."""
    with _lock:
        overlapping = _index.take_overlapping(low, high)
        if not overlapping:
            return Allocation(low, _borrow(low, high, [owner], device), [owner], device)
        _index.recent.add(known := overlapping[0])
        if low < known.address or high > known.address + known.bytes.size:
            low, high = min(low, overlapping[-1].address), max(high, known.address + known.bytes.size)
            known.owners = [*(other.bytes for other in overlapping), owner]
            known.address, known.bytes = low, _borrow(low, high, known.owners, known.device)
        elif owner is not None and known.owners and all(other is None for other in known.owners):
            known.owners = [owner]
        return known


def _borrow(low: int, high: int, owners: Sequence[Any], device: Device) -> Any:
    if isinstance(device, Accelerator):
        return DeviceView(device, owners, low, [high - low])
    memory: Any = (ctypes.c_uint8 * (high - low)).from_address(low)
    memory.owners = owners
    return np.frombuffer(memory, np.uint8)


def byte_range(shape: Sequence[int], strides: Sequence[int], item_size: int) -> tuple[int, int]:
    """Where a strided view starts and ends, counted from its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides)]
    return sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0) + item_size
