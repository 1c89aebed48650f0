"""`retain_grad`: keeping a gradient readable, although the stores to its array take it.

During a backward pass the stores leave a copy of what they take, which is added back at the end. It is set aside again
when the next pass starts, or it would flow a second time. Only what the user had put there as a seed stays.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.arrays import array
from treadle.runtime.host_data import as_elements
from treadle.types.scalars import bfloat16

Bytes = NDArray[np.uint8]


class _Left(NamedTuple):
    """How a backward pass left a gradient's memory."""

    visible: Bytes
    restart: Bytes
    set_aside: Bytes


class Retention:
    def __init__(self, grad: array[Any]) -> None:
        self.grad, self.memory = grad, grad._memory
        self.taken = np.zeros_like(self.memory.bytes)
        left = self.memory.retained
        if left is not None and np.array_equal(left.visible, self.memory.bytes):
            self.memory.bytes[...], self.taken = left.restart, left.set_aside

    def begin(self) -> int:
        """Note the seed, and return the distance from the gradient to the copy."""
        self.seed = self.memory.bytes.copy()
        return self.taken.ctypes.data - self.memory.address

    def finish(self) -> None:
        restart = self.memory.bytes.copy()
        for offset, dtype in self.grad.dtype._leaves_:
            if dtype.kind == "f" and self.grad.size:
                self._settle(offset, dtype, restart)
        self.memory.retained = _Left(self.memory.bytes.copy(), restart, self.taken)

    def _settle(self, offset: int, dtype: Any, restart: Bytes) -> None:
        grad, start = self.grad, self.grad.ptr - self.memory.address + offset
        sides = (self.memory.bytes, self.taken, self.seed, restart)
        views: list[Any] = [np.ndarray(grad.shape, dtype.storage, side, start, grad.strides) for side in sides]
        left, taken, seed = (
            (v.astype(np.uint32) << 16).view(np.float32) if dtype is bfloat16 else v for v in views[:3]
        )
        seed_taken = np.where(taken != 0, seed, 0).astype(seed.dtype)
        for view, result in zip((views[0], views[1], views[3]), (left + taken, taken - seed_taken, left + seed_taken)):
            view[...] = as_elements(result, dtype)
