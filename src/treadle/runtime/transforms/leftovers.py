"""What a backward pass leaves in a gradient, which a later pass must not take for a seed.

The gradient of a buffer that a tape writes is a seed when a pass starts, and a result when it ends. So the pass has it
watched. That costs a copy only if something changes a part of the gradient before the next pass.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from numpy.typing import NDArray

from treadle.runtime.commands.command import Command, Copy, Custom, Fill, Move, Reset
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import Control, Level
from treadle.runtime.memory.access_sets import View
from treadle.runtime.memory.buffers import Buffer, float_views
from treadle.runtime.memory.regions import (
    Allocation,
    MemorySpace,
    Region,
    Watcher,
    contents,
    covers,
    layouts_overlap,
    overlap,
    span,
    watch_changes,
)
from treadle.runtime.transforms.flags import Flag, Pair, with_zeros
from treadle.runtime.transforms.gradients import zeros_like
from treadle.runtime.transforms.intervals import Interval

_LARGEST_COMPARED = 1 << 18
"""Bytes. A gradient that another library can write is copied, to find such writes, only if it is so small."""
_MOST_ASSIGNED = 16


class Leftover:
    """What one pass left in one gradient. It must not refer to that memory, which refers to it."""

    seeded_if: Sequence[bool | Flag] = ()
    """If any holds, the user is seen to set seeds here. A pass that is given no others then takes all that it holds."""
    earlier: Buffer | None = None
    """A copy, once the gradient may have changed, with zeros for the parts that have been replaced."""
    is_ambiguous = False
    for_this_tape: Buffer | None = None
    for_no_seeds: Buffer | None = None
    for_others: Buffer | None = None
    """With `retain_grad`, the parts that are still seeds for a pass of this tape, for one that is given no seeds, and
    for other tapes. Otherwise none is for this tape, and all for others."""

    def __init__(self, whole: View, views: set[View]) -> None:
        """The tape knows the gradient by `views`."""
        self.whole = whole
        self._views = views
        self._assigned: list[View] = []
        """Parts that have been replaced. To list them spares a copy of a long history when one row gets a seed."""

    @property
    def is_retained(self) -> bool:
        return self.for_others is not None

    def gradient(self, memory: Allocation) -> Buffer:
        return Buffer._on(self.whole[1], memory, self.whole[0])

    def survives(self, command: Command, target: Region, level: Level) -> bool:
        """Prepare for a write, unless that leaves nothing of it."""
        memory = target._memory
        own = Region(memory, *self.whole)
        if not overlap(own, target):
            return True
        is_assignment = command.replaces(target)
        if (is_assignment and covers(target, own)) or (isinstance(command, Fill) and self._views <= command.views):
            return False
        if isinstance(command, Fill | Copy) and _lies_within(target, own):
            self._assigned = [*self._assigned, (target._address, target._layout)]
            if self.earlier is not None or len(self._assigned) > _MOST_ASSIGNED:
                self.copy(memory, level)
        else:
            self.copy(memory, level)
            if not (isinstance(command, Fill | Copy) or (self.is_retained and command.is_internal)):
                self.seeded_if = [True]
        return True

    def before_sharing(self, memory: Allocation, level: Level) -> None:
        layout = self.whole[1]
        if level is EXECUTOR and (layout.high - layout.low <= _LARGEST_COMPARED or self.is_retained):
            self.copy(memory, level)
        else:
            self.is_ambiguous = self.earlier is None

    @property
    def is_untouched(self) -> bool:
        return self.earlier is None and not self._assigned

    def copy(self, memory: Allocation, level: Level) -> Buffer:
        """Return `earlier`, which is made if need be."""
        grad = self.gradient(memory)
        if self.earlier is None:
            self.earlier = zeros_like(grad)
            level.submit(Move(self.earlier, grad))
        if self._assigned:
            sides = dict.fromkeys([self.earlier, self.for_this_tape, self.for_no_seeds, self.for_others])
            parts = [Region(memory, *view) for view in self._assigned]
            level.submit(Reset([_twin(part, grad, side) for side in sides if side is not None for part in parts]))
            self._assigned = []
        return self.earlier

    def take_after(self, other: Leftover, part: Buffer) -> None:
        """Stand for a copy of a part of another's gradient. The other's buffers may be a graph's, which reuses them."""
        whole = other.gradient(part._memory)

        @cache
        def copied(side: Buffer | None) -> Buffer | None:
            if side is None:
                return None
            EXECUTOR.submit(Move(own := zeros_like(part), _twin(part, whole, side)))
            return own

        self.earlier = None if other.is_untouched else copied(other.copy(part._memory, EXECUTOR))
        self.for_this_tape = copied(other.for_this_tape)
        self.for_no_seeds = copied(other.for_no_seeds)
        self.for_others = copied(other.for_others)
        self.seeded_if = other.seeded_if
        self.is_ambiguous = other.is_ambiguous

    def holds_result(self, memory: Allocation, regions: Iterable[Region]) -> bool:
        """Whether it still holds a result that is not zero, in any of some regions of the gradient."""
        own = self.gradient(memory)
        if own._layout.high <= _LARGEST_COMPARED and not (self.is_retained or is_nonzero(own)):
            return False
        for present, earlier, *seeds in self._compared(memory, regions):
            if seeds or is_nonzero(present):
                bits = _bits(present)
                sides = map(_bits, seeds) if seeds else (bits, [0] * len(bits))
                if any(((a == b) & (c != d)).any() for a, b, c, d in zip(bits, _bits(earlier), *sides)):
                    return True
        return False

    def flag_result(self, memory: Allocation, regions: Iterable[Region]) -> Flag:
        """The same, without a wait."""
        flag = Flag(memory.device)
        for present, earlier, *seeds in self._compared(memory, regions):
            flag.set_if_any(equal=(present, earlier), unequal=seeds or with_zeros(present))
        return flag

    def _compared(self, memory: Allocation, regions: Iterable[Region]) -> Iterator[list[Buffer]]:
        """For each region, what it holds and what it held. If it is retained, also its seeds for others and its own."""
        own = self.gradient(memory)
        assigned = [Region(memory, *view) for view in self._assigned]
        seeds = [seed for seed in (self.for_others, self.for_this_tape) if seed is not None]
        exact = copy.copy(self)
        seen: set[View] = set()
        for region in regions:
            if (view := (region._address, region._layout)) in seen or not _lies_within(region, own):
                continue
            seen.add(view)
            if self.is_retained or not any(covers(other, region) for other in assigned):
                if any(overlap(other, region) for other in assigned):
                    exact.copy(memory, EXECUTOR)
                earlier = own if exact.earlier is None else exact.earlier
                yield [_twin(region, own, side) for side in (own, earlier, *seeds)]

    def holds_seed(self, memory: Allocation) -> bool:
        """Whether something other than zero has been written since."""
        own = self.gradient(memory)
        if self.earlier is None:
            return any(is_nonzero(_twin(Region(memory, *view), own, own)) for view in self._assigned)
        return any(((a != b) & (a != 0)).any() for a, b in zip(_bits(own), _bits(self.earlier)))

    def changes(self, memory: Allocation) -> list[Pair]:
        """The parts that may have been written since, each beside what it would hold otherwise."""
        own = self.gradient(memory)
        if self.earlier is None:
            return [with_zeros(_twin(Region(memory, *view), own, own)) for view in self._assigned]
        return [(own, self.earlier)]


class Leftovers(Watcher):
    """All that one pass left. Mostly one `zero` clears them together, so a `Leftover` is made only on demand."""

    def __init__(self, interval: Interval, outputs: Sequence[Buffer]) -> None:
        self.interval = interval
        self.start = interval.start
        """The interval's changes with each replay of a graph."""
        self.is_renewed = False
        """Whether a graph leaves them after each replay. It then stays among the watchers when they are cleared."""
        self.hand_over: Callable[[], None] | None = None
        """In a capture, what has each replay leave them at the present point, for a pass that Python will run."""
        self.made: dict[int, list[Leftover]] = {}
        """By the id of an allocation, those that have been asked for and are still there."""
        gradients = [output.grad for output in outputs]
        self._owners = [id(grad._memory) for grad in gradients]
        self._views = [(grad._address, grad._layout) for grad in gradients]
        """Those of the gradients that the tape knows."""
        self._wholes = {
            view: (whole._address, whole._layout)
            for view, output in zip(self._views, outputs)
            if output._base is not None and (whole := output._root.grad) is not None
        }
        self._last_cleared: weakref.ref[Fill] | None = None
        self._seeded: list[tuple[View, bool | Flag]] = []
        for grad in gradients:
            grad._memory.watchers.add(self)
        watch_changes.count += 1

    @cached_property
    def _views_by_owner(self) -> dict[int, list[View]]:
        found: dict[int, list[View]] = {}
        for owner, view in zip(self._owners, self._views):
            found.setdefault(owner, []).append(view)
        return found

    def is_before(self, interval: Interval) -> bool:
        """Whether they are from an earlier tape, or from an earlier replay of the same graph."""
        is_replayed_since = self.start != self.interval.start and self.interval.clock is interval.clock
        return is_replayed_since or self.interval.precedes(interval)

    def begin(self, level: Level, memories: Iterable[Allocation]) -> None:
        self.level = level
        self.start = self.interval.start
        self._last_cleared = None
        for memory in memories:
            if memory.is_shared and level is EXECUTOR:
                self.before_sharing(memory)

    def within(self, memory: Allocation) -> list[Leftover]:
        """Changes to the list count."""
        if id(memory) not in self.made:
            by_whole: dict[View, set[View]] = {}
            for view in self._views_by_owner.get(id(memory), ()):
                by_whole.setdefault(self._wholes.get(view, view), set()).add(view)
            self.made[id(memory)] = [Leftover(*pair) for pair in by_whole.items()]
            for leftover in self.made[id(memory)]:
                leftover.seeded_if = [sign for view, sign in self._seeded if layouts_overlap(*leftover.whole, *view)]
        found = self.made[id(memory)]
        for part in memory.absorbed:
            found += self.within(part)
            self.made[id(part)] = []
        return found

    def mark_seeded(self, signs: Mapping[Buffer, bool | Flag]) -> None:
        for grad, sign in signs.items():
            if id(grad._memory) in self.made or self.is_renewed:
                for leftover in self.of(grad):
                    leftover.seeded_if = () if leftover.is_retained else [*leftover.seeded_if, sign]
            else:
                self._seeded.append(((grad._address, grad._layout), sign))

    def of(self, grad: Buffer) -> list[Leftover]:
        return [own for own in self.within(grad._memory) if overlap(Region(grad._memory, *own.whole), grad)]

    def remove(self, leftovers: Iterable[Leftover], memory: Allocation) -> None:
        remaining = self.within(memory)
        for leftover in leftovers:
            remaining.remove(leftover)
        if not (remaining or self.is_renewed):
            memory.watchers.discard(self)

    def before_write(self, command: Command, target: Region) -> None:
        if self.hand_over and isinstance(command, Control | Custom):
            self.hand_over()
            return
        if isinstance(command, Fill) and weakref.ref(command) is not self._last_cleared:
            self._last_cleared = weakref.ref(command)
            owners = set(self._owners)
            cleared = [own for own in command.targets if id(own._memory) in owners]
            if {(own._address, own._layout) for own in cleared}.issuperset(self._views):
                self.end([] if self.is_renewed else [own._memory for own in cleared])
                return
        gone = [own for own in self.within(target._memory) if not own.survives(command, target, self.level)]
        self.remove(gone, target._memory)

    def end(self, memories: Iterable[Allocation]) -> None:
        self.level = None
        self.made = {}
        for memory in memories:
            memory.watchers.discard(self)

    def before_sharing(self, memory: Allocation) -> None:
        if self.level is not None:
            for leftover in self.within(memory):
                leftover.before_sharing(memory, self.level)


class Renewal:
    """After each replay of a graph, it leaves again what a pass had left at the end of the capture."""

    def __init__(self, leftovers: Leftovers, memories: Iterable[Allocation]) -> None:
        self._leftovers = leftovers
        self._memories = [memory for memory in memories if leftovers in memory.watchers]
        self._made = {key: made for key, made in leftovers.made.items() if made}
        leftovers.is_renewed = True
        leftovers.end(())

    def __call__(self) -> None:
        self._leftovers.made = {key: list(map(copy.copy, made)) for key, made in self._made.items()}
        self._leftovers.begin(EXECUTOR, self._memories)

    def __del__(self) -> None:
        self._leftovers.is_renewed = False
        if self._leftovers.level is None:
            self._leftovers.end(self._memories)


def leftovers_on(memory: Allocation, level: Level) -> list[Leftovers]:
    return [watcher for watcher in tuple(memory.watchers) if isinstance(watcher, Leftovers) and watcher.level is level]


def forget_leftovers(grad: Buffer) -> None:
    """All of a gradient is about to be zero, though no one command will show that. This spares a copy of it."""
    for leftovers in leftovers_on(grad._memory, EXECUTOR):
        leftovers.remove(leftovers.of(grad), grad._memory)


def is_nonzero(grad: Buffer) -> bool:
    return any(contents(view).max(initial=0) and (contents(view) << 1).any() for view in float_views(grad))


def signs_of_seeds(gradients: Iterable[Buffer]) -> dict[Buffer, bool | Flag]:
    """Which gradients are not zero. A GPU is asked only if a later pass needs to know."""
    signs: dict[Buffer, bool | Flag] = {}
    for grad in gradients:
        if grad._memory.device is not MemorySpace.host:
            signs[grad] = Flag(grad._memory.device).set_if_new(with_zeros(grad))
        elif is_nonzero(grad):
            signs[grad] = True
    return signs


def _twin(part: Region, whole: Buffer, other: Buffer) -> Buffer:
    """The same part of another buffer."""
    return Buffer._on(part._layout, other._memory, other._address + part._address - whole._address)


def _bits(grad: Buffer) -> list[NDArray[Any]]:
    return [contents(view) << 1 for view in float_views(grad)]  # Without the sign, for -0.0.


def _lies_within(inner: Region, outer: Region) -> bool:
    return span(outer)[0] <= span(inner)[0] and span(inner)[1] <= span(outer)[1]


def mirror_leftovers(target: Buffer, source: Buffer) -> None:
    """A gradient has been copied. What was a result of some pass there is one in the copy too."""
    for leftovers in leftovers_on(source._memory, EXECUTOR):
        for leftover in leftovers.of(source):
            is_whole = _lies_within(source, Region(source._memory, *leftover.whole))
            if is_whole or (leftover.is_untouched and not leftover.is_retained):
                mirror = Leftovers(leftovers.interval, [source._with_grad(target)])
                for twin in mirror.of(target) if is_whole else ():
                    twin.take_after(leftover, source)
                mirror.begin(EXECUTOR, [target._memory])
                mirror.start = leftovers.start
                break
