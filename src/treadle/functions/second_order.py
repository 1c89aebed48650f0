"""A call of `value_and_grad` as one step of the tapes around it, so that a gradient can be differentiated again.

Let `v` be the cotangent of the gradient. Then `v . grad f` is the tangent of `f` along `v`. So the step's transpose
runs the commands of `f` again in forward mode, and transposes that with a seed of one on the tangent of the loss.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

from treadle.runtime.commands.command import Assign, Command, Custom, Fill, NewGradient, Reset
from treadle.runtime.commands.handlers import Control, Handler, Level, OnTop, Pause, handlers, paused, stack
from treadle.runtime.commands.launches import Launch
from treadle.runtime.commands.traces import Detached, Trace
from treadle.runtime.memory.buffers import Buffer, real_buffers
from treadle.runtime.memory.layout import holds_floats
from treadle.runtime.memory.regions import Allocation, Region, covers
from treadle.runtime.memory.shadows import Shadows
from treadle.runtime.transforms.gradients import PrivateGradients, clear_in_graph
from treadle.runtime.transforms.host_reads import describe_cut
from treadle.runtime.transforms.recorder import PRIVATE, Recorder, Subtrace, Transposer, WasAccessed
from treadle.runtime.transforms.recording import Recording
from treadle.runtime.transforms.snapshots import Saver, Snapshot, copy_of
from treadle.runtime.transforms.tangents import Tangents
from treadle.runtime.transforms.transposition import Sweep
from treadle.types.values import to_bytes

_NAME = "`value_and_grad`"
_THIRD_ORDER = f"the result of {_NAME} cannot be differentiated if its function takes a gradient itself"


@contextmanager
def as_one_step(variables: Sequence[Buffer], start: int) -> Iterator[GradientStep]:
    """Within this block the open tapes record nothing. At its end they get the step."""
    recorders = []
    for handler in handlers():
        if isinstance(handler, Level):
            break
        if isinstance(handler, Recorder) and not handler.is_paused:
            recorders.append(handler)
    step = GradientStep(variables, start)
    try:
        with paused(Pause.STEPS, recorders):
            yield step
    except BaseException:
        for recorder in recorders:
            recorder.recording.invalid = f"a call of {_NAME} on it ended with an error"
        raise
    cuts = {recorder: step.cuts_in(recorder.recording) for recorder in recorders}
    if any(cuts.values()) or any(buffer.grad is not None for buffer in step.reads()):
        for result in step.results:
            result._root.requires_grad = True  # type: ignore[attr-defined]
    for recorder in recorders:
        recorder.add(step, step.regions())
        for cut in cuts[recorder]:
            recorder.add(cut, ())


class CommandLog(Handler):
    """Keeps the commands that pass through it."""

    def __init__(self) -> None:
        self.commands: list[Command] = []

    def submit(self, command: Command) -> None:
        if self.must_expand(command):
            self.expand(command)
            return
        if isinstance(command, NewGradient):  # To repeat or undo it would clear a cotangent.
            self.level.submit(command)
            return
        if isinstance(command, Launch) and command.stored is None:
            command.resolve(may_read=not self.is_deferred)
        self.below.submit(command)
        if isinstance(command, Assign):  # Its source may be a NumPy array that is refilled.
            command = Assign(command.target, copy_of(command.source))
        self.commands.append(Detached(self.pauses, Trace([command])) if self.pauses else command)


class GradientStep(Subtrace):
    name = _NAME
    shows_steps = False

    def __init__(self, variables: Sequence[Buffer], start: int) -> None:
        self._variables = variables
        self._start = start
        self.is_dynamic = not stack.top.is_deferred
        self._log = CommandLog()
        self._before = Snapshot()

    def logged(self) -> AbstractContextManager[None]:
        return OnTop(stack.top, Saver([self._before], lambda _: True), self._log)

    def set_results(self, loss: Buffer, gradients: Mapping[Buffer, Buffer], returned: Sequence[Buffer]) -> None:
        self._loss = loss
        self._gradients = gradients
        self._trace = Trace(self._log.commands)
        del self._log  # It stands on the recorders that will hold this step, and so would make a cycle.
        self.results = [*gradients.values(), *(b for b in real_buffers(returned) if self._is_own(b._memory))]
        reads, writes = self._trace.effects
        self._regions = [*reads, *writes]
        inputs = real_buffers(_read_before_replaced(self._trace.commands))
        self._reads = [*self._variables, *(buffer for buffer in inputs if not self._is_own(buffer._memory))]
        self._writes = list(dict.fromkeys([*self.results, *real_buffers(writes)]))
        self.reached = list(dict.fromkeys([*self._reads, *self._writes]))

    def _is_own(self, memory: Allocation) -> bool:
        return memory.birth > self._start and not memory.owners

    def cuts_in(self, recording: Recording) -> list[Command]:
        """Steps without a derivative, for the numbers in its commands that came from arrays of a tape around it."""
        if (numbers := recording.numbers) is None:
            return []
        computed = {target._memory for target in self._trace.effects[1]}

        def is_known(read: Region) -> bool:
            return read._memory in computed or read._memory in recording.uses

        sources = [source for command in self._trace.commands for source in numbers.sources_of(command, is_known)]
        return [Custom(describe_cut(source), None, [source], self.results) for source in dict.fromkeys(sources)]

    def reads(self) -> Sequence[Buffer]:
        return self._reads

    def writes(self) -> Sequence[Region]:
        return self._writes

    def regions(self) -> Sequence[Region]:
        return [*self.reached, *self._regions]

    def transpose(self, sweep: Transposer, earlier: WasAccessed) -> None:
        """Memory is as the function left it, before and after."""
        assert isinstance(sweep, Sweep)
        if all(sweep.gradient_of(target) is None for target in self._writes):
            return
        if any(isinstance(command, Control) and command.is_for_level for command in self._trace.commands):
            raise RuntimeError(f"{_THIRD_ORDER}: there are no third derivatives")
        level = stack.top.level
        after = Snapshot()
        level.submit_all(self._before.restores([after]))
        level.guard(lambda: self._run_and_transpose(sweep), lambda: level.submit_all(after.restores()))

    def _run_and_transpose(self, sweep: Sweep) -> None:
        level = stack.top.level
        cotangents = {
            variable: cotangent
            for variable, gradient in self._gradients.items()
            if (cotangent := sweep.gradient_of(gradient)) is not None
        }
        recording = Recording()
        recording.open()
        try:
            with OnTop(level, recorder := Recorder(recording, PRIVATE)):
                with Tangents(cotangents) as tangents:
                    tangents.note_access(self._variables)
                    self._trace.interpret()
                    slope = tangents[self._loss]
                recorder.add(Fill(list(self._gradients.values())), ())
            level.submit(Reset([slope.grad], to_bytes(1, slope.dtype)))
            gradients = self._gradients_within(sweep, cotangents.values())
            Sweep(level, gradients, sweep.retained, None).transpose(recording, lambda _: True, False)
        finally:
            recording.release()

    def _gradients_within(self, sweep: Sweep, constants: Iterable[Buffer]) -> PrivateGradients:
        """Those of the pass around it, and new ones for the function's temporary arrays."""
        written = {target._memory for target in self._trace.effects[1]}
        known = {region._memory for region in (*self.regions(), *constants)}
        outer = {buffer._memory for buffer in self.reached}
        shadows = Shadows(clear_in_graph)
        whole = {
            root._memory: (gradient._memory, gradient._address - root._address)
            for root in {buffer._root for buffer in self._writes}
            if covers(root, root._memory.whole) and (gradient := sweep.gradient_of(root)) is not None
        }
        """All arrays on the memory that the function writes must share one gradient."""

        def find(root: Buffer) -> Buffer | None:
            memory = root._memory
            if memory not in known and root._grad is not None:  # It is a tangent.
                return root._grad
            if not holds_floats(root.dtype):
                return None
            if memory in whole:
                return root._twin_in(*whole[memory])
            if memory in outer and (gradient := sweep.gradient_of(root)) is not None:
                return gradient
            return shadows.of(root) if memory in written or memory not in known else None

        return PrivateGradients(find)


def _read_before_replaced(commands: Iterable[Command]) -> Iterator[Region]:
    replaced: set[Allocation] = set()
    for command in commands:
        targets = command.writes()
        whole = {
            target._memory for target in targets if command.replaces(target) and covers(target, target._memory.whole)
        }
        yield from (region for region in command.reads() if region._memory not in replaced)
        replaced |= whole
