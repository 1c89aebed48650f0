"""Which of many allocations are watched. A replay must know that without a look at each of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from treadle.runtime.memory.regions import Allocation, Watcher, watch_changes


class Watched:
    """An index of a collection of allocations. It may list some that are no longer watched."""

    def __init__(self, memories: Collection[Allocation]) -> None:
        self._memories = memories
        self._count = -1
        self._by_watcher: dict[Watcher, list[Allocation]] = {}
        self._counted: list[Allocation] = []

    def by(self, level: object) -> list[tuple[Watcher, list[Allocation]]]:
        """The watchers that some level tells of writes, each with its allocations."""
        if self._count != watch_changes.count:
            self._index()
        return [pair for pair in self._by_watcher.items() if pair[0].level is level]

    def counted(self) -> list[Allocation]:
        """Those whose writes by another library are counted."""
        if self._count != watch_changes.count:
            self._index()
        return self._counted

    def _index(self) -> None:
        count = watch_changes.count
        by_watcher: defaultdict[Watcher, list[Allocation]] = defaultdict(list)
        for memory in self._memories:
            for watcher in (*memory.watchers,):
                by_watcher[watcher] += (memory,)
        self._by_watcher = by_watcher
        self._counted = [memory for memory in self._memories if memory.foreign_writes]
        self._count = count
