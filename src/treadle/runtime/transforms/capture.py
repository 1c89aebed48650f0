"""Capturing: a level that keeps commands in a trace, and runs none of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from treadle.runtime.commands.command import Command, Custom
from treadle.runtime.commands.executor import Action
from treadle.runtime.commands.handlers import Control, Handler, Level, OnTop, stack
from treadle.runtime.commands.launches import Adjoint, Launch
from treadle.runtime.commands.traces import OPAQUE, Detached, Finally, Nested, Repeat, Trace
from treadle.runtime.kernels.duals import Dual
from treadle.runtime.memory.references import add_references
from treadle.runtime.memory.regions import Allocation, Region, covers, now
from treadle.runtime.transforms.intervals import Clock


class Capture(Level):
    """The handlers below it see nothing until the trace is replayed."""

    def __init__(self) -> None:
        self.trace = Trace()
        self.written: dict[Allocation, list[tuple[Command, Region]]] = {}
        """The writes to each allocation, since the last that replaced all of it."""
        self.pinned: set[Allocation] = set()
        """Memory whose stored arrays must stay the same for all replays."""
        self.is_finished = False
        self.at_finish: list[Action] = []
        self.before_replay: list[Action] = []
        self.after_replay: list[Action] = []
        self.tapes: list[Callable[[], object]] = []
        """Weak references to the recordings that each replay renews."""
        self._divisions: dict[Command, int] = {}
        """The commands that hold tapes of their own, and when they came."""

    def link(self, below: Handler) -> None:
        self.below = below
        self.records = False
        self.is_deferred = True

    @property
    def base(self) -> Level:
        return self

    @cached_property
    def clock(self) -> Clock:
        clock = Clock()
        self.before_replay.insert(0, clock.begin)
        return clock

    def is_uncertain(self, memory: Allocation) -> bool:
        """Whether only a replay will tell what has been written to some memory so far."""
        return any(isinstance(command, Control | Custom) for command, _ in self.written.get(memory, ()))

    def submit(self, command: Command) -> None:
        may_meet_a_tape = isinstance(command, Repeat) and command.bodies
        if isinstance(command, Control) and (command.is_static or command.is_for_level) and not may_meet_a_tape:
            self.expand(command)
            return
        targets = command.writes()
        self.barrier(command, targets)
        for target in targets:
            if command.replaces(target) and covers(target, target._memory.whole):
                self.written[target._memory] = []
            self.written.setdefault(target._memory, []).append((command, target))
        for holder, references, _ in command.moved_references():
            add_references(holder._memory, references)
        if isinstance(command, Launch):
            self.trace.is_opaque |= isinstance(command.compiled, Dual)
            self.trace.alive += [buffer._grad for buffer in command.buffers]
        elif isinstance(command, Adjoint):
            self.trace.is_opaque = True
            # Its arrays may be given other gradients, but it has packed the addresses of these.
            command.buffers = [buffer._with_grad(buffer._grad) for buffer in command.buffers]
        self.trace.commands.append(Detached(self.pauses, Trace([command])) if self.pauses else command)
        if _holds_tapes(command):
            self._divisions[self.trace.commands[-1]] = now()

    def guard(self, body: Action, cleanup: Action) -> None:
        commands = self.trace.commands
        start = len(commands)
        body()
        middle = len(commands)
        cleanup()
        commands[start:] = [Finally(Trace(commands[start:middle]), Trace(commands[middle:]))]
        self.trace.is_opaque = True

    def finish(self) -> Trace:
        self.is_finished = True
        for action in self.at_finish:
            action()
        trace = self.trace
        if self._divisions and "clock" in vars(self):
            trace.commands = list(self._with_clock_advances(trace.commands))
        if self.before_replay:
            trace.commands.insert(0, Custom("the start of a replay", _in_turn(self.before_replay)))
        if self.after_replay:
            trace.commands.append(Custom("the end of a replay", _in_turn(self.after_replay)))
        trace.is_opaque |= bool(self.tapes)
        self.trace = Trace()
        self.written = {}
        self.at_finish = []
        self.before_replay = []
        self.after_replay = []
        self._divisions = {}
        return trace

    def _with_clock_advances(self, commands: Iterable[Command]) -> Iterator[Command]:
        """They put this graph's tapes in order with those inside its commands."""
        for command in commands:
            yield command
            if command in self._divisions:
                self.clock.divisions.append(self._divisions[command])
                yield Custom("the next stretch of a replay", self.clock.advance)


def _holds_tapes(command: Command) -> bool:
    if isinstance(command, Nested):
        return any(body.is_opaque or any(map(_holds_tapes, body.commands)) for body in command.bodies)
    return isinstance(command, Custom) and command.name == OPAQUE


def _in_turn(actions: list[Action]) -> Action:
    def run() -> None:
        for action in actions:
            action()

    return run


def captured(function: Callable[[], object]) -> Trace:
    """The commands that a function submits."""
    capture = Capture()
    with OnTop(stack.top, capture):
        function()
    return capture.finish()
