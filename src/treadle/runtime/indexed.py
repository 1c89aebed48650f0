"""Arrays seen through arrays of indices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Generic, get_args

import numpy as np
from numpy.typing import NDArray

from treadle import runtime
from treadle.runtime.arrays import DType, array
from treadle.runtime.devices import CPU
from treadle.types.arrays import array_type, indexed_array_type
from treadle.types.generics import as_type, type_name
from treadle.types.scalars import int32
from treadle.types.values import describe, to_bytes


class indexedarray(Generic[DType]):
    """Element `[i, j]` is `data[indices[0][i], indices[1][j]]`. An axis whose indices are None stays as it is.

    Gradients go to `data`. Without `data` this is an annotation, as ``indexedarray[float]`` is.
    """

    device = CPU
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
        self.dtype, self.ndim = (as_type(dtype or Any), ndim or 1) if data is None else (data.dtype, data.ndim)
        self._kernel_type_ = indexed_array_type(self.dtype, self.ndim)
        given = [indices] if isinstance(indices, array) else list(indices or ())
        if len(given) > self.ndim or any(
            index is not None and as_type(index) is not array_type(int32, 1) for index in given
        ):
            raise ValueError(f"the indices of {self._kernel_type_} must be up to {self.ndim} 1-D arrays of int32")
        self.indices = given + [None] * (self.ndim - len(given))
        vars(self).update({f"indices{axis}": index for axis, index in enumerate(self.indices)})

    def __class_getitem__(cls, key: Any) -> Any:
        dtype, ndim = key if isinstance(key, tuple) else (key, 1)
        return indexed_array_type(as_type(dtype), ndim if isinstance(ndim, int) else (*get_args(ndim), 1)[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size if index is None else len(index) for size, index in zip(self.data.shape, self.indices))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def requires_grad(self) -> bool:
        return bool(self.data.requires_grad)

    @property
    def grad(self) -> indexedarray[DType] | None:
        return indexedarray(self.data.grad, self.indices) if self.requires_grad else None

    def numpy(self) -> NDArray[Any]:
        """Return a copy of the selected elements."""
        axes = [
            np.arange(size) if index is None else index.numpy() for size, index in zip(self.data.shape, self.indices)
        ]
        return self.data.numpy()[np.ix_(*axes)]  # type: ignore[no-any-return]

    def zero_(self) -> None:
        """Set the selected elements to zero."""
        runtime.transfers.fill(self, 0)

    def fill_(self, value: Any) -> None:
        """Set the selected elements to `value`."""
        runtime.transfers.fill(self, value)

    def assign(self, src: Any) -> None:
        """Copy an array, a NumPy array or a list into the selected elements."""
        runtime.transfers.assign(self, src)

    def contiguous(self) -> array[DType]:
        """Return the selected elements as a new array."""
        return runtime.transfers.clone(self)

    def __bytes__(self) -> bytes:
        return b"".join(
            to_bytes(getattr(self, name), field.type) for name, field in self._kernel_type_._fields_.items()
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __str__(self) -> str:
        return str(self.numpy())

    def __repr__(self) -> str:
        return (
            f"indexedarray(shape={self.shape}, dtype={type_name(self.dtype)})"
            if self.data is not None
            else repr(self._kernel_type_)
        )
