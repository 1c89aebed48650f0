"""Arrays on the memory of other libraries, which know only scalars and so have extra axes for vectors and matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from treadle.runtime.api.array import array
from treadle.runtime.devices import CPU
from treadle.runtime.devices.device import Device
from treadle.runtime.kernels.signatures import ArgumentError
from treadle.runtime.memory.borrowing import adopt
from treadle.runtime.memory.layout import as_extents, dense_strides, layout_of
from treadle.types.composites import scalar_of
from treadle.types.datatypes import DataType, ElementType
from treadle.types.generics import as_type, type_name
from treadle.types.scalars import ScalarType, is_scalar
from treadle.types.values import describe


class Foreign(NamedTuple):
    """Strided scalars that stay valid while `owner` lives. Strides are in bytes."""

    ptr: int
    scalar: ScalarType
    shape: Sequence[int]
    strides: Sequence[int]
    owner: object
    device: Device = CPU
    whole: tuple[int, int] | None = None
    """The addresses of all the memory that they are a view of, if that is known."""

    @staticmethod
    def of(host: NDArray[Any], scalar: ScalarType) -> Foreign:
        """Describe the memory of a NumPy array."""
        return Foreign(host.ctypes.data, scalar, host.shape, host.strides, host)

    def as_array(self, dtype: DataType | type | None = None, is_writable: bool = True) -> array[Any]:
        """Return an array on this memory. With a vector or a matrix as `dtype`, the last axes are its components."""
        element: ElementType = self.scalar if dtype is None else as_type(dtype)
        check_scalar(self.scalar, element)
        shape = outer_shape(self.shape, element)
        inner = element_shape(element)
        depth = len(self.shape) - len(inner)
        dense = dense_strides(inner, self.scalar._size_)
        if 0 not in shape and any(n > 1 and a != b for n, a, b in zip(inner, self.strides[depth:], dense)):
            raise ArgumentError(
                f"expected the components of each {type_name(element)} to be contiguous, with strides of "
                f"{dense} bytes, but got strides of {tuple(self.strides)}: make a contiguous copy"
            )
        layout = layout_of(element, as_extents(shape, "shape"), self.strides[:depth] or None, is_writable)
        low, high = self.whole or (self.ptr + layout.low, self.ptr + layout.high)
        memory = adopt(low, high, self.owner, self.device) if layout.size else self.device.allocate(0)
        return array._on(layout, memory, self.ptr if layout.size else memory.address)


def element_shape(dtype: DataType) -> tuple[int, ...]:
    """The shape of a vector or a matrix, and `()` for any other type."""
    return tuple(getattr(dtype, "_shape_", ()))


def outer_shape(shape: Sequence[int], dtype: DataType) -> tuple[int, ...]:
    """The shape of the array of `dtype` that scalars of this shape make up. One element alone is an array of one."""
    inner = element_shape(dtype)
    depth = len(shape) - len(inner)
    if depth < 0 or tuple(shape[depth:]) != inner:
        raise ArgumentError(f"expected a shape that ends in {inner}, for {type_name(dtype)}, but got {tuple(shape)}")
    return tuple(shape[:depth]) or (1,)


def check_scalar(actual: ScalarType, dtype: DataType) -> None:
    """Integers may change their signedness, and truth values may be read as bytes."""
    wanted = scalar_of(dtype)
    if not is_scalar(wanted):
        raise ArgumentError(f"only scalars, vectors and matrices can be shared, and {type_name(dtype)} is none of them")
    if wanted is not actual and not (wanted.kind in "iu" and actual.kind in "iub" and wanted._size_ == actual._size_):
        raise ArgumentError(f"expected elements of {type_name(wanted)}, but got {type_name(actual)}")


def check_shareable(value: object, function: str) -> None:
    """Raise unless `value` is an array of scalars, vectors or matrices."""
    if not isinstance(value, array):
        raise TypeError(f"`{function}` takes an array, not {describe(value)}")
    if not is_scalar(scalar_of(value.dtype)):
        raise ArgumentError(f"`{function}` cannot share an array of {type_name(value.dtype)}: use `.numpy()`")
