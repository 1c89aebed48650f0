"""Saving memory before it is overwritten, by commands, so that graphs and forward mode follow that too."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from weakref import WeakKeyDictionary, WeakSet, ref

import numpy as np

from treadle.runtime.commands.command import Command, Move
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import Handler, Level, stack
from treadle.runtime.devices import CPU
from treadle.runtime.devices.cpu.blocks import address_of
from treadle.runtime.devices.cpu.plans import CpuWork
from treadle.runtime.memory.access_sets import Coverage, View
from treadle.runtime.memory.regions import Allocation, Region, host_region

_LARGEST_SHARED = 1 << 13
_LARGEST_CHUNK = 1 << 17
SAVED_WHOLE = 1 << 16
"""Bytes. To copy so few is quicker than to find out which of them a launch writes."""
never_rewound: WeakSet[Allocation] = WeakSet()
"""Memory in which the steps of a checkpoint leave their choices, so that they make the same when they are run again."""


def room_for(region: Region) -> Region:
    """A dense region of the same shape, in new memory."""
    dense = region._layout.dense
    memory = region._memory.device.allocate(dense.high, False)
    return Region(memory, memory.address, dense)


def kind_of_room(region: Region) -> Hashable:
    """Only regions of one kind may share an allocation. Its shadow would give one to all that is restored from it."""
    return region._memory.device, stack.top.level.shadowing(region)


def copy_of(source: Region) -> Region:
    """It is made at once, even in a capture."""
    room = room_for(source)
    room._memory.references = dict(source._memory.references)
    Move(room, source).run()
    return room


class Arena:
    """Room for saved values that are freed together. Small ones share an allocation, which is far quicker."""

    def __init__(self) -> None:
        self._chunks: dict[Hashable, tuple[Allocation, int]] = {}
        """The latest for each kind of room, and how much of it is used."""

    def save(self, region: Region, level: Level) -> Move:
        """Submit a move of some region to here, and return it."""
        memory = region._memory
        is_small = region._layout.is_contiguous and region._layout.high <= SAVED_WHOLE
        if is_small and level is EXECUTOR and memory.device is CPU and not memory.references:
            return SmallMove(region)
        level.submit(move := Move(self.room_for(region), region))
        return move

    def room_for(self, region: Region) -> Region:
        dense = region._layout.dense
        size = dense.high + 15 & -16
        memory = region._memory
        if size > _LARGEST_SHARED or memory.references:
            return room_for(region)
        kind = kind_of_room(region)
        chunk, start = self._chunks.get(kind, (None, 0))
        if chunk is None or start + size > chunk.size:
            chunk = memory.device.allocate(min(4 * max(size, start), _LARGEST_CHUNK), False)
            start = 0
        self._chunks[kind] = chunk, start + size
        return Region(chunk, chunk.address + start, dense)


class SmallMove(Move):
    """A few contiguous bytes of the host's, saved at once. That is several times quicker than to find them room."""

    __slots__ = ("_content", "_target")
    device = CPU

    def __init__(self, source: Region) -> None:
        self.source = source
        memory = source._memory
        start = source._address - memory.address
        self._content = memory.host[start : start + source._layout.high].tobytes()  # type: ignore[index]

    @property
    def target(self) -> Region:  # type: ignore[override]
        if not hasattr(self, "_target"):
            self._target = host_region(np.frombuffer(self._content, np.uint8))
            self._target._layout = self.source._layout.dense
        return self._target

    def undoing(self) -> CpuWork | None:
        """The work that brings the bytes back, unless the executor must note that."""
        memory = self.source._memory
        for watcher in memory.watchers:
            if watcher.level is EXECUTOR:
                return None
        if memory.references:
            return None
        return CPU.moving(self.source._address, address_of(self._content), len(self._content)), None, self


class Snapshot:
    """What memory held at one moment, provided that all is saved before it is written. It keeps no memory alive."""

    def __init__(self, find_room: Callable[[Region], Region] = room_for) -> None:
        self._find_room = find_room
        self._saved: WeakKeyDictionary[Allocation, tuple[Coverage, list[tuple[View, Region]]]] = WeakKeyDictionary()

    def saves(self, regions: Iterable[Region]) -> list[Command]:
        """The commands that save whatever it lacks of some regions."""
        moves: list[Command] = []
        for region in regions:
            if (saved := self._saved.get(region._memory)) is None:
                saved = self._saved[region._memory] = Coverage(), []
            for part in saved[0].add(region):
                room = self._find_room(part)
                saved[1].append(((part._address, part._layout), room))
                moves.append(Move(room, part))
        return moves

    def restores(self, others: Sequence[Snapshot] = ()) -> list[Command]:
        """The commands that take memory back to the moment. To the `others` that is a write."""
        pairs = list(self.parts())
        saves = [move for other in others for move in other.saves(region for region, _ in pairs)]
        return [*saves, *(Move(region, content) for region, content in pairs)]

    def parts(self) -> Iterator[tuple[Region, Region]]:
        """Each saved region and its content. Where two overlap, the later has the older values."""
        for memory, (_, parts) in list(self._saved.items()):
            for view, content in reversed(parts):
                yield Region(memory, *view), content


class Saver(Handler):
    """Has some snapshots save what the commands that pass through it overwrite."""

    def __init__(self, snapshots: Sequence[Snapshot], matters: Callable[[Region], bool]) -> None:
        self.snapshots = snapshots
        self._matters = matters
        self._saved_whole: set[object] = set()

    def submit(self, command: Command) -> None:
        if self.must_expand(command):
            self.expand(command)
            return
        for target in command.writes():
            view = ref(target._memory), target._address, target._layout
            if view not in self._saved_whole and self._matters(target) and self._save(command, target):
                self._saved_whole.add(view)
        self.below.submit(command)

    def _save(self, command: Command, target: Region) -> bool:
        """Return whether all of the target is saved."""
        layout = target._layout
        parts = [target] if layout.high - layout.low <= SAVED_WHOLE else list(command.footprints(target, False))
        is_whole = 2 * sum(part._layout.size for part in parts) >= layout.size
        for snapshot in self.snapshots:
            for move in snapshot.saves((target,) if is_whole else parts):
                self.level.submit(move)
        return is_whole
