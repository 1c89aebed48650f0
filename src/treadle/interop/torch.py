"""PyTorch's tensors, dtypes and devices."""

from __future__ import annotations

import sys
import warnings
import weakref
from typing import Any, NamedTuple

import numpy as np

from treadle.interop.foreign import Foreign, check_shareable
from treadle.runtime.api.array import array
from treadle.runtime.api.streams import get_stream
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import stack
from treadle.runtime.devices.device import LEGACY_STREAM, Device, DeviceLike, Stream, get_device
from treadle.runtime.kernels.signatures import ArgumentError
from treadle.runtime.memory.regions import watch_changes
from treadle.types.arrays import ArrayType
from treadle.types.composites import scalar_of
from treadle.types.generics import as_type, type_name
from treadle.types.scalars import SCALARS, SIGNED, ScalarType, bfloat16, is_scalar
from treadle.types.values import describe

_BY_NAME = {f"torch.{scalar.__name__}": scalar for scalar in SCALARS}


class Descriptor(NamedTuple):
    """The addresses and the layout of an array, which a launch accepts in its place."""

    data: int
    grad: int
    ndim: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    source: array[Any]


def is_tensor(value: object) -> bool:
    """Whether this is a PyTorch tensor, without importing PyTorch to find out."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def from_torch(
    t: Any,
    dtype: type | None = None,
    requires_grad: bool | None = None,
    grad: Any = None,
    return_ctype: bool = False,
    retain_grad: bool = False,
) -> Any:
    """Return an array on a tensor's memory. With a vector or a matrix as `dtype`, the last axes are its components.

    If the array is to have a gradient, as it is by default when the tensor requires one, then that is `grad` or else
    the memory of `t.grad`, which is created if need be. A tape refuses to go backward once PyTorch has changed in place
    a tensor whose values it needs.
    """
    shared = _with_gradient(t, dtype, requires_grad, grad, retain_grad)
    _fix_size(t)
    _fix_size(_own_gradient(t) if grad is None and shared.requires_grad else grad)
    if not return_ctype:
        return shared
    address = shared.grad.ptr if shared.requires_grad else 0
    return Descriptor(shared.ptr, address, shared.ndim, shared.shape, shared.strides, shared)


def guard(shared: array[Any], tensor: Any) -> None:
    """Keep a tensor from being resized under an array on its memory, and count its writes."""
    _fix_size(tensor)
    _follow_versions(shared, tensor)


def _fix_size(tensor: Any) -> None:
    """To resize a tensor would free its memory. PyTorch refuses that once NumPy has seen the memory."""
    if is_tensor(tensor) and tensor.is_cpu and (storage := tensor.untyped_storage()).resizable():
        torch = sys.modules["torch"]
        torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


def _with_gradient(t: Any, dtype: type | None, requires_grad: bool | None, grad: Any, retain_grad: bool) -> array[Any]:
    shared = borrow(t, dtype)
    shared._capacity = t.untyped_storage().nbytes() - t.storage_offset() * t.element_size()
    if grad is None and (t.requires_grad if requires_grad is None else requires_grad):
        if shared._layout.overlaps_itself:
            raise ArgumentError("an expanded tensor cannot have a gradient for each element: make a contiguous copy")
        grad = _own_gradient(t)
    if grad is not None:
        shared.grad = grad if isinstance(grad, array) else borrow(grad, shared.dtype)
    elif retain_grad:
        raise ValueError("`retain_grad=True` needs `requires_grad=True`")
    shared.retain_grad = retain_grad
    return shared


def borrow(tensor: Any, dtype: Any = None, is_writable: bool = True) -> array[Any]:
    """An array on a tensor's memory, with no gradient."""
    check_tensor(tensor)
    if tensor.is_neg():
        raise ArgumentError("expected a tensor that holds its values, but this one negates them: use `.resolve_neg()`")
    owner = tensor.detach()
    size = tensor.element_size()
    strides = [size * stride for stride in tensor.stride()]
    scalar = dtype_from_torch(tensor.dtype)
    device = device_from_torch(tensor.device)
    if device.is_cuda and not (theirs := stream_from_torch(tensor.device)).foreign_graph():
        owner = device.borrow(owner, theirs.cuda_stream)
    storage = tensor.untyped_storage()
    whole = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    foreign = Foreign(tensor.data_ptr(), scalar, tensor.shape, strides, owner, device, whole)
    shared = foreign.as_array(dtype, is_writable)
    _follow_versions(shared, tensor)
    return shared


def check_tensor(tensor: Any) -> None:
    """Raise unless this is a dense tensor on a CPU or a CUDA device."""
    if not is_tensor(tensor):
        raise ArgumentError(f"expected a tensor, but got {describe(tensor)}")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ArgumentError(f'expected a tensor on the device "cpu" or "cuda", but got one on "{tensor.device}"')
    if tensor.layout is not sys.modules["torch"].strided:
        raise ArgumentError(f"expected a dense tensor, but got one with the layout {tensor.layout}")


class _Versions:
    """Counts PyTorch's writes to one allocation. Tensors that share memory need not share their count."""

    _MOST_DEAD = 8

    def __init__(self) -> None:
        self._followed: dict[int, tuple[weakref.ref[Any], Any, int]] = {}
        """For each tensor that is no view: a weak reference, an alias that outlives it, and its first version."""
        self._retired = 0

    def follow(self, tensor: Any) -> None:
        root = tensor if tensor._base is None else tensor._base
        if (known := self._followed.get(id(root))) is not None and known[0]() is root:
            return
        if known is not None:
            self._followed[id(known)] = known
        self._followed[id(root)] = weakref.ref(root), root.detach(), root._version
        dead = [key for key, (find, _, _) in self._followed.items() if find() is None]
        for key in dead[1 : -self._MOST_DEAD]:  # The first is the likeliest to share its count with living tensors.
            _, alias, first = self._followed.pop(key)
            self._retired += alias._version - first

    def __call__(self) -> int:
        return self._retired + sum([alias._version - first for _, alias, first in self._followed.values()])


def _follow_versions(shared: array[Any], tensor: Any) -> None:
    if not tensor.is_inference():
        memory = shared._memory
        if not isinstance(versions := memory.foreign_writes, _Versions):
            versions = memory.foreign_writes = _Versions()
            watch_changes.count += 1
        versions.follow(tensor)


def _own_gradient(tensor: Any) -> Any:
    """`tensor.grad`, with the strides of the tensor, because a kernel finds both at the same offsets."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # PyTorch warns of a missing gradient on any tensor but a leaf.
        grad = tensor.grad
    if grad is None or any(n > 1 and a != b for n, a, b in zip(tensor.shape, tensor.stride(), grad.stride())):
        fresh = tensor.detach().new_empty_strided(tensor.shape, tensor.stride())
        grad = tensor.grad = fresh.zero_() if grad is None else fresh.copy_(grad.detach())
    return grad


def to_torch(a: array[Any], requires_grad: bool | None = None) -> Any:
    """Return a tensor on the memory of an array. By default, if that has a gradient, the tensor's `.grad` shares it."""
    import torch

    check_shareable(a, "to_torch")
    if any(stride < 0 for stride in a.strides):
        raise ArgumentError(f"a tensor cannot have the negative strides {a.strides}: use `.contiguous()`")
    scalar = scalar_of(a.dtype)
    if a.device.is_cuda:
        tensor = torch.from_dlpack(a)
    elif scalar is bfloat16:
        tensor = torch.from_numpy(a.numpy().view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(a.numpy())
    _follow_versions(a, tensor)
    if a.requires_grad and scalar.kind == "f" if requires_grad is None else requires_grad:
        tensor.requires_grad = True
        if a.requires_grad:
            tensor.grad = to_torch(a.grad, requires_grad=False)
    return tensor


def dtype_from_torch(torch_dtype: Any) -> ScalarType:
    """Return the scalar type that corresponds to a PyTorch dtype."""
    if (scalar := _BY_NAME.get(str(torch_dtype))) is None:
        raise ArgumentError(f"no kernel type corresponds to {torch_dtype}")
    return scalar


def dtype_to_torch(warp_dtype: type) -> Any:
    """Return the PyTorch dtype for a scalar type. Wide unsigned types, which PyTorch barely supports, become signed."""
    import torch

    if not is_scalar(scalar := as_type(warp_dtype)):
        raise TypeError(f"no PyTorch dtype corresponds to {type_name(scalar)}, which is not a scalar type")
    return getattr(torch, (SIGNED[scalar.bits] if scalar.kind == "u" and scalar.bits > 8 else scalar).__name__)


def device_from_torch(torch_device: Any) -> Device:
    """Return the device that corresponds to one of PyTorch's."""
    if (name := str(torch_device)) == "cuda":
        name = f"cuda:{sys.modules['torch'].cuda.current_device()}" if "torch" in sys.modules else name
    return get_device("cpu" if name.partition(":")[0] == "cpu" else name)


def device_to_torch(warp_device: DeviceLike) -> str:
    """Return PyTorch's name for a device."""
    return get_device(warp_device).alias


def stream_from_torch(stream_or_device: Any = None) -> Stream:
    """Return a stream that stands for one of PyTorch's, or for its current one on a CUDA device."""
    import torch

    is_stream = isinstance(stream_or_device, torch.cuda.Stream)
    theirs = stream_or_device if is_stream else torch.cuda.current_stream(stream_or_device)
    return Stream(device_from_torch(theirs.device), cuda_stream=theirs.cuda_stream)


def stream_to_torch(stream_or_device: Stream | DeviceLike = None) -> Any:
    """Return PyTorch's counterpart of a stream, or of the current one on a CUDA device."""
    import torch

    stream = stream_or_device if isinstance(stream_or_device, Stream) else get_stream(stream_or_device)
    if not stream.device.is_cuda:
        raise ValueError(f"PyTorch has streams only for CUDA devices, not for {stream.device!r}")
    if stream.cuda_stream == LEGACY_STREAM:  # PyTorch takes an odd handle for the number of a stream of its own.
        return torch.cuda.default_stream(stream.device.alias)
    stream.share()
    theirs = torch.cuda.ExternalStream(stream.cuda_stream, device=stream.device.alias)
    theirs.owner = stream  # Otherwise a new stream could take the handle over.
    return theirs


def check_not_missed(tensor: Any) -> None:
    """Raise if PyTorch is capturing the work on a tensor, and a launch now would be no part of that."""
    if tensor.is_cuda:
        theirs = stream_from_torch(tensor.device)
        if theirs.foreign_graph() and not theirs.device.is_in_foreign_graph:
            raise ArgumentError(
                "PyTorch is capturing a CUDA graph, which would miss this launch: "
                "put it inside `wp.ScopedStream(wp.stream_from_torch())`"
            )


def as_argument(value: Any, wanted: ArrayType) -> Any:
    """A tensor that is given to a launch gets a `.grad` only if a tape may fill it."""
    if isinstance(value, Descriptor):
        return value.source
    if not is_tensor(value):
        return None
    check_not_missed(value)
    has_gradient = value.requires_grad and (stack.top.records or (value.is_leaf and value.grad is not None))
    if stack.top is EXECUTOR:  # Nothing will keep the array.
        return _with_gradient(value, wanted.dtype, has_gradient, None, False)
    return from_torch(value, wanted.dtype, has_gradient)
