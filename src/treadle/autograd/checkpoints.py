"""Long runs in bounded memory.

The steps are cut into segments. The first run records none of them, and takes snapshots at some of their starts. A
backward pass takes the segments last to first: it goes back to the nearest snapshot, runs on to the segment, records
that, and transposes it.

A graph captures all of that, if the steps are the same commands at each replay. Otherwise each replay does it anew.
"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from weakref import WeakSet

from treadle.autograd.divergence import ReplayCheck
from treadle.autograd.drift import DriftCheck
from treadle.autograd.reuse import Lease
from treadle.autograd.schedules import segment_length, snapshot_points
from treadle.runtime.commands.command import Command, Custom, NewGradient, RecordedFunction, Reset
from treadle.runtime.commands.handlers import Handler, Level, OnTop, active, is_tracing, stack, submit
from treadle.runtime.commands.launches import Launch
from treadle.runtime.commands.traces import Repeat
from treadle.runtime.devices.cpu.blocks import recycling
from treadle.runtime.kernels.utility_kernels import assign_where
from treadle.runtime.memory.access_sets import AccessSet
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Allocation, Region
from treadle.runtime.transforms.capture import Capture, captured
from treadle.runtime.transforms.diagnostics import refuse_gradients_as_values
from treadle.runtime.transforms.host_writes import Mirror
from treadle.runtime.transforms.recorder import PRIVATE, Recorder, Subtrace, Transposer, WasAccessed, is_store
from treadle.runtime.transforms.recording import Recording
from treadle.runtime.transforms.replays import refuse_other_arrays
from treadle.runtime.transforms.snapshots import Saver, Snapshot, never_rewound
from treadle.runtime.transforms.transposition import buffers_of
from treadle.types.values import describe


def checkpoint(step: Callable[[int], object], steps: int, snapshots: int | None = None) -> None:
    """Call `step(t)` for each `t` in `range(steps)`. A tape gives the same gradient for this as for a plain loop.

    The tape keeps at most `snapshots` copies of what the steps write, by default about the square root of `steps`, and
    its backward pass calls `step` again, out of order. Fewer snapshots cost more such calls. A step that then launches
    other kernels, or has other arguments or results, raises a `RuntimeError`.
    """
    if not callable(step):
        raise TypeError(f"`step` must be a function of the step's number, not {describe(step)}")
    steps = _count("steps", steps, least=0)
    snapshots = math.ceil(math.sqrt(steps)) if snapshots is None else _count("snapshots", snapshots, least=1)
    record = partial(_record, snapshots)
    is_unrolled = is_tracing() and all(own.owner is PRIVATE or own.is_paused for own in active(Recorder))
    if steps and stack.top.is_deferred and not is_unrolled:
        bodies = [captured(partial(step, t)) for t in range(steps)]
        if any(body.is_opaque for body in bodies):  # A tape could not follow the derivatives within those.
            for t in range(steps):
                step(t)
            return
        submit(Repeat(lambda t: bodies[t].replay(), steps, record, bodies))
    elif steps:
        repeat = Repeat(step, steps, record, ())
        repeat.is_static = is_unrolled
        submit(repeat)


def _count(name: str, number: int, least: int) -> int:
    try:
        count = operator.index(number)
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, not {describe(number)}") from None
    if count < least:
        raise ValueError(f"`{name}` must be at least {least}, but is {count}")
    return count


def _record(snapshots: int, repeat: Repeat, recorder: Handler) -> None:
    assert isinstance(recorder, Recorder)
    if isinstance(recorder.recording, _Draft):
        recorder.expand(repeat)
        return
    step = Checkpoint(repeat, snapshots, recorder)
    try:
        with recycling():
            step.run_first(recorder)
    except BaseException:
        recorder.recording.invalid = "one of its checkpoints ended with an error"
        raise
    recorder.add(step, step.regions())
    recorder.recording.invalid = recorder.recording.invalid or step.check.invalid


class Checkpoint(Subtrace):
    """The one step that stands in a recording for a whole run."""

    name = "a checkpoint"

    def __init__(self, repeat: Repeat, snapshots: int, recorder: Recorder) -> None:
        self._step = repeat.step
        self._steps = range(repeat.count)
        self._owner = recorder.owner
        self._recording = weakref.ref(recorder.recording)
        self.is_dynamic = not (repeat.is_static and recorder.is_deferred)
        self._most_snapshots = snapshots
        self._length = segment_length(repeat.count, snapshots)
        self._segments = -(-repeat.count // self._length)
        self._snapshots = [(0, _new_snapshot(recorder.level))]
        """Each with the segment at whose start it was taken. The last one saves what any step overwrites."""
        self._captured: Sequence[tuple[int, Snapshot]] = ()
        """Those of a first run in a graph. Each replay fills them again, so a backward pass leaves them alone."""
        self._is_intact = True
        self.check = ReplayCheck()
        self._draft = _Draft()
        self._lasting: set[Allocation] | None = None
        """The memory that outlived the first run, once that has ended. Any other is some step's own."""

    def run_first(self, recorder: Recorder) -> None:
        draft = self._draft
        draft.mirrors.take_over = partial(_report_before_steps, recorder)
        self._advance(recorder.below, self._segments, self._segments, [])
        draft.mirrors.take_over = None
        draft.is_noting = False
        self.reached = list(draft.roots)
        self._written = [root for root in self.reached if self.check.writes.overlaps(root)]
        self._lasting = {region._memory for region in self.regions()}
        if any(root.grad is not None and self.check.writes.overlaps(root.grad) for root in self.reached):
            raise RuntimeError("the steps of a checkpoint cannot write to the gradients of their arrays")
        if isinstance(capture := recorder.level.base, Capture):
            self._captured = tuple(self._snapshots)
            refuse_other_arrays(capture, [memory for memory in self._lasting if memory.references])

    def regions(self) -> Sequence[Region]:
        return list(self.check.regions)

    def reads(self) -> Sequence[Region]:
        return self.reached

    def writes(self) -> Sequence[Region]:
        return self._written

    def footprints(self, target: Region, may_read: bool) -> Iterable[Region]:
        return [region for region in self.check.writes if region._memory is target._memory]

    def accesses(self) -> Iterable[Region]:
        return self._draft.accesses

    def only_adds_to(self, target: Region) -> bool:
        return target._memory not in self.check.loaded

    def transpose(self, sweep: Transposer, earlier: WasAccessed) -> None:
        """Memory is as the last step left it, before and after."""
        if not self._is_intact:
            raise RuntimeError("cannot differentiate this tape: a checkpoint was interrupted while it restored memory")
        recording = self._recording() or Recording()
        if not sweep.gradients.are_attached and recording.uses:
            used = [memory for memory, steps in recording.uses.items() if any(step is not self for step in steps)]
            self.check.used_elsewhere = WeakSet(used)
        drift = DriftCheck(sweep.gradient_of, self._written, self._steps_after(recording))
        self._is_intact = False
        level = stack.top.level
        end = _new_snapshot(level)
        if level.is_deferred:  # A replay that fails must not bring back what it has not yet saved.
            level.submit_all(end.saves(region for _, snapshot in self._snapshots for region, _ in snapshot.parts()))

        def transpose_segments() -> None:
            with recycling():
                for segment in reversed(range(self._segments)):
                    self._transpose_segment(segment, end, drift, sweep, earlier)

        try:
            level.guard(transpose_segments, partial(self._return_to, end))
        finally:
            if self._captured:
                self._snapshots = list(self._captured)
                self._is_intact = True

    def _steps_after(self, recording: Recording) -> Iterator[Command]:
        steps = recording.steps
        yield from steps[steps.index(self) + 1 :] if self in steps else ()

    def _return_to(self, end: Snapshot) -> None:
        level = stack.top.level
        if self._captured:
            level.submit_all(end.restores())
            return
        while self._snapshots:
            level.submit_all(self._snapshots.pop()[1].restores([end]))
        start = Snapshot()
        level.submit_all(end.restores([start]))
        self._snapshots = [(0, start)]  # Enough for another backward pass, which then runs the steps once more.
        self._is_intact = True

    def _transpose_segment(
        self, segment: int, end: Snapshot, drift: DriftCheck, sweep: Transposer, earlier: WasAccessed
    ) -> None:
        """Take memory, and the gradients, from the end of a segment to its start."""
        level = stack.top.level
        after = _new_snapshot(level)
        if self._snapshots[-1][0] > segment:
            self._snapshots.pop()
        level.submit_all(self._snapshots[-1][1].restores([end, after]))
        self._advance(level, segment, segment + 1, [end, after])
        start, latest = self._snapshots[-1]
        before = latest if start == segment else _new_snapshot(level)
        steps = self._steps_of(segment)
        lease = Lease(level)
        recording = Recording(lease)
        recording.open()
        try:
            with OnTop(level, observer := drift.observer()):
                self._run(observer, steps, recording, [end, after, before, latest], lease)
            drift.check(recording.steps, after, steps)
            _clear_results_of_inner_passes(recording, sweep)
            accesses = self._draft.accesses
            sweep.transpose(recording, lambda region: accesses.overlaps(region, steps[0]) or earlier(region), False)
        finally:
            recording.release()
        level.submit_all(before.restores())

    def _advance(self, below: Handler, stop: int, end: int, others: list[Snapshot]) -> None:
        """Run from the last snapshot to the segment `stop`, with new snapshots for reversing those before `end`."""
        level = below.level
        start = self._snapshots[-1][0]
        points = set(snapshot_points(start, end, self._most_snapshots - len(self._snapshots)))
        for segment in range(start, stop):
            if segment in points:
                self._snapshots.append((segment, _new_snapshot(level)))
            self._run(below, self._steps_of(segment), self._draft, [*others, self._snapshots[-1][1]], Lease(level))

    def _run(self, below: Handler, steps: range, recording: Recording, snapshots: list[Snapshot], logs: Lease) -> None:
        complete = {snapshot for _, snapshot in self._captured}
        incomplete = [snapshot for snapshot in snapshots if snapshot not in complete]
        saver = Saver(incomplete, partial(_is_state, self._lasting))
        recording.level = recording.barrier.level = below.level  # No replay of a graph need renew it.
        recorder = Recorder(recording, self._owner)
        with OnTop(below, saver, _Checker(self.check, recording, logs), recorder):
            for t in steps:
                self._draft.time = t
                self.check.begin(t)
                self._step(t)
                self.check.end()
            recorder.finish()
        self._draft.mirrors.clear(since=self._draft.interval.start)
        self._draft.numbers = None

    def _steps_of(self, segment: int) -> range:
        return self._steps[segment * self._length : (segment + 1) * self._length]


def _new_snapshot(level: Level) -> Snapshot:
    return Snapshot(Lease(level).room_for) if level.is_deferred else Snapshot()


def _report_before_steps(recorder: Recorder, mirror: Mirror, roots: Sequence[Buffer]) -> None:
    """No step would repeat what a view has written before the steps came to that memory."""
    with OnTop(recorder):
        mirror.report_all(roots, is_store)


def _clear_results_of_inner_passes(recording: Recording, sweep: Transposer) -> None:
    """A backward pass in a step leaves results in the gradients of the step's own arrays. Those are not seeds."""
    written = {target._memory for step in recording.steps if isinstance(step, Custom) for target in step.writes()}
    gradients = map(sweep.gradient_of, buffers_of(recording.steps) if written else ())
    if results := [grad for grad in gradients if grad is not None and grad._memory in written]:
        refuse_gradients_as_values(recording, results)
        with recording.muted():
            submit(Reset(results))


def _is_state(lasting: set[Allocation] | None, target: Region) -> bool:
    return (lasting is None or target._memory in lasting) and target._memory not in never_rewound


class _Checker(Handler):
    def __init__(self, check: ReplayCheck, recording: Recording, logs: Lease) -> None:
        self._check = check
        self._recording = recording
        self._logs = logs

    def before_sharing(self, buffer: Buffer) -> None:
        self._recording.mirrors.keep(buffer._memory, [buffer])

    def submit(self, command: Command) -> None:
        if self.must_expand(command):
            self.expand(command)
            return
        if isinstance(command, NewGradient):
            if not self._check.is_repeating:
                self.level.submit(command)
            return
        # A write through a view is found only if it changes something, and so may be missing when a step is run again.
        if not (isinstance(command, RecordedFunction) or getattr(command, "kernel", None) is assign_where):
            self._check.note(command)
        self.below.submit(command)
        if isinstance(command, Launch) and self.is_deferred and self._has_the_only_recorder():
            self._logs.lend_log(command)

    def _has_the_only_recorder(self) -> bool:
        """Any other tape or checkpoint that records a launch has its own use for the log."""
        return stack.top.below is self and not self.below.records


class _Draft(Recording):
    """For steps that are only run. Their launches are planned as recorded ones, so that threads keep the same order.

    It keeps no step, and no memory that is a step's own. During the first run it notes which buffers the steps use.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_noting = True
        self.time = 0
        self.accesses = AccessSet()
        self.roots: WeakSet[Buffer] = WeakSet()
        self._borrowed: dict[object, Buffer] = {}
        """A tensor's gradient lasts, although the buffer that borrows it may not."""

    def append(self, step: Command, regions: Iterable[Region]) -> None:
        if not self.is_noting:
            return
        for buffer in step.reached:
            root = buffer._root
            self.accesses.add(buffer, self.time)
            if root not in self.roots:
                self.roots.add(root)
                if root._origin is not None:  # A stored buffer goes when its descriptor is overwritten.
                    self.roots.add(root._origin._root)
                if root._memory.owners and root._grad is not None:
                    self._borrowed.setdefault((root._address, root._layout), root)
