"""Writes through NumPy views, which no command declares.

While a derivative depends on memory of which Python has a view, a mirror holds what commands have left there. Where the
memory is found to differ, the old bytes are put back, and the change is made again by a command that all handlers see.
Each launch compares only what it touches, so that is as if the command had been submitted when the view was written.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.commands.command import Command, Move
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import submit
from treadle.runtime.commands.launches import Launch
from treadle.runtime.kernels.effects import Invocation
from treadle.runtime.kernels.utility_kernels import assign_where
from treadle.runtime.memory.access_sets import Coverage
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.exposure import EXPOSED, expose
from treadle.runtime.memory.layout import layout_of
from treadle.runtime.memory.regions import (
    Allocation,
    Region,
    Watcher,
    host_elements,
    host_region,
    opaque_dtype,
    part_of,
    span,
)
from treadle.types.scalars import pointer, uint8

_COMPARED_WHOLE = 1 << 18
"""Bytes. To compare so few is quicker than to find out which of them a launch touches."""
_PIECE = 1 << 15

IsStore = Callable[[Buffer], bool]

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


class _Writes:
    """What the commands of one thread have written, or are about to, since a mirror was last brought up to date."""

    def __init__(self) -> None:
        self.coverage = Coverage()
        self.parts: list[Region] = []


class Mirror:
    """It lasts while some recording, or forward mode, keeps it, and holds only the range that they have used."""

    def __init__(self, memory: Allocation) -> None:
        self.memory = memory
        self._address = memory.address
        self._content = np.empty(memory.size, np.uint8)
        self._low = self._high = memory.address
        self._writes: defaultdict[int, _Writes] = defaultdict(_Writes)
        self._lock = threading.RLock()
        self._counted = memory.foreign_writes() if memory.foreign_writes else 0
        memory.watch(_BARRIER)
        expose(memory, self)

    def __del__(self) -> None:
        if _mirrors is not None and _mirrors.get(self.memory) in (None, self):  # At exit, globals may have gone.
            self.memory.watchers.discard(_BARRIER)

    def cover(self, region: Region) -> None:
        """Find changes to a region from now on."""
        low, high = span(region)
        if low == high or (self._low <= low and high <= self._high):
            return
        memory = self.memory
        with self._lock:
            if self._content.size != memory.size:  # Borrowed memory has grown.
                held = self._elements(known := memory.region(self._low, self._high))
                self._content = np.empty(memory.size, np.uint8)
                self._address = memory.address
                self._elements(known)[...] = held
            if self._low == self._high:
                self._low = self._high = low
            for start, stop in ((low, self._low), (self._high, high)):
                if start < stop:
                    self._copy(memory.region(start, stop))
            self._low, self._high = min(low, self._low), max(high, self._high)

    def before_write(self, command: Command, target: Region) -> None:
        for footprint in list(command.footprints(target, True)):
            writes = self._writes[threading.get_ident()]
            for part in writes.coverage.add(footprint):
                self.report(part)
                with self._lock:
                    writes.parts.append(part)
        _outdated.mirrors.add(self)

    def refresh(self) -> None:
        """Call this only when no command of this thread is under way."""
        with self._lock:
            for part in self._writes.pop(threading.get_ident(), _Writes()).parts:
                self._copy(part)

    def report_all(self, roots: Iterable[Buffer] = (), is_store: IsStore | None = None) -> None:
        """`roots` are the arrays in which a change may be a store."""
        if self._change(known := self.memory.region(self._low, self._high)):
            for root in roots:
                self.report(root, is_store)
            self.report(known)

    def report(self, part: Region, is_store: IsStore | None = None) -> None:
        """Make commands of the changes to a part. Tapes save what those replace, and a store also takes a gradient."""
        if (change := self._change(part)) is None:
            return
        if (count := self.memory.foreign_writes) and count() != self._counted:
            is_store = None  # It may be arithmetic of PyTorch's, which tapes report.
        old, new = change
        differs = old != new
        found = host_elements(part)
        np.copyto(found, old, where=differs)
        try:
            changed = _around_changes(part, differs) if is_store and isinstance(part, Buffer) else None
            if changed and is_store and is_store(changed[0]):
                _store(changed[0], old[changed[1]], new[changed[1]])
            else:
                EXECUTOR.barrier(Move(part, host_region(new)), [part])
        finally:
            with self._lock:
                np.copyto(found, new, where=differs)
                self._copy(part)

    def _change(self, part: Region) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """The old and the new elements, if they differ by more than what commands of any thread write."""
        self.cover(part)
        with self._lock:
            old = self._elements(part)
            if _are_equal(old, host_elements(part)):
                return None
            present = np.empty_like(self._content)
            new = self._elements(part, present)
            new[...] = host_elements(part)
            for written in [region for writes in list(self._writes.values()) for region in writes.parts]:
                self._copy(written)
                self._elements(written, present)[...] = self._elements(written)
            return None if _are_equal(old, new) else (old.copy(), new.copy())

    def _copy(self, part: Region) -> None:
        self._elements(part)[...] = host_elements(part)

    def _elements(self, part: Region, content: NDArray[np.uint8] | None = None) -> NDArray[Any]:
        layout = part._layout
        offset = part._address - self._address if layout.size else 0
        content = self._content if content is None else content
        return np.ndarray(layout.shape, opaque_dtype(layout.item_size), content, offset, layout.strides)


def _are_equal(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Pieces stay in the cache, and need no new pages."""
    if a.nbytes <= _PIECE:
        return a.tobytes() == b.tobytes()
    rows = max(1, len(a) * _PIECE // a.nbytes)
    return all(a[k : k + rows].tobytes() == b[k : k + rows].tobytes() for k in range(0, len(a), rows))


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
            submit(Launch.planned(compiled, view.shape, buffers, b"", view._memory.device, True, True, arguments))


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
        self._roots: dict[Allocation, dict[Buffer, None]] = {}
        self.take_over: Callable[[Mirror, Sequence[Buffer]], None] | None = None
        """Is told of a mirror that others have kept, whose changes so far are not for this one to report."""

    def keep(self, memory: Allocation, regions: Sequence[Region]) -> None:
        """Follow those of some regions that lie in an allocation."""
        own = [region for region in regions if region._memory is memory]
        if (mirror := self._mirror_of(memory, own)) is not None:
            for region in own:
                mirror.cover(region)

    def _mirror_of(self, memory: Allocation, regions: Sequence[Region]) -> Mirror | None:
        """PyTorch does not count writes through `.data`, or by fused optimisers."""
        if memory.host is not None:
            roots = [b._root for b in regions if isinstance(b, Buffer) and b._layout.is_writable]
            if memory not in self.kept:
                if self.take_over and (mirror := _mirrors.get(memory)):
                    self.take_over(mirror, roots)
                self.kept[memory] = _mirrors.get(memory) or _mirrors.setdefault(memory, Mirror(memory))
            self._roots.setdefault(memory, {}).update(dict.fromkeys(roots))
        return self.kept.get(memory)

    def clear(self, since: float = 0) -> None:
        """Let go of the memory that was allocated after some time."""
        self.kept = {memory: mirror for memory, mirror in self.kept.items() if memory.birth < since}
        self._roots = {memory: self._roots[memory] for memory in self.kept}

    def before(self, command: Command, is_store: IsStore) -> None:
        """Submit what has been written to the memory that a command is about to touch."""
        for memory in {b._memory: None for b in command.reached if b._memory.is_exposed}:
            if (mirror := self._mirror_of(memory, [b for b in command.reached if b._memory is memory])) is not None:
                refresh_mirrors()
                for part in touched_by(command, memory):
                    mirror.report(part, is_store if part._layout.is_writable else None)

    def finish(self, is_store: IsStore) -> None:
        """Submit all the rest."""
        refresh_mirrors()
        for memory, mirror in list(self.kept.items()):
            mirror.report_all(list(self._roots[memory]), is_store)

    def report(self) -> None:
        """Have tapes save what has been overwritten anywhere."""
        for mirror in list(self.kept.values()):
            mirror.report_all()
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
