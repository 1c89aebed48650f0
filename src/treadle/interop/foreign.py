"""Arrays on the memory of other libraries, which know only scalars and so have extra axes for vectors and matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from treadle.runtime.arrays.array import array
from treadle.runtime.devices import CPU, Device
from treadle.runtime.launches.arguments import ArgumentError
from treadle.runtime.memory.allocation import adopt, allocate
from treadle.runtime.memory.layout import as_extents, dense_strides, layout_of
from treadle.types.composites import scalar_of
from treadle.types.generics import as_type, type_name
from treadle.types.scalars import ScalarType, is_scalar
from treadle.types.values import describe


class Foreign(NamedTuple):
    """Strided scalars that stay valid while `owner` lives. Strides are in bytes."""

    ptr: int
    scalar: ScalarType
    shape: Sequence[int]
    strides: Sequence[int]
    owner: Any
    device: Device = CPU

    @staticmethod
    def of(host: NDArray[Any], scalar: ScalarType) -> Foreign:
        return Foreign(host.ctypes.data, scalar, host.shape, host.strides, host)

    def as_array(self, dtype: Any = None, is_writable: bool = True) -> array[Any]:
        dtype = self.scalar if dtype is None else as_type(dtype)
        check_scalar(self.scalar, dtype)
        shape, inner = outer_shape(self.shape, dtype), element_shape(dtype)
        depth, dense = len(self.shape) - len(inner), dense_strides(inner, self.scalar._size_)
        if 0 not in shape and any(n > 1 and a != b for n, a, b in zip(inner, self.strides[depth:], dense)):
            raise ArgumentError(
                f"expected the components of each {type_name(dtype)} to be contiguous, with strides of {dense} bytes, "
                f"but got strides of {tuple(self.strides)}: make a contiguous copy"
            )
        layout = layout_of(dtype, as_extents(shape, "shape"), self.strides[:depth] or None, is_writable)
        memory = (
            adopt(self.ptr + layout.low, self.ptr + layout.high, self.owner, self.device)
            if layout.size
            else allocate(0, self.device)
        )
        return array._on(layout, memory, self.ptr if layout.size else memory.address)


def element_shape(dtype: Any) -> tuple[int, ...]:
    return tuple(getattr(dtype, "_shape_", ()))


def outer_shape(shape: Sequence[int], dtype: Any) -> tuple[int, ...]:
    """The shape of the array of `dtype` that scalars of this shape make up. One element alone is an array of one."""
    inner = element_shape(dtype)
    depth = len(shape) - len(inner)
    if depth < 0 or tuple(shape[depth:]) != inner:
        raise ArgumentError(f"expected a shape that ends in {inner}, for {type_name(dtype)}, but got {tuple(shape)}")
    return tuple(shape[:depth]) or (1,)


def check_scalar(given: ScalarType, dtype: Any) -> None:
    """Integers may change their signedness, and truth values may be read as bytes."""
    wanted = scalar_of(dtype)
    if not is_scalar(wanted):
        raise ArgumentError(f"only scalars, vectors and matrices can be shared, and {type_name(dtype)} is none of them")
    if wanted is not given and not (wanted.kind in "iu" and given.kind in "iub" and wanted._size_ == given._size_):
        raise ArgumentError(f"expected elements of {type_name(wanted)}, but got {type_name(given)}")


def check_shareable(given: Any, function: str) -> None:
    if not isinstance(given, array):
        raise TypeError(f"`{function}` takes an array, not {describe(given)}")
    if not is_scalar(scalar_of(given.dtype)):
        raise ArgumentError(f"`{function}` cannot share an array of {type_name(given.dtype)}: use `.numpy()`")
