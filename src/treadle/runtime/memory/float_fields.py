"""The floats within an array's elements, as NumPy arrays, whatever the type of those elements."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.arrays.array import array
from treadle.runtime.arrays.host_data import as_elements
from treadle.runtime.memory.views import DeviceView
from treadle.types.scalars import bfloat16

Bytes = NDArray[np.uint8]


class FloatField(NamedTuple):
    """One float in each element. It can be read from, and written to, any copy of the array's allocation."""

    of: array[Any]
    offset: int
    dtype: Any

    def read(self, memory: Bytes) -> NDArray[Any]:
        view = np.asarray(self._view(memory))
        return (view.astype(np.uint32) << 16).view(np.float32) if self.dtype is bfloat16 else view.copy()

    def write(self, memory: Bytes, numbers: NDArray[Any]) -> None:
        self._view(memory)[...] = as_elements(numbers, self.dtype)

    def _view(self, memory: Bytes | DeviceView) -> Any:
        if not self.of.size:
            return np.empty(self.of.shape, self.dtype.storage)
        start = self.of.ptr - self.of._memory.address + self.offset
        if isinstance(memory, DeviceView):
            return memory.at(memory.address + start, self.of.shape, self.dtype.storage, self.of.strides)
        return np.ndarray(self.of.shape, self.dtype.storage, memory, start, self.of.strides)


def float_fields(given: array[Any]) -> list[FloatField]:
    return [FloatField(given, offset, dtype) for offset, dtype in given.dtype._leaves_ if dtype.kind == "f"]
