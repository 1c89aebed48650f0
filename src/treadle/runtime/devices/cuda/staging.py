"""Uploads from ordinary memory. The driver may wait for the stream before one, so small ones use pinned memory."""

from __future__ import annotations

import threading
from collections import deque

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.devices.cuda.base import CudaBase
from treadle.runtime.devices.cuda.streams import CudaEvent
from treadle.types.layout import round_up

LARGEST_STAGED = 1 << 20
_MOST_CHUNKS = 16
"""The host waits if it is so far ahead of the GPU."""


class _Chunk:
    def __init__(self, device: CudaBase) -> None:
        self.content = device.driver.pinned_zeros(LARGEST_STAGED)
        self.used = 0
        self.marks: dict[int, CudaEvent] = {}
        """For each stream that reads it, the event after its last copy."""


class Staging:
    def __init__(self, device: CudaBase) -> None:
        self._device = device
        self._chunks: deque[_Chunk] = deque()
        self._lock = threading.RLock()

    def upload(self, address: int, content: NDArray[np.uint8]) -> None:
        device = self._device
        stream = device.stream_handle
        with self._lock:
            chunk = self._with_room(content.size)
            room = chunk.content[chunk.used : chunk.used + content.size]
            chunk.used += round_up(content.size, 64)
            room[...] = content
            device.driver.call("cuMemcpyHtoDAsync", address, room.ctypes.data, room.size, stream)
            if stream not in chunk.marks:
                chunk.marks[stream] = CudaEvent(device)
            device.driver.call("cuEventRecord", chunk.marks[stream].cuda_event, stream)

    def _with_room(self, size: int) -> _Chunk:
        chunks = self._chunks
        if chunks and chunks[-1].used + size <= LARGEST_STAGED:
            return chunks[-1]
        is_busy = not chunks or not all(event.is_complete for event in chunks[0].marks.values())
        if is_busy and len(chunks) < _MOST_CHUNKS:
            chunks.append(_Chunk(self._device))
            return chunks[-1]
        for event in chunks[0].marks.values() if is_busy else ():
            event.synchronize()
        chunks.rotate(-1)
        chunks[-1].used = 0
        chunks[-1].marks = {}
        return chunks[-1]
