"""The stack of handlers. Each thread has one, and each handler submits commands to the one below it."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeGuard, TypeVar

from treadle.runtime.commands.command import Command
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Region


class Pause(enum.Flag):
    NOTHING = 0
    TAPES = enum.auto()
    TANGENTS = enum.auto()
    CONSTANTS = enum.auto()
    """With `TAPES`: they note what is overwritten, so that no gradient passes to what was there before."""
    STEPS = enum.auto()
    """A recorder will be given one step for all of these commands."""


Journal = tuple[Any, ...]
"""The launch is run. Unless this is empty, it is then appended to the recording of which this has the parts."""


class Handler:
    """While it is on top, a command is planned for what its `records` and `is_deferred` say."""

    below: Handler
    records: bool
    """Whether a tape will record what is submitted here."""
    is_deferred: bool
    """Whether what is submitted here runs only later, so that memory does not yet hold its inputs."""
    journal: Journal | None = None
    """Unless it is None, native code can do all that `submit` would do with a launch of only its own arrays."""
    pauses = Pause.NOTHING
    is_tracing = False
    """Whether it stands for a function under `jit`, whose Python must not depend on what arrays hold."""

    @property
    def level(self) -> Level:
        """The nearest one at or below this handler."""
        return self.below.level

    def submit(self, command: Command) -> None:
        raise NotImplementedError

    def link(self, below: Handler) -> None:
        """Stand on another handler. This is called again whenever the stack changes."""
        self.below = below
        self.records = below.records
        self.is_deferred = below.is_deferred

    def guard(self, body: Callable[[], None], cleanup: Callable[[], None]) -> None:
        """Have the commands that `cleanup` submits run, even if one of those of `body` fails."""
        self.below.guard(body, cleanup)

    def expand(self, command: Control) -> None:
        with OnTop(self):
            command.expand()

    def before_sharing(self, buffer: Buffer) -> None:
        """Python is about to get a view, through which it can write without a command."""

    def must_see_write(self, changed: Buffer) -> bool:
        """Whether a write through a view must be submitted as a store. Otherwise only watchers are told."""
        return True

    def must_expand(self, command: Command) -> TypeGuard[Control]:
        """Whether a handler that wants to see each effect can have a command's now."""
        return isinstance(command, Control) and not command.is_for_level and (command.is_static or not self.is_deferred)


class Level(Handler):
    """A handler that gives commands their meaning: it runs them, captures them, or adds their tangents.

    A tape's saves and its backward pass go to the level on which it stands, and that level is its write barrier.
    """

    @property
    def level(self) -> Level:
        return self

    @property
    def base(self) -> Level:
        """The level that commands reach in the end: the executor, or a capture."""
        return self.below.level.base

    def shadowing(self, region: Region) -> tuple[bool, ...]:
        """For each level of forward mode from here down, whether a region has a shadow there."""
        return ()

    def submit_all(self, commands: Iterable[Command]) -> None:
        for command in commands:
            self.submit(command)

    def barrier(self, command: Command, targets: Sequence[Region]) -> None:
        for target in targets:
            if watchers := target._memory.watchers:
                for watcher in tuple(watchers):
                    if watcher.level is self:
                        watcher.before_write(command, target)


class Control(Command):
    """A command that stands for others, which it submits to the top of the stack."""

    is_static = False
    """Whether those are the same whatever memory holds."""
    is_for_level = False
    """Whether it passes through other handlers whole, as a backward pass does, and only a level expands it."""

    def expand(self) -> None:
        raise NotImplementedError


class Stack(threading.local):
    top: Handler
    """The class holds the executor, which is the bottom of every thread's stack."""


stack = Stack()
Kind = TypeVar("Kind", bound=Handler)


def submit(command: Command) -> None:
    stack.top.submit(command)


def handlers() -> Iterator[Handler]:
    """Those above the executor, from the top."""
    handler = stack.top
    while handler is not Stack.top:
        yield handler
        handler = handler.below


def active(kind: type[Kind]) -> list[Kind]:
    return [handler for handler in handlers() if isinstance(handler, kind)]


def is_tracing() -> bool:
    return stack.top.is_deferred and any(handler.is_tracing for handler in handlers())


def check_host_read() -> None:
    if stack.top.is_deferred and is_tracing():
        raise RuntimeError(
            "under `jit`, Python cannot read an array, as `numpy`, `item`, `list` and `print` do: it runs only once, "
            "and before any launch. Return the array, compute with it in a kernel, branch by `capture_if` or "
            "`capture_while`, print by `printf`, or do that step in a `custom_gradient` function."
        )


def push(handler: Handler) -> None:
    handler.link(stack.top)
    stack.top = handler


def remove(handler: Handler) -> None:
    """Blocks need not end in order: a capture may begin inside a tape and end after it."""
    _rebuild([other for other in handlers() if other is not handler])


def _rebuild(from_top: Sequence[Handler]) -> None:
    stack.top = Stack.top
    for handler in reversed(from_top):
        push(handler)


class OnTop(AbstractContextManager[None]):
    """Within this block the stack ends with `base`, and then with some more handlers."""

    def __init__(self, base: Handler, *more: Handler) -> None:
        self._base = base
        self._more = more

    def __enter__(self) -> None:
        self._outer = stack.top
        stack.top = self._base
        for handler in self._more:
            push(handler)

    def __exit__(self, *exception: object) -> None:
        stack.top = self._outer


@contextmanager
def paused(what: Pause = Pause.TAPES, only: Sequence[Handler] | None = None) -> Iterator[None]:
    """Within this block the tapes that are open record nothing, or forward mode treats all results as constants."""
    before = {handler: handler.pauses for handler in handlers()}
    for handler in before if only is None else only:
        handler.pauses |= what
    _rebuild(list(before))
    try:
        yield
    finally:
        for handler, pauses in before.items():
            handler.pauses = pauses
        _rebuild(list(handlers()))
