"""The elements of one launch: running the kernels that `programs` makes, on a chunk of threads at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from treadle.hessians.addresses import ABSENT, Integers, Unknowns
from treadle.hessians.programs import ElementKernels
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty, full, zeros
from treadle.runtime.commands.handlers import submit
from treadle.runtime.commands.launches import Launch
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.layout import MAX_EXTENT
from treadle.runtime.memory.regions import contents
from treadle.types.scalars import float64, int32, int64
from treadle.utils.components import Numbers

ENTRIES_IN_A_CHUNK = {"cpu": 2**18, "gpu": 2**25}
"""Of blocks. On the CPU they should stay in the caches until they are added to the matrix."""
MAX_ENTRIES = 2**28
"""Of one thread's blocks, or of a matrix on the host."""


class Chunk(NamedTuple):
    blocks: array[Any]
    """Indexed by a direction, an unknown and an element. It may have room for more elements."""
    first: int
    count: int  # type: ignore[assignment]


class Elements:
    """Memory must be as it was before the launch."""

    def __init__(self, launch: Launch, kernels: ElementKernels, unknowns: Unknowns) -> None:
        self.launch = launch
        self.kernels = kernels
        self.device = unknowns.device
        self._origin = unknowns.origin
        self._threads = threads = math.prod(launch.dim)
        self._check_count(threads)
        self._starts: array[Any] = empty((2, 0), int32, self.device)
        if kernels.sizes is None:
            self._count()
        else:
            _, self.width, self.most_outputs = kernels.sizes
            self.starts = np.arange(threads + 1), np.arange(threads + 1) * self.most_outputs
        self.count, outputs = (int(starts[-1]) for starts in self.starts)
        self._check_count(max(self.count, outputs))
        shape = self.width, self.count
        table = empty(shape, int64, self.device) if kernels.sizes else full(shape, ABSENT, int64, self.device)
        written = empty(outputs, int64, self.device)
        self._run(kernels.addressing, table, written)
        self.addresses: Integers = contents(table).view(np.int64)
        """Those of the unknowns, with a column for each element."""
        self._written: Integers = contents(written).view(np.int64)
        self.outputs: Integers = self._written >> 1
        """Their addresses, in the order in which they were written."""

    def _count(self) -> None:
        table = empty((3, self._threads), int32, self.device)
        self._run(self.kernels.counting, table)
        elements, widest, outputs = contents(table).astype(np.int64)
        self.width = int(widest.max())
        self.most_outputs = int(outputs.max())
        self.starts = np.append(0, np.cumsum(elements)), np.append(0, np.cumsum(outputs))
        """The first element of each thread, and its first output."""
        self._starts = array(np.array(self.starts, np.int32), int32, device=self.device)

    def _check_count(self, count: int) -> None:
        if count > MAX_EXTENT:
            raise ValueError(f"{self.launch.name} has {count:,} terms, and a Hessian can have {MAX_EXTENT:,}")

    def stored(self) -> Integers:
        """The addresses whose earlier values are gone."""
        return np.compress(self._written & 1 == 1, self.outputs)

    def surviving(self) -> Any:
        """Whether each output still counts after the launch, since no store has followed it."""
        if not self.kernels.structure.has_stores or np.all(self.outputs[1:] > self.outputs[:-1]):
            return True
        cells, which = np.unique(self.outputs, return_inverse=True)
        stores = np.flatnonzero(self._written & 1)
        last = np.zeros(len(cells), np.int64)
        np.maximum.at(last, which[stores], stores)
        return np.arange(len(which)) >= last[which]

    def hessians(self, weights: Numbers) -> Iterator[Chunk]:
        """The blocks of the sum of the outputs, each times its weight. A chunk is valid until the next."""
        assert self.kernels.hessian is not None
        return self._chunks(self.kernels.hessian, self.width, weights, self.kernels.sets_every_entry)

    def jacobians(self) -> Iterator[Chunk]:
        return self._chunks(self.kernels.jacobian, self.most_outputs, np.zeros(0), False)

    def _chunks(self, compiled: Compiled, directions: int, weights: Numbers, sets_all: bool) -> Iterator[Chunk]:
        if not (entries := directions * self.width):
            return
        starts = self.starts[0]
        # Chunks of about one size share their machine code.
        count = -(-entries * self.count // ENTRIES_IN_A_CHUNK["cpu" if self.device.is_cpu else "gpu"])
        bounds = np.unique(np.searchsorted(starts, np.linspace(0, self.count, min(count, self.count) + 1).round()))
        room = int(np.diff(starts[bounds]).max())
        if entries * room > MAX_ENTRIES:
            raise MemoryError(
                f"one thread of {self.launch.name} couples {self.width:,} floats, and so has too large a Hessian: "
                "give each term a thread of its own, or use `hvp`"
            )
        # An odd number of cache lines keeps the rows of a block out of each other's way.
        blocks = zeros((directions, self.width, 16 * (-(-room // 16) | 1)), self.kernels.scalar, self.device)
        on_device: array[Any] = array(weights, float64, device=self.device)
        for launch, (first, end) in zip(self._launches(compiled, bounds, on_device, blocks), pairwise(starts[bounds])):
            if first and not sets_all:
                blocks.zero_()
            submit(launch)
            yield Chunk(blocks, int(first), int(end - first))

    def _run(self, compiled: Compiled, *tables: Buffer) -> None:
        submit(*self._launches(compiled, [0, self._threads], *tables))

    def _launches(self, compiled: Compiled, bounds: Iterable[int], *tables: Buffer) -> list[Launch]:
        """One for the threads between each two bounds. Python is quicker before kernels push it out of the caches."""
        own = self.launch
        ranges = [(int(first), int(end - first)) for first, end in pairwise(bounds)]
        rows = np.array([[first, self._origin, *own.dim] for first, _ in ranges], np.int64)
        settings: array[Any] = array(rows, device=self.device)
        launches = []
        for k, (_, count) in enumerate(ranges):
            buffers = (*own.buffers, settings[k], self._starts, *tables)
            launches.append(Launch.planned(compiled, (count,), buffers, own.scalars, self.device, False, True))
        return launches
