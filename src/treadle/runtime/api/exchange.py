"""The protocols by which array libraries share memory. On a GPU they also say which stream must wait for which."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.api.capsules import CPU_DEVICE, CUDA, device_in, from_capsule, relabel, to_capsule
from treadle.runtime.commands.handlers import check_host_read
from treadle.runtime.devices import CPU
from treadle.runtime.devices.device import LEGACY_STREAM, Device, find_gpus, get_device
from treadle.runtime.memory.borrowing import adopt
from treadle.runtime.memory.buffers import Self
from treadle.runtime.memory.layout import as_extents, dense_strides, layout_of
from treadle.runtime.memory.regions import outline
from treadle.types.composites import scalar_of
from treadle.types.generics import type_name
from treadle.types.scalars import ScalarType, bfloat16, dtype_from_numpy, is_scalar


def plain_view(array: Any, protocol: str) -> NDArray[Any]:
    """NumPy prefers `__array_struct__`, which keeps this view alive, and so tapes know that Python holds one."""
    # The interface would lose bfloat16 and a struct's padding, and outlive a copy from a GPU. `__array__` does not.
    if array.device is not CPU or (host := array.numpy()).dtype.kind == "V":
        raise AttributeError(protocol)
    if protocol == "__array_struct__" and not host.size:  # It would lose the strides.
        raise AttributeError(protocol)
    return host  # type: ignore[no-any-return]


def array_interface(array: Any) -> dict[str, Any]:
    host = plain_view(array, "__array_interface__")
    inner = dense_strides(host.shape[array.ndim :], host.itemsize)
    return {**host.__array_interface__, "strides": (*array.strides, *inner)}


def cuda_array_interface(array: Any) -> dict[str, Any]:
    if array.device is CPU:
        raise AttributeError("__cuda_array_interface__")
    check_host_read()
    array._memory.share()
    shape, strides, storage = array._layout.scalar_axes
    scalar = scalar_of(array.dtype)
    return {
        "shape": shape,
        "typestr": storage.str if is_scalar(scalar) and scalar is not bfloat16 else f"|V{storage.itemsize}",
        "data": (array.ptr or 0, not array._layout.is_writable),
        "strides": strides if array.size else None,
        "stream": array.device.stream.cuda_stream,
        "version": 3,
    }


def has_cuda_array_interface(source: Any) -> bool:
    try:
        return hasattr(source, "__cuda_array_interface__")
    except RuntimeError as error:
        if not getattr(source, "requires_grad", False):
            raise
        raise RuntimeError(
            "an array made from a tensor that requires a gradient would not pass that on: use `wp.from_torch(tensor)`, "
            "or give `tensor.detach()`"
        ) from error


def borrow(cls: type[Self], source: Any, dtype: Any = Any) -> Self:
    """An array on the memory of an object that has `__cuda_array_interface__`, for the current stream to use."""
    interface = source.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("an array with a mask cannot be shared")
    (address, is_read_only), shape = interface["data"], tuple(interface["shape"])
    scalar = dtype_from_numpy(np.dtype(interface["typestr"]))
    dtype = scalar if dtype is Any else dtype
    strides, inner = interface.get("strides") or dense_strides(shape, scalar._size_), getattr(dtype, "_shape_", ())
    depth = len(shape) - len(inner)
    is_dense = all(n == 1 or a == b for n, a, b in zip(inner, strides[depth:], dense_strides(inner, scalar._size_)))
    if scalar_of(dtype) is not scalar or depth < 0 or shape[depth:] != inner or not is_dense:
        raise TypeError(
            f"expected elements of {type_name(dtype)}, but got {type_name(scalar)} in the shape {shape}, "
            f"with the strides {tuple(strides)}"
        )
    device: Any = get_device("cuda")
    if 0 in shape:
        return cls._new(layout_of(dtype, shape[:depth]), device)
    if len(find_gpus()) > 1:
        device = get_device(f"cuda:{device.ordinal_at(address)}")
    if "stream" not in interface and hasattr(source, "__dlpack__"):
        source.__dlpack__(stream=device.stream.cuda_stream)  # PyTorch names no stream, but this waits for its own.
    stream = interface.get("stream")
    owner = device.borrow(source, LEGACY_STREAM if stream == 0 else stream)
    layout = layout_of(dtype, as_extents(shape[:depth] or 1, "shape"), strides[:depth] or None, not is_read_only)
    return cls._on(layout, adopt(address + layout.low, address + layout.high, owner, device), address)


def dlpack_device(device: Device) -> tuple[int, int]:
    return CPU_DEVICE if device is CPU else (CUDA, device.ordinal)


def dlpack(array: Any, stream: Any = None, **options: Any) -> Any:
    """`stream` is the consumer's: None for CUDA's default stream, or -1 if the consumer sees to the order itself."""
    device = array.device
    scalar = scalar_of(array.dtype)
    if device is CPU:
        return to_capsule(array.numpy(), scalar, stream, **options)
    if stream is not None and (type(stream) is not int or stream < -1):
        raise TypeError(f"the stream for DLPack must be None, -1 or the handle of a CUDA stream, but is {stream!r}")
    if not is_scalar(scalar):
        raise BufferError("an array of structs cannot be shared by DLPack: use `.numpy()`")
    wanted, must_copy = options.pop("dl_device", None), options.pop("copy", None)
    if wanted is not None and tuple(wanted) != dlpack_device(device):
        if tuple(wanted) != CPU_DEVICE or must_copy is False:
            raise BufferError(f"an array on {device!r} cannot be shared with DLPack's device {tuple(wanted)}")
        return to_capsule(array.numpy(), scalar, **options)
    check_host_read()
    shared = array
    if must_copy:
        shared = array._new(layout_of(array.dtype, array.shape), device)
        device.copy(shared, array)
    shared._memory.share()
    shape, strides, storage = shared._layout.scalar_axes
    addresses = outline(shared._address, shape, strides, storage, shared) if shared.size else np.empty(shape, storage)
    if not shared._layout.is_writable:
        addresses.flags.writeable = False
    if stream != -1:
        device.order(stream or LEGACY_STREAM, device.stream.cuda_stream)
    relabel(capsule := to_capsule(addresses, scalar, **options), dlpack_device(device))
    return capsule


def from_gpu_capsule(capsule: Any) -> tuple[Any, ScalarType, bool, Device]:
    """Consume a capsule. Return its `address`, `shape` and `strides`, which keep it alive, then as `from_capsule`."""
    label = device_in(capsule)
    device, tensor = get_device(f"cuda:{label[1]}"), relabel(capsule, CPU_DEVICE)
    addresses: NDArray[Any]
    try:
        addresses, scalar, is_writable = from_capsule(capsule)
    finally:
        tensor.device[:] = label
    memory = SimpleNamespace(address=addresses.ctypes.data, shape=addresses.shape, strides=addresses.strides)
    memory.keep_alive = lambda: addresses  # Hidden in a closure, since to print it would crash.
    return memory, scalar, is_writable, device
