"""Finding out which of some arrays a function writes, whether or not a tape records that."""

from __future__ import annotations

from collections.abc import Iterable

from treadle.runtime.commands.command import Command
from treadle.runtime.commands.handlers import stack
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Allocation, Region, Watcher, overlap


class Writes(Watcher):
    """After a `with` block, `found` holds the buffers that were written in it."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.found: set[Buffer] = set()
        self._by_memory: dict[Allocation, list[Buffer]] = {}
        for buffer in buffers:
            self._by_memory.setdefault(buffer._memory, []).append(buffer)

    def __enter__(self) -> Writes:
        self.level = stack.top.level
        for memory in self._by_memory:
            memory.watch(self)
        return self

    def __exit__(self, *exception: object) -> None:
        for memory in self._by_memory:
            memory.watchers.discard(self)

    def before_write(self, command: Command, target: Region) -> None:
        self.found.update(buffer for buffer in self._by_memory.get(target._memory, ()) if overlap(buffer, target))
