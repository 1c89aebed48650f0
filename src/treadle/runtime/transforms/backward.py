"""A backward pass as a command: the checks, the seeds and the transpose of a recording, now or in a graph."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import chain
from typing import cast

from treadle.errors import warn_of_gradient
from treadle.runtime.commands.command import Assign, Command, Custom, Fill, Move, RecordedFunction
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import Control, Level, stack
from treadle.runtime.commands.launches import Launch
from treadle.runtime.commands.traces import Call
from treadle.runtime.memory.buffers import Buffer, real_buffers
from treadle.runtime.memory.layout import holds_floats
from treadle.runtime.memory.regions import Allocation, Region
from treadle.runtime.transforms.capture import Capture
from treadle.runtime.transforms.diagnostics import Diagnosis, refuse_gradients_as_values
from treadle.runtime.transforms.exclusion import exclusive
from treadle.runtime.transforms.gradients import Gradients
from treadle.runtime.transforms.recorder import Subtrace
from treadle.runtime.transforms.recording import Recording
from treadle.runtime.transforms.seeds import Seeds, set_seeds
from treadle.runtime.transforms.snapshots import Snapshot
from treadle.runtime.transforms.transposition import Sweep, assigned_by, buffers_of, first_accesses, needs_python

NOT_RUN = "its launches are in a graph that `capture_launch` has not run to its end"
_NO_USES = (None,)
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
        self.steps = list(recording.steps)
        self.buffers = buffers_of(self.steps)
        seeded = [buffer for buffer, _ in seeds]
        self.found = gradients.of_all([*self.buffers, *seeded])
        """The gradient of each buffer that has one."""
        self._stores: list[Buffer] = []
        self._assignments: list[Command] = []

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
        if self._retained or any(map(needs_python, self.steps)):
            level.submit(Call(self.name, lambda: self._run_now(is_elsewhere), self.reads(), self.writes()))
            cast(Capture, level.base).trace.is_opaque = True
        elif is_elsewhere:
            self._capture_apart(level)
        else:
            self._run(level)

    def _run_now(self, is_elsewhere: bool) -> None:
        """The steps may have been recorded outside this level, and memory overwritten since this command was made."""
        recording = self.recording
        recording.check()
        if is_elsewhere and not recording.has_run:
            raise RuntimeError(f"cannot differentiate this tape: {NOT_RUN}")
        with exclusive(self), self._undoing_later_writes(is_elsewhere):
            self._run(stack.top.level)

    def _capture_apart(self, level: Level) -> None:
        """Capture the pass of a tape that was recorded outside this graph."""
        recording = self.recording
        replay = ExitStack()

        def begin() -> None:
            if not recording.has_run:
                raise RuntimeError(f"cannot differentiate this tape: {NOT_RUN}")
            recording.check()
            replay.enter_context(self._undoing_later_writes(True))
            replay.enter_context(recording.muted())

        def body() -> None:
            level.submit(Custom("the start of a backward pass", begin))
            self._run(level, recording.captured_length)

        level.guard(body, lambda: level.submit(Custom("the end of a backward pass", replay.close)))

    @contextmanager
    def _undoing_later_writes(self, is_elsewhere: bool) -> Iterator[None]:
        """Within this block, undo what has been overwritten after `steps`."""
        recording = self.recording
        if is_elsewhere and recording.captured_length is not None:
            del self.steps[recording.captured_length :]
        later = [step for step in recording.steps[len(self.steps) :] if isinstance(step, Move)] if is_elsewhere else []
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
        refuse_gradients_as_values(recording, self.found.values())
        outputs, may_hold_results, is_suspect = self._survey()
        seeded = [buffer for buffer, _ in self.seeds]
        diagnosis = Diagnosis(self.gradients, self.reports_frozen)
        if self._assignments or len(recording.uses) < len(self.buffers):
            is_suspect |= diagnosis.find_aliases([*self.buffers, *assigned_by(self._assignments)])
        if is_suspect:
            diagnosis.start_from(seeded or self.found)
        seeds = Seeds(level, recording.interval, self._written_parts, seeded)
        with recording.muted():
            set_seeds(level, [(self.found[buffer], seed) for buffer, seed in self.seeds if buffer in self.found])
            if self.gradients.are_attached:
                if recording.is_nested:
                    outputs = may_hold_results = list(self.found)
                set_aside = seeds.begin(self.found, outputs, self._retained)
            try:
                Sweep(level, self.gradients, seeds.taken, diagnosis if is_suspect else None).run(self.steps)
            except BaseException:
                may_hold_results = outputs  # Gradients are on their way in any of them.
                raise
            finally:
                if self.gradients.are_attached:
                    seeds.finish(self._results([*may_hold_results, *set_aside], [*seeded, *set_aside]))
        if problems := [problem for problem in diagnosis.problems if problem not in recording.warnings]:
            recording.warnings.update(problems)
            warn_of_gradient(_summary(problems))

    @cached_property
    def _retained(self) -> dict[Buffer, None]:
        retained = [buffer for buffer in self.found if buffer._retain_grad and buffer._origin is None]
        return {buffer._root: None for buffer in retained if self.gradients.are_attached}

    def _survey(self) -> tuple[list[Buffer], list[Buffer], bool]:
        """The written buffers, those whose gradients need not end as zeros, and whether a path may be broken."""
        uses = self.recording.uses
        outputs: list[Buffer] = []
        may_hold_results: list[Buffer] = []
        is_suspect = False
        assignments = self._assignments = []
        for step in self.steps:
            if type(step) is Launch and step.stored is None and step.compiled.has_backward:
                plan = step.plan
                for position in plan.written:
                    outputs.append(output := step.buffers[position])
                    if position not in plan.replaced or uses.get(output._memory, _NO_USES)[0] is not step:
                        may_hold_results.append(output)
            elif isinstance(step, Fill | Assign):
                assignments.append(step)
            elif not (step.is_internal or isinstance(step, RecordedFunction)):
                written = [region for region in step.writes() if isinstance(region, Buffer) and step.reached]
                outputs += written
                may_hold_results += written
                is_suspect |= bool(step.reached) or isinstance(step, Custom | Subtrace)
        if assignments:
            self._stores = self._stores_among(assignments, {buffer._memory for buffer in may_hold_results})
            may_hold_results += self._stores
        is_suspect = is_suspect or any(holds_floats(output.dtype) for output in outputs if output._grad is None)
        return [*outputs, *self._stores], may_hold_results, is_suspect

    def _stores_among(self, assignments: Sequence[Command], known: Collection[Allocation]) -> list[Buffer]:
        """The targets of writes from Python that replace what an earlier step was given, outside `known` memory."""
        candidates = [
            (step, target)
            for step in assignments
            for target in real_buffers(step.writes())
            if target.grad is not None and target._memory in self.recording.uses and target._memory not in known
        ]
        if not candidates:
            return []
        accesses = first_accesses(self.steps)
        indices = {step: index for index, step in enumerate(self.steps)}
        return [target for step, target in candidates if accesses.overlaps(target, indices[step])]

    def _results(self, buffers: Sequence[Buffer], seeded: Sequence[Buffer]) -> dict[Buffer, tuple[list[Buffer], bool]]:
        """A seed that the user put in the gradient of a sum stays there, and stays a seed."""
        views: dict[Buffer, list[Buffer]] = {}
        for buffer in dict.fromkeys(buffers):
            if buffer.grad is not None:
                views.setdefault(buffer._root, []).append(buffer.grad)
        uses = self.recording.uses
        explicit = {buffer._root for buffer in seeded}
        are_sums = {root: all(step.only_adds_to(root) for step in uses.get(root._memory, ())) for root in views}
        return {root.grad: (views[root], are_sums[root]) for root in views if root in explicit or not are_sums[root]}

    def _written_parts(self, root: Buffer) -> Iterator[Region]:
        steps = self.recording.uses.get(root._memory, ())
        writes = ((step, target) for step in steps for target in step.writes() if target._memory is root._memory)
        parts = (part for step, target in writes for part in step.footprints(target, False))
        return chain(parts, (store for store in self._stores if store._memory is root._memory))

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
