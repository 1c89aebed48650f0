"""A recording in a graph. A replay runs its steps anew, saves included, and the recording then stands for that run."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from weakref import WeakKeyDictionary

from treadle.passes.accesses import INDIRECT
from treadle.runtime.commands.command import Command, Fill, Move, Reset
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.launches import Launch
from treadle.runtime.commands.traces import Nested
from treadle.runtime.memory.access_sets import View
from treadle.runtime.memory.regions import Allocation
from treadle.runtime.transforms.capture import Capture
from treadle.runtime.transforms.host_writes import exposed_among, refresh_mirrors
from treadle.runtime.transforms.recording import Recording

_OTHER_ARRAYS = (
    "a mesh or an array of structs has been given other arrays since a graph captured derivatives that use it, and the "
    "graph cannot follow those: capture it again"
)


def refuse_other_arrays(capture: Capture, holders: Sequence[Allocation]) -> None:
    """Have each replay check that some allocations hold only the arrays that the capture knew of."""
    known: dict[Allocation, set[bytes]] = {}

    def check() -> None:
        if any(memory.references.keys() - keys for memory, keys in known.items()):
            raise RuntimeError(_OTHER_ARRAYS)

    if holders := [memory for memory in holders if memory not in capture.pinned]:
        capture.pinned.update(holders)
        capture.at_finish.append(lambda: known.update({memory: set(memory.references) for memory in holders}))
        capture.before_replay.append(check)


def _refuse_other_targets(capture: Capture, used: Collection[Allocation]) -> None:
    """Have each replay check that no stored array leads to a tape's values, unless the graph saves those."""

    def targets(launch: Launch) -> set[View]:
        return {(b._address, b._layout) for b in launch.find_stored(may_read=False).buffers if b._memory in used}

    def check() -> None:
        if any(targets(launch) - saved for launch, saved in known.items()):
            raise RuntimeError(_OTHER_ARRAYS)

    if known := {launch: targets(launch) for launch in _indirect_writers(capture.trace.commands)}:
        capture.before_replay.append(check)


def _indirect_writers(commands: Iterable[Command]) -> Iterator[Launch]:
    for command in commands:
        if isinstance(command, Launch) and INDIRECT in command.plan.effects.written:
            yield command
        elif isinstance(command, Nested):
            for body in command.bodies:
                yield from _indirect_writers(body.commands)


class Replays:
    """It does nothing once the tape has gone."""

    def __init__(self, recording: Recording, capture: Capture) -> None:
        self._recording = weakref.ref(recording)
        self._assigned: dict[Allocation, dict[View, int]] = {}
        """What the graph itself replaces after the tape."""
        self._written: Collection[Allocation] = capture.written
        self._commands = capture.trace.commands
        self._clears_stored = False
        """Whether the graph zeroes the gradient of a stored array, as it would have to for one that comes later."""
        self._references: dict[Allocation, set[bytes]] = {}
        """The arrays and records that each allocation was known to hold."""
        capture.tapes.append(self._recording)
        capture.at_finish.append(self._finish)
        capture.at_finish.append(partial(_refuse_other_targets, capture, recording.uses))
        if recording.level is capture:
            recording.interval.clock = capture.clock
            capture.before_replay.append(self._begin)
            capture.after_replay.append(self._end)

    def _finish(self) -> None:
        if (recording := self._recording()) is not None:
            recording.captured_length = len(recording.steps)
            self._assigned = {memory: dict(times) for memory, times in recording.interval.assigned.items()}
            recording.has_run = False
            recording.barrier.level = None
            for live in recording.live.values():
                live.saved = None
            self._note_references(recording)
            if self._references:
                stored = [b for step in recording.steps if isinstance(step, Launch) for b in step.stored_buffers]
                cleared = {t._memory for command in self._commands if type(command) is Reset for t in command.targets}
                self._clears_stored = any(b.grad is not None and b.grad._memory in cleared for b in stored)
        self._commands = []
        self._written = set(self._written)

    def _note_references(self, recording: Recording) -> None:
        self._references = {memory: set(memory.references) for memory in recording.uses if memory.references}

    def _begin(self) -> None:
        if (recording := self._recording()) is None:
            return
        recording.has_run = recording.is_followed = False
        recording.barrier.level = None
        for memory in exposed_among(recording.uses):
            recording.mirrors.keep(memory, [memory.whole])
        recording.mirrors.report()
        if recording.meanwhile:
            recording.meanwhile = {}
            recording.interval.assigned = WeakKeyDictionary({m: dict(times) for m, times in self._assigned.items()})
        for step in recording.steps[recording.captured_length :]:
            if isinstance(step, Move):
                recording.live[step.source._memory].saved = None
        del recording.steps[recording.captured_length :]
        counted = recording.counted_memory()
        recording.foreign_writes = {(None, memory): count() for memory in counted if (count := memory.foreign_writes)}
        if changed := {memory for memory, known in self._references.items() if memory.references.keys() - known}:
            self._follow_references(recording, changed)

    def _end(self) -> None:
        if (recording := self._recording()) is not None:
            recording.has_run = True
            recording.barrier.level = EXECUTOR
            refresh_mirrors()

    def _follow_references(self, recording: Recording, changed: set[Allocation]) -> None:
        """A mesh or an array of structs holds other arrays now. The graph has no commands that save those."""
        launches = [step for step in recording.steps if isinstance(step, Launch) and step.stored]
        others = [step for step in recording.steps if not isinstance(step, Launch | Move | Fill)]
        known = {buffer._memory for launch in launches for buffer in launch.stored_buffers}
        found = {buffer._memory for launch in launches for buffer in launch.find_stored(may_read=False).buffers}
        if (
            any(region._memory in changed for step in others for region in step.reads())
            or (self._clears_stored and found - known)
            or any(len(launch.writes()) > len(launch.plan.written) for launch in launches)
            or any(memory in self._written for memory in (*self._references, *(found - known)))
        ):
            raise RuntimeError(_OTHER_ARRAYS)
        for launch in launches:
            launch.resolve(may_read=False)
            recording.append(launch, launch.stored_buffers)
        recording.later_buffers = [buffer for launch in launches for buffer in launch.stored_buffers]
        del recording.steps[recording.captured_length :]
        self._note_references(recording)
