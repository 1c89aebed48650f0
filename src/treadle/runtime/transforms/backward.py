"""A backward pass as a command: the checks, the seeds and the transpose of a recording, now or in a graph."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import cast

from treadle import config
from treadle.errors import warn_of_gradient
from treadle.runtime.commands.command import Command, Custom, Move
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import Control, Level, stack
from treadle.runtime.commands.printer import verify
from treadle.runtime.commands.traces import Call
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Allocation, Region
from treadle.runtime.transforms.capture import Capture
from treadle.runtime.transforms.diagnostics import Diagnosis, hidden_copies, refuse_gradients_as_values
from treadle.runtime.transforms.exclusion import Exclusive
from treadle.runtime.transforms.gradients import Gradients
from treadle.runtime.transforms.host_writes import refresh_mirrors
from treadle.runtime.transforms.outputs import Outputs
from treadle.runtime.transforms.recorder import Subtrace, is_store
from treadle.runtime.transforms.recording import Recording
from treadle.runtime.transforms.seeds import Seeds, are_uncertain, set_seeds
from treadle.runtime.transforms.snapshots import Snapshot
from treadle.runtime.transforms.transposition import Sweep, assigned_by, buffers_of, needs_python

NOT_RUN = "its launches are in a graph that `capture_launch` has not run to its end"
_MOST_LISTED = 4


class Backward(Control):
    """Each seed is a buffer of the recording, with its cotangent: an array of its shape, or one element."""

    name = "a backward pass"
    is_for_level = True
    reports_frozen = True
    """Whether a kernel with `enable_backward=False` counts as a broken path."""

    def __init__(
        self,
        recording: Recording,
        seeds: Sequence[tuple[Buffer, Buffer | bytes]],
        gradients: Gradients,
    ) -> None:
        self.recording = recording
        self.seeds = seeds
        self.gradients = gradients
        if not stack.top.is_deferred:
            recording.mirrors.finish(is_store)
        self.steps = list(recording.steps)
        self.buffers = buffers_of(self.steps)
        seeded = [buffer for buffer, _ in seeds]
        self.found = gradients.of_all([*self.buffers, *seeded])
        """The gradient of each buffer that has one."""

    def reads(self) -> Sequence[Region]:
        return [*self.buffers, *(seed for _, seed in self.seeds if isinstance(seed, Buffer))]

    def writes(self) -> Sequence[Region]:
        return list(self.found.values())

    def expand(self) -> None:
        level = stack.top.level
        recording = self.recording
        is_elsewhere = recording.level not in (None, level)
        if is_elsewhere:
            _check_level(recording, level)
        if not level.is_deferred:
            self._run_now(is_elsewhere)
            return
        recording.check()
        if self._needs_python(level, is_elsewhere):
            level.submit(Call(self.name, lambda: self._run_now(is_elsewhere), self.reads(), self.writes()))
            cast(Capture, level.base).trace.is_opaque = True
        elif is_elsewhere:
            self._capture_apart(level)
        else:
            self._run(level)

    def _needs_python(self, level: Level, is_elsewhere: bool) -> bool:
        """Whether a graph must leave all of the pass to each replay."""
        are_attached = self.gradients.are_attached
        if (are_attached or is_elsewhere) and any(map(needs_python, self.steps)):
            return True
        outputs = Outputs(self.steps, self.recording.uses).may_hold_results if are_attached else ()
        return are_uncertain([*outputs, *self._retained], level)

    def _run_now(self, is_elsewhere: bool) -> None:
        """The steps may have been recorded outside this level, and memory overwritten since this command was made."""
        recording = self.recording
        recording.check()
        if is_elsewhere and not recording.has_run:
            raise RuntimeError(f"cannot differentiate this tape: {NOT_RUN}")
        with Exclusive(self), self._undoing_later_writes() if is_elsewhere else nullcontext():
            self._run(stack.top.level)
        refresh_mirrors()

    def _capture_apart(self, level: Level) -> None:
        """Capture the pass of a tape that was recorded outside this graph."""
        recording = self.recording
        replay = ExitStack()

        def begin() -> None:
            if not recording.has_run:
                raise RuntimeError(f"cannot differentiate this tape: {NOT_RUN}")
            recording.check()
            replay.enter_context(self._undoing_later_writes())
            replay.enter_context(recording.muted())

        def body() -> None:
            level.submit(Custom("the start of a backward pass", begin))
            self._run(level, recording.captured_length)

        level.guard(body, lambda: level.submit(Custom("the end of a backward pass", replay.close)))

    @contextmanager
    def _undoing_later_writes(self) -> Iterator[None]:
        """Within this block, undo what has been overwritten after `steps`."""
        recording = self.recording
        if recording.captured_length is not None:
            del self.steps[recording.captured_length :]
        later = [step for step in recording.steps[len(self.steps) :] if isinstance(step, Move)]
        present = Snapshot()
        with recording.muted():
            if later:
                EXECUTOR.submit_all(present.saves(move.source for move in later))
                EXECUTOR.submit_all(Move(move.source, move.target) for move in reversed(later))
            try:
                yield
            finally:
                if later:
                    EXECUTOR.submit_all(present.restores())

    def _run(self, level: Level, length: int | None = None) -> None:
        recording = self.recording
        if length is not None:
            del self.steps[length:]
        if config.mode == "debug":
            verify(self.steps)
        refuse_gradients_as_values(recording, self.found.values())
        outputs = Outputs(self.steps, recording.uses)
        seeded = [buffer for buffer, _ in self.seeds]
        diagnosis = self._diagnosis(outputs, seeded)
        if recording.is_nested:
            outputs.written = outputs.may_hold_results = list(self.found)
        seeds = Seeds(level, recording.interval, outputs, seeded)
        with recording.muted():
            set_seeds(level, [(self.found[buffer], seed) for buffer, seed in self.seeds if buffer in self.found])
            with seeds.kept_apart(self.found, self._retained) if self.gradients.are_attached else nullcontext():
                Sweep(level, self.gradients, seeds.taken, diagnosis).run(self.steps)
        if diagnosis and (problems := [p for p in diagnosis.problems if p not in recording.warnings]):
            recording.warnings.update(problems)
            warn_of_gradient(_summary(problems))

    def _diagnosis(self, outputs: Outputs, seeded: Sequence[Buffer]) -> Diagnosis | None:
        """One is made only if some path may be broken."""
        may_be_broken = outputs.may_be_broken or (self.gradients.are_attached and outputs.lack_gradients())
        may_be_broken = may_be_broken or any(memory in self.used for memory in hidden_copies)
        may_have_aliases = outputs.assignments or len(self.recording.uses) < len(self.buffers)
        if not (may_be_broken or may_have_aliases):
            return None
        diagnosis = Diagnosis(self.gradients, self.reports_frozen)
        has_aliases = may_have_aliases and diagnosis.find_aliases([*self.buffers, *assigned_by(outputs.assignments)])
        if not (may_be_broken or has_aliases):
            return None
        diagnosis.start_from(seeded or self.found)
        return diagnosis

    @cached_property
    def _retained(self) -> dict[Buffer, None]:
        retained = [buffer for buffer in self.found if buffer._retain_grad and buffer._origin is None]
        return {buffer._root: None for buffer in retained if self.gradients.are_attached}

    @property
    def used(self) -> Collection[Allocation]:
        return self.recording.uses

    @cached_property
    def rewound(self) -> set[Allocation]:
        """The memory that holds earlier values during the pass."""
        return {region._memory for step in self.recording.steps for region in _rewound_by(step)}

    @cached_property
    def changed(self) -> set[Allocation]:
        return self.rewound | {grad._memory for grad in self.found.values()}


def _summary(problems: Sequence[str]) -> str:
    """The earliest problem in full, and a line for each of the next few."""
    first, *others = dict.fromkeys(reversed(problems))
    return "\n".join([first, *(f"Also, {other.splitlines()[0]}" for other in others[:_MOST_LISTED])])


def _rewound_by(step: Command) -> Sequence[Region]:
    return step.reads() if isinstance(step, Move) else step.writes() if isinstance(step, Subtrace) else ()


def _check_level(recording: Recording, level: Level) -> None:
    """A pass can run, or be captured, apart from its launches only if no tangents are involved."""
    if not all(side is EXECUTOR or isinstance(side, Capture) for side in (recording.level, level)):
        reason = "inside `jvp` or `hvp`, a tape must have both its launches and its backward pass, or neither"
    elif isinstance(recording.level, Capture) and not recording.level.is_finished:
        reason = "its launches are still being captured, and its backward pass must be in the same graph and branch"
    else:
        return
    raise RuntimeError(f"cannot differentiate this tape: {reason}")
