"""Tracing a function for `jit`: a capture in which Python may not read arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable
from types import FrameType
from typing import Any

from treadle.functions.steps import Step, flattened
from treadle.runtime.commands.command import Command
from treadle.runtime.commands.handlers import OnTop, stack
from treadle.runtime.commands.launches import Adjoint, Launch
from treadle.runtime.commands.traces import Trace
from treadle.runtime.memory.access_sets import View
from treadle.runtime.memory.regions import Allocation, Region, checksum, now
from treadle.runtime.transforms.capture import Capture

_BORROWED = "wrap it once, outside the function, by `array(data, copy=False)` or `from_torch`, or copy it with `array`"


class Tracer(Capture):
    is_tracing = True

    def __init__(self) -> None:
        super().__init__()
        self.start = now()
        self.references: dict[Allocation, tuple[bytes, ...]] = {}
        """All the memory from outside that the function touches, with the arrays that were stored there at first."""
        self._sites: dict[Launch, Hashable] = {}
        self._exposed: dict[View, tuple[Region, int]] = {}
        self._outermost: FrameType | None = None

    def run(self, function: Callable[[], Any]) -> tuple[Any, Trace]:
        self._outermost = sys._getframe()
        try:
            with OnTop(stack.top, self):
                result = function()
                if stack.top is not self:
                    raise RuntimeError("a function under `jit` must end each `with` block of a tape that it begins")
        finally:
            self._outermost = None
        if any(checksum(region) != before for region, before in self._exposed.values()):
            raise RuntimeError("under `jit`, Python cannot change a NumPy array that a launch was given: use `assign`")
        return result, self.finish()

    def submit(self, command: Command) -> None:
        writes = command.writes()
        for region in (*command.reads(), *writes):
            memory = region._memory
            if memory.birth < self.start:
                self.references.setdefault(memory, tuple(memory.references))
            elif memory.owners and region in writes:
                raise RuntimeError(
                    f"under `jit`, {command.name} cannot write to a NumPy array or a tensor: {_BORROWED}"
                )
            if memory.is_exposed and (view := (region._address, region._layout)) not in self._exposed:
                self._exposed[view] = region, checksum(region)
        if isinstance(command, Launch):
            self._sites[command] = self._site()
        super().submit(command)

    def _site(self) -> Hashable:
        """The calls in progress, from the traced function on."""
        calls = []
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and frame is not self._outermost:
            if not frame.f_globals.get("__name__", "").startswith("treadle.runtime"):
                calls.append((id(frame.f_code), frame.f_lasti))
            frame = frame.f_back
        return hash(tuple(calls))

    def steps(self, commands: Iterable[Command]) -> list[Step]:
        """Only launches and their adjoints have a site. One line of Python submits a whole backward pass."""
        found = []
        for command in flattened(commands):
            launch = command.forward if isinstance(command, Adjoint) else command
            site = (self._sites.get(launch), launch.compiled, launch is command) if isinstance(launch, Launch) else None
            found.append(Step(command, site))
        return found

    def is_own(self, memory: Allocation) -> bool:
        """Whether the function has made some memory."""
        return memory.birth > self.start and not memory.owners
