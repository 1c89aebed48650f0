"""Snapshots that are taken lazily: each part of memory is copied just before the first write to it."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from treadle.runtime.memory.allocation import Allocation


class LazySnapshot:
    """What memory held at one moment, provided that `save` hears of every write since. It keeps no array alive."""

    def __init__(self) -> None:
        self._edges: WeakKeyDictionary[Allocation, list[int]] = WeakKeyDictionary()
        """The addresses at which saved ranges start and end, by turns and in order."""
        self._parts: WeakKeyDictionary[Allocation, dict[int, Any]] = WeakKeyDictionary()

    def covers(self, memory: Allocation, low: int, high: int) -> bool:
        edges = self._edges.get(memory, ())
        position = bisect.bisect_right(edges, low)
        return position % 2 == 1 and high <= edges[position]

    def save(self, memory: Allocation, low: int, high: int) -> None:
        edges, parts = self._edges.setdefault(memory, []), self._parts.setdefault(memory, {})
        first, end = bisect.bisect_left(edges, low), bisect.bisect_right(edges, high)
        starts_outside, ends_outside = first % 2 == 0, end % 2 == 0
        gaps = [low] * starts_outside + edges[first:end] + [high] * ends_outside
        for start, stop in zip(gaps[::2], gaps[1::2]):
            if start < stop:
                parts[start] = _bytes(memory, start, stop - start).copy()
        edges[first:end] = [low] * starts_outside + [high] * ends_outside

    def restore(self, others: Sequence[LazySnapshot] = ()) -> None:
        """Take memory back to the moment. To the `others` this is a write."""
        for memory, start, content in self._contents():
            for other in others:
                other.save(memory, start, start + content.size)
            _bytes(memory, start, content.size)[...] = content

    def swap(self) -> None:
        """Take memory to the moment, and stand for the present instead."""
        for memory, start, content in self._contents():
            view = _bytes(memory, start, content.size)
            self._parts[memory][start] = view.copy()
            view[...] = content

    def changed(self) -> dict[Allocation, tuple[int, int]]:
        """For each allocation that now holds something else, a range of addresses that covers the changes."""
        ranges: dict[Allocation, tuple[int, int]] = {}
        for memory, start, content in self._contents():
            if not np.array_equal(np.asarray(_bytes(memory, start, content.size)), np.asarray(content)):
                low, high = ranges.get(memory, (start, start))
                ranges[memory] = min(low, start), max(high, start + content.size)
        return ranges

    def _contents(self) -> Iterator[tuple[Allocation, int, Any]]:
        for memory, parts in list(self._parts.items()):
            for start in list(parts):
                yield memory, start, parts[start]


def _bytes(memory: Allocation, start: int, size: int) -> Any:
    return memory.view(start, [size], [1], np.uint8)
