"""Writes to arrays from Python: copies and fills. On a tape they are steps like launches."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from treadle.errors import GradientWarning
from treadle.library.intrinsics import thread_indices
from treadle.runtime.arrays.array import array
from treadle.runtime.arrays.creation import empty_like
from treadle.runtime.arrays.host_data import arrays_within
from treadle.runtime.arrays.indexed import indexedarray
from treadle.runtime.devices import CPU, Device, DeviceLike
from treadle.runtime.kernels.cache import thread_pool
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.launches.launching import launch
from treadle.runtime.memory.shadows import holds_floats
from treadle.runtime.memory.spans import raw_elements
from treadle.runtime.memory.views import device_of
from treadle.runtime.recording import current, now_or_at_replay, paused, refuse_in_forward_mode, transfer
from treadle.runtime.streams import ScopedStream
from treadle.runtime.tapes.journal import Clear, preserve
from treadle.runtime.tapes.recorded import RecordedLaunch
from treadle.types.composites import is_composite, scalar_of
from treadle.types.generics import type_name
from treadle.types.scalars import is_scalar
from treadle.types.structs import array_fields
from treadle.types.values import coerce, describe, to_bytes

_CLEARED_BY_ONE_THREAD = 1 << 20
_CLEARED_ONE_BY_ONE = 8


def copy_elements(source: Any, target: Any) -> None:
    index = thread_indices(source)
    target[index] = source[index]


def fill_elements(value: Any, target: Any) -> None:
    target[thread_indices(target)] = value


COPY, _FILL = (
    Kernel(copy_elements, module=__name__, enable_backward=True),
    Kernel(fill_elements, module=__name__, enable_backward=True),
)


def copy(dest: Any, src: Any, dest_offset: int = 0, src_offset: int = 0, count: int = 0, stream: Any = None) -> None:
    """Copy `count` elements, or all of `src` from its offset. On a tape, the gradient of `dest` goes back to `src`."""
    if not isinstance(dest, array | indexedarray) or not isinstance(src, array | indexedarray):
        raise TypeError(f"`copy` takes two arrays, not {describe(dest)} and {describe(src)}")
    if stream is not None:
        with ScopedStream(stream, sync_enter=False):
            return copy(dest, src, dest_offset, src_offset, count)
    if dest.dtype is not src.dtype:
        dest, src, dest_offset, src_offset, count = _as_one_type(dest, src, dest_offset, src_offset, count)
    if dest_offset or src_offset or count not in (0, src.size) or dest.shape != src.shape:
        count = count or src.size - src_offset
        dest, src = _part(dest, dest_offset, count, "destination"), _part(src, src_offset, count, "source")
    target, source = (side if isinstance(side, array) else side.data for side in (dest, src))
    if current.tape is None and current.observer is None and target is dest and source is src:
        before_write(dest)
        transfer(raw_elements(dest), raw_elements(src))
        dest._refer_to(src._memory.references.values())
        return None
    if target.device is not source.device and dest.size:
        return copy(dest, _carried(src, target.device))
    if target._memory is source._memory and np.may_share_memory(raw_elements(target), raw_elements(source)):
        src = clone(src)
    tape = current.tape
    sets_input = tape is not None and dest.size > 0 and source.grad is None and not tape.journal.has_met(target)
    launch(COPY, dest.shape, [src], [dest])
    if sets_input:
        next(step for step in reversed(tape.journal.steps) if isinstance(step, RecordedLaunch)).sets_input = True
    return None


class Crossing:
    """A step that has carried the values of `source` to another device, by way of the contiguous copy `near`."""

    def __init__(self, source: Any, near: array[Any], far: array[Any]) -> None:
        self.source, self.near, self.far = source, near, far

    def backward(self) -> None:
        if self.near.requires_grad:
            copy(self.near.grad, self.far.grad)
            self.far.grad.zero_()
        elif self.source.requires_grad:
            raise RuntimeError(
                f"{self.source!r} was given its gradient after the tape had copied it to {self.far.device!r}: "
                "set `requires_grad` first"
            )


def _carried(src: Any, device: Device) -> array[Any]:
    refuse_in_forward_mode("a copy between devices")
    near = clone(src, requires_grad=current.tape is not None and src.requires_grad, pinned=False)
    far = empty_like(near, device)
    with paused():
        copy(far, near)
    if current.tape is not None:
        current.tape.journal.add(Crossing(src, near, far))
    return far


def clone(
    src: Any, device: DeviceLike = None, requires_grad: bool | None = None, pinned: bool | None = None, **options: Any
) -> array[Any]:
    """Return a contiguous copy, by default with a gradient if `src` has one."""
    result = empty_like(src, device, requires_grad, pinned, **options)
    copy(result, src)
    return result


def assign(dest: Any, src: Any) -> None:
    if isinstance(src, array | indexedarray):
        copy(dest, src)
        return
    values: array[Any] = array(src, dest.dtype, copy=False, device=CPU if current.observer is None else dest.device)
    with _as_host_write(dest if values.size == dest.size else _part(dest, 0, values.size, "destination")) as target:
        copy(target, values if values.shape == target.shape else values.contiguous().reshape(target.shape))


def fill(dest: Any, value: Any) -> None:
    dtype = dest.dtype
    is_zero = type(value) is int and value == 0
    if is_zero and current.tape is None and dest.is_contiguous:
        clear([dest])
        return
    try:
        element = coerce(dtype(value) if is_scalar(dtype) or is_composite(dtype) else value, dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot fill an array of {type_name(dtype)} with {describe(value)}: {error}") from None
    with _as_host_write(dest):
        if isinstance(dest, indexedarray) and any(array_fields(dtype)) and current.tangents is None:
            _fill_selection_with_bytes(dest, element)
        elif isinstance(dest, indexedarray):
            launch(_FILL, dest.shape, [dtype(element) if is_scalar(dtype) else element], [dest])
        elif is_zero:
            clear([dest])
        else:
            before_write(dest, content := to_bytes(element, dtype))
            _set_elements(dest, content)
            dest._refer_to(arrays_within(element, dtype))


def _set_elements(dest: array[Any], element: bytes) -> None:
    raw = raw_elements(dest)
    device.fill(raw, element) if (device := device_of(raw)) else transfer(raw, np.frombuffer(element, raw.dtype))


def _fill_selection_with_bytes(dest: indexedarray[Any], element: Any) -> None:
    """A kernel would give the struct's absent arrays strides, and the elements would no longer compare equal."""
    before_write(dest.data)
    raw = raw_elements(dest.data)
    value = np.frombuffer(bytes(element), raw.dtype)[0]

    def write() -> None:
        host = np.asarray(raw)
        host[np.ix_(*dest._host_indices())] = value
        if host is not raw:
            raw[...] = host

    now_or_at_replay(write)
    dest.data._refer_to(arrays_within(element, dest.dtype))


def clear(arrays: Iterable[array[Any]]) -> None:
    """Set arrays to zero, with no step on any tape."""
    ranges, graph = [], current.graph
    is_observed = graph is not None or current.observer is not None
    for each in arrays:
        layout = each._layout
        if each._memory.watchers or not layout.is_writable or is_observed:
            before_write(each)
        if layout.is_contiguous and layout.ordinal < 0:
            ranges.append((each._address, layout.high))
        else:
            _set_elements(each, bytes(each.dtype._size_))
    if graph is not None and ranges:
        graph.add_clear(ranges)
    elif len(ranges) > _CLEARED_ONE_BY_ONE or sum([size for _, size in ranges]) > _CLEARED_BY_ONE_THREAD:
        thread_pool().clear(ranges)
    else:
        for address, size in ranges:
            ctypes.memset(address, 0, size)


def follow_construction(made: array[Any], data: Any) -> None:
    """Let derivatives pass from an array to one that was made of it, as through `clone`."""
    source = data if isinstance(data, array) else data.data
    if made._memory is source._memory or not (holds_floats(made.dtype) and holds_floats(data.dtype)):
        return
    if made.dtype is data.dtype and made.shape == data.shape:
        copy(made, data)
    elif source.requires_grad or current.tangents is not None:
        fact = "no derivative passes through `array(a)` where that changes the dtype or the shape of `a`"
        warnings.warn(f"{fact}: use `reshape`, `view` or `utils.array_cast`", GradientWarning, stacklevel=3)


def restore_at_each_replay(made: array[Any], data: Any) -> None:
    """Capture the making of an array from `data`. Only if that is an array too can it hold something else later."""
    raw = raw_elements(made)
    if isinstance(data, array) and data.dtype is made.dtype and data.shape == made.shape:
        source = raw_elements(data)
    elif isinstance(data, array | indexedarray):
        raise RuntimeError("a graph cannot capture this conversion of an array: use `clone` or `utils.array_cast`")
    else:
        source = raw.copy()
    before_write(made)
    transfer(raw, source)


@contextmanager
def _as_host_write(dest: Any) -> Iterator[Any]:
    """A write of constants is a store, and takes the gradient, unless the tape has yet to meet this memory."""
    tape, memory = current.tape, dest if isinstance(dest, array) else dest.data
    with paused():
        yield dest
    if tape is not None and tape.journal.has_met(memory):
        tape.journal.add(Clear(dest if isinstance(dest, array) else _frozen(dest)))


def _frozen(selection: indexedarray[Any]) -> indexedarray[Any]:
    return indexedarray(
        selection.data, [index if index is None else array(index, device=index.device) for index in selection.indices]
    )


def before_write(dest: array[Any], element: bytes = b"") -> None:
    """Tell tapes, graphs and observers that something other than a launch is about to write to an array."""
    if not dest._layout.is_writable:
        raise ValueError("cannot write to an array whose memory is read-only")
    if current.observer is not None:
        current.observer.will_write(dest, element)
    if dest._memory.watchers:
        preserve(dest)
    if current.graph is not None:
        current.graph.will_write(dest)


def _part(whole: Any, offset: int, count: int, role: str) -> array[Any]:
    if not isinstance(whole, array) or not (whole.is_contiguous or whole.ndim == 1):
        raise RuntimeError(
            f"the {role} of a copy is not contiguous, so both arrays must have one shape and be copied whole"
        )
    if min(offset, count) < 0 or offset + count > whole.size:
        raise RuntimeError(f"cannot copy {count} elements at offset {offset} of the {role}, which has {whole.size}")
    return (whole if whole.ndim == 1 else whole.flatten())[offset : offset + count]  # type: ignore[no-any-return]


def _as_one_type(dest: Any, src: Any, dest_offset: int, src_offset: int, count: int) -> tuple[Any, Any, int, int, int]:
    """Arrays of different composites of one scalar type, such as `vec3` and `float`, are copied as that."""
    if scalar_of(dest.dtype) is not scalar_of(src.dtype) or not (dest.is_contiguous and src.is_contiguous):
        raise RuntimeError(f"cannot copy an array of {type_name(src.dtype)} into one of {type_name(dest.dtype)}")
    m, n = len(dest.dtype._leaves_), len(src.dtype._leaves_)
    dest, src = (side.flatten().view(scalar_of(side.dtype)).flatten() for side in (dest, src))
    return dest, src, dest_offset * m, src_offset * n, count * n
