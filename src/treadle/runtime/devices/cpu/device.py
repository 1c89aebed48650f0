"""The CPU behind the interface of devices. Its work has ended when a call returns."""

from __future__ import annotations

import ctypes
import os
import platform
import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu.pool import jump
from treadle.runtime.commands.launches import Launch
from treadle.runtime.devices.cpu.blocks import address_of, new_block
from treadle.runtime.devices.cpu.plans import CpuPlan, CpuWork, make_plan
from treadle.runtime.devices.device import Device, Stream
from treadle.runtime.kernels.cache import thread_pool
from treadle.runtime.kernels.effects import Invocation, Specialisation
from treadle.runtime.kernels.plans import Grid, Plan, Planner
from treadle.runtime.kernels.utility_kernels import copy_elements
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.layout import layout_of
from treadle.runtime.memory.pinned import await_copies, in_flight
from treadle.runtime.memory.regions import Allocation, Region, host_elements, host_region, overlap
from treadle.types.composites import vector
from treadle.types.scalars import ScalarType, uint8, uint16, uint32, uint64

_ALIGNMENT = 64
_MOVED_BY_ONE_THREAD = 1 << 19
_RUN_BYTES, _MAX_RUNS = 1 << 14, 1 << 10
_pack_move = struct.Struct("5q").pack


class CpuDevice(Device):
    alias = "cpu"
    is_cpu = stops_at_failure = has_control_flow = True

    @property
    def name(self) -> str:
        return platform.machine() or "CPU"

    @property
    def total_memory(self) -> int:
        return _pages_in_bytes("SC_PHYS_PAGES")

    @property
    def free_memory(self) -> int:
        return _pages_in_bytes("SC_AVPHYS_PAGES")

    @cached_property
    def default_stream(self) -> Stream:
        return Stream(self)

    def synchronize(self) -> None:
        pass

    def order(self, waiting: int, working: int) -> None:
        pass

    def ordinal_at(self, address: int) -> int:
        return self.ordinal

    def allocate(self, size: int, is_zeroed: bool = True) -> Allocation:
        try:
            padded, start = new_block(size + _ALIGNMENT, is_zeroed)
        except (MemoryError, ValueError, OverflowError):
            raise MemoryError(f"cannot allocate {size:,} bytes of memory for an array") from None
        skipped = -start % _ALIGNMENT
        return Allocation(self, start + skipped, size, padded, padded[skipped : skipped + size])

    def pin(self, size: int) -> Allocation:
        return self.allocate(size)

    def host_view(self, low: int, high: int, owners: object) -> NDArray[np.uint8]:
        memory: Any = (ctypes.c_uint8 * (high - low)).from_address(low)
        memory.owners = owners
        return np.frombuffer(memory, np.uint8)

    def read(self, source: Region) -> NDArray[Any]:
        return host_elements(source)

    def copy(self, target: Region, source: Region) -> None:
        if in_flight:
            await_copies((target, source))
        layout = target._layout
        if not (layout.is_contiguous and source._layout.is_contiguous):
            values = host_elements(source)
            np.copyto(host_elements(target), values.copy() if overlap(target, source) else values)
        else:
            self._run(self.moving(target._address, source._address, layout.high))

    def fill(self, targets: Sequence[Region], element: bytes) -> None:
        if in_flight:
            await_copies(targets)
        words: list[int] = []
        for target in targets:
            if target._layout.is_contiguous and not element:
                words += target._address, 0, target._layout.high
            elif target._layout.size == 1:
                words += target._address, address_of(element), len(element)
            elif target._layout.is_contiguous and target._layout.high > 2 * _RUN_BYTES:
                self.batch(self._repeating(target, element))()
            else:
                elements = host_elements(target)
                np.copyto(elements, np.frombuffer(element or bytes(elements.itemsize), elements.dtype))
        if words:
            self._run(self.moving(*words) if len(words) == 3 else thread_pool().copying(words))

    def copying(self, target: Region, source: Region, is_replayed: bool) -> list[CpuWork] | None:
        layout = target._layout
        if layout.is_contiguous and source._layout.is_contiguous:
            return [(self.moving(target._address, source._address, layout.high), None, (target, source))]
        if not is_replayed:
            return None
        if not overlap(target, source):
            return self._copying_words(target, source)
        memory = self.allocate(layout.size * layout.item_size)
        between = Region(memory, memory.address, layout_of(layout.type.dtype, layout.shape))
        return [*self._copying_words(between, source), *self._copying_words(target, between)]

    def filling(self, targets: Sequence[Region], element: bytes, is_replayed: bool) -> list[CpuWork] | None:
        cleared = [target for target in targets if target._layout.is_contiguous and not element]
        if len(cleared) < len(targets) and not is_replayed:
            return None
        words = [word for target in cleared for word in (target._address, 0, target._layout.high)]
        works: list[CpuWork] = [(thread_pool().copying(words), None, cleared)] if cleared else []
        for target in targets:
            if element and target._layout.is_contiguous:
                works += self._repeating(target, element)
            elif not target._layout.is_contiguous:
                layout = target._layout
                repeated = host_region(np.frombuffer(element or bytes(layout.item_size), np.uint8))
                repeated._layout = layout_of(layout.type.dtype, layout.shape, [0] * len(layout.shape))
                works += self._copying_words(target, repeated)
        return works

    def branching(self, condition: Region, then: Sequence[CpuWork], otherwise: Sequence[CpuWork]) -> list[CpuWork]:
        past = len(otherwise) + 1
        return [_jumping(condition, len(then) + 2, 1), *then, _jumping(condition, past, past), *otherwise]

    def looping(self, condition: Region, body: Sequence[CpuWork]) -> list[CpuWork]:
        return [_jumping(condition, len(body) + 2, 1), *body, _jumping(condition, 1, -len(body))]

    def batch(self, works: Sequence[CpuWork]) -> Callable[[], None]:
        run_all = thread_pool().batch([work[0] for work in works])

        def run() -> None:
            if in_flight:
                await_copies()
            if failure := run_all():
                position, report = failure
                _, plan, buffers = works[position]
                assert plan is not None
                plan.fail(report, buffers)

        return run

    def plan(
        self, planner: Planner, specialisations: Sequence[Specialisation], call: Invocation, forward: Grid | None
    ) -> tuple[Plan, Specialisation]:
        return make_plan(planner, specialisations, call, forward)

    def moving(self, target: int, source: int, size: int) -> bytes:
        """The pool's arguments for a copy, or with a `source` of 0 for zeros."""
        if size <= _MOVED_BY_ONE_THREAD:
            return _pack_move(self._small_move[0], 0, target, source, size)
        return thread_pool().copying([target, source, size])

    @cached_property
    def _run(self) -> Callable[[bytes], object]:
        return thread_pool().run

    @cached_property
    def _small_move(self) -> tuple[int, object]:
        """The address of the plan that moves one range on one thread, and what keeps it alive."""
        plan = thread_pool().copying([0, 0, 0]).plan
        return ctypes.addressof(plan), plan

    def _repeating(self, target: Region, element: bytes) -> list[CpuWork]:
        """Fill contiguous memory with copies of a run of elements, which is short enough to stay in the cache."""
        if not (size := target._layout.high):
            return []
        count = -(-min(size, max(_RUN_BYTES, size // _MAX_RUNS)) // len(element))
        run = host_region(np.frombuffer(element * count, np.uint8))
        step = count * len(element)
        ranges = ((target._address + at, run._address, min(step, size - at)) for at in range(0, size, step))
        return [(thread_pool().copying([word for words in ranges for word in words]), None, (target, run))]

    def _copying_words(self, target: Region, source: Region) -> list[CpuWork]:
        if not target._layout.size:
            return []
        buffers = _as_words(source), _as_words(target)
        launch = Launch.planned(copy_elements.compiled_for(buffers), buffers[1].shape, buffers, b"", self, False, True)
        return [cast(CpuPlan, launch.plan).work(launch.packed, None, buffers, True)]


def _jumping(condition: Region, if_zero: int, otherwise: int) -> CpuWork:
    dtype = cast(ScalarType, condition._layout.type.dtype)
    return jump(condition._address, dtype, if_zero, otherwise), None, (condition,)


def _as_words(region: Region) -> Buffer:
    size = region._layout.item_size
    word = next(word for word in (uint64, uint32, uint16, uint8) if size % word._size_ == 0)
    dtype = word if word._size_ == size else vector(size // word._size_, word)
    return Buffer._on(layout_of(dtype, region._layout.shape, region._layout.strides), region._memory, region._address)


def _pages_in_bytes(name: str) -> int:
    try:
        return os.sysconf(name) * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return 0
