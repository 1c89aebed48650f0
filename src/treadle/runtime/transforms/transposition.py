"""The transpose of a recording: for each step, from last to first, the commands that take its gradients back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import chain

from treadle import config
from treadle.errors import warn_of_gradient
from treadle.runtime.commands.command import Assign, Command, Copy, Custom, Fill, Move, Ready, RecordedFunction, Reset
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import Level, OnTop, stack
from treadle.runtime.commands.launches import Adjoint, Launch
from treadle.runtime.commands.traces import Call
from treadle.runtime.kernels.duals import Dual
from treadle.runtime.kernels.packers import native
from treadle.runtime.kernels.utility_kernels import add_elements, copy_elements, fill_elements
from treadle.runtime.memory.access_sets import AccessSet
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.handles import Record, writing
from treadle.runtime.memory.layout import layout_of
from treadle.runtime.memory.regions import Allocation, Region, Work
from treadle.runtime.transforms.diagnostics import Diagnosis
from treadle.runtime.transforms.exclusion import suspended
from treadle.runtime.transforms.gradients import Gradients, clear_in_graph, on_floats
from treadle.runtime.transforms.recorder import Subtrace, WasAccessed
from treadle.runtime.transforms.recording import Recording, name_launch
from treadle.runtime.transforms.snapshots import Arena, Saver, SmallMove, Snapshot
from treadle.runtime.transforms.stored_gradients import with_gradients_of


def buffers_of(steps: Sequence[Command]) -> Sequence[Buffer]:
    return list(dict.fromkeys(chain.from_iterable([step.reached for step in steps])))


def assigned_by(steps: Sequence[Command]) -> Sequence[Region]:
    """What Python writes among some steps."""
    return [target for step in steps if isinstance(step, Fill | Assign) for target in step.writes()]


def _transposes_itself(step: Command) -> bool:
    return isinstance(step, RecordedFunction | Subtrace) or (isinstance(step, Custom) and step.vjp is not None)


def needs_python(step: Command) -> bool:
    """Whether the commands of a step's transpose are known only when it runs."""
    return step.is_dynamic if isinstance(step, Subtrace) else _transposes_itself(step)


def first_accesses(steps: Sequence[Command]) -> AccessSet:
    """The regions that some steps were given, each with the index of the first such step."""
    first: dict[Region, int] = {}
    for index in range(len(steps) - 1, -1, -1):
        step = steps[index]
        if isinstance(step, Subtrace):
            first.update(dict.fromkeys(step.accesses(), index))
        elif not (type(step) is Launch and step.kernel is fill_elements):
            for buffer in step.reached:
                first[buffer] = index
    accesses = AccessSet()
    for region in sorted(first, key=first.__getitem__):
        accesses.add(region, first[region])
    return accesses


class Sweep:
    """What the recordings of one backward pass share: a tape's own, and those of the steps that stand for others."""

    def __init__(
        self, level: Level, gradients: Gradients, retained: dict[Allocation, Allocation], diagnosis: Diagnosis | None
    ) -> None:
        """`retained` gives the twin of a gradient's memory, in which stores leave a copy of what they take."""
        self.level = level
        self.gradients = gradients
        self.retained = retained
        self.diagnosis = diagnosis
        self.enclosing: list[_Transpose] = []

    def gradient_of(self, buffer: Buffer) -> Buffer | None:
        return self.gradients.of(buffer)

    def transpose(self, recording: Recording, earlier: WasAccessed, restores: bool = True) -> None:
        recording.check()
        buffers = buffers_of(recording.steps)
        for buffer in buffers:
            buffer._follow_base()
        if self.diagnosis:
            self.diagnosis.find_aliases([*buffers, *assigned_by(recording.steps)])
        with recording.muted():
            self.run(list(recording.steps), earlier, restores)

    def run(self, steps: Sequence[Command], earlier: WasAccessed | None = None, restores: bool = True) -> None:
        """Submit the transpose of some steps. If it `restores` memory, all values are afterwards as they were."""
        transpose = _Transpose(self, steps, earlier)
        rewound = transpose.rewound() if restores else ()
        self.enclosing.append(transpose)
        try:
            if not rewound:
                transpose.submit()
                return
            present = Snapshot(Arena().room_for)
            self.level.submit_all(present.saves(rewound))
            self.level.guard(transpose.submit, lambda: self.level.submit_all(present.restores()))
        finally:
            self.enclosing.pop()


def _compiled_together(commands: Iterator[Command]) -> Iterator[Command]:
    """Before waiting for the code of one adjoint, plan the next, so that LLVM compiles them all at once.

    A plan depends on which arrays are stored in others, so what restores those must run first.
    """
    for command in commands:
        planned = [command]
        if type(command) is Adjoint and command.plan is not None and not command.plan.is_ready:
            for later in commands:
                planned.append(later)
                if later.moved_references():
                    break
        yield from planned


class _Transpose:
    def __init__(self, sweep: Sweep, steps: Sequence[Command], earlier: WasAccessed | None) -> None:
        self.sweep = sweep
        self.steps = steps
        self.earlier = earlier
        self.gradients = sweep.gradients
        others = [step for step in steps if type(step) is not Launch or step.stored]
        self._saved = {step.source: None for step in others if isinstance(step, Move)}
        self._others = [step for step in others if not isinstance(step, Move)]
        self._bound: dict[Buffer, Buffer] = {}
        records = {pair for step in self._others if isinstance(step, Launch) for pair in _records_of(step)}
        self._patched = {header for header, record in records if self._packed(record) != record.packed}
        """The headers whose arrays have other gradients in this pass than when they were packed."""

    def rewound(self) -> Sequence[Region]:
        saved = {(region._address, region._layout): region for region in self._saved}
        return [*saved.values(), *(header.whole for header in self._patched)]

    def submit(self) -> None:
        has_functions = any(isinstance(step, RecordedFunction) for step in self._others)
        with self.gradients.attached(buffers_of(self.steps)) if has_functions else nullcontext():
            self._submit()

    def _submit(self) -> None:
        end = len(self.steps)
        if any(map(_transposes_itself, self._others)):
            for index in reversed([k for k, step in enumerate(self.steps) if _transposes_itself(step)]):
                self._submit_between(index, end)
                self._call(self.steps[index], index)
                end = index
        self._submit_between(0, end)

    def _submit_between(self, start: int, end: int) -> None:
        if not config.verify_fp or self.sweep.enclosing != [self]:
            commands = self._commands(start, end)
            self.sweep.level.submit_all(_compiled_together(commands) if self.sweep.level is EXECUTOR else commands)
            return
        for index in reversed(range(start, end)):
            try:
                self.sweep.level.submit_all(self._commands(index, index + 1))
            except FloatingPointError as error:
                name_launch(error, self.steps[:index])
                raise

    def _commands(self, start: int, end: int) -> Iterator[Command]:
        """The transpose of some steps, as far as it needs no Python."""
        diagnosis = self.sweep.diagnosis
        is_direct = self.sweep.level is EXECUTOR and not self.sweep.retained
        are_attached = self.gradients.are_attached
        adjoint_work = native("adjoint_work")
        works: list[Work] = []
        steps = self.steps
        for index in range(end - 1, start - 1, -1):
            step = steps[index]
            if diagnosis:
                diagnosis.follow(step)
            if is_direct:  # Most steps need no commands, which would take far longer to make than to run.
                if type(step) is Launch and not step.compiled.may_set_inputs:
                    buffers = step.buffers if are_attached else tuple(map(self._bind, step.buffers))
                    work = adjoint_work(step.plan.adjoint_forms, buffers, step.packed, step.log)
                else:
                    work = step.undoing() if type(step) is SmallMove else None
                if work is not None:
                    works.append(work)
                    continue
            if works:
                yield Ready(works)
                works = []
            yield from self._transposed(step, index)
        if works:
            yield Ready(works)

    def _transposed(self, step: Command, index: int) -> Sequence[Command]:
        if type(step) is Launch:
            return self._adjoint(step, index)
        if isinstance(step, Move):
            return [Move(step.source, step.target)]
        if isinstance(step, Fill | Assign):
            return self._constant_write(step.writes(), index)
        return self._copy_between_devices(step, index) if isinstance(step, Copy) else ()

    def _adjoint(self, launch: Launch, index: int) -> list[Command]:
        buffers = list(map(self._bind, launch.buffers))
        if _writes_constants(launch, buffers):
            stores = [k in launch.plan.written and self._was_accessed(index, b) for k, b in enumerate(buffers)]
            buffers = [b if is_store or b._grad is None else b._with_grad(None) for b, is_store in zip(buffers, stores)]
        if isinstance(launch.compiled, Dual):
            self._retain_in_pairs(launch.compiled, buffers)
        stored = {buffer: self._bind(buffer) for buffer in launch.stored_buffers}
        patches = [
            Reset(*writing(header, record, self._packed(record)))
            for header, record in _records_of(launch)
            if header in self._patched
        ]
        adjoint = Adjoint(launch, buffers, self.sweep.retained, stored)
        if self.gradients.are_attached or not stored or launch.dual:
            return [*patches, adjoint]
        return [*patches, *with_gradients_of(stored, launch, adjoint)]

    def _retain_in_pairs(self, dual: Dual, buffers: Sequence[Buffer]) -> None:
        """If the gradient of a value is retained, that of its tangent must be."""
        retained = self.sweep.retained
        if isinstance(dual.base, Dual):
            self._retain_in_pairs(dual.base, buffers)
        for position, partner in dual.partners.items():
            own = buffers[position]._grad
            other = buffers[partner]._grad
            if own is not None and other is not None and own._memory in retained and other._memory not in retained:
                retained[other._memory] = other._memory.device.allocate(other._memory.size)
                clear_in_graph(retained[other._memory])

    def _constant_write(self, targets: Sequence[Region], index: int) -> list[Command]:
        """It is a store, and takes the gradient. But if no launch has been given those elements, it sets an input."""
        stores = [target for target in targets if isinstance(target, Buffer) and self.gradients.of(target) is not None]
        return [command for target in stores if self._was_accessed(index, target) for command in self._take(target)]

    def _take(self, target: Buffer) -> list[Command]:
        if (grad := self.gradients.of(target)) is None:
            return []
        if (twin := self.sweep.retained.get(grad._memory)) is None:
            return [Reset([grad])]
        return [*on_floats(add_elements, grad, grad._twin_in(twin, twin.address - grad._memory.address)), Reset([grad])]

    def _copy_between_devices(self, copy: Copy, index: int) -> list[Command]:
        target, source = copy.reached
        seed, result = self.gradients.of(target), self.gradients.of(source)
        if seed is None or result is None:
            return self._constant_write([target], index)
        near = result._new(layout_of(result.dtype, result.shape), result._memory.device)
        return [Move(near, seed), *on_floats(add_elements, near, result), *self._take(target)]

    def _call(self, step: Command, index: int) -> None:
        level = self.sweep.level
        with OnTop(level):
            if level.is_deferred and needs_python(step):
                level.submit(self._left_to_replay(step, index))
            elif isinstance(step, Subtrace):
                step.transpose(self.sweep, partial(self._was_accessed, index))
            elif isinstance(step, Custom) and step.vjp is not None:
                step.vjp(self.gradients.of)
            elif isinstance(step, RecordedFunction):
                self._with_scratch(step.backward)

    def _left_to_replay(self, step: Command, index: int) -> Command:
        """The rest of the pass needs no Python. This must not refer to other steps, whose memory `jit` may drop."""
        if isinstance(step, RecordedFunction):
            raise RuntimeError("this backward pass cannot be captured with `record_func`: use `custom_gradient`")
        gradients = self.gradients
        diagnosis = self.sweep.diagnosis
        losses = diagnosis.follow_unseen(step) if diagnosis else ()
        accessed = AccessSet()
        for target in step.writes():
            if self._was_accessed(index, target):
                accessed.add(target)

        def transpose() -> None:
            within = Diagnosis(gradients, reports_frozen=True)
            within.start_from(losses)
            Sweep(stack.top.level, gradients, {}, within).run([step], accessed.overlaps)
            if within.problems:
                warn_of_gradient(within.problems[-1])

        found = list(gradients.of_all(step.reached).values())
        return Call(f"the transpose of {step.name}", transpose, [*step.reads(), *step.writes(), *found], found)

    def _with_scratch(self, function: Callable[[], object]) -> None:
        """What a recorded function writes to memory that the steps read is undone again."""
        level = self.sweep.level
        before = Snapshot()
        enclosing = list(self.sweep.enclosing)
        saver = Saver([before], lambda target: any(transpose.is_input(target) for transpose in enclosing))
        try:
            with OnTop(level, saver), suspended() if self.gradients.are_attached else nullcontext():
                function()
        finally:
            level.submit_all(before.restores())

    def is_input(self, target: Region) -> bool:
        return target._memory in self._read and not self._own_gradients.overlaps(target)

    @cached_property
    def _read(self) -> set[Allocation]:
        return {region._memory for step in self.steps if not step.is_internal for region in step.reads()}

    @cached_property
    def _own_gradients(self) -> AccessSet:
        found = AccessSet()
        for buffer in buffers_of(self.steps):
            if (grad := self.gradients.of(buffer)) is not None and grad._memory in self._read:
                found.add(grad)
        return found

    def _was_accessed(self, index: int, region: Region) -> bool:
        return self._accesses.overlaps(region, index) or (self.earlier is not None and self.earlier(region))

    @cached_property
    def _accesses(self) -> AccessSet:
        return first_accesses(self.steps)

    def _bind(self, buffer: Buffer) -> Buffer:
        if self.gradients.are_attached:
            return buffer
        if buffer not in self._bound:
            self._bound[buffer] = buffer._with_grad(self.gradients.of(buffer))
        return self._bound[buffer]

    def _packed(self, record: Record) -> bytes:
        packed = record.packed
        for buffer, descriptor in zip(record.buffers, record.descriptors):
            packed = packed.replace(descriptor, bytes(self._bind(buffer)))
        return packed


def _records_of(launch: Launch) -> Sequence[tuple[Allocation, Record]]:
    return list(launch.stored.records.items()) if launch.stored else ()


def _writes_constants(launch: Launch, buffers: Sequence[Buffer]) -> bool:
    """Such a launch counts as a write from Python does."""
    if launch.kernel is copy_elements or launch.kernel is fill_elements:
        return all(buffers[k]._grad is None and launch.buffers[k].grad is None for k in launch.plan.read)
    return not launch.compiled.has_backward
