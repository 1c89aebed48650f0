"""Which memory is read before it is written again, at the end of each segment of a checkpoint.

Any write counts as replacing an allocation, as when a list is filled anew and its tail is left alone.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from treadle.runtime.commands.command import Command, Move
from treadle.runtime.commands.handlers import Handler
from treadle.runtime.commands.launches import Launch
from treadle.runtime.memory.regions import Allocation, Region


class FirstAccesses(Handler):
    """Those of the commands that pass through it, whether or not they are recorded."""

    def __init__(self, memories: Collection[Allocation]) -> None:
        self._unseen = set(memories)
        self.is_read: dict[Allocation, bool] = {}

    def submit(self, command: Command) -> None:
        if self._unseen:
            self._note(command.reads(), True)
            self._note(command.writes(), False)
        self.below.submit(command)

    def _note(self, regions: Iterable[Region], is_read: bool) -> None:
        found = self._unseen.intersection(region._memory for region in regions)
        self._unseen -= found
        self.is_read |= dict.fromkeys(found, is_read)


def read_by(steps: Iterable[Command], memories: Collection[Allocation]) -> set[Allocation]:
    """Those whose values some steps of a tape read. The undo log shows each write, even one that is not recorded."""
    unseen = set(memories)
    overwritten: set[Allocation] = set()
    found: set[Allocation] = set()
    for step in steps if unseen else ():
        if isinstance(step, Move):
            overwritten.add(step.source._memory)
        elif read := unseen.intersection(source._memory for source in step.reads()):
            updated = {target._memory for target in step.writes()} if isinstance(step, Launch) else set()
            found |= read - (overwritten - updated)
            unseen -= read
            if not unseen:
                break
    return found
