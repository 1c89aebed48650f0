"""The commands of an energy that matter to its Hessian, found while they are recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from treadle.passes.accesses import INDIRECT
from treadle.runtime.commands.command import Assign, Command, Copy, Custom, DerivativeOf, Fill, RecordedFunction
from treadle.runtime.commands.handlers import Handler
from treadle.runtime.commands.launches import Launch
from treadle.runtime.kernels.utility_kernels import copy_elements
from treadle.runtime.memory.buffers import Buffer, is_real, real_buffers
from treadle.runtime.memory.regions import Allocation, Region, overlap


class Marker(Custom):
    """A backward pass calls its `visit`, if it has one then, with some regions holding what they held here."""

    def __init__(self, regions: Sequence[Region]) -> None:
        visits: list[Callable[[DerivativeOf], None]] = []
        self.visits = visits
        super().__init__("a Hessian", None, regions, (), lambda gradient_of: visits and visits.pop()(gradient_of))

    def needs(self, memory: Allocation) -> Iterable[Region]:
        return [region for region in self.reads() if region._memory is memory]


class Step:
    """A command that computes floats from some that depend on `x`, or that may replace such floats."""

    def __init__(self, command: Command, sources: set[Allocation], targets: Sequence[Region], is_paused: bool) -> None:
        self.command = command
        self.sources = sources
        """The memory that it reads, as far as that depends on `x`."""
        self.targets = targets
        self.is_constant = is_paused or isinstance(command, Fill | Assign)
        """Whether it leaves constants in the whole of its targets."""
        self.before = Marker(command.reads())
        self.after = Marker(command.reached[:1])

    def writes_to(self, memories: set[Allocation]) -> bool:
        return any(target._memory in memories for target in self.targets)


class Observer(Handler):
    """Stands above a recorder, follows what depends on `x`, and puts a marker on either side of each such launch."""

    def __init__(self, x: Buffer) -> None:
        self._x = x
        self.varied = {x._memory}
        self.steps: list[Step] = []

    def submit(self, command: Command) -> None:
        if self.must_expand(command):
            self.expand(command)
            return
        if type(command) is Copy and command.target._memory.device is command.source._memory.device:
            command = _as_launch(command)
        if isinstance(command, Launch) and command.stored is None:
            command.resolve(may_read=True)
        step = None if command.is_internal else self._step_for(command)
        if step and isinstance(command, Launch) and not step.is_constant:
            for each in (step.before, command, step.after):
                self.below.submit(each)
        else:
            self.below.submit(command)

    def _step_for(self, command: Command) -> Step | None:
        targets = _targets_of(command)
        if any(overlap(target, self._x) for target in targets):
            raise ValueError(f"an energy must not change `x`, but {command.name} writes to it: work on a clone")
        if isinstance(command, RecordedFunction):
            targets = command.reached
        targets = [target for target in targets if is_real(target) or target._memory in self.varied]
        sources = set() if self.pauses else self.varied.intersection(b._memory for b in _sources_of(command))
        if sources:
            self.varied.update(target._memory for target in targets)
        else:
            targets = [y for y in targets if y._memory in self.varied and not command.only_adds_to(y)]
        if not targets:
            return None
        self.steps.append(step := Step(command, sources, targets, bool(self.pauses)))
        return step


def stored_floats(launch: Launch) -> list[Buffer]:
    """The arrays that a launch finds in memory, and through which a derivative can pass."""
    return (
        [b for b in real_buffers(launch.stored.buffers) if b not in launch.stored.only_searched]
        if launch.stored
        else []
    )


def _sources_of(command: Command) -> Sequence[Region]:
    if not isinstance(command, Launch):
        return real_buffers(command.reads())
    effects = command.plan.effects
    loaded = real_buffers(command.buffers[k] for k in effects.positions(effects.read) if k not in effects.only_added_to)
    return (
        loaded + (stored_floats(command) if INDIRECT in effects.read else []) if command.compiled.has_backward else []
    )


def _targets_of(command: Command) -> Sequence[Region]:
    if not isinstance(command, Launch):
        return command.writes()
    if 0 in command.dim:
        return []
    stored = stored_floats(command) if INDIRECT in command.plan.effects.written else []
    return [*(command.buffers[k] for k in command.plan.written), *filter(command.may_write_stored, stored)]


def _as_launch(copy: Copy) -> Launch:
    target, source = copy.reached
    buffers = source, target
    compiled = copy_elements.compiled_for(buffers)
    return Launch.planned(compiled, target.shape, buffers, b"", copy.device, True, False, (copy_elements, buffers, 1))
