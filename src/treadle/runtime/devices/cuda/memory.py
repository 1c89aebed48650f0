"""Blocks of a GPU's memory, which are allocated and freed in the order of streams."""

from __future__ import annotations

import gc

from treadle.runtime.devices.cuda.base import CudaBase
from treadle.runtime.devices.cuda.driver import OUT_OF_MEMORY, CudaError, when_dropped
from treadle.runtime.devices.device import LEGACY_STREAM
from treadle.runtime.memory.regions import Allocation
from treadle.types.layout import round_up

SHARE_THAT_MAY_WAIT = 1 / 64
"""Once more memory than this has come back from other libraries, the host waits for the GPU in order to free it."""


def allocate(device: CudaBase, size: int, is_zeroed: bool) -> Allocation:
    block = Block(device, size)
    if size and is_zeroed:
        device.driver.call("cuMemsetD8Async", block.address, 0, size, device.stream_handle)
    return _Lendable(device, block.address, size, block)


class _Lendable(Allocation):
    __slots__ = ()
    storage: Block

    def share(self) -> None:
        super().share()
        self.storage.lend()


class Block:
    """Memory that holds anything at first. The current stream can use it at once."""

    def __init__(self, device: CudaBase, size: int) -> None:
        self.device = device
        graph = device.stream.foreign_graph()
        self.is_pooled = device.is_mempool_enabled and not graph  # In a graph, the pool would allocate at each replay.
        # An atomic on a byte works on the whole word around it.
        self.size = padded = round_up(max(size, 1), 16)
        if graph and (spare := graph.spare[device.stream_handle, padded]):
            self._lender: Block = spare.pop()
            self.address: int = self._lender.address
            return
        captures = device.driver.captures
        if device.driver.returned_size > SHARE_THAT_MAY_WAIT * device.total_memory and not captures.is_under_way():
            device.driver.synchronize()
        address = self._allocate(padded) if padded <= device.total_memory else 0
        if not (address or captures.is_under_way()):
            gc.collect()
            device.driver.synchronize()  # The pool takes back only what the GPU has finished with.
            address = self._allocate(padded) if padded <= device.total_memory else 0
        if not address:
            raise MemoryError(
                f"cannot allocate {size:,} bytes on {device!r}, where {device.free_memory:,} of "
                f"{device.total_memory:,} are free: drop the arrays, tapes and graphs that are no longer needed"
            )
        self.address = address
        self._finalizer = when_dropped(self, _free, device, address, padded, self.is_pooled)
        if graph:
            graph.keep(self)

    def _allocate(self, size: int) -> int:
        driver = self.device.driver
        try:
            if self.is_pooled:
                return int(driver.call("cuMemAllocAsync", size, self.device.stream_handle))
            return int(driver.call("cuMemAlloc", size))
        except CudaError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            return 0

    def lend(self) -> None:
        """Another library may use it in streams that Treadle does not know, and that may be gone when it is freed."""
        if self.is_pooled and self._finalizer.detach():
            self._finalizer = when_dropped(self, self.device.driver.free_when_idle, self.address, self.size, True)

    def free_in(self, stream: int) -> None:
        """Free a block that only one stream has used, without making the others wait."""
        if graph := self.device.stream.foreign_graph():
            graph.spare[stream, self.size].append(self)
        elif self.is_pooled and self._finalizer.detach():
            self.device.driver.call("cuMemFreeAsync", self.address, stream)


def _free(device: CudaBase, address: int, size: int, is_pooled: bool) -> None:
    if is_pooled and not device.driver.captures.is_under_way():
        device.stream.leave()
        device.driver.call("cuMemFreeAsync", address, LEGACY_STREAM)
    else:
        device.driver.free_when_idle(address, size, is_pooled)
