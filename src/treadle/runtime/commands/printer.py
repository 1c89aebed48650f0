"""Traces as text, and the rules that every trace keeps."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from treadle.runtime.commands.command import Command, Copy, Declared, Fill, Move
from treadle.runtime.commands.launches import Adjoint, Launch
from treadle.runtime.commands.traces import Nested, Trace
from treadle.runtime.memory.regions import Allocation, Region, span


def show(commands: Iterable[Command]) -> str:
    """A line for each command, with what it writes and reads. A region is an allocation and a range of its bytes."""
    numbers: dict[Allocation, int] = {}

    def describe(region: Region) -> str:
        memory = region._memory
        low, high = (end - memory.address for end in span(region))
        name = f"%{numbers.setdefault(memory, len(numbers))}"
        part = "" if (low, high) == (0, memory.size) else f"[{low}:{high}]"
        return name + part + (f"/{region._layout.period}" if region._layout.period else "")

    def lines(listed: Iterable[Command], indent: str) -> Iterator[str]:
        for command in listed:
            reads = ", ".join(dict.fromkeys(map(describe, command.reads())))
            writes = ", ".join(dict.fromkeys(map(describe, command.writes())))
            launch = command.forward if isinstance(command, Adjoint) else command
            details = f" {launch.compiled.name}{list(launch.dim)}" if isinstance(launch, Launch) else ""
            details = f" {command.name!r}" if isinstance(command, Declared) else details
            kind = "move" if isinstance(command, Move) else type(command).__name__.strip("_").lower()
            yield f"{indent}{writes}{' = ' if writes else ''}{kind}{details}({reads})"
            for body in _bodies(command):
                yield f"{indent}  body:"
                yield from lines(body.commands, indent + "    ")

    return "\n".join(lines(commands, ""))


def verify(commands: Iterable[Command]) -> None:
    """Raise a `ValueError` for the first command that breaks a rule."""
    for command in commands:
        if fault := next(_faults(command), None):
            raise ValueError(f"{fault}: {show([command])}")
        for body in _bodies(command):
            verify(body.commands)


def _bodies(command: Command) -> Sequence[Trace]:
    return command.bodies if isinstance(command, Nested) else ()


def _faults(command: Command) -> Iterator[str]:
    for region in (*command.reads(), *command.writes()):
        low, high = span(region)
        if low < high and not region._memory.address <= low < high <= region._memory.address + region._memory.size:
            yield "a region leaves its allocation"
    if not all(target._layout.is_writable for target in command.writes()):
        yield "read-only memory is written"
    if isinstance(command, Copy):
        target, source = command.target._layout, command.source._layout
        if (target.shape, target.item_size) != (source.shape, source.item_size):
            yield "the sides of a copy differ in shape"
    elif isinstance(command, Fill):
        if command.element and any(target._layout.item_size != len(command.element) for target in command.targets):
            yield "an element does not fit its target"
    elif isinstance(command, Launch):
        if [buffer._kernel_type_ for buffer in command.buffers] != [p.type for p in command.compiled.signature.arrays]:
            yield "the buffers of a launch are not of its kernel's types"
        if any(buffer.size and buffer._memory.device is not command.plan.device for buffer in command.buffers):
            yield "a launch has a buffer on another device"
        if command.plan.has_log != (command.log is not None):
            yield "a launch lacks its log"
    elif isinstance(command, Adjoint):
        if [(b._address, b._layout) for b in command.buffers] != [
            (b._address, b._layout) for b in command.forward.buffers
        ]:
            yield "an adjoint has other buffers than its launch"
