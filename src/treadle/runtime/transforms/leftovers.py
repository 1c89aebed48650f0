"""What a backward pass leaves in a gradient, which a later pass must not take for a seed.

The gradient of a buffer that a tape writes is a seed when a pass starts, and a result when it ends. So the pass leaves
a `Leftover` to watch it. That costs a copy only if something changes a part of the gradient before the next pass.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from numpy.typing import NDArray

from treadle.runtime.commands.command import Command, Copy, Fill, Move, Reset
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import Level
from treadle.runtime.memory.buffers import Buffer, float_views
from treadle.runtime.memory.regions import Allocation, Region, Watcher, contents, covers, overlap, span
from treadle.runtime.transforms.gradients import zeros_like
from treadle.runtime.transforms.recording import Interval

_LARGEST_COMPARED = 1 << 18
"""Bytes. A gradient that another library can write is copied, to find such writes, only if it is so small."""


class Leftover(Watcher):
    """It must not refer to the gradient's memory, which refers to it."""

    def __init__(self, grad: Buffer, interval: Interval, views: Collection[Buffer], is_seeded: bool) -> None:
        self.interval = interval
        self.start = interval.start
        """The interval's changes with each replay of a graph."""
        self.is_seeded = is_seeded
        """Whether the user is seen to set seeds here. A pass that is given no others then takes all that it holds."""
        self.earlier: Buffer | None = None
        """A copy, once the gradient may have changed."""
        self.is_ambiguous = False
        self.for_this_tape: Buffer | None = None
        self.for_others: Buffer | None = None
        """With `retain_grad`, the parts that are still seeds. Otherwise none is for this tape, and all for others."""
        self._view = grad._address, grad._layout
        self._views = {(view._address, view._layout) for view in views}

    @property
    def is_retained(self) -> bool:
        return self.for_others is not None

    def is_before(self, interval: Interval) -> bool:
        """Whether it is from an earlier tape, or from an earlier replay of the same one."""
        return self.interval.end < interval.start or (self.interval is interval and self.start != interval.start)

    def watch(self, memory: Allocation, level: Level) -> None:
        self.level = level
        memory.watchers.add(self)
        if memory.is_shared and level is EXECUTOR:
            self.before_sharing(memory)

    def gradient(self, memory: Allocation) -> Buffer:
        return Buffer._on(self._view[1], memory, self._view[0])

    def before_write(self, command: Command, target: Region) -> None:
        memory = target._memory
        own = Region(memory, *self._view)
        if not overlap(own, target):
            return
        is_assignment = isinstance(command, Fill | Copy)
        if (is_assignment and covers(target, own)) or (isinstance(command, Fill) and self._views <= command.views):
            memory.watchers.discard(self)
            return
        earlier = self._copy(memory)
        if not is_assignment:
            self.is_seeded = not self.is_retained
        elif _lies_within(target, own):
            part = Region(earlier._memory, earlier._address + target._address - own._address, target._layout)
            self.level.submit(Reset([part]))

    def before_sharing(self, memory: Allocation) -> None:
        layout = self._view[1]
        if self.level is EXECUTOR and (layout.high - layout.low <= _LARGEST_COMPARED or self.is_retained):
            self._copy(memory)
        else:
            self.is_ambiguous = self.earlier is None

    def _copy(self, memory: Allocation) -> Buffer:
        if self.earlier is None:
            self.earlier = zeros_like(grad := self.gradient(memory))
            self.level.submit(Move(self.earlier, grad))
        return self.earlier

    def holds_result(self, memory: Allocation, regions: Iterable[Region]) -> bool:
        """Whether it still holds a result that is not zero, in any of some regions of the gradient."""
        own = self.gradient(memory)

        def bits_in(twin: Buffer, region: Region) -> list[NDArray[Any]]:
            return _bits(Buffer._on(region._layout, twin._memory, twin._address + region._address - own._address))

        def is_in(region: Region) -> bool:
            present = bits_in(own, region)
            earlier = present if self.earlier is None else bits_in(self.earlier, region)
            if self.for_others is None or self.for_this_tape is None:
                return any(((a == b) & (a != 0)).any() for a, b in zip(present, earlier))
            seeds = zip(present, earlier, bits_in(self.for_others, region), bits_in(self.for_this_tape, region))
            return any(((a == b) & (c != d)).any() for a, b, c, d in seeds)

        return is_in(own) and any(is_in(region) for region in regions if _lies_within(region, own))

    def holds_seed(self, memory: Allocation) -> bool:
        """Whether something other than zero has been written since."""
        if self.earlier is None:
            return False
        return any(((a != b) & (a != 0)).any() for a, b in zip(_bits(self.gradient(memory)), _bits(self.earlier)))


def leftovers_in(grad: Buffer, level: Level) -> list[Leftover]:
    leftovers = [watcher for watcher in tuple(grad._memory.watchers) if isinstance(watcher, Leftover)]
    return [own for own in leftovers if own.level is level and overlap(Region(grad._memory, *own._view), grad)]


def is_nonzero(grad: Buffer) -> bool:
    return any(part.any() for part in _bits(grad))


def _bits(grad: Buffer) -> list[NDArray[Any]]:
    return [contents(view) << 1 for view in float_views(grad)]  # Without the sign, for -0.0.


def _lies_within(inner: Region, outer: Region) -> bool:
    return span(outer)[0] <= span(inner)[0] and span(inner)[1] <= span(outer)[1]
