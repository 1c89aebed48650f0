"""Memory that the segments of a captured checkpoint use in turn.

A graph keeps all memory that its commands name, and so would keep what every segment saves. But it runs those commands
in order. So once no more commands can come to read some room or some log, later ones may write there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from treadle.runtime.commands.handlers import Level
from treadle.runtime.commands.launches import Launch
from treadle.runtime.memory.regions import Region
from treadle.runtime.transforms.capture import Capture
from treadle.runtime.transforms.snapshots import Arena, kind_of_room, room_for

T = TypeVar("T")
Vacant = defaultdict[Hashable, list[Any]]

_vacant: WeakKeyDictionary[Capture, Vacant] = WeakKeyDictionary()


class Lease(Arena):
    """What it takes goes back to the capture when the lease is dropped. Outside a capture it is a plain arena."""

    def __init__(self, level: Level) -> None:
        super().__init__()
        self._is_captured = level.is_deferred
        self._vacant = _vacant_in(level.base) if isinstance(level.base, Capture) else defaultdict(list)
        self._taken: list[tuple[Hashable, object]] = []

    def room_for(self, region: Region) -> Region:
        if not self._is_captured or region._memory.references:
            return super().room_for(region)
        dense = region._layout.dense
        block = self._take((kind_of_room(region), dense.high), lambda: room_for(region)._memory)
        return Region(block, block.address, dense)

    def lend_log(self, launch: Launch) -> None:
        """The launch has only been captured, and so has not used the log that it was made with."""
        if launch.log is not None:
            launch.log = self._take((launch.plan, launch.plan.log_form(launch.packed)), lambda: launch.log)
        if launch.dual is not None:
            self.lend_log(launch.dual)

    def _take(self, kind: Hashable, make: Callable[[], T]) -> T:
        item: T = self._vacant[kind].pop() if self._vacant[kind] else make()
        self._taken.append((kind, item))
        return item

    def __del__(self) -> None:
        for kind, item in self._taken:
            self._vacant[kind].append(item)


def _vacant_in(capture: Capture) -> Vacant:
    if capture not in _vacant:
        _vacant[capture] = defaultdict(list)
        capture.at_finish.append(lambda: _vacant.pop(capture).clear())
    return _vacant[capture]
