"""The bottom of the stack, which runs commands: one at a time, or in batches that need no Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import cast

from treadle.passes.accesses import INDIRECT
from treadle.runtime.commands.command import Command, Copy, Custom, NewGradient
from treadle.runtime.commands.handlers import Control, Level, OnTop
from treadle.runtime.commands.launches import Launch
from treadle.runtime.memory.layout import holds_arrays
from treadle.runtime.memory.pinned import await_copies, in_flight
from treadle.runtime.memory.references import add_references, note_written
from treadle.runtime.memory.regions import Allocation, MemorySpace, Region, Work
from treadle.runtime.memory.watched import Watched

Action = Callable[[], None]


class Executor(Level):
    def __init__(self) -> None:
        self.records = False
        self.is_deferred = False
        self.journal = ()

    @property
    def base(self) -> Level:
        return self

    def submit(self, command: Command) -> None:
        if type(command) is Launch and command.plan.is_direct:
            self.before_launch(command)
            command.plan.run(command.packed, command.log, command.buffers)
        elif isinstance(command, Control):
            self.expand(command)
        else:
            self.barrier(command, command.writes())
            if isinstance(command, Custom):
                if in_flight:
                    await_copies((*command.reads(), *command.writes()))
                with OnTop(self):
                    command.run()
            else:
                command.run()
            for written in command.moved_references():
                note_written(*written)

    def before_launch(self, launch: Launch) -> None:
        """The barrier for one that writes only to its own arrays."""
        for position in launch.plan.written:
            target = launch.buffers[position]
            for watcher in (*target._memory.watchers,):
                if watcher.level is self:
                    watcher.before_write(launch, target)

    def submit_all(self, commands: Iterable[Command]) -> None:
        """Python prepares launches faster when no kernel has just pushed it out of the caches, so they run last.

        A watcher wants only what memory holds before all of them, and so can be told early.
        """
        device = MemorySpace.host
        works: list[Work] = []
        for command in commands:
            prepared = None if command.moved_references() else command.prepare(False)
            if works and (prepared is None or prepared[0] is not device):
                device.batch(works)()
                works = []
            if prepared is None:
                self.submit(command)
                continue
            self.barrier(command, command.writes())
            device = prepared[0]
            works += prepared[1]
        if works:
            device.batch(works)()

    def guard(self, body: Action, cleanup: Action) -> None:
        try:
            body()
        finally:
            cleanup()


EXECUTOR = Executor()
_ANY_WRITE = Command()
"""It may change all of a target."""


class _Batch:
    """Consecutive commands of a trace, as work for one device. Which tapes need their targets is known at a replay."""

    def __init__(self, device: MemorySpace) -> None:
        self.device = device
        self.works: list[Work] = []
        self.has_conditionals = False
        self._commands: list[Command] = []
        self._targets: dict[Allocation, dict[object, tuple[Command, Region]]] = {}
        self._watched = Watched(self._targets)
        self._movers: list[Command] = []
        self._indirect: list[Launch] = []
        """The launches that write to stored arrays, which may be others at each replay."""

    def add(self, command: Command, works: Sequence[Work]) -> None:
        self.works += works
        self._commands.append(command)
        for target in command.writes():
            # A launch's own footprint would not cover those of the others with the same key.
            writer = command if command.replaces(target) or command.is_internal else _ANY_WRITE
            key = target._address, target._layout, type(writer)
            self._targets.setdefault(target._memory, {}).setdefault(key, (writer, target))
        if _may_move_references(command):
            self._movers.append(command)
        if _writes_stored_arrays(command):
            self._indirect.append(cast(Launch, command))

    def finish(self) -> Action:
        self._run_works = self.device.batch(self.works) if self.works else lambda: None
        return self.run

    @cached_property
    def _decided_by_python(self) -> list[Action]:
        return compile_commands(self._commands, may_decide=False)

    def run(self) -> None:
        watched = self._watched.by(EXECUTOR)
        if watched and self.has_conditionals:  # A watcher must hear only of the writes that do happen.
            for action in self._decided_by_python:
                action()
            return
        for watcher, memories in watched:
            for memory in memories:
                for writer, target in self._targets[memory].values():
                    if watcher.level is EXECUTOR and watcher in memory.watchers:
                        watcher.before_write(writer, target)
                if watcher.level is None:
                    break
        if self._indirect:
            self._run_with_indirect_writes()
        else:
            self._run_works()
        for command in self._movers:
            for written in command.moved_references():
                note_written(*written)

    def _run_with_indirect_writes(self) -> None:
        """Meanwhile each holder lists all that the batch stores in it, since a launch may come after that."""
        before: dict[Allocation, dict[bytes, object]] = {}
        for command in self._movers:
            for holder, references, _ in command.moved_references():
                before.setdefault(holder._memory, dict(holder._memory.references))
                add_references(holder._memory, references)
        try:
            for launch in self._indirect:
                EXECUTOR.barrier(_ANY_WRITE, launch.find_stored(may_read=False).buffers)
            self._run_works()
        finally:
            for memory, references in before.items():
                memory.references = references


def _may_move_references(command: Command) -> bool:
    copies_arrays = isinstance(command, Copy) and holds_arrays(command.target._layout.type.dtype)
    return copies_arrays or bool(command.moved_references())


def _writes_stored_arrays(command: Command) -> bool:
    return isinstance(command, Launch) and INDIRECT in command.plan.effects.written


def works_alone(commands: Iterable[Command], device: MemorySpace) -> list[Work] | None:
    """The work of some commands of a replay, if it is all for one device and needs no Python before or after it."""
    works: list[Work] = []
    for command in commands:
        if _may_move_references(command) or _writes_stored_arrays(command) or isinstance(command, NewGradient):
            return None
        prepared = command.prepare_conditional() or command.prepare(True)
        if prepared is None or (prepared[1] and prepared[0] is not device):
            return None
        works += prepared[1]
    return works


def compile_commands(commands: Iterable[Command], may_decide: bool = True) -> list[Action]:
    """Return functions that run some commands again and again. Python runs only between batches."""
    actions: list[Action] = []
    batch: _Batch | None = None
    for command in commands:
        conditional = command.prepare_conditional() if may_decide else None
        prepared = conditional or command.prepare(True)
        if batch is not None and (prepared is None or (prepared[1] and prepared[0] is not batch.device)):
            actions.append(batch.finish())
            batch = None
        if prepared is None:
            actions.append(partial(EXECUTOR.submit, command))
        elif prepared[1]:
            batch = batch or _Batch(prepared[0])
            batch.add(command, prepared[1])
            batch.has_conditionals |= conditional is not None
    return actions if batch is None else [*actions, batch.finish()]
