"""Strided memory on a device, with the part of NumPy's interface that only moves bytes.

The undo log, copies and fills are written once, for NumPy's arrays. On a device they get these instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from treadle.runtime.devices import Accelerator


def dense_strides(shape: Sequence[int], item_size: int) -> tuple[int, ...]:
    return tuple(item_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class DeviceView:
    """The memory is valid while `owner` lives."""

    def __init__(
        self,
        device: Accelerator,
        owner: Any,
        address: int,
        shape: Sequence[int],
        dtype: Any = np.uint8,
        strides: Sequence[int] | None = None,
    ) -> None:
        self.device, self.owner, self.address, self.shape = device, owner, address, tuple(shape)
        self.dtype = np.dtype(dtype)
        self.ndim, self.size, self.itemsize = len(shape), math.prod(shape), self.dtype.itemsize
        self.strides = dense_strides(shape, self.itemsize) if strides is None else tuple(strides)
        self.nbytes = self.size * self.itemsize

    @staticmethod
    def empty(device: Accelerator, shape: Sequence[int], dtype: Any) -> DeviceView:
        block = device.reserve(math.prod(shape) * np.dtype(dtype).itemsize)
        return DeviceView(device, block, block.address, shape, dtype)

    def at(self, address: int, shape: Sequence[int], dtype: Any, strides: Sequence[int] | None = None) -> DeviceView:
        """Another view of the same memory."""
        return DeviceView(self.device, self.owner, address, shape, dtype, strides)

    @property
    def is_dense(self) -> bool:
        dense = dense_strides(self.shape, self.itemsize)
        return all(extent == 1 or a == b for extent, a, b in zip(self.shape, self.strides, dense))

    @property
    def ctypes(self) -> Any:
        return SimpleNamespace(data=self.address)

    def outline(self) -> NDArray[Any]:
        """A NumPy array at these addresses, for reasoning about them. To touch an element, or to print it, crashes."""
        interface = {"shape": self.shape, "strides": self.strides, "typestr": self.dtype.str, "version": 3}
        return np.asarray(SimpleNamespace(view=self, __array_interface__=interface | {"data": (self.address, False)}))

    def __getitem__(self, key: Any) -> DeviceView:
        parts = [] if key is ... else key if isinstance(key, tuple) else [key]
        address, shape, strides = self.address, list(self.shape), list(self.strides)
        for axis, part in enumerate(parts):
            if not isinstance(part, slice):
                raise TypeError(f"memory on {self.device!r} can only be sliced")
            chosen = range(shape[axis])[part]
            address += strides[axis] * chosen.start * bool(chosen)
            shape[axis], strides[axis] = len(chosen), strides[axis] * chosen.step
        return self.at(address, shape, self.dtype, strides)

    def __setitem__(self, key: Any, source: Any) -> None:
        _copy(self[key], source)

    def copy(self) -> DeviceView:
        _copy(twin := _empty_like(self), self)
        return twin

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        _copy(host := np.empty(self.shape, self.dtype), self)
        return np.asarray(host, dtype)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        return _FUNCTIONS[function](*args, **options) if function in _FUNCTIONS else NotImplemented

    def __repr__(self) -> str:
        return f"DeviceView({self.device!r}, {self.address:#x}, {self.shape}, {self.dtype}, {self.strides})"


def device_of(*sides: Any) -> Accelerator | None:
    """The device of the first of some views that is not on the host."""
    return next((side.device for side in sides if isinstance(side, DeviceView)), None)


def _copy(target: Any, source: Any, casting: str = "") -> None:
    if not isinstance(source, DeviceView):
        source = np.broadcast_to(np.asarray(source, target.dtype), target.shape)
    elif (source.shape, source.itemsize) != (target.shape, target.itemsize):
        raise ValueError(f"cannot copy {source!r} to elements of {target.dtype} in the shape {target.shape}")
    if target.size and (device := device_of(target, source)):
        device.copy(target, source)


def _empty_like(view: DeviceView, order: str = "C") -> DeviceView:
    return DeviceView.empty(view.device, view.shape, view.dtype)


def _zeros_like(view: DeviceView) -> DeviceView:
    _copy(zeros := _empty_like(view), np.zeros((), view.dtype))
    return zeros


def _broadcast(view: DeviceView, shape: Sequence[int]) -> DeviceView:
    return view.at(view.address, shape, view.dtype, np.broadcast_to(view.outline(), shape).strides)


def _on_outlines(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *sides, **options: function(*(s.outline() if device_of(s) else s for s in sides), **options)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.copyto: _copy,
    np.empty_like: _empty_like,
    np.zeros_like: _zeros_like,
    np.broadcast_to: _broadcast,
    np.array_equal: lambda a, b: np.array_equal(np.asarray(a), np.asarray(b)),
    np.shares_memory: _on_outlines(np.shares_memory),
    np.may_share_memory: _on_outlines(np.may_share_memory),
}
