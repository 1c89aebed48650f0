"""Plans that run kernels of the back end's own in place of a program: see `utils.routines`."""

from __future__ import annotations

import struct
import threading
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from itertools import chain, cycle, islice, repeat
from typing import Any, NamedTuple

from treadle.backends.cuda import radix, scans
from treadle.backends.cuda.radix import RADIX, PassArguments
from treadle.backends.cuda.scans import TILE, WARPS, ScanArguments
from treadle.backends.cuda.target import WARP
from treadle.backends.llvm.text import element_type
from treadle.runtime.devices.cuda.base import CudaBase
from treadle.runtime.devices.cuda.memory import Block
from treadle.runtime.devices.cuda.work import GpuWork
from treadle.runtime.kernels.effects import Invocation
from treadle.runtime.kernels.plans import Grid, Plan, Planner
from treadle.runtime.kernels.signatures import Buffers
from treadle.types.composites import scalar_of
from treadle.types.layout import round_up
from treadle.types.scalars import ScalarType, uint32

WIDEST_WINDOW = TILE
"""With up to this many tiles, a scan is two kernels. With more, their totals are scanned in between."""
_ALIGNMENT = 256
_KEPT_SIZE = 1 << 18
_using_kept = threading.Lock()
_add_up_text, _scan_text = cache(scans.add_up_text), cache(scans.scan_text)
_count_text, _move_text = cache(radix.count_text), cache(radix.move_text)


def _packed(words: tuple[int, ...]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


@cache
def _kept_scratch(device: CudaBase) -> Block:
    """For the default stream. To allocate takes the host about as long as to launch both kernels of a scan."""
    return Block(device, _KEPT_SIZE)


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
        window = tiles if tiles <= WIDEST_WINDOW else 1
        arguments = ScanArguments(*ends, length, self._components, scratch, window)
        shape = tiles * self._components, WARPS * WARP
        if tiles > 1:
            self._add_up.launch(stream, *shape, _packed(arguments._replace(target=scratch, target_stride=self._size)))
        if window < tiles:
            self.enqueue(stream, scratch + tiles * self._size, (scratch, self._size) * 2, tiles, inclusive=True)
        self._scan[inclusive].launch(stream, *shape, _packed(arguments))


class Routine(Plan):
    device: CudaBase
    scalars: tuple[str, ...]
    """The names of the arguments that are not arrays."""

    def __init__(self, device: CudaBase, planner: Planner, call: Invocation) -> None:
        super().__init__(planner, device, Grid(call.extents, 1, len(call.extents) - 1), frozenset(), has_log=False)
        signature = self.effects.signature
        self._read_scalars = signature.reader([param for param in signature.offsets if param.name in self.scalars])

    @abstractmethod
    def _work(self, packed: bytes, buffers: Buffers) -> GpuWork: ...

    def run(self, packed: bytes, log: None, buffers: Buffers) -> None:
        device = self.device
        device.status.check()
        work = self._work(packed, buffers)
        if 0 < work.scratch <= _KEPT_SIZE and device.stream is device.default_stream and not device.is_in_foreign_graph:
            with _using_kept:
                work.enqueue(device.stream_handle, _kept_scratch(device).address)
        else:
            work.run(device)
        device.keep_for_replays(buffers)
        device.verify()

    def work(self, packed: bytes, log: None, buffers: Buffers, is_replayed: bool) -> GpuWork | None:
        return self._work(packed, buffers) if is_replayed else None

    def new_log(self) -> None:
        """Nothing that it does has a derivative."""


class Scan(Routine):
    """For `(values, inclusive, sums)`: rows that are not empty, whose scalars have 32 or 64 bits."""

    scalars = ("inclusive",)

    def __init__(self, device: CudaBase, planner: Planner, call: Invocation) -> None:
        super().__init__(device, planner, call)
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


class _Side(NamedTuple):
    keys: int
    items: int
    stride: int


class _Sort(Routine):
    """Its mask has neighbouring bits, and at least one."""

    def __init__(self, device: CudaBase, planner: Planner, call: Invocation) -> None:
        super().__init__(device, planner, call)
        self._count = device.function(_count_text(), "count_digits", radix.SHARED_FOR_COUNTING)
        self._move = device.function(_move_text(), "move_by_digit", radix.SHARED_FOR_MOVING)
        self._scanner = Scanner(device, uint32)

    def _sorting(
        self, buffers: Buffers, source: _Side, target: _Side, length: int, mask: int, flips: Sequence[int] = (0, 0)
    ) -> GpuWork:
        rows, pitch = (1, *buffers[0].shape)[-2:]
        tiles = -(-length // TILE)
        blocks = rows * tiles
        shifts = range((mask & -mask).bit_length() - 1, mask.bit_length(), 8)
        digits = [(shift, mask >> shift & RADIX - 1) for shift in shifts]

        def arguments(before: _Side, after: _Side, digit: tuple[int, int], places: int) -> bytes:
            return _packed(PassArguments._make((*before, *after, pitch, length, tiles, *flips, *digit, places)))

        def within_tiles(stream: int, scratch: int) -> None:
            for before, digit in zip(chain([source], repeat(target)), digits):
                self._move.launch(stream, blocks, RADIX, arguments(before, target, digit, 0))

        if tiles == 1:
            return GpuWork(within_tiles, buffers)
        if source == target and len(digits) == 1:
            digits.append((0, 0))  # It only moves the pairs back.
        counts = blocks * RADIX
        half = round_up(4 * rows * pitch, _ALIGNMENT)
        spares_size = 2 * half * min(len(digits) - 1, 2)

        def through_scratch(stream: int, scratch: int) -> None:
            spares = cycle([_Side(start, start + half, 4) for start in (scratch, scratch + 2 * half)])
            sides = [source, *islice(spares, len(digits) - 1), target]
            places = scratch + spares_size
            for packed in map(arguments, sides, sides[1:], digits, repeat(places)):
                self._count.launch(stream, blocks, RADIX, packed)
                self._scanner.enqueue(stream, places + 4 * counts, (places, 4) * 2, counts, inclusive=False)
                self._move.launch(stream, blocks, RADIX, packed)

        return GpuWork(through_scratch, buffers, spares_size + 4 * counts + self._scanner.scratch_size(counts))


class SortOfPairs(_Sort):
    """For `(pairs, count, mask, moved)`: contiguous arrays of one shape."""

    scalars = "count", "mask"

    def _work(self, packed: bytes, buffers: Buffers) -> GpuWork:
        source, target = (_Side(pairs._address, pairs._address + 4, 8) for pairs in buffers)
        return self._sorting(buffers, source, target, *self._read_scalars(packed))


class SortInPlace(_Sort):
    """For `(mask, if_clear, if_set, keys, items)`: contiguous rows that are not empty."""

    scalars = "mask", "if_clear", "if_set"

    def _work(self, packed: bytes, buffers: Buffers) -> GpuWork:
        mask, *flips = self._read_scalars(packed)
        keys, items = buffers
        side = _Side(keys._address, items._address, 4)
        return self._sorting(buffers, side, side, keys.size, mask, flips)
