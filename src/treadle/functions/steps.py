"""A trace as the passes of `jit` see it: commands with their exact accesses, which can be moved to other memory."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar, cast

from treadle.ir import ops
from treadle.ir.core import Value
from treadle.runtime.commands.command import Command, Copy, Fill
from treadle.runtime.commands.launches import Adjoint, Launch
from treadle.runtime.commands.traces import Detached, Finally
from treadle.runtime.kernels.effects import MemoryEffects
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Allocation, Region, covers

Placement = Mapping[Allocation, tuple[Allocation, int]]
"""For some allocations, another one, and the distance from an address in the first to its twin there."""
R = TypeVar("R", bound=Region)


class Relocate(Protocol):
    def __call__(self, region: R, /) -> R: ...


@dataclass(eq=False)
class Step:
    command: Command
    site: Hashable = None
    """The same for the steps that one place in the user's code has submitted, as in a loop."""
    fused: Sequence[str] = ()
    """The names of the commands that it stands for."""

    def __post_init__(self) -> None:
        command = self.command
        self.is_opaque = _is_opaque(command)
        """Whether it may do more than its regions say, or holds addresses that cannot be changed."""
        self.reads = command.reads()
        self.writes = command.writes()
        self.regions = [*self.reads, *self.writes]
        self.views: dict[Value, Buffer] = {}
        """For a launch or an adjoint, what each pointer that it uses leads to."""
        if isinstance(command, Launch | Adjoint) and command.plan and not self.is_opaque:
            effects = command.plan.effects
            self.views = {root: effects.views(root, command.buffers)[0] for root in effects.roots}
            self.reads = [view for root, view in self.views.items() if root in effects.read]
            self.writes = [view for root, view in self.views.items() if root in effects.written]
            gradients = [buffer._grad for buffer in command.buffers if isinstance(command, Adjoint)]
            self.regions = [*command.buffers, *(grad for grad in gradients if grad is not None)]

    @property
    def launch(self) -> Launch | None:
        """Itself, or the launch of which it is the adjoint."""
        command = self.command
        return command.forward if isinstance(command, Adjoint) else command if isinstance(command, Launch) else None

    @property
    def effects(self) -> MemoryEffects | None:
        command = self.command
        return command.plan.effects if isinstance(command, Launch | Adjoint) and command.plan else None

    def replaced(self) -> Iterator[Allocation]:
        """The allocations of which it sets every byte."""
        for target in self.writes:
            if self.command.replaces(target) and covers(target, target._memory.whole):
                yield target._memory

    def has_other_effects(self) -> bool:
        """Whether it prints, or its checks are wanted."""
        command = self.command
        if self.is_opaque or (isinstance(command, Launch) and (command.compiled.checks_finite or not self.writes)):
            return True
        return self.effects is not None and any(inst.op in ops.OUTPUT for inst in self.effects.program.block.walk())

    def moved(self, relocate: Relocate) -> Step:
        return self if self.is_opaque else Step(moved(self.command, relocate), self.site, self.fused)


def flattened(commands: Iterable[Command]) -> Iterator[Command]:
    """A function that has failed leaves its arrays half done in any case, so no cleanup need be kept apart."""
    for command in commands:
        if isinstance(command, Detached) or (isinstance(command, Finally) and not _has_python_cleanup(command)):
            for body in command.bodies:
                yield from flattened(body.commands)
        elif isinstance(command, Fill) and len(command.targets) > 1 and not command.references:
            yield from (type(command)([target], command.element) for target in command.targets)
        elif not (isinstance(command, Adjoint) and command.plan is None):
            yield command


def _has_python_cleanup(command: Finally) -> bool:
    return not all(isinstance(inner, Copy | Fill) for inner in command.bodies[1].commands)


def _is_opaque(command: Command) -> bool:
    if isinstance(command, Copy | Fill):
        return bool(command.moved_references())
    if isinstance(command, Adjoint):
        effects = command.plan and command.plan.effects
        return bool(command.retained or _is_opaque(command.forward) or (effects and effects.is_indirect))
    if isinstance(command, Launch):
        effects = command.plan.effects
        return not command.plan.is_direct or any(root is not effects.parameters[root][1].data for root in effects.roots)
    return True


def relocation(placement: Placement) -> Relocate:
    def relocate(region: R) -> R:
        memory, distance = placement.get(region._memory) or (region._memory, 0)
        return twin_of(region, memory, distance)

    return relocate


def twin_of(region: R, memory: Allocation, distance: int) -> R:
    """A buffer's twin has no gradient."""
    if not isinstance(region, Buffer):
        return cast(R, Region(memory, region._address + distance, region._layout))
    return region._on(region._layout, memory, region._address + distance)


def moved(command: Command, relocate: Relocate) -> Command:
    """The same command on other memory, which overlaps in the same way. It refers to none of the first one's arrays."""
    if isinstance(command, Copy):
        return type(command)(relocate(command.target), relocate(command.source))
    if isinstance(command, Fill):
        return type(command)(list(map(relocate, command.targets)), command.element)
    launch = command.forward if isinstance(command, Adjoint) else command
    assert isinstance(launch, Launch) and isinstance(command, Launch | Adjoint)
    buffers = list(map(relocate, command.buffers))
    if isinstance(command, Adjoint):
        for buffer, earlier in zip(buffers, command.buffers):
            buffer._attach(None if earlier._grad is None else relocate(earlier._grad))
    twin = launch.on(buffers)
    return Adjoint(twin, buffers, {}, {}) if isinstance(command, Adjoint) else twin
