"""Writes through NumPy views, which no command declares.

While a derivative depends on memory of which Python has a view, a mirror holds what commands have left there. Where the
memory is found to differ, the old bytes are put back, and the change is made again by a command that all handlers see.
Each launch compares only what it touches, so that is as if the command had been submitted when the view was written.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.commands.command import Command, Move
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import stack, submit
from treadle.runtime.commands.launches import Launch
from treadle.runtime.kernels.effects import Invocation
from treadle.runtime.kernels.utility_kernels import assign_where
from treadle.runtime.memory.access_sets import View
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.exposure import EXPOSED, expose
from treadle.runtime.memory.layout import layout_of
from treadle.runtime.memory.regions import Allocation, Region, Watcher, host_elements, host_region, part_of
from treadle.types.scalars import pointer, uint8

_COMPARED_WHOLE = 1 << 18
"""Bytes. To compare so few is quicker than to find out which of them a launch touches."""

_mirrors: weakref.WeakValueDictionary[Allocation, Mirror] = weakref.WeakValueDictionary()


class _Outdated(threading.local):
    def __init__(self) -> None:
        self.mirrors: weakref.WeakSet[Mirror] = weakref.WeakSet()


_outdated = _Outdated()


class _Barrier(Watcher):
    level = EXECUTOR

    def before_write(self, command: Command, target: Region) -> None:
        if (mirror := _mirrors.get(target._memory)) is not None:
            mirror.before_write(command, target)


_BARRIER = _Barrier()


class Mirror:
    """It lasts while some recording, or forward mode, keeps it."""

    def __init__(self, memory: Allocation) -> None:
        self.memory = memory
        self._address = memory.address
        self._content: NDArray[np.uint8] = np.array(memory.host)
        self._written: set[View] = set()
        """What commands have written, or are about to, since it was last brought up to date."""
        memory.watch(_BARRIER)
        expose(memory, self)

    def __del__(self) -> None:
        if _mirrors.get(self.memory) in (None, self):
            self.memory.watchers.discard(_BARRIER)

    def before_write(self, command: Command, target: Region) -> None:
        for part in list(command.footprints(target, False)):
            if (part._address, part._layout) not in self._written:
                self.report(part)
                self._written.add((part._address, part._layout))
        _outdated.mirrors.add(self)

    def refresh(self) -> None:
        """Call this only when no command is under way."""
        self._follow_commands()
        self._written.clear()

    def report(self, part: Region, is_store: Callable[[Buffer], bool] | None = None) -> None:
        """Make commands of the changes to a part. Tapes save what those replace, and a store also takes a gradient."""
        self._follow_commands()
        old = self._elements(part)
        found = host_elements(part)
        if old.tobytes() == found.tobytes():
            return
        new = found.copy()
        found[...] = old
        try:
            changed = _around_changes(part, old != new) if is_store and isinstance(part, Buffer) else None
            if changed and is_store and is_store(changed[0]):
                _store(changed[0], old[changed[1]], new[changed[1]])
            else:
                self._written.add((part._address, part._layout))
                EXECUTOR.barrier(Move(part, host_region(new)), [part])
        finally:
            found[...] = old[...] = new

    def _follow_commands(self) -> None:
        memory = self.memory
        if self._content.size != memory.size:  # Borrowed memory has grown.
            grown = np.array(memory.host)
            grown[self._address - memory.address :][: self._content.size] = self._content
            self._content = grown
            self._address = memory.address
        for view in self._written:
            region = Region(memory, *view)
            self._elements(region)[...] = host_elements(region)

    def _elements(self, part: Region) -> NDArray[Any]:
        found = host_elements(part)
        if not found.size:
            return found
        return np.ndarray(found.shape, found.dtype, self._content, part._address - self._address, found.strides)


def _around_changes(part: Buffer, differs: NDArray[np.bool_]) -> tuple[Buffer, tuple[slice, ...]]:
    box = [(int(indices.min()), int(indices.max())) for indices in np.nonzero(differs)]
    offset, layout = part_of(part._layout, box)
    return part._view(layout.shape, layout.strides, offset), tuple(slice(low, high + 1) for low, high in box)


def _store(target: Buffer, old: NDArray[Any], new: NDArray[Any]) -> None:
    """One launch for each scalar of an element that has changed anywhere."""
    before, after = (np.array(side).view(np.uint8).reshape(*target.shape, -1) for side in (old, new))
    for offset, dtype in target.dtype._leaves_:
        values = after[..., offset : offset + dtype._size_]
        differs = (values != before[..., offset : offset + dtype._size_]).any(axis=-1)
        if dtype is not pointer and differs.any():
            view = target._view(target.shape, target.strides, offset, dtype)
            buffers = _constant(differs, uint8, view), _constant(values, dtype, view), view
            compiled = assign_where.compiled_for(buffers)
            arguments = assign_where, buffers, 2
            submit(
                Launch.planned(
                    compiled, view.shape, buffers, b"", view._memory.device, stack.top.records, True, arguments
                )
            )


def _constant(values: NDArray[Any], dtype: Any, like: Buffer) -> Buffer:
    memory = host_region(np.ascontiguousarray(values))._memory
    return like._on(layout_of(dtype, like.shape), memory, memory.address)


def touched_by(command: Command, memory: Allocation, is_exact: bool = False) -> Iterable[Buffer]:
    """The parts of an allocation that a command may read or write, as views of its buffers."""
    for position, buffer in enumerate(command.reached):
        if buffer._memory is memory and buffer._layout.size:
            is_worth_bounding = is_exact or buffer._layout.high - buffer._layout.low > _COMPARED_WHOLE
            if isinstance(command, Launch) and command.plan.is_direct and is_worth_bounding:
                yield from _boxes_of(command, position)
            else:
                yield buffer


def _boxes_of(launch: Launch, position: int) -> Iterable[Buffer]:
    buffer = launch.buffers[position]
    for writes in (False, True):
        if box := launch.plan.effects.box(Invocation(launch.dim, launch.buffers, launch.packed, {}), position, writes):
            offset, layout = part_of(buffer._layout, box)
            yield buffer._view(layout.shape, layout.strides, offset)


class Mirrors:
    """Those that one recording, or one level of forward mode, keeps."""

    def __init__(self) -> None:
        self.kept: dict[Allocation, Mirror] = {}
        self._roots: dict[Buffer, None] = {}

    def keep(self, memory: Allocation, buffers: Iterable[Buffer] = ()) -> None:
        """`buffers` say what it holds. PyTorch counts its writes, which is far cheaper."""
        if memory.host is not None and memory.foreign_writes is None:
            if memory not in self.kept:
                self.kept[memory] = _mirrors.get(memory) or _mirrors.setdefault(memory, Mirror(memory))
            self._roots |= {b._root: None for b in buffers if b._memory is memory and b._layout.is_writable}

    def clear(self) -> None:
        self.kept = {}
        self._roots = {}

    def before(self, command: Command, is_store: Callable[[Buffer], bool]) -> None:
        """Submit what has been written to the memory that a command is about to touch."""
        for memory in {b._memory: None for b in command.reached if b._memory.is_exposed and b._layout.is_writable}:
            self.keep(memory, command.reached)
            if (mirror := self.kept.get(memory)) is not None:
                refresh_mirrors()
                for part in touched_by(command, memory):
                    mirror.report(part, is_store if part._layout.is_writable else None)

    def finish(self, is_store: Callable[[Buffer], bool]) -> None:
        """Submit all the rest."""
        refresh_mirrors()
        for root in list(self._roots):
            if (mirror := self.kept.get(root._memory)) is not None:
                mirror.report(root, is_store)

    def report(self) -> None:
        """Have tapes save what has been overwritten anywhere."""
        for memory, mirror in list(self.kept.items()):
            mirror.report(memory.whole)
        refresh_mirrors()


def refresh_mirrors() -> None:
    """Call this once some commands have run, and before Python may write again."""
    if _mirrors and (outdated := _outdated.mirrors):
        for mirror in list(outdated):
            mirror.refresh()
        outdated.clear()


def before_write(command: Command, target: Region) -> None:
    """A tape must hear of an earlier change before it hears of this one."""
    _BARRIER.before_write(command, target)


def exposed_among(memories: dict[Allocation, Any]) -> Sequence[Allocation]:
    return [memory for memory in EXPOSED if memory in memories] if EXPOSED else ()
