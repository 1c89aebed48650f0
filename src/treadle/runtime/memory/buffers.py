"""Buffers: typed views of an allocation, each with an optional gradient. An array is a buffer with operations."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from treadle.runtime.memory.borrowing import indexed, note_borrower
from treadle.runtime.memory.layout import Layout, holds_floats, layout_of
from treadle.runtime.memory.regions import Allocation, MemorySpace, Region
from treadle.types.arrays import ArrayType, IndexedArrayType, array_type, indexed_array_type
from treadle.types.datatypes import StoredType
from treadle.types.generics import as_type, type_name
from treadle.types.scalars import int32
from treadle.types.values import describe, to_bytes

Self = TypeVar("Self", bound="Buffer")
_pack_addresses = struct.Struct("QQ").pack


class Buffer(Region):
    """What a kernel receives for an array. Its views and its gradient are of its own class."""

    __slots__ = ("__dict__", "__weakref__", "_base", "_grad", "_packed")  # Native code reads the last two.

    _kernel_type_: ArrayType
    _packed: bytes
    """The descriptor that a kernel receives."""
    _grad: Buffer | None
    _retain_grad: bool
    _base: Buffer | None
    """The buffer of which this is a view, and whose gradient it shares, even one that is attached later."""
    _base_grad: Buffer | None = None
    _origin: Buffer | None = None
    """For a buffer as it was when its descriptor was stored in memory, the user's own."""

    @classmethod
    def _on(cls: type[Self], layout: Layout, memory: Allocation, address: int) -> Self:
        made = object.__new__(cls)
        made._place(layout, memory, address)
        return made

    @classmethod
    def _new(cls: type[Self], layout: Layout, device: MemorySpace, is_zeroed: bool = True) -> Self:
        """Elements in memory of their own."""
        memory = indexed(device.allocate(layout.high - layout.low, is_zeroed))
        made = object.__new__(cls)
        made._place(layout, memory, memory.address - layout.low)
        return made

    def _place(self, layout: Layout, memory: Allocation, address: int) -> None:
        if memory.device.ordinal >= 0 or layout.ordinal >= 0:
            layout = layout.on(memory.device.ordinal, address)
        self._layout = layout
        self._memory = memory
        self._address = address
        self._kernel_type_ = layout.type
        self._base = None  # A default in the class would be slower for a launch to read.
        self._retain_grad = False
        self._grad = None
        self._packed = _pack_addresses(address, 0) + layout.descriptor_tail
        if memory.owners:
            note_borrower(self)

    def _attach(self, grad: Buffer | None) -> None:
        self._grad = grad
        addresses = _pack_addresses(self._address, 0 if grad is None else grad._address)
        self._packed = addresses + self._layout.descriptor_tail

    def _with_grad(self: Self, grad: Buffer | None) -> Self:
        """The same elements with a gradient of their own, which later changes to this buffer's do not reach."""
        twin = self._on(self._layout, self._memory, self._address)
        twin._retain_grad = self._retain_grad
        twin.grad = grad
        return twin

    def _view(
        self: Self,
        shape: Sequence[int],
        strides: Sequence[int] | None,
        offset: int = 0,
        dtype: StoredType | None = None,
    ) -> Self:
        layout = layout_of(dtype or self.dtype, shape, strides, self._layout.is_writable)
        view = self._on(layout, self._memory, self._address + offset)
        view._base = self._root
        view._retain_grad = self._retain_grad
        view._follow_base()
        return view

    def _follow_base(self) -> None:
        base = self._base
        if base is not None and base._grad is not self._base_grad:
            grad = self._base_grad = base._grad
            self._attach(None if grad is None else self._twin_in(grad._memory, grad._address - base._address))

    def _twin_in(self: Self, memory: Allocation, distance: int) -> Self:
        """A writable buffer that is laid out as this one, some bytes away in another allocation."""
        layout = self._layout if self._layout.is_writable else layout_of(self.dtype, self.shape, self.strides)
        return self._on(layout, memory, self._address + distance)

    @property
    def _root(self) -> Buffer:
        return self if self._base is None else self._base

    @property
    def dtype(self) -> Any:
        """The type of an element."""
        return self._kernel_type_.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._kernel_type_.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of elements along each axis."""
        return self._layout.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """The number of bytes from one element to the next along each axis."""
        return self._layout.strides

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._layout.size

    @property
    def grad(self) -> Any:
        """The array to which backward passes add this one's gradient, or None."""
        if self._base is not None:
            self._follow_base()
        return self._grad

    @grad.setter
    def grad(self, grad: Buffer | None) -> None:
        if grad is not None:
            self._check_gradient(grad)
        self._base = None
        self._attach(grad)

    def _check_gradient(self, grad: Buffer) -> None:
        if not (isinstance(grad, Buffer) and grad.dtype is self.dtype and grad.shape == self.shape):
            raise ValueError(f"a gradient must have the dtype and the shape of its array, {self!r}, but is {grad!r}")
        if any(n > 1 and a != b for n, a, b in zip(self.shape, grad.strides, self.strides)):
            raise ValueError(f"a gradient must have the strides of its array, {self.strides}, but has {grad.strides}")
        if self.size and (other := grad._memory.device) is not (own := self._memory.device):
            raise ValueError(f"a gradient must be on the device of its array, {own!r}, not on {other!r}")

    def __bytes__(self) -> bytes:
        self._follow_base()
        return self._packed

    def __repr__(self) -> str:
        if not hasattr(self, "_layout"):
            return f"array(ndim={self.ndim}, dtype={type_name(self.dtype)})"
        place = f", device={self._memory.device!r}" if self._layout.ordinal >= 0 else ""
        return f"array(shape={self.shape}, dtype={type_name(self.dtype)}{place})"


class IndexedBuffer:
    """A buffer that is seen through buffers of indices."""

    _kernel_type_: IndexedArrayType

    def __init__(self, data: Any = None, indices: Any = None, dtype: Any = None, ndim: int | None = None) -> None:
        if data is not None and not isinstance(data, Buffer):
            raise TypeError(f"the data of an indexed array must be an array, not {describe(data)}")
        self.data: Any = data
        self.ndim: int = (ndim or 1) if data is None else data.ndim
        self._kernel_type_ = indexed_array_type(as_type(dtype or Any) if data is None else data.dtype, self.ndim)
        listed = [indices] if isinstance(indices, Buffer) else list(indices or ())
        are_indices = all(index is None or as_type(index) is array_type(int32, 1) for index in listed)
        if len(listed) > self.ndim or not are_indices:
            raise ValueError(f"the indices of {self._kernel_type_} must be up to {self.ndim} 1-D arrays of int32")
        self.indices: list[Any] = listed + [None] * (self.ndim - len(listed))
        vars(self).update({f"indices{axis}": index for axis, index in enumerate(self.indices)})

    @property
    def dtype(self) -> Any:
        """The type of an element."""
        return self._kernel_type_.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of selected elements along each axis."""
        return tuple(size if index is None else index.size for size, index in zip(self.data.shape, self.indices))

    @property
    def size(self) -> int:
        """The number of selected elements."""
        return math.prod(self.shape)

    def __bytes__(self) -> bytes:
        fields = self._kernel_type_._fields_
        return b"".join(to_bytes(getattr(self, name), field.type) for name, field in fields.items())

    def __repr__(self) -> str:
        if self.data is None:
            return repr(self._kernel_type_)
        return f"indexedarray(shape={self.shape}, dtype={type_name(self.dtype)})"


def scalar_views(buffer: Buffer, are_floats: bool) -> list[Buffer]:
    """For each float in an element, or for each other scalar, a view of that in all elements. They have no gradient."""
    return [
        buffer._on(layout_of(dtype, buffer.shape, buffer.strides), buffer._memory, buffer._address + offset)
        for offset, dtype in buffer.dtype._leaves_
        if (dtype.kind == "f") == are_floats
    ]


def float_views(buffer: Buffer) -> list[Buffer]:
    return scalar_views(buffer, are_floats=True)


def is_real(region: Region) -> bool:
    """Whether it holds any floats, and so can have a derivative."""
    return region._layout.size > 0 and holds_floats(region._layout.type.dtype)


def real_buffers(regions: Iterable[Region]) -> list[Buffer]:
    return [region for region in regions if isinstance(region, Buffer) and is_real(region)]
