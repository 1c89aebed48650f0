"""Arrays: typed, strided views of an allocation, each with an optional gradient."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle import runtime
from treadle.runtime.arrays.base import ArrayBase, DType, OfDimensions
from treadle.runtime.arrays.host_data import arrays_within, as_elements, bfloat16_in_numpy, infer_dtype
from treadle.runtime.devices import CPU, Device, DeviceLike, get_device
from treadle.runtime.memory.allocation import Allocation, adopt, allocate
from treadle.runtime.memory.layout import Layout, as_extents, dense_strides, layout_of, reinterpreted, selected
from treadle.runtime.recording import current
from treadle.types.arrays import ArrayType, array_type
from treadle.types.composites import scalar_of
from treadle.types.generics import as_type, is_concrete, type_name
from treadle.types.scalars import bfloat16
from treadle.types.values import numpy_dtype


class array(ArrayBase[DType]):
    """An array of 1 to 4 dimensions.

    It is made from `data`, which is copied unless `copy` is false, or on the memory at `ptr`, or as zeros of `shape`.
    With none of those it is an annotation: ``array(dtype=float, ndim=2)`` means what ``array2d[float]`` does.
    """

    _kernel_type_: ArrayType
    _layout: Layout
    _memory: Allocation
    _packed: bytes
    """The descriptor that a kernel receives."""
    _grad: array[Any] | None
    _retain_grad: bool
    _base: array[Any] | None
    """The array of which this is a view, and whose gradient it shares, even one that is attached later."""
    _base_grad: array[Any] | None = None
    _origin: array[Any] | None = None
    """For an array as it was when its descriptor was stored in memory, the user's own."""
    _address: int
    _type_for = staticmethod(array_type)
    pinned = False
    _capacity: int | None = None
    _noted_shape: tuple[Any, ...] | None = None

    def __init__(
        self,
        data: Any = None,
        dtype: Any = Any,
        shape: int | Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        ptr: int | None = None,
        capacity: int | None = None,
        device: DeviceLike = None,
        pinned: bool = False,
        copy: bool = True,
        deleter: Any = None,
        ndim: int | None = None,
        grad: array[Any] | None = None,
        requires_grad: bool = False,
        retain_grad: bool = False,
    ) -> None:
        dtype = as_type(dtype)
        is_on_gpu = data is not None and not isinstance(data, array) and hasattr(data, "__cuda_array_interface__")
        if is_on_gpu and not (hasattr(data, "__array_interface__") and get_device(device).is_cpu):
            data = runtime.exchange.borrow(data, dtype)
            device = device or data.device
        device = get_device(device)
        if data is None and shape is None and ptr is None:
            self._kernel_type_, self._retain_grad = array_type(dtype, ndim or 1), False
            self._grad = self._base = None
            if is_concrete(dtype):
                self._place(layout_of(dtype, (0,) * self._kernel_type_.ndim), allocate(0), 0)
            return
        if data is not None and ptr is not None:
            raise ValueError("an array is made from `data` or from `ptr`, not from both")
        if isinstance(data, array):
            dtype = data.dtype if dtype is Any else dtype
        dtype = infer_dtype(data) if dtype is Any and data is not None else dtype
        if not is_concrete(dtype) or not isinstance(dtype, type):
            raise TypeError(
                f"an array cannot hold {type_name(dtype)}: give it a scalar, vector, matrix or struct `dtype`"
            )
        if data is not None:
            self._place_data(data, dtype, shape, copy, device, pinned)
        else:
            layout = layout_of(dtype, as_extents(shape, "shape"), strides)
            owner = _Deleter(deleter, ptr, capacity) if deleter and ptr is not None else None
            memory = (
                allocate(layout.high - layout.low, device, pinned)
                if ptr is None
                else adopt(ptr + layout.low, ptr + layout.high, owner, device)
            )
            self._place(layout, memory, memory.address - layout.low if ptr is None else ptr)
        if grad is not None:
            self.grad = grad
        elif requires_grad:
            self.requires_grad = True
        self.pinned, self.retain_grad = pinned and device is CPU, retain_grad
        if isinstance(data, ArrayBase) and (current.observer or (current.tape and self._grad is not None)):
            runtime.transfers.follow_construction(self, data)

    def _place(self, layout: Layout, memory: Allocation, ptr: int) -> None:
        if memory.device is not CPU or layout.ordinal >= 0:
            self.device, layout = memory.device, layout.on(memory.device.ordinal, ptr)
        self._layout, self._kernel_type_, self._memory, self._address = layout, layout.type, memory, ptr
        self._base, self._retain_grad = None, False  # Defaults in the class would be slower for a launch to read.
        self._attach(None)

    def _attach(self, grad: array[Any] | None) -> None:
        layout, self._grad = self._layout, grad
        self._packed = layout.type.descriptor.pack(
            self._address, 0 if grad is None else grad._address, 0, *layout.shape, *layout.strides
        )

    def _place_data(self, data: Any, dtype: Any, shape: Any, copy: bool, device: Device, pinned: bool) -> None:
        if not copy and isinstance(data, array) and data.device is device is not CPU:
            same = data if data.dtype is dtype else data.view(dtype)
            same = same if shape is None else same.reshape(shape)
            return self._place(same._layout, same._memory, same._address)
        host = as_elements(data, dtype, None if shape is None else as_extents(shape, "shape"))
        inner = getattr(dtype, "_shape_", ())
        extents = as_extents(host.shape[: host.ndim - len(inner)], "shape")
        elements_are_dense = host.strides[len(extents) :] == dense_strides(inner, host.itemsize)
        if copy or device is not CPU or not host.size or not elements_are_dense:
            layout = layout_of(dtype, extents)
            memory = allocate(layout.high, device, pinned)
            self._place(layout, memory, memory.address)
            self._stored()[...] = host
            if current.graph is not None:
                runtime.transfers.restore_at_each_replay(self, data)
        else:
            layout, ptr = (
                layout_of(dtype, extents, host.strides[: len(extents)], host.flags.writeable),
                host.ctypes.data,
            )
            whole = host.base if isinstance(host.base, np.ndarray) and host.base.flags.forc else None
            low, high = (
                (ptr + layout.low, ptr + layout.high)
                if whole is None
                else (whole.ctypes.data, whole.ctypes.data + whole.nbytes)
            )
            self._place(layout, adopt(low, high, host), ptr)
        return self._refer_to(
            data._memory.references.values() if isinstance(data, array) else arrays_within(data, dtype)
        )

    def _refer_to(self, arrays: Any) -> None:
        for other in list(arrays):
            stored = other._with_grad(other.grad)
            stored._origin = other if other._origin is None else other._origin
            self._memory.references[stored._packed] = stored

    def _with_grad(self, grad: array[Any] | None) -> array[DType]:
        """The same elements with a gradient of their own, which later changes to this array's do not reach."""
        twin = self._at(self._layout, self._address)
        twin._retain_grad = self._retain_grad
        twin.grad = grad
        return twin

    def _at(self, layout: Layout, ptr: int) -> array[Any]:
        return array._on(layout, self._memory, ptr)

    @staticmethod
    def _on(layout: Layout, memory: Allocation, ptr: int) -> array[Any]:
        bare: array[Any] = object.__new__(array)
        bare._place(layout, memory, ptr)
        return bare

    def _clear_at_each_replay(self) -> None:
        """An array that is made during a capture is made only once, but must start each replay as new."""
        if current.graph is not None:
            runtime.transfers.clear([self])

    def _view(
        self, shape: Sequence[int], strides: Sequence[int] | None, offset: int = 0, dtype: Any = None
    ) -> array[Any]:
        view = self._at(
            layout_of(dtype or self.dtype, shape, strides, self._layout.is_writable), self._address + offset
        )
        view._base, view._retain_grad = self if self._base is None else self._base, self._retain_grad
        view._follow_base()
        return view

    def _follow_base(self) -> None:
        base = self._base
        if base is not None and base._grad is not self._base_grad:
            grad = self._base_grad = base._grad
            layout = self._layout if self._layout.is_writable else layout_of(self.dtype, self.shape, self.strides)
            self._attach(None if grad is None else grad._at(layout, grad._address + self._address - base._address))

    @property
    def dtype(self) -> Any:
        return self._kernel_type_.dtype

    @property
    def ndim(self) -> int:
        return self._kernel_type_.ndim

    @property
    def ptr(self) -> Any:
        """The address of the first element, or None if there is none."""
        return self._address if self._layout.size else None

    @property
    def shape(self) -> tuple[int, ...]:
        """An annotation's can be set to anything, as a note for the program's own use."""
        return self._layout.shape if self._noted_shape is None else self._noted_shape

    @shape.setter
    def shape(self, note: Any) -> None:
        if hasattr(self, "_layout") and self.size:
            raise AttributeError("the shape of an array cannot be set: use `reshape`")
        vars(self).pop("_layout", None)
        self._noted_shape = note

    @property
    def strides(self) -> tuple[int, ...]:
        """The number of bytes from one element to the next along each axis."""
        return self._layout.strides

    @property
    def size(self) -> int:
        return self._layout.size

    @property
    def capacity(self) -> int:
        """The number of bytes that the elements span or, for a tensor, that its storage has from here on."""
        return self._capacity or self._layout.high - self._layout.low

    @property
    def is_contiguous(self) -> bool:
        return self._layout.is_contiguous

    @property
    def grad(self) -> Any:
        """The array to which backward passes add this one's gradient, or None."""
        if self._base is not None:
            self._follow_base()
        return self._grad

    @grad.setter
    def grad(self, grad: array[Any] | None) -> None:
        if grad is not None and not (isinstance(grad, array) and grad.dtype is self.dtype and grad.shape == self.shape):
            raise ValueError(f"a gradient must have the dtype and the shape of its array, {self!r}, but is {grad!r}")
        if grad is not None and any(n > 1 and a != b for n, a, b in zip(self.shape, grad.strides, self.strides)):
            raise ValueError(f"a gradient must have the strides of its array, {self.strides}, but has {grad.strides}")
        if grad is not None and grad.device is not self.device and self.size:
            raise ValueError(f"a gradient must be on the device of its array, {self.device!r}, not on {grad.device!r}")
        self._base = None
        self._attach(grad)

    @property
    def requires_grad(self) -> bool:
        return self.grad is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if not wanted:
            self.grad, self._retain_grad = None, False
        elif self.grad is None:
            self.grad = array(dtype=self.dtype, shape=self.shape, strides=self.strides, device=self.device)
            self.grad._clear_at_each_replay()

    @property
    def retain_grad(self) -> bool:
        """Whether `grad` stays readable after a backward pass, although launches have stored to this array."""
        return self._retain_grad

    @retain_grad.setter
    def retain_grad(self, wanted: bool) -> None:
        if wanted and not self.requires_grad:
            raise ValueError("`retain_grad=True` needs `requires_grad=True`")
        self._retain_grad = wanted

    # NumPy and Python

    def numpy(self) -> NDArray[Any]:
        """Return a NumPy view of the same memory, or from a GPU a copy. The axes of a vector or a matrix come last.

        `bfloat16` comes as the type of the package `ml_dtypes` if that is installed, and otherwise as uint16.
        """
        host = np.asarray(self._stored())
        return host.view(bfloat16_in_numpy()) if scalar_of(self.dtype) is bfloat16 else host

    def _stored(self) -> NDArray[Any]:
        element = numpy_dtype(self.dtype)
        strides = (*self.strides, *dense_strides(element.shape, element.base.itemsize))
        host = self._memory.view(self._address, (*self.shape, *element.shape), strides, element.base)
        if self.device is CPU:
            host.flags.writeable = self._layout.is_writable
        return host

    def cptr(self) -> Any:
        """Return a `ctypes` pointer to the elements of a contiguous array. It does not keep them alive."""
        return runtime.elements.as_pointer(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype) if copy else np.asarray(self.numpy(), dtype)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return runtime.exchange.array_interface(self)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return runtime.exchange.cuda_array_interface(self)

    def __dlpack__(self, stream: Any = None, **options: Any) -> Any:
        return runtime.exchange.dlpack(self, stream, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return runtime.exchange.dlpack_device(self.device)

    def __bytes__(self) -> bytes:
        self._follow_base()
        return self._packed

    def __repr__(self) -> str:
        shape = f"shape={self.shape}" if hasattr(self, "_layout") else f"ndim={self.ndim}"
        return f"array({shape}, dtype={type_name(self.dtype)}{f', device={self.device!r}' * self.device.is_cuda})"

    # Views

    def __getitem__(self, key: Any) -> Any:
        """Return a view. An array of integers as an index gives an `indexedarray`."""
        parts = key if isinstance(key, tuple) else (key,)
        if len(parts) == self.ndim and not any(isinstance(part, slice | array) for part in parts):
            raise RuntimeError("an element of an array cannot be read by indexing in Python: use `.numpy()` or a slice")
        view = self._select([slice(None) if isinstance(part, array) else part for part in parts])
        indices = [part if isinstance(part, array) else None for part in parts if isinstance(part, slice | array)]
        if all(index is None for index in indices):
            return view
        return runtime.indexed.indexedarray(view, indices)

    def __setitem__(self, key: Any, value: Any) -> None:
        view = self._select(key if isinstance(key, tuple) else (key,))
        is_one_element = not isinstance(value, array) and np.ndim(value) <= len(getattr(self.dtype, "_shape_", ()))
        view.fill_(value) if is_one_element else view.assign(value)

    def _select(self, parts: Sequence[Any]) -> array[Any]:
        return self._view(*selected(self._layout, parts))

    def reshape(self, shape: int | Sequence[int]) -> array[DType]:
        """Return a view of a contiguous array in another shape. One extent may be -1."""
        extents = [operator.index(extent) for extent in (shape if isinstance(shape, Sequence) else [shape])]
        if extents.count(-1) == 1 and (others := -math.prod(extents)) > 0:
            extents[extents.index(-1)] = self.size // others
        if not self.is_contiguous:
            raise RuntimeError("only a contiguous array can be reshaped")
        if math.prod(extents) != self.size or min(extents, default=-1) < 0:
            raise RuntimeError(f"cannot reshape an array of shape {self.shape} to {shape}")
        return self._view(as_extents(extents, "shape"), None)

    def flatten(self) -> array[DType]:
        """Return a view of a contiguous array in one dimension."""
        return self if self.ndim == 1 and self.is_contiguous else self.reshape(self.size)

    def transpose(self, axes: Sequence[int] | None = None) -> array[DType]:
        """Return a view with the axes in the given order, or else in reverse."""
        order = [axis % self.ndim for axis in axes] if axes is not None else range(self.ndim)[::-1]
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"{axes} is not an order of {self.ndim} axes")
        return self._view([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def view(self, dtype: Any) -> array[Any]:
        """Return the same bytes as another type: one of the same size, or between vectors and their components."""
        dtype, own = as_type(dtype), self.dtype
        view = self._view(*reinterpreted(self._layout, dtype), dtype=dtype)
        if {leaf for _, leaf in dtype._leaves_} != {leaf for _, leaf in own._leaves_}:
            view.grad = None  # The bits of a gradient mean nothing as another type.
        return view


class _Deleter:
    """Calls the function that frees a user's memory, once no array uses that."""

    def __init__(self, free: Any, ptr: int, capacity: int | None) -> None:
        weakref.finalize(self, free, ptr, capacity)


if TYPE_CHECKING:
    array1d = array[DType]
    array2d = array[DType]
    array3d = array[DType]
    array4d = array[DType]
else:
    array1d, array2d, array3d, array4d = (OfDimensions(array, ndim) for ndim in (1, 2, 3, 4))
