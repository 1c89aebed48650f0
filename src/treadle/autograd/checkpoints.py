"""Long runs in bounded memory.

The steps are cut into segments. The first run records none of them, and takes snapshots at some of their starts. A
backward pass takes the segments last to first: it goes back to the nearest snapshot, runs on to the segment, records
that on a journal of its own, and sweeps it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import ref

from treadle.autograd.drift import check_drift
from treadle.autograd.schedules import segment_length, snapshot_points
from treadle.autograd.scripts import Script
from treadle.autograd.snapshots import LazySnapshot
from treadle.passes.accesses import INDIRECT
from treadle.runtime.arrays.array import array
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.launches.arguments import Arrays, Signature, reachable_arrays
from treadle.runtime.launches.handles import Named
from treadle.runtime.launches.planner import Plan
from treadle.runtime.memory.allocation import Allocation
from treadle.runtime.memory.spans import span, whole_box
from treadle.runtime.memory.visits import Visits
from treadle.runtime.recording import current
from treadle.runtime.tapes.backward import Sweep
from treadle.runtime.tapes.cuts import Cuts
from treadle.runtime.tapes.hidden_writes import unwatched
from treadle.runtime.tapes.journal import Journal
from treadle.runtime.tapes.tape import Tape
from treadle.types.scalars import pointer
from treadle.types.values import describe

SAVED_WHOLE = 1 << 16
"""Bytes. To copy so few is quicker than to find out which of them a launch writes."""


def checkpoint(step: Callable[[int], Any], steps: int, snapshots: int | None = None) -> None:
    """Call `step(t)` for each `t` in `range(steps)`. A tape gives the same gradient for this as for a plain loop.

    The tape keeps at most `snapshots` copies of what the steps write, by default about the square root of `steps`, and
    its backward pass calls `step` again, out of order. Fewer snapshots cost more such calls. A step that then launches
    other kernels, or has other arguments or results, raises a `RuntimeError`.
    """
    if not callable(step):
        raise TypeError(f"`step` must be a function of the step's number, not {describe(step)}")
    steps = _count("steps", steps, least=0)
    snapshots = math.ceil(math.sqrt(steps)) if snapshots is None else _count("snapshots", snapshots, least=1)
    if current.tape is None or current.observer is not None or steps == 0:
        for t in range(steps):
            step(t)
    elif current.graph is not None:
        raise RuntimeError("a graph cannot capture a checkpoint, whose backward pass calls Python")
    else:
        Checkpoint(current.tape, step, steps, snapshots).record(current.tape.journal)


def _count(name: str, given: Any, least: int) -> int:
    try:
        count = operator.index(given)
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, not {describe(given)}") from None
    if count < least:
        raise ValueError(f"`{name}` must be at least {least}, but is {count}")
    return count


class Checkpoint:
    """The one step that stands on a tape for a whole run."""

    def __init__(self, tape: Tape, step: Callable[[int], Any], steps: int, snapshots: int) -> None:
        self._tape, self._step, self._steps, self._most_snapshots = ref(tape), step, steps, snapshots
        self._length = segment_length(steps, snapshots)
        self._segments = -(-steps // self._length)
        self._snapshots = [(0, LazySnapshot())]
        """Each with the segment at whose start it was taken. The last one hears of all writes."""
        self._follower = _Follower(tape.journal.has_met)
        self._is_complete = False
        self.reached: Sequence[array[Any]] = ()
        self.results: Sequence[array[Any]] = ()
        self.cuts = Cuts()

    def record(self, journal: Journal) -> None:
        follower = self._follower
        journal.is_open = False  # What earlier launches need is then saved once, and not at each step.
        try:
            self._advance(self._segments, self._segments, [])
            self._is_complete = True
        finally:
            journal.is_open, follower.was_met_before = True, None
            journal.add(self)
        self.reached, self.results, seen = follower.recorded.arrays(), follower.written.arrays(), follower.seen.arrays()
        journal.watch(self, seen)
        follower.lasting = {given._memory for given in seen}
        if any(given.grad is not None and follower.written.meets(given.grad) for given in self.reached):
            self._is_complete = False
            raise RuntimeError("the steps of a checkpoint cannot write to the gradients of their arrays")

    def needs(self, given: array[Any]) -> list[tuple[int, int]]:
        return whole_box(given)

    def unfold(self, sweep: Sweep) -> None:
        """Differentiate the run. Memory is as its last step left it, before and after."""
        if not self._is_complete:
            raise RuntimeError("cannot differentiate this tape: one of its checkpoints ended with an error")
        end = LazySnapshot()
        with unwatched(self._follower.lasting or ()):
            try:
                for segment in reversed(range(self._segments)):
                    self._differentiate(segment, end, sweep)
            finally:
                while self._snapshots:
                    self._snapshots.pop()[1].restore([end])
                end.swap()
                self._snapshots = [(0, end)]  # Enough for another backward pass, which then runs the steps once more.

    def _differentiate(self, segment: int, end: LazySnapshot, sweep: Sweep) -> None:
        """Take memory, and the gradients, from the end of a segment to its start."""
        before, after, journal = LazySnapshot(), LazySnapshot(), _SegmentJournal(self._follower)
        if self._snapshots[-1][0] > segment:
            self._snapshots.pop()
        self._snapshots[-1][1].restore([end, after])
        self._advance(segment, segment + 1, [end, after])
        start, latest = self._snapshots[-1]
        if start == segment:
            before = latest
        try:
            with self._following(journal, [end, after, before, latest]):
                for t in self._steps_of(segment):
                    self._run(t)
            check_drift(self.reached, after, self._steps_of(segment))
            sweep.run(journal.steps, journal)
        finally:
            journal.release()
        before.restore()

    def _advance(self, stop: int, end: int, others: list[LazySnapshot]) -> None:
        """Run from the last snapshot to the segment `stop`, with new snapshots for reversing those before `end`."""
        start, journal = self._snapshots[-1][0], _Draft(self._follower)
        points = set(snapshot_points(start, end, self._most_snapshots - len(self._snapshots)))
        for segment in range(start, stop):
            if segment in points:
                self._snapshots.append((segment, LazySnapshot()))
            for t in self._steps_of(segment):
                with self._following(journal, [*others, self._snapshots[-1][1]]):
                    self._run(t)
                if not self._is_complete:
                    journal.note_visits()
                    self.cuts.follow(journal.steps)
                journal.forget()

    def _steps_of(self, segment: int) -> range:
        return range(self._steps)[segment * self._length : (segment + 1) * self._length]

    def _run(self, t: int) -> None:
        self._follower.script.begin(t)
        self._step(t)
        self._follower.script.end()

    @contextmanager
    def _following(self, journal: Journal, snapshots: list[LazySnapshot]) -> Iterator[None]:
        current.observer, self._follower.snapshots = self._follower, snapshots
        try:
            with (self._tape() or Tape()).diverted(journal):
                yield
        finally:
            current.observer, self._follower.snapshots = None, []


class _Follower:
    """The observer of a checkpoint's steps. It keeps their script, and saves for the snapshots what they overwrite."""

    name = "the steps of a checkpoint"

    def __init__(self, was_met_before: Callable[[array[Any]], bool]) -> None:
        self.was_met_before: Any = was_met_before
        """Asks the tape's own journal, during the first run."""
        self.script = Script()
        self.snapshots: list[LazySnapshot] = []
        self.seen, self.recorded, self.written = Visits(), Visits(), Visits()
        self.lasting: set[Allocation] | None = None
        """The memory that outlived the first run, once that has ended. Any other is some step's own."""
        self._borrowed: set[Allocation] = set()
        self._scalars: dict[Signature, Callable[[bytes], Any]] = {}
        """For each kernel, what reads the sizes and the values from a launch's arguments."""

    def takes(
        self, kernel: Any, compiled: Compiled, plan: Plan, arrays: Arrays, packed: bytes, is_recorded: bool
    ) -> bool:
        signature, effects, extents = compiled.signature, plan.effects, plan.grid.extents
        if signature not in self._scalars:
            scalars = [value for value in signature.offsets if value.type is not pointer]
            self._scalars[signature] = signature.reader(sorted(scalars, key=signature.offsets.__getitem__))
        details = extents, is_recorded, compiled.where, repr(self._scalars[signature](packed))
        self.script.note(f"a launch of kernel `{compiled.name}`", details, arrays, plan.read, plan.written)
        stored = (
            [*reachable_arrays(arrays), *Named(effects.possible_ids(arrays, packed)).arrays]
            if plan.moves_arrays
            else []
        )
        for given in (*arrays, *stored) if self.lasting is None else ():
            self.seen.add(given)
        indirect = [given for given in stored if given._layout.is_writable and INDIRECT in effects.written]
        for target in (*(arrays[position] for position in plan.written), *indirect):
            if self._must_save(target):
                low, high = span(target)
                if high - low > SAVED_WHOLE:
                    box = plan.box(effects, target, arrays, packed, writes=True)
                    first, end = (low, low) if box is None else span(target, box)
                    low, high = (first, end) if 2 * (end - first) < high - low else (low, high)
                self._save(target._memory, low, high)
        return False

    def will_write(self, target: array[Any], element: bytes = b"") -> None:
        self.script.note("a write from Python", (target.shape, target.strides, element), [target], written=[0])
        if self.lasting is None:
            self.seen.add(target)
        if self._must_save(target):
            self._save(target._memory, *span(target))

    def _must_save(self, target: array[Any]) -> bool:
        memory = target._memory
        if self.lasting is None:
            self.written.add(target)
            if memory.owners:  # A NumPy array or a tensor lasts, although the array that borrows it may not.
                self._borrowed.add(memory)
        elif memory not in self.lasting:
            return False
        low, high = span(target)
        return not all(snapshot.covers(memory, low, high) for snapshot in self.snapshots)

    def _save(self, memory: Allocation, low: int, high: int) -> None:
        for snapshot in self.snapshots if low < high else ():
            snapshot.save(memory, low, high)


class _SegmentJournal(Journal):
    """Takes the place of the tape's journal. A write from Python is a store here exactly if it would be one there."""

    def __init__(self, follower: _Follower) -> None:
        super().__init__()
        self.follower, self.is_open, self._steps_noted = follower, True, 0

    def has_met(self, target: array[Any]) -> bool:
        def ask() -> bool:
            self.note_visits()
            return self.follower.recorded.meets(target) or self.follower.was_met_before(target)

        return self.follower.script.recall(ask)

    def note_visits(self) -> None:
        for step in self.steps[self._steps_noted :]:
            for given in getattr(step, "reached", ()):
                self.follower.recorded.add(given)
                self.follower.seen.add(given)
        self._steps_noted = len(self.steps)


class _Draft(_SegmentJournal):
    """For steps that are only run. Their launches are recorded all the same, so that threads keep to the same order."""

    def watch(self, launch: Any, arrays: Arrays, positions: Iterable[int] | None = None) -> None:
        pass

    def forget(self) -> None:
        self.steps, self._steps_noted = [], 0
