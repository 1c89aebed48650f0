"""Arrays seen through arrays of indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.api.base import ArrayBase, DType, OfDimensions
from treadle.runtime.devices import CPU
from treadle.runtime.devices.device import Device
from treadle.runtime.memory.buffers import IndexedBuffer
from treadle.types.arrays import indexed_array_type


class indexedarray(IndexedBuffer, ArrayBase[DType]):
    """Element `[i, j]` is `data[indices[0][i], indices[1][j]]`. An axis whose indices are None stays as it is.

    Gradients go to `data`. Without `data` this is an annotation, as ``indexedarray[float]`` is.
    """

    _type_for = staticmethod(indexed_array_type)
    _pickled_as_ = "indexedarray"
    is_contiguous = False

    @property
    def device(self) -> Device:
        return CPU if self.data is None else cast(Device, self.data.device)

    @property
    def pinned(self) -> bool:
        return bool(self.data.pinned)

    @property
    def requires_grad(self) -> bool:
        return bool(self.data.requires_grad)

    @property
    def grad(self) -> indexedarray[DType] | None:
        return indexedarray(self.data.grad, self.indices) if self.requires_grad else None

    def numpy(self, copy: bool = False) -> NDArray[Any]:
        """Return a copy of the selected elements, whatever `copy` says."""
        return self.data._values()[np.ix_(*self._host_indices())]  # type: ignore[no-any-return]

    _values = numpy

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def _host_indices(self) -> Sequence[NDArray[Any]]:
        return [np.arange(n) if index is None else index._values() for n, index in zip(self.data.shape, self.indices)]


if TYPE_CHECKING:
    indexedarray1d = indexedarray[DType]
    indexedarray2d = indexedarray[DType]
    indexedarray3d = indexedarray[DType]
    indexedarray4d = indexedarray[DType]
else:
    indexedarray1d, indexedarray2d, indexedarray3d, indexedarray4d = (
        OfDimensions(indexedarray, n) for n in (1, 2, 3, 4)
    )
