"""Graphs: work that is captured once, with all that Python decides about it, and then replayed by native code.

While a graph is `current.graph`, whatever would run a kernel or write to an array adds a step to it instead. Steps
gather in batches that the pool runs in one call, or a GPU as one CUDA graph. Python runs only between batches, to
branch or to loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.arrays.array import array
from treadle.runtime.devices import CPU, Device
from treadle.runtime.graphs.captured_tapes import TapeCapture
from treadle.runtime.kernels.cache import thread_pool
from treadle.runtime.launches.arguments import Arrays
from treadle.runtime.launches.batches import Batch
from treadle.runtime.launches.planner import Plan
from treadle.runtime.memory.allocation import Allocation
from treadle.runtime.memory.raw_memory import launch_copy, launch_swap
from treadle.runtime.memory.views import device_of
from treadle.runtime.recording import current
from treadle.runtime.tapes.journal import Journal, Undo, preserve, watching


class _Batch(Batch):
    def __init__(self) -> None:
        super().__init__()
        self.written: dict[Allocation, dict[Any, array[Any]]] = {}
        self.device: Any = CPU
        self.works: list[Any] = []
        """What another device does in place of the blocks."""

    def finish(self) -> Callable[[], None]:
        self._run_all = self.device.graph(self.works) if self.works else thread_pool().batch(self.blocks)
        self._memories = set(self.written)
        return self._run

    def _run(self) -> None:
        for journal in list(watching):
            if not journal.is_replaying:
                for memory in self._memories & journal.watched:
                    for target in self.written[memory].values() if journal in memory.watchers else ():
                        preserve(target)
        self.settle(self._run_all())


class Graph:
    """Launches, copies and backward passes that `capture_launch` replays. It keeps their arrays alive."""

    device: Device = CPU

    def __init__(self) -> None:
        self.tapes: dict[Journal, TapeCapture] = {}
        """The tapes whose launches are in this graph."""
        self.written: list[array[Any]] = []
        self._steps: list[Callable[[], None]] = []
        self._batch = _Batch()
        self._alive: list[Any] = []
        self._swaps: list[Undo] = []
        self._swaps_done = np.zeros(1, np.int64)

    # Capturing

    def will_write(self, target: array[Any]) -> None:
        """Note that the next step writes to an array. Which tapes need its values is known only at a replay."""
        self._batch.written.setdefault(target._memory, {})[target._address, target._layout] = target

    def will_record(self, journal: Journal) -> None:
        """Note that a tape is about to record a step."""
        if journal not in self.tapes:
            self.tapes[journal] = TapeCapture.begin(journal)

    def add_launch(self, plan: Plan, block: bytes, arrays: Arrays, *alive: Any) -> None:
        plan.capture(self, block, arrays)
        self._alive += [*alive, *(given._grad for given in arrays)]

    def add_block(self, block: bytes, plan: Plan | None = None, arrays: Arrays = ()) -> None:
        """Add a step for the thread pool: a launch, or else a move of bytes."""
        if self._batch.works:
            self._end_batch()
        self._batch.add_launch(plan, block, arrays) if plan else self._batch.blocks.append(block)

    def add_work(self, device: Device, work: Any, *alive: Any) -> None:
        """Add a step for another device."""
        if self._batch.blocks or (self._batch.works and self._batch.device is not device):
            self._end_batch()
        self.device = self._batch.device = device
        self._batch.works.append(work)
        self._alive += alive

    def add_clear(self, ranges: list[tuple[int, int]]) -> None:
        self.add_block(thread_pool().clearing(ranges))

    def add_copy(self, target: NDArray[Any], source: NDArray[Any]) -> None:
        self._alive += target, source
        if device := device_of(target, source):
            is_within = device_of(target) is device_of(source)
            device.capture_copy(target, source) if is_within else self.add_call(lambda: np.copyto(target, source))
        elif target.flags.c_contiguous and source.flags.c_contiguous:
            self.add_block(thread_pool().copying([(target.ctypes.data, source.ctypes.data, target.nbytes)]))
        elif np.may_share_memory(target, source):
            between = np.zeros(source.shape, source.dtype)
            self.add_copy(between, source)
            self.add_copy(target, between)
        else:
            launch_copy(target, source)

    def add_swap(self, undo: Undo) -> None:
        device = device_of(undo.view)
        device.swap(undo.view, undo.other) if device else launch_swap(undo.view, undo.other)
        self._swaps.append(undo)
        if device is None:
            self.add_copy(self._swaps_done, np.array([len(self._swaps)], np.int64))

    def add_call(self, function: Callable[[], None], *parts: Graph) -> None:
        """Have each replay call a Python function, which may replay the `parts`."""
        for part in parts:
            for target in part.written:
                self.will_write(target)
                preserve(target)
        self._end_batch()
        self._steps.append(function)

    def finish(self) -> None:
        self._end_batch()
        for journal, capture in self.tapes.items():
            capture.finish(journal)

    def _end_batch(self) -> None:
        batch, self._batch = self._batch, _Batch()
        self.written += [target for views in batch.written.values() for target in views.values()]
        if batch.blocks or batch.works or batch.written:
            self._steps.append(batch.finish())
        if batch.works:  # A GPU goes on to the end of its batch, whatever fails.
            self._steps += partial(self._swaps_done.fill, len(self._swaps)), batch.device.verify

    @staticmethod
    @contextmanager
    def capturing_part() -> Iterator[Graph]:
        """Capture into a new graph for a while."""
        outer, current.graph = current.graph, (part := Graph())
        try:
            yield part
        finally:
            current.graph = outer
        part.finish()

    # Replaying

    def replay(self) -> None:
        for journal, capture in self.tapes.items():
            capture.rewind(journal)
        self._swaps_done[0], has_run = 0, False
        try:
            for step in self._steps:
                step()
            has_run = True
        except BaseException:
            self._swap_back()
            raise
        finally:
            for journal, capture in self.tapes.items():
                journal.is_replaying, capture.has_run = False, has_run

    def _swap_back(self) -> None:
        """Give arrays their values again, if a backward pass has stopped halfway."""
        pending: list[Undo] = []
        for undo in self._swaps[: self._swaps_done[0]]:
            pending.pop() if pending and pending[-1] is undo else pending.append(undo)
        for undo in reversed(pending):
            undo.swap()
