"""The seeds of a backward pass, and how it tells them from the results that earlier passes left in the same gradients.

The gradient of a buffer that a tape writes is a seed when a pass starts, and a result when it ends. So the pass leaves
a `Leftover` to watch it. That costs a copy only if something changes a part of the gradient before the next pass.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

from numpy.typing import NDArray

from treadle.errors import warn_of_gradient
from treadle.runtime.commands.command import Command, Copy, Custom, Fill, Move, Reset
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import Level
from treadle.runtime.kernels.utility_kernels import add_elements, add_where_nonzero, split_unchanged
from treadle.runtime.memory.access_sets import AccessSet
from treadle.runtime.memory.buffers import Buffer, float_views
from treadle.runtime.memory.layout import layout_of
from treadle.runtime.memory.regions import Allocation, Region, Watcher, contents, covers, overlap, span
from treadle.runtime.transforms.capture import Capture
from treadle.runtime.transforms.gradients import on_floats, zeros_like
from treadle.runtime.transforms.recording import Interval

_LARGEST_COMPARED = 1 << 18
"""Bytes. A gradient that another library can write is copied, to find such writes, only if it is so small."""
_STALE = (
    "an earlier backward pass left a gradient in the `grad` of {}, for values that have been replaced since, and this "
    "pass takes it as a seed: call `tape.zero()` between the two, or give the seed in `grads=`"
)
_AMBIGUOUS = (
    "the `grad` of {} is shared with NumPy or another library, so this backward pass cannot tell a seed there from the "
    "result of the last pass, and takes it as a result: call `tape.zero()` between the two"
)


def set_seeds(level: Level, seeds: Sequence[tuple[Buffer, Buffer | bytes]]) -> None:
    """Give each gradient its seed, an array or one element. Where gradients overlap, their seeds add up."""
    targets = AccessSet()
    overlapping = False
    for grad, _ in seeds if len(seeds) > 1 else ():
        overlapping |= targets.overlaps(grad)
        targets.add(grad)
    writes: list[Command] = [Reset([grad for grad, _ in seeds])] if overlapping else []
    for grad, seed in seeds:
        if overlapping or (isinstance(seed, Buffer) and targets.overlaps(seed)):
            staged = grad._new(layout_of(grad.dtype, grad.shape), grad._memory.device)
            level.submit(_write(staged, seed))
            seed = staged
        writes += (
            on_floats(add_elements, seed, grad) if overlapping and isinstance(seed, Buffer) else [_write(grad, seed)]
        )
    for write in writes:
        level.submit(write)


def _write(target: Buffer, value: Buffer | bytes) -> Command:
    return Move(target, value) if isinstance(value, Buffer) else Reset([target], value)


class Leftover(Watcher):
    """What a pass left in one gradient. It must not refer to that memory, which refers to it."""

    def __init__(self, grad: Buffer, interval: Interval, views: Collection[Buffer], is_its_seed: bool) -> None:
        self.interval = interval
        self.start = interval.start
        """The interval's changes with each replay of a graph."""
        self.is_its_seed = is_its_seed
        """Whether the pass left just the seed that it was given."""
        self.earlier: Buffer | None = None
        """A copy, once the gradient may have changed."""
        self.is_ambiguous = False
        self.for_this_tape: Buffer | None = None
        self.for_others: Buffer | None = None
        """With `retain_grad`, the parts that are still seeds. Otherwise none is for this tape, and all for others."""
        self._view = grad._address, grad._layout
        self._views = {(view._address, view._layout) for view in views}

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
        clears_all = isinstance(command, Fill) and self._views <= {(t._address, t._layout) for t in command.targets}
        if is_assignment and (covers(target, own) or clears_all):
            memory.watchers.discard(self)
            return
        earlier = self._copy(memory)
        if is_assignment and span(own)[0] <= span(target)[0] and span(target)[1] <= span(own)[1]:
            self.level.submit(
                Reset([Region(earlier._memory, earlier._address + target._address - own._address, target._layout)])
            )

    def before_sharing(self, memory: Allocation) -> None:
        layout = self._view[1]
        if self.level is EXECUTOR and (layout.high - layout.low <= _LARGEST_COMPARED or self.for_others is not None):
            self._copy(memory)
        else:
            self.is_ambiguous = self.earlier is None

    def _copy(self, memory: Allocation) -> Buffer:
        if self.earlier is None:
            self.earlier = zeros_like(grad := self.gradient(memory))
            self.level.submit(Move(self.earlier, grad))
        return self.earlier

    def is_nonzero(self, memory: Allocation, regions: Iterable[Region]) -> bool:
        """Whether it still holds a result in any of some regions of the gradient."""
        own = self.gradient(memory)

        def bits(twin: Buffer, region: Region) -> list[NDArray[Any]]:
            part = Buffer._on(region._layout, twin._memory, twin._address + region._address - own._address)
            return [contents(view) << 1 for view in float_views(part)]  # Without the sign, for -0.0.

        def holds_result(region: Region) -> bool:
            present = bits(own, region)
            earlier = present if self.earlier is None else bits(self.earlier, region)
            if self.for_others is None or self.for_this_tape is None:
                return any(((a == b) & (a != 0)).any() for a, b in zip(present, earlier))
            seeds = zip(present, earlier, bits(self.for_others, region), bits(self.for_this_tape, region))
            return any(((a == b) & (c != d)).any() for a, b, c, d in seeds)

        low, high = span(own)
        inside = (region for region in regions if low <= span(region)[0] and span(region)[1] <= high)
        return holds_result(own) and any(map(holds_result, inside))


def leftovers_in(grad: Buffer, level: Level) -> list[Leftover]:
    watchers = [
        watcher for watcher in grad._memory.watchers if isinstance(watcher, Leftover) and watcher.level is level
    ]
    return [leftover for leftover in watchers if overlap(Region(grad._memory, *leftover._view), grad)]


class Seeds:
    """One pass's dealings with the gradients of the buffers that its tape writes, and with those that are retained."""

    def __init__(
        self, level: Level, interval: Interval, written: Callable[[Buffer], Iterable[Region]], seeded: Sequence[Buffer]
    ) -> None:
        """`written` gives the parts of a buffer's gradient whose values the tape writes."""
        self._level = level
        self._interval = interval
        self._written = written
        self._seeded = seeded
        self._is_given = bool(seeded)
        self._at_replay: Custom | None = None
        self._aside: list[tuple[Buffer, Buffer]] = []
        self._retained: dict[Buffer, Buffer] = {}
        """Each retained gradient, and the seed that the user had put there."""
        self.taken: dict[Allocation, Allocation] = {}
        """For the memory of those, where stores leave a copy of what they take."""

    def begin(
        self, found: Mapping[Buffer, Buffer], outputs: Collection[Buffer], retained: Collection[Buffer]
    ) -> list[Buffer]:
        """Call this once the explicit seeds are set. Return the buffers whose gradients will get a result back."""
        marked = [b for b in outputs if b._grad is not None and (b._grad._memory.watchers or b._grad._memory.filled_by)]
        marked = list(dict.fromkeys([*(buffer._root for buffer in marked), *retained]))
        if isinstance(capture := self._level.base, Capture):
            self._set_aside_at_each_replay(capture, dict.fromkeys(b._root for b in outputs if b._grad is not None))
        else:
            self._check_former_inputs(marked, [found[buffer] for buffer in found.keys() - outputs])
        set_aside = self._set_results_aside(marked)
        self._retain([root.grad for root in retained])
        return set_aside

    def _set_results_aside(self, outputs: Iterable[Buffer]) -> list[Buffer]:
        base = self._level.base
        found = []
        for output in outputs:
            for leftover in leftovers_in(output.grad, base):
                output.grad._memory.watchers.discard(leftover)
                if self._is_given or not leftover.is_its_seed:
                    self._set_aside(leftover, output)
                    found.append(output)
        return found

    def _check_former_inputs(self, outputs: Iterable[Buffer], inputs: Iterable[Buffer]) -> None:
        """Warn if an earlier tape only read what this one writes, and left a gradient there.

        Parameters gather gradients over many passes, so theirs get no `Leftover`, but only a note of the tape.
        """
        explicit = {buffer.grad._memory for buffer in self._seeded}
        for output in outputs:
            grad = output.grad
            earlier, grad._memory.filled_by = grad._memory.filled_by, None
            if earlier and earlier.end < self._interval.start and explicit and grad._memory not in explicit:
                is_known = leftovers_in(grad, EXECUTOR)
                if not is_known and Leftover(grad, earlier, (), False).is_nonzero(grad._memory, self._written(output)):
                    warn_of_gradient(_STALE.format(repr(output)))
        for grad in inputs:
            grad._memory.filled_by = self._interval

    def _set_aside(self, leftover: Leftover, output: Buffer) -> None:
        memory = output.grad._memory
        is_earlier = leftover.interval.end < self._interval.start
        is_earlier |= (
            leftover.interval is self._interval and leftover.start != self._interval.start and not self._is_given
        )
        is_related = not is_earlier and leftover.interval.start <= self._interval.end
        if not self._level.is_deferred and (is_earlier or (is_related and leftover.is_ambiguous)):
            if leftover.is_nonzero(memory, self._written(output)):
                warn_of_gradient((_STALE if is_earlier else _AMBIGUOUS).format(repr(output)))
        stays = leftover.for_this_tape if is_related else leftover.for_others
        if stays is None and not is_related:
            return
        grad = leftover.gradient(memory)
        aside = zeros_like(grad)
        if leftover.earlier is None and stays is None:
            commands = [Move(aside, grad), Reset([grad])]
        else:
            parts = grad if leftover.earlier is None else leftover.earlier, zeros_like(grad) if stays is None else stays
            commands = [Reset([aside]), *on_floats(split_unchanged, *parts, grad, aside)]
        self._level.submit_all(commands)
        self._aside.append((aside, grad))

    def _set_aside_at_each_replay(self, capture: Capture, outputs: Iterable[Buffer]) -> None:
        """A graph cannot know what the gradients that it has not yet written will hold."""
        unknown = [output for output in outputs if output.grad._memory not in capture.written]
        watchers = [output.grad._memory.watchers for output in unknown]
        replay = Seeds(EXECUTOR, self._interval, self._written, self._seeded)

        def set_aside() -> None:
            replay._aside = []
            replay._set_results_aside([output for output in compress(unknown, watchers) if output.grad is not None])

        def drop_if_cleared() -> None:
            """A call of Python in the middle of a graph is worth avoiding."""
            if not any(leftovers_in(output.grad, capture) for output in unknown):
                add_back.function = None

        add_back = self._at_replay = Custom("the results of the last replay", replay._add_back)
        capture.before_replay.append(set_aside)
        capture.at_finish.append(drop_if_cleared)

    def _add_back(self) -> None:
        for aside, grad in self._aside:
            self._level.submit_all(on_floats(add_elements, aside, grad))
        if self._at_replay is not None:
            self._level.submit(self._at_replay)

    def _retain(self, grads: Iterable[Buffer]) -> None:
        given = [buffer.grad for buffer in self._seeded]
        for grad in grads:
            seed = self._retained[grad] = zeros_like(grad)
            self.taken.setdefault(grad._memory, grad._memory.device.allocate(grad._memory.size))
            explicit = [b._twin_in(seed._memory, seed._address - grad._address) for b in given if overlap(b, grad)]
            self._level.submit_all([Move(seed, grad), *([Reset(explicit)] if explicit else [])])

    def finish(self, results: Mapping[Buffer, tuple[Collection[Buffer], bool]]) -> None:
        """`results` has each gradient that may hold one, with the views of it that the tape knows."""
        level = self._level
        leftovers = {grad: Leftover(grad, self._interval, *details) for grad, details in results.items()}
        for grad, seed in self._retained.items():
            twin = self.taken[grad._memory]
            taken = grad._twin_in(twin, twin.address - grad._memory.address)
            leftover = leftovers.setdefault(grad, Leftover(grad, self._interval, [grad], False))
            leftover.for_this_tape = seed
            leftover.for_others = remains = zeros_like(grad)
            level.submit_all([Move(remains, grad), *on_floats(add_where_nonzero, seed, taken, remains)])
            level.submit_all(on_floats(add_elements, taken, grad))
        self._add_back()
        for grad, leftover in leftovers.items():
            leftover.watch(grad._memory, level.base)
        if isinstance(capture := level.base, Capture):
            capture.at_finish.append(lambda: self._leave_after_each_replay(capture, leftovers))

    def _leave_after_each_replay(self, capture: Capture, leftovers: dict[Buffer, Leftover]) -> None:
        remaining = [
            (grad._memory, leftover) for grad, leftover in leftovers.items() if leftover in grad._memory.watchers
        ]
        for memory, leftover in remaining:
            memory.watchers.discard(leftover)
            leftover.level = None

        def leave() -> None:
            for memory, leftover in remaining:
                renewed = copy.copy(leftover)
                renewed.start = leftover.interval.start
                renewed.watch(memory, EXECUTOR)

        if remaining:
            capture.after_replay.append(leave)
