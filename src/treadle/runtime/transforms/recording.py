"""What a tape has recorded: its commands, and among them the undo log that keeps overwritten values.

For each allocation a recording knows a live range: bytes that cover the values which its adjoints will read. Before a
command writes there, the recording saves what that replaces, as a step of its own. A backward pass restores these as it
reaches them, so that each adjoint sees memory as its launch left it.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from treadle.errors import warn_of_gradient
from treadle.runtime.commands.command import Command, Custom, Fill, RecordedFunction
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import Journal, Level, stack
from treadle.runtime.commands.launches import Launch
from treadle.runtime.kernels.plans import Plan
from treadle.runtime.memory.access_sets import AccessSet, Coverage, View
from treadle.runtime.memory.buffers import Buffer, real_buffers
from treadle.runtime.memory.regions import Allocation, Region, Watcher, now
from treadle.runtime.memory.watched import Watched
from treadle.runtime.transforms import host_writes
from treadle.runtime.transforms.exclusion import is_in_backward_pass
from treadle.runtime.transforms.host_reads import Numbers
from treadle.runtime.transforms.intervals import Interval
from treadle.runtime.transforms.snapshots import Arena

_MOST_IDLE_WATCHERS = 16
_EMPTY = 1 << 64, 0
"""A range that any other widens."""


class LiveRange:
    """The bytes of one allocation that may be needed. It is worked out only once something writes there."""

    def __init__(self) -> None:
        self.low, self.high = _EMPTY
        self.settled = 0
        """How many of the allocation's uses it covers."""
        self.saved: Coverage | None = None
        """What has been saved since a step last needed anything."""

    def settle(self, memory: Allocation, uses: Sequence[Command]) -> None:
        """Extend it over what the latest steps need."""
        first = self.settled
        index = self.settled = len(uses)
        while index > first:
            index -= 1
            for region in uses[index].needs(memory):
                low = region._address + region._layout.low
                high = region._address + region._layout.high
                self.saved = None
                if high - low == memory.size:
                    self.low, self.high = low, high
                    return
                if low < self.low:
                    self.low = low
                if high > self.high:
                    self.high = high

    def unsaved(self, region: Region, may_forget: bool) -> Sequence[Region]:
        """The parts of a region that must be saved before it is written. From now on they count as saved."""
        layout = region._layout
        low = region._address + layout.low
        high = region._address + layout.high
        if low >= self.high or high <= self.low:
            return ()
        if not layout.period:
            if low < self.low or self.high < high:
                region = region._memory.region(max(low, self.low), min(high, self.high))
            if low <= self.low and self.high <= high and may_forget:
                self.low, self.high = _EMPTY
                if self.saved is None:
                    return (region,)
        self.saved = self.saved or Coverage()
        return self.saved.add(region)


class _Barrier(Watcher):
    """Allocations outlive tapes, and so refer to them only through this."""

    def __init__(self, recording: Recording) -> None:
        self._recording = weakref.ref(recording)

    def before_write(self, command: Command, target: Region) -> None:
        if (recording := self._recording()) is not None:
            if target._memory.is_exposed and self.level is EXECUTOR:
                host_writes.before_write(command, target)
            recording.before_write(command, target)

    def before_sharing(self, memory: Allocation) -> None:
        if (recording := self._recording()) is not None and not (self.level and self.level.is_deferred):
            host_writes.refresh_mirrors()
            steps = () if memory in recording.mirrors.kept else recording.uses.get(memory, ())
            recording.mirrors.keep(memory, [buffer for step in steps for buffer in step.reached])


class Recording:
    def __init__(self, arena: Arena | None = None) -> None:
        self.steps: list[Command] = []
        self.uses: dict[Allocation, list[Command]] = {}
        """The steps that were given each allocation."""
        self._watched = Watched(self.uses)
        self.live: defaultdict[Allocation, LiveRange] = defaultdict(LiveRange)
        self.level: Level | None = None
        self.interval = Interval()
        self.is_open = False
        self.is_nested = False
        """Whether it was recorded inside another tape, which may have written what this one only reads."""
        self.invalid: str | None = None
        """Why the steps cannot be differentiated."""
        self.warnings: set[str] = set()
        self.captured_length: int | None = None
        """The number of steps when their capture ended. Any more are saves that belong to the last replay."""
        self.has_run = True
        self.later_buffers: Sequence[Buffer] = ()
        """The stored buffers of the last replay, if they are not those of the capture."""
        self.barrier = _Barrier(self)
        self.mirrors = host_writes.Mirrors()
        self.numbers: Numbers | None = None
        self._touched = AccessSet()
        self._touched_by: dict[Allocation, int] = {}
        """How many of each allocation's uses that has."""
        self._arena = arena or Arena()
        self.meanwhile: dict[View, tuple[Region, bool]] = {}
        """What was written since it was closed, and whether each was replaced. It counts if it is opened again."""
        self._unwatched: set[Allocation] = set()
        self.foreign_writes: dict[tuple[Command | None, Allocation], int] = {}
        """The count of another library's writes at each step or, under None, at the last replay."""
        self.stand_ins: list[Recording] = []
        """What captures that began while the tape was open have recorded in its place."""
        self.is_followed = False
        """Whether this is such a one, whose graph was last replayed where the tape itself recorded it."""
        self.followed_length = 0
        """The tape's number of steps after that, if it had none before."""
        self.last_graph = slice(0)
        """The steps of the last graph that was replayed while it was open."""

    def release(self) -> None:
        """Save nothing more."""
        for memory in self.uses:
            memory.watchers.discard(self.barrier)
        self.mirrors.clear()

    __del__ = release

    def open(self) -> None:
        if self.steps:
            self.interval.open()
        else:
            self.interval = Interval()
        self.is_open = True
        if self.meanwhile:
            self._append_writes_between_blocks()
            self.meanwhile = {}
            self.interval.assigned.clear()
        if self._unwatched:
            warn_of_gradient(
                f"more than {_MOST_IDLE_WATCHERS} tapes use one array, so this one, which is entered again, has not "
                "seen what Python wrote there meanwhile: reset the tapes that are no longer needed"
            )
            for memory in self._unwatched:
                memory.watch(self.barrier)
            self._unwatched = set()

    def _append_writes_between_blocks(self) -> None:
        """A replaced value passes no gradient on. How a launch has changed one is not known."""
        if replaced := [target for target, is_replaced in self.meanwhile.values() if is_replaced]:
            self.steps.append(Fill(replaced))
        written = {target._memory for step in self.steps if not step.is_internal for target in step.writes()}
        for target, is_replaced in self.meanwhile.values():
            if not is_replaced and target._memory in written:
                self.steps.append(Custom("a launch between two blocks of the tape", None, [target], [target]))

    def close(self) -> None:
        self.is_open = False
        self.interval.close()

    def append(self, step: Command, regions: Iterable[Region]) -> None:
        """Add a step that has been submitted, and whose transpose may need some regions."""
        self.steps.append(step)
        for region in regions:
            self.note_use(step, region._memory)
            if region._memory.is_exposed and self.level is EXECUTOR and type(step) is not Launch:
                self.mirrors.keep(region._memory, [region])

    def journal(self) -> Journal:
        return self.steps, self.uses, self.barrier, self.note_use, self.note_failure

    def note_use(self, step: Command, memory: Allocation) -> None:
        if memory in self.uses:
            self.uses[memory].append(step)
        else:
            self.uses[memory] = [step]
            memory.watch(self.barrier)
        if memory.foreign_writes is not None:
            self.foreign_writes[step, memory] = memory.foreign_writes()

    def note_failure(self, launch: Launch) -> None:
        self.invalid = f"its launch of {launch.name} did not finish"

    def has_touched(self, region: Region) -> bool:
        """Whether any step may have read or written any of its elements."""
        memory = region._memory
        uses = self.uses.get(memory, [])
        for step in uses[self._touched_by.get(memory, 0) :]:
            for part in host_writes.touched_by(step, memory, is_exact=True):
                self._touched.add(part)
        self._touched_by[memory] = len(uses)
        return self._touched.overlaps(region)

    # The write barrier

    def before_write(self, command: Command, target: Region) -> None:
        memory = target._memory
        if memory.absorbed:
            self._absorb(memory)
        uses = self.uses.get(memory, ())
        live = self.live[memory]
        if not self.is_open and not command.is_internal:
            self._note_later_write(command, target)
        if live.settled < len(uses):
            live.settle(memory, uses)
        if live.low < live.high:
            level = self.barrier.level
            for region in command.footprints(target, level is EXECUTOR):
                for part in live.unsaved(region, self.captured_length is None):
                    self.steps.append(self._arena.save(part, level))
        elif len(memory.watchers) > _MOST_IDLE_WATCHERS and not self.is_open and self.captured_length is None:
            memory.watchers.discard(self.barrier)
            self._unwatched.add(memory)

    def _note_later_write(self, command: Command, target: Region) -> None:
        view = target._address, target._layout
        if view in self.meanwhile and self.meanwhile[view][1]:
            return
        if is_in_backward_pass():  # It runs a checkpoint's steps again, and then undoes them.
            return
        if command.replaces(target):
            self.meanwhile[view] = target, True
            self.interval.assigned.setdefault(target._memory, {})[view] = now()
        elif not command.only_adds_to(target):
            self.meanwhile[view] = target, False

    def _absorb(self, memory: Allocation) -> None:
        for part in memory.absorbed:
            if part in self.uses:
                self.uses[memory] = [*self.uses.get(memory, ()), *self.uses.pop(part)]

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Its own backward pass writes old values, and then the present ones again. Those need no saving."""
        level = self.barrier.level
        self.barrier.level = None
        try:
            yield
        finally:
            self.barrier.level = level

    def counted_memory(self) -> Sequence[Allocation]:
        """The memory whose writes by another library are counted."""
        if self.captured_length is None:
            return [memory for memory in self.uses if memory.foreign_writes]
        return self._watched.counted()

    def check(self) -> None:
        """Raise if the steps no longer describe what memory holds."""
        if self.invalid:
            raise RuntimeError(f"cannot differentiate this tape: {self.invalid}")
        if not stack.top.is_deferred:
            self.mirrors.report()
        if Plan.last_failure > self.interval.start:
            for step in self.steps:
                if isinstance(step, Launch) and (step.dual or step).plan.failed_at > self.interval.start:
                    raise RuntimeError(f"cannot differentiate this tape: a launch of {step.name} did not finish")
        # PyTorch's writes pass the barrier by, but it counts them.
        for memory in self.counted_memory():
            count = memory.foreign_writes and memory.foreign_writes()
            at_replay = self.foreign_writes.get((None, memory))
            if at_replay is None:
                self._check_results_in(memory)
            for step in self.uses.get(memory, ()):
                recorded = self.foreign_writes.get((step, memory), 0) if at_replay is None else at_replay
                if count != recorded and step.needs(memory):
                    raise RuntimeError(
                        f"the gradient of {step.name} needs a tensor that has been modified by an inplace operation "
                        "since it was recorded: change a clone of the tensor instead"
                    )

    def _check_results_in(self, memory: Allocation) -> None:
        """No gradient passes through what PyTorch does to a result before a later step reads it."""
        writer = None
        for step in self.uses.get(memory, ()):
            count = self.foreign_writes.get((step, memory), 0)
            is_read = any(region._memory is memory for region in step.reads())
            if is_read and writer is not None and count != self.foreign_writes.get((writer, memory), 0):
                fact = f"PyTorch changed a result of {writer.name} in place before {step.name} read it"
                warn_of_gradient(f"{fact}, and the gradient does not follow that: make the change in a kernel")
                return
            if any(target._memory is memory and target.grad is not None for target in real_buffers(step.writes())):
                writer = step


def name_launch(error: BaseException, earlier: Sequence[Command]) -> None:
    """Make an error of `verify_fp` say which launch it came from, given the steps before that."""
    if isinstance(error, FloatingPointError) and "`tape.launches[" not in str(error):
        index = sum(isinstance(step, Launch | RecordedFunction) for step in earlier)
        error.args = (f"{error}\nThis is launch {index + 1} of the tape: `tape.launches[{index}]`.",)
