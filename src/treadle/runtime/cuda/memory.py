"""Blocks of a GPU's memory, and of host memory that is pinned for it."""

from __future__ import annotations

import ctypes
import gc
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.cuda.driver import LEGACY_STREAM, OUT_OF_MEMORY, CudaError, when_dropped
from treadle.types.layout import round_up

if TYPE_CHECKING:
    from treadle.runtime.cuda.device import CudaDevice

_PORTABLE, _MAPPED = 1, 2


class Block:
    """Memory that holds anything at first. The current stream can use it at once."""

    def __init__(self, device: CudaDevice, size: int) -> None:
        self.device, self.is_pooled = device, device.is_mempool_enabled
        # An atomic on a byte works on the whole word around it.
        padded = round_up(max(size, 1), 16)
        address = self._allocate(padded) if padded <= device.total_memory else 0
        if not address:
            gc.collect()
            device.driver.synchronize()  # The pool takes back only what the GPU has finished with.
            address = self._allocate(padded) if padded <= device.total_memory else 0
        if not address:
            raise MemoryError(
                f"cannot allocate {size:,} bytes on {device!r}, where {device.free_memory:,} of "
                f"{device.total_memory:,} are free: drop the arrays, tapes and graphs that are no longer needed"
            )
        self.address = address
        self._finalizer = when_dropped(self, _free, device, address, self.is_pooled)

    def _allocate(self, size: int) -> int:
        driver = self.device.driver
        try:
            if self.is_pooled:
                return int(driver.call("cuMemAllocAsync", size, self.device.stream.cuda_stream))
            return int(driver.call("cuMemAlloc", size))
        except CudaError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            return 0

    def free_in(self, stream: int) -> None:
        """Free a block that only one stream has used, without making the others wait."""
        if self.is_pooled and self._finalizer.detach():
            self.device.driver.call("cuMemFreeAsync", self.address, stream)


def _free(device: CudaDevice, address: int, is_pooled: bool) -> None:
    if is_pooled:
        device.stream.leave()
        device.driver.call("cuMemFreeAsync", address, LEGACY_STREAM)
    else:
        device.driver.synchronize()
        device.driver.call("cuMemFree", address)


def pinned_zeros(device: CudaDevice, size: int) -> NDArray[np.uint8]:
    try:
        address = int(device.driver.call("cuMemHostAlloc", max(size, 1), _PORTABLE | _MAPPED))
    except CudaError as error:
        if error.code != OUT_OF_MEMORY:
            raise
        raise MemoryError(f"cannot allocate {size:,} bytes of pinned memory: try without `pinned`") from None
    ctypes.memset(address, 0, size)
    memory: Any = (ctypes.c_uint8 * size).from_address(address)
    device.driver.destroy_with(memory, "cuMemFreeHost", address)
    return np.frombuffer(memory, np.uint8)
