"""Objects that kernels reach by an id, such as meshes, and how a launch finds the arrays behind its ids.

An id is the address of a record, a struct whose first field is that id again. The lowest bits of an id hold the kind
of the object, and the highest count the uses of the address. The memory of a record is never freed, so a kernel can
always tell that an id is no longer in use.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from treadle import runtime
from treadle.runtime.arrays.array import array
from treadle.runtime.memory.allocation import Allocation
from treadle.runtime.recording import current, paused
from treadle.runtime.tapes.hidden_writes import unwatched
from treadle.types.scalars import int64, uint8, uint64
from treadle.types.structs import arrays_in

KIND_BITS, ADDRESS_BITS = 6, 48
_MAX_USES = 2**15 - 1
"""An id is a positive int64 too, since PyTorch has little use for uint64."""

live: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
_vacant: defaultdict[Any, list[tuple[array[Any], int]]] = defaultdict(list)
_holders: weakref.WeakKeyDictionary[Allocation, weakref.WeakSet[Handle]] = weakref.WeakKeyDictionary()
_written_by: weakref.WeakKeyDictionary[Any, set[Handle]] = weakref.WeakKeyDictionary()
"""A graph that writes a header keeps its handle, or it would write over the next to get that address."""


class Handle:
    """An id, which is valid while this lives."""

    def __init__(self, kind: int, record_type: Any, device: Any) -> None:
        vacant = _vacant[str(device), record_type._size_]
        try:
            self.header, uses = vacant.pop()
        except IndexError:
            self.header, uses = array(dtype=uint8, shape=record_type._size_, device=device), 0
        self.id: int = (uses + 1) << ADDRESS_BITS | self.header.ptr | kind
        self.record_type = record_type
        self.record = Record(record_type(id=self.id))
        self.captured: dict[bytes, Record] = {}
        """The other records that the header may hold, since only the replay of a graph writes what it has captured."""
        self.was_patched = False
        self.only_searched: list[array[Any]] = []
        """Arrays of floats that are loaded with no gradient. An adjoint that does not search has no need of them."""
        with _unobserved():
            self.write(self.record.packed)
        live[self.id] = self
        weakref.finalize(self, _vacate, vacant, self.header, uses + 1).atexit = False

    def publish(self, **fields: Any) -> None:
        """Change some fields of the record, for the launches that follow."""
        earlier, self.record = self.record, Record(self.record_type(**vars(self.record.content) | fields))
        for each in self.record.arrays:
            _holders.setdefault(each._memory, weakref.WeakSet()).add(self)
        self.write(self.record.packed)
        if current.graph is not None:
            _written_by.setdefault(current.graph, set()).add(self)
            for record in (earlier, self.record):
                self.captured.setdefault(record.packed, record)

    def write(self, packed: bytes) -> None:
        with paused():
            self.header.assign(np.frombuffer(packed, np.uint8))

    @property
    def arrays(self) -> list[array[Any]]:
        return [self.header, *(each for record in (self.record, *self.captured.values()) for each in record.arrays)]


class Record:
    """One state of a handle."""

    def __init__(self, content: Any) -> None:
        self.content, self.packed = content, bytes(content)
        self._descriptors = list(map(bytes, self.arrays))

    @cached_property
    def arrays(self) -> list[array[Any]]:
        return [each for each in arrays_in(self.content, type(self.content)) if each is not None]

    @property
    def has_other_gradients(self) -> bool:
        """Whether an array has been given another `grad` since the record was packed."""
        return list(map(bytes, self.arrays)) != self._descriptors


class Named:
    """The objects whose ids a launch was given, as they were then. It keeps them alive."""

    def __init__(self, ids: Iterable[int]) -> None:
        handles = [handle for number in dict.fromkeys(ids) if (handle := live.get(number))] if live else []
        for handle in handles:
            if handle.record.has_other_gradients:
                handle.publish()
        self.records = {handle: handle.record for handle in handles}
        self.arrays = {each: each not in handle.only_searched for handle in handles for each in handle.arrays}
        """For each, whether anything but a search reads it."""

    def attach_gradients(self, batch: Any = None) -> None:
        """Let an adjoint find the gradients that the arrays have now. The `batch` of earlier adjoints runs first."""
        for handle, record in self.records.items():
            if handle.was_patched or record.has_other_gradients:
                if batch is not None:
                    batch.flush()
                handle.was_patched = True
                # No undo log needs to know: nothing but an adjoint reads these fields, and each will come by here.
                with unwatched([handle.header._memory]):
                    handle.write(bytes(record.content))


def ids_in(arrays: Sequence[array[Any]]) -> Iterator[int]:
    """Whatever may be an id among the elements of some arrays."""
    for given in arrays:
        if given.size and any(leaf in (int64, uint64) for _, leaf in given.dtype._leaves_):
            if current.graph is not None:  # The array may hold other ids at a replay.
                yield from list(live)
                return
            words = np.frombuffer(given.numpy().tobytes(), np.int64)
            yield from np.unique(words[words >> ADDRESS_BITS > 0]).tolist()


def arrays_behind_ids(among: Iterable[array[Any]] | None = None) -> list[array[Any]]:
    """The arrays that some id leads to: all, or those that share an allocation with one `among` these."""
    if among is None:
        return [each for handle in list(live.values()) for each in handle.record.arrays]
    memories = [given._memory for given in among if given._memory in _holders]
    found = (each for memory in memories for handle in _holders[memory] for each in handle.record.arrays)
    return list(dict.fromkeys(each for each in found if each._memory in memories))


@contextmanager
def _unobserved() -> Iterator[None]:
    """Work that happens now, and that no tape, graph or other observer hears of."""
    saved = dict(vars(current))
    vars(current).clear()
    try:
        yield
    finally:
        vars(current).update(saved)


def _vacate(vacant: list[tuple[array[Any], int]], header: array[Any], uses: int) -> None:
    header._memory.watchers.clear()
    with _unobserved():
        runtime.transfers.clear([header])
    (vacant if uses < _MAX_USES else _vacant["worn out"]).append((header, uses))
