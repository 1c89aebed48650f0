"""Sorting pairs by their keys. `utils.kernels.radix` describes the method."""

from __future__ import annotations

from typing import Any

from treadle.backends.cpu.pool import worker_count
from treadle.runtime.api.array import array
from treadle.runtime.api.launching import launch
from treadle.runtime.devices.device import Device
from treadle.runtime.kernels.kernel import Kernel
from treadle.types.layout import round_up
from treadle.types.scalars import uint32, uint64
from treadle.utils.common import scratches
from treadle.utils.kernels.radix import BATCH, Batch, count_digits, move_by_digit, move_by_rank, move_by_routine
from treadle.utils.scans import scan

MAX_RANKED = 600
"""Up to this many keys, comparing each with all the others is quicker than the launches of a radix sort."""
MAX_DIGIT_BITS = 11
RUN_ON_CPU = 1 << 13
"""The shortest. There are no more runs than cores."""


def room_for(count: int) -> int:
    """A slightly larger size that many counts share, since a launch needs a new plan for each new shape."""
    return round_up(count, BATCH << max(count.bit_length() - 6, 2))


class Sorter:
    """Rows of `pairs`, for kernels to fill and to read, and a spare array. A row has `room_for` its `count`."""

    def __init__(self, count: int, pairs: array[Any], spare: array[Any]) -> None:
        self.count = count
        self.pairs = pairs
        self._spare = spare

    @classmethod
    def of_one_row(cls, count: int, device: Device) -> Sorter:
        """A sorter with memory of its own."""
        return cls(count, *scratches(device, *[((1, room_for(count)), uint64)] * 2))

    def sort(self, begin: int = 0, end: int = 32) -> None:
        """Sort each row by the bits of its keys from `begin` up to `end`. Then `pairs` may be another array."""
        if begin >= end:
            return
        mask = (1 << end) - (1 << begin)
        if self.count <= MAX_RANKED:
            self._move(move_by_rank, mask)
        elif self.pairs.device.is_cpu:
            self._sort_by_digits(begin, end)
        else:
            self._move(move_by_routine, mask)

    def _move(self, kernel: Kernel, mask: int) -> None:
        launch(kernel, self.pairs.shape, [self.pairs, self.count, mask], [self._spare])
        self.pairs, self._spare = self._spare, self.pairs

    def _sort_by_digits(self, begin: int, end: int) -> None:
        rows, count = len(self.pairs), self.count
        device = self.pairs.device
        runs, widest = min(-(-count // RUN_ON_CPU), worker_count()), min(MAX_DIGIT_BITS, count.bit_length() - 2)
        passes = -(-(end - begin) // widest)
        bits = -(-(end - begin) // passes)
        counters, places = scratches(device, ((rows, runs, 1 << bits), uint32), ((rows * runs << bits,), uint32))
        shape = rows, self.pairs.shape[1] // BATCH
        batches, spare_batches = (pairs._view(shape, None, dtype=Batch) for pairs in (self.pairs, self._spare))
        for k in range(passes):
            shift = min(begin + k * bits, end - bits)  # It does no harm that the last digit overlaps the one before.
            launch(count_digits, (rows, runs), [self.pairs, batches, count, shift], [counters, places])
            scan(places, places, inclusive=False)
            launch(move_by_digit, (rows, runs), [self.pairs, batches, count, shift, places], [counters, self._spare])
            self.pairs, self._spare = self._spare, self.pairs
            batches, spare_batches = spare_batches, batches
