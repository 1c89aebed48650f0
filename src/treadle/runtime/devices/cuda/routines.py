"""Plans that run kernels of the back end's own in place of a program, which one thread would take far longer over.

The program says what the launch does. So tapes, graphs and `jit` treat it like any other.
"""

from __future__ import annotations

import struct
from abc import abstractmethod
from functools import cache
from typing import Any

from treadle.backends.cuda import radix, scans
from treadle.backends.cuda.radix import RADIX, PassArguments
from treadle.backends.cuda.scans import RUN, TILE, WARPS, ScanArguments
from treadle.backends.cuda.target import WARP
from treadle.backends.llvm.text import element_type
from treadle.runtime.devices.cuda.base import CudaBase
from treadle.runtime.devices.cuda.work import GpuWork
from treadle.runtime.kernels.effects import Invocation
from treadle.runtime.kernels.plans import Grid, Plan, Planner
from treadle.runtime.kernels.signatures import Buffers
from treadle.types.composites import scalar_of
from treadle.types.scalars import ScalarType, uint32

_add_up_text, _scan_text = cache(scans.add_up_text), cache(scans.scan_text)
_count_text, _move_text = cache(radix.count_text), cache(radix.move_text)


def _packed(words: tuple[int, ...]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


class Scanner:
    """Its kernels are loaded when it is made, so that `enqueue` only queues work."""

    def __init__(self, device: CudaBase, dtype: Any) -> None:
        scalar: ScalarType = scalar_of(dtype)
        element = element_type(scalar)
        self._size = dtype._size_
        self._components = dtype._size_ // scalar._size_
        self._add_up = device.function(_add_up_text(element), "add_up_tiles", scans.SHARED_SIZE)
        self._scan = [
            device.function(_scan_text(element, inclusive), "scan_tiles", scans.SHARED_SIZE)
            for inclusive in (False, True)
        ]

    def scratch_size(self, length: int) -> int:
        tiles = -(-length // TILE)
        return tiles * self._size + self.scratch_size(tiles) if tiles > 1 else 0

    def enqueue(self, stream: int, scratch: int, ends: tuple[int, int, int, int], length: int, inclusive: bool) -> None:
        """`ends` are the address and the stride of the source, and then of the target."""
        tiles = -(-length // TILE)
        arguments = ScanArguments(*ends, length, self._components, starts=scratch if tiles > 1 else 0)
        shape = tiles * self._components, WARP * min(WARPS, -(-length // RUN))
        if tiles > 1:
            self._add_up.launch(stream, *shape, _packed(arguments._replace(target=scratch, target_stride=self._size)))
            self.enqueue(stream, scratch + tiles * self._size, (scratch, self._size) * 2, tiles, inclusive=False)
        self._scan[inclusive].launch(stream, *shape, _packed(arguments))


class Routine(Plan):
    device: CudaBase

    def __init__(self, device: CudaBase, planner: Planner, call: Invocation, *scalars: str) -> None:
        super().__init__(planner, device, Grid(call.extents, 1, len(call.extents) - 1), frozenset(), has_log=False)
        signature = self.effects.signature
        self._read_scalars = signature.reader([param for param in signature.offsets if param.name in scalars])

    @abstractmethod
    def _work(self, packed: bytes, buffers: Buffers) -> GpuWork: ...

    def run(self, packed: bytes, log: None, buffers: Buffers) -> None:
        device = self.device
        device.status.check()
        self._work(packed, buffers).run(device)
        device.keep_for_replays(buffers)
        device.verify()

    def work(self, packed: bytes, log: None, buffers: Buffers, is_replayed: bool) -> GpuWork | None:
        return self._work(packed, buffers) if is_replayed else None

    def new_log(self) -> None:
        """Nothing that it does has a derivative."""


class Scan(Routine):
    """For `(values, inclusive, sums)`: rows that are not empty, whose scalars have 32 or 64 bits."""

    def __init__(self, device: CudaBase, planner: Planner, call: Invocation) -> None:
        super().__init__(device, planner, call, "inclusive")
        self._scanner = Scanner(device, call.buffers[0].dtype)
        [self._length] = call.buffers[0].shape
        self._scratch_size = self._scanner.scratch_size(self._length)

    def _work(self, packed: bytes, buffers: Buffers) -> GpuWork:
        [inclusive] = self._read_scalars(packed)
        values, sums = buffers
        ends = values._address, values.strides[0], sums._address, sums.strides[0]

        def enqueue(stream: int, scratch: int) -> None:
            self._scanner.enqueue(stream, scratch, ends, self._length, inclusive)

        return GpuWork(enqueue, buffers, self._scratch_size)


class RadixPass(Routine):
    """For `(pairs, count, mask, moved)`: contiguous arrays of one shape, and a mask of up to 8 neighbouring bits."""

    def __init__(self, device: CudaBase, planner: Planner, call: Invocation) -> None:
        super().__init__(device, planner, call, "count", "mask")
        self._count = device.function(_count_text(), "count_digits", radix.SHARED_FOR_COUNTING)
        self._move = device.function(_move_text(), "move_by_digit", radix.SHARED_FOR_MOVING)
        self._scanner = Scanner(device, uint32)

    def _work(self, packed: bytes, buffers: Buffers) -> GpuWork:
        count, mask = self._read_scalars(packed)
        pairs, moved = buffers
        shift = (mask & -mask).bit_length() - 1
        tiles = -(-count // TILE)
        blocks = pairs.shape[0] * tiles
        counts = blocks * RADIX
        given = pairs._address, moved._address, pairs.strides[0], count, tiles, shift, mask >> shift

        def enqueue(stream: int, scratch: int) -> None:
            arguments = _packed(PassArguments(*given, places=scratch))
            self._count.launch(stream, blocks, RADIX, arguments)
            self._scanner.enqueue(stream, scratch + 4 * counts, (scratch, 4) * 2, counts, inclusive=False)
            self._move.launch(stream, blocks, RADIX, arguments)

        return GpuWork(enqueue, buffers, 4 * counts + self._scanner.scratch_size(counts))


ROUTINES = {"scan": Scan, "radix pass": RadixPass}
