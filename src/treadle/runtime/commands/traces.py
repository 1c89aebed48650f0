"""Traces, and the commands that hold other commands."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import cast

from treadle import config
from treadle.runtime.commands.command import Command, Copy, Custom, Declared, Fill, NewGradient, Prepared
from treadle.runtime.commands.executor import EXECUTOR, Action, compile_commands, works_alone
from treadle.runtime.commands.handlers import Control, Handler, Pause, paused, stack, submit
from treadle.runtime.commands.launches import Launch
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import MemorySpace, Region, Work, contents

OPAQUE = "a graph that holds a tape or forward mode"


class Trace:
    """Commands that have been captured, to be replayed on what their buffers hold then."""

    def __init__(self, commands: Iterable[Command] = ()) -> None:
        self.commands = list(commands)
        self.alive: list[object] = []
        self._actions: list[Action] | None = None
        self.is_opaque = False
        """Whether it holds the work of a tape or of forward mode, which no other handler can follow."""

    def compile(self) -> list[Action]:
        self._actions = compile_commands(_inlined(self.commands))
        return self._actions

    def run(self) -> None:
        for action in self._actions or self.compile():
            action()

    def replay(self) -> None:
        """Submit the commands again. The executor gets them compiled."""
        if stack.top is EXECUTOR:
            self.run()
        elif self.is_opaque:
            submit(Custom(OPAQUE, self.run, *self.effects))
        else:
            self.interpret()

    def interpret(self) -> None:
        for command in self.commands:
            submit(_planned_again(command) if isinstance(command, Launch) else command)

    @property
    def is_straight(self) -> bool:
        """Whether it comes to the same launches, copies and fills at each replay, and to nothing else."""
        return all(
            command.is_static and all(body.is_straight for body in command.bodies)
            if isinstance(command, Nested)
            else isinstance(command, Launch | Copy | Fill)
            for command in self.commands
        )

    @cached_property
    def effects(self) -> tuple[Sequence[Region], Sequence[Region]]:
        """All that it may read, and all that it may write."""
        reads = dict.fromkeys(region for command in self.commands for region in command.reads())
        writers = [command for command in self.commands if not isinstance(command, NewGradient)]
        writes = dict.fromkeys(region for command in writers for region in command.writes())
        return list(reads), list(writes)


def _planned_again(launch: Launch) -> Launch:
    top = stack.top
    request = launch.dim, launch.buffers, launch.scalars, launch.plan.device
    return Launch.planned(launch.compiled, *request, top.records, top.is_deferred, launch.arguments)


def _inlined(commands: Iterable[Command]) -> Iterator[Command]:
    for command in commands:
        if isinstance(command, Nested) and command.can_be_inlined():
            for body in command.bodies:
                yield from _inlined(body.commands)
        else:
            yield command


def _reached(command: Command) -> Sequence[Buffer]:
    """No tape has yet looked for the stored buffers of a launch in a body."""
    if isinstance(command, Launch) and command.plan.moves_arrays and command.stored is None:
        return (*command.buffers, *command.find_stored(may_read=False).buffers)
    return command.reached


class Nested(Control):
    """A command whose effects are those of its bodies."""

    def __init__(self, *bodies: Trace) -> None:
        self.bodies = bodies

    def can_be_inlined(self) -> bool:
        """Whether, to the executor, it is just its bodies in turn."""
        return self.is_static

    @property
    def reached(self) -> Sequence[Buffer]:  # type: ignore[override]
        return list(dict.fromkeys(b for body in self.bodies for command in body.commands for b in _reached(command)))

    def reads(self) -> Sequence[Region]:
        return list(dict.fromkeys(region for body in self.bodies for region in body.effects[0]))

    def writes(self) -> Sequence[Region]:
        return list(dict.fromkeys(region for body in self.bodies for region in body.effects[1]))


class Detached(Nested):
    """Commands that were captured while tapes, or forward mode, were paused."""

    name = "detached"
    is_static = True

    def __init__(self, what: Pause, body: Trace) -> None:
        super().__init__(body)
        self.what = what

    def expand(self) -> None:
        with paused(self.what):
            self.bodies[0].replay()


class Finally(Nested):
    """A body, and a cleanup that runs even if the body fails."""

    name = "finally"

    def can_be_inlined(self) -> bool:
        commands = [command for body in self.bodies for command in body.commands]
        regions = (region for command in commands for region in command.writes())
        calls_python = any(isinstance(c, Control) or (isinstance(c, Custom) and not c.prepare(True)) for c in commands)
        return not calls_python and not any(region._memory.device.stops_at_failure for region in regions)

    def prepare(self, is_replayed: bool) -> Prepared | None:
        for body in self.bodies:
            body.compile()
        return None

    def expand(self) -> None:
        stack.top.guard(self.bodies[0].replay, self.bodies[1].replay)


class _Conditional(Nested):
    def __init__(self, condition: Buffer, *bodies: Trace) -> None:
        super().__init__(*bodies)
        self.condition = condition

    def reads(self) -> Sequence[Region]:
        return [self.condition, *super().reads()]

    def prepare_conditional(self) -> Prepared | None:
        device = self.condition._memory.device
        # A batch reports a NaN only at its end, which a loop that waits for convergence would never reach.
        if config.verify_fp or config.mode == "debug" or not device.has_control_flow:
            return None
        bodies = [works_alone(_inlined(body.commands), device) for body in self.bodies]
        return None if None in bodies else (device, self.work(device, cast("list[list[Work]]", bodies)))

    def work(self, device: MemorySpace, bodies: Sequence[Sequence[Work]]) -> list[Work]:
        raise NotImplementedError


def holds(condition: Buffer) -> bool:
    """Whether the one element of a buffer is not zero."""
    return bool(contents(condition).view(condition.dtype.storage).item())


class If(_Conditional):
    name = "if"

    def expand(self) -> None:
        self.bodies[0 if holds(self.condition) else 1].replay()

    def work(self, device: MemorySpace, bodies: Sequence[Sequence[Work]]) -> list[Work]:
        return device.branching(self.condition, *bodies)


class While(_Conditional):
    name = "while"

    def expand(self) -> None:
        while holds(self.condition):
            self.bodies[0].replay()

    def work(self, device: MemorySpace, bodies: Sequence[Sequence[Work]]) -> list[Work]:
        return device.looping(self.condition, *bodies)


class Repeat(Nested):
    """Calls `step(t)` for each `t` below `count`. A tape keeps only some snapshots of that, and runs it again."""

    name = "a checkpoint"

    def __init__(
        self,
        step: Callable[[int], object],
        count: int,
        record: Callable[[Repeat, Handler], None],
        bodies: Sequence[Trace],
    ) -> None:
        """`record` runs the steps for a recorder. Only captured steps have `bodies`, and so known effects."""
        super().__init__(*bodies)
        self.step = step
        self.count = count
        self.record = record
        self.is_static = bool(bodies) and all(body.is_straight for body in bodies)

    def can_be_inlined(self) -> bool:
        return True

    def expand(self) -> None:
        for t in range(self.count):
            self.step(t)


class Call(Declared, Control):
    """A Python function that reads memory to decide which commands it submits."""

    def __init__(
        self, name: str, function: Action, reads: Sequence[Region] = (), writes: Sequence[Region] = ()
    ) -> None:
        super().__init__(name, reads, writes)
        self.function = function

    def expand(self) -> None:
        self.function()
