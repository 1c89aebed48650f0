"""Arrays seen through arrays of indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.arrays.array import array
from treadle.runtime.arrays.base import ArrayBase, DType, OfDimensions
from treadle.types.arrays import IndexedArrayType, array_type, indexed_array_type
from treadle.types.generics import as_type, type_name
from treadle.types.scalars import int32
from treadle.types.values import describe, to_bytes


class indexedarray(ArrayBase[DType]):
    """Element `[i, j]` is `data[indices[0][i], indices[1][j]]`. An axis whose indices are None stays as it is.

    Gradients go to `data`. Without `data` this is an annotation, as ``indexedarray[float]`` is.
    """

    _kernel_type_: IndexedArrayType
    _type_for = staticmethod(indexed_array_type)
    is_contiguous = False

    def __init__(
        self,
        data: array[Any] | None = None,
        indices: array[Any] | Sequence[array[Any] | None] | None = None,
        dtype: Any = None,
        ndim: int | None = None,
    ) -> None:
        if data is not None and not isinstance(data, array):
            raise TypeError(f"the data of an indexed array must be an array, not {describe(data)}")
        self.data: Any = data
        if data is not None:
            self.device = data.device
        self.dtype, self.ndim = (as_type(dtype or Any), ndim or 1) if data is None else (data.dtype, data.ndim)
        self._kernel_type_ = indexed_array_type(self.dtype, self.ndim)
        given = [indices] if isinstance(indices, array) else list(indices or ())
        if len(given) > self.ndim or any(
            index is not None and as_type(index) is not array_type(int32, 1) for index in given
        ):
            raise ValueError(f"the indices of {self._kernel_type_} must be up to {self.ndim} 1-D arrays of int32")
        self.indices = given + [None] * (self.ndim - len(given))
        vars(self).update({f"indices{axis}": index for axis, index in enumerate(self.indices)})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size if index is None else len(index) for size, index in zip(self.data.shape, self.indices))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def pinned(self) -> bool:
        return bool(self.data.pinned)

    @property
    def requires_grad(self) -> bool:
        return bool(self.data.requires_grad)

    @property
    def grad(self) -> indexedarray[DType] | None:
        return indexedarray(self.data.grad, self.indices) if self.requires_grad else None

    def numpy(self) -> NDArray[Any]:
        """Return a copy of the selected elements."""
        return self.data.numpy()[np.ix_(*self._host_indices())]  # type: ignore[no-any-return]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def _host_indices(self) -> Sequence[NDArray[Any]]:
        return [np.arange(n) if index is None else index.numpy() for n, index in zip(self.data.shape, self.indices)]

    def __bytes__(self) -> bytes:
        return b"".join(
            to_bytes(getattr(self, name), field.type) for name, field in self._kernel_type_._fields_.items()
        )

    def __repr__(self) -> str:
        return (
            f"indexedarray(shape={self.shape}, dtype={type_name(self.dtype)})"
            if self.data is not None
            else repr(self._kernel_type_)
        )


if TYPE_CHECKING:
    indexedarray1d = indexedarray[DType]
    indexedarray2d = indexedarray[DType]
    indexedarray3d = indexedarray[DType]
    indexedarray4d = indexedarray[DType]
else:
    indexedarray1d, indexedarray2d, indexedarray3d, indexedarray4d = (
        OfDimensions(indexedarray, n) for n in (1, 2, 3, 4)
    )
