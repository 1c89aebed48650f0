"""Finding allocations by address, so that memory which is borrowed twice, or borrowed back, has one allocation."""

from __future__ import annotations

import bisect
import operator
import os
import threading
from weakref import WeakKeyDictionary, WeakSet, ref

from treadle.runtime.memory.exposure import expose
from treadle.runtime.memory.regions import Allocation, MemorySpace, Region, watch_changes

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    _reset = _lock._at_fork_reinit  # type: ignore[attr-defined]
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_reset)


class _Index:
    """The allocations in the order of their addresses. It is sorted, and cleared of the dead, only when it is asked."""

    def __init__(self) -> None:
        self.recent: list[ref[Allocation]] = []
        """Any thread may append to this without the lock."""
        self.recent_limit = 0
        self._entries: list[tuple[int, ref[Allocation]]] = []
        self._limit = 0

    def drop_dead(self) -> None:
        count = len(self.recent)
        self.recent[:count] = [entry for entry in self.recent[:count] if entry() is not None]
        self.recent_limit = 2 * len(self.recent) + 64

    def take_overlapping(self, low: int, high: int) -> list[Allocation]:
        """Remove and return the allocations that overlap a range, from the highest."""
        entries = self._entries
        start_of = operator.itemgetter(0)
        while self.recent:
            if (memory := self.recent.pop()()) is not None and memory.size:
                bisect.insort(entries, (memory.address, ref(memory)), key=start_of)
        if len(entries) > self._limit:
            entries[:] = [entry for entry in entries if entry[1]() is not None]
            self._limit = 2 * len(entries) + 64
        found: list[Allocation] = []
        first = end = bisect.bisect_left(entries, high, key=start_of)
        while first and ((other := entries[first - 1][1]()) is None or low < other.address + other.size):
            if other is not None:
                found.append(other)
            first -= 1
        del entries[first:end]
        return found


_index = _Index()
_views: WeakKeyDictionary[Allocation, WeakSet[Region]] = WeakKeyDictionary()
"""The arrays on each borrowed allocation, which must move if it is absorbed."""


def indexed(memory: Allocation) -> Allocation:
    """Let an allocation be found by its addresses."""
    _index.recent.append(ref(memory))
    if len(_index.recent) > _index.recent_limit:
        with _lock:
            _index.drop_dead()
    return memory


def note_borrower(view: Region) -> None:
    with _lock:
        _views.setdefault(view._memory, WeakSet()).add(view)


def allocation_at(low: int, high: int) -> Allocation | None:
    """The living allocation that holds a range, if there is one."""
    with _lock:
        found = _index.take_overlapping(low, high)
        _index.recent += map(ref, found)
    return next((memory for memory in found if memory.address <= low and high <= memory.address + memory.size), None)


def adopt(low: int, high: int, owner: object, device: MemorySpace) -> Allocation:
    """Return the allocation for memory that belongs to `owner`: the one that it already has, if it overlaps any."""
    with _lock:
        overlapping = _index.take_overlapping(low, high)
        if not overlapping:
            memory = Allocation(device, low, high - low, None, device.host_view(low, high, owner))
            memory.owners = [owner]
            memory.is_shared = True
            if memory.host is not None:
                expose(memory, memory)
            return indexed(memory)
        memory = indexed(overlapping[0])
        if low < memory.address or high > memory.address + memory.size:
            _grow(memory, min(low, overlapping[-1].address), high, overlapping[1:], owner)
        elif owner is not None and memory.owners and all(other is None for other in memory.owners):
            memory.owners = [owner]
        return memory


def _grow(memory: Allocation, low: int, high: int, parts: list[Allocation], owner: object) -> None:
    high = max(high, memory.address + memory.size)
    memory.owners = [*((part.storage, part.owners) for part in (memory, *parts)), owner]
    memory.address = low
    memory.size = high - low
    memory.host = memory.device.host_view(low, high, memory.owners)
    for part in parts:
        memory.absorbed = [*memory.absorbed, part, *part.absorbed]
        memory.references |= part.references
        memory.watchers |= part.watchers
        for alias in (part, *part.absorbed):
            alias.watchers = memory.watchers
        watch_changes.count += 1
        for view in list(_views.pop(part, ())):
            view._memory = memory
            note_borrower(view)
