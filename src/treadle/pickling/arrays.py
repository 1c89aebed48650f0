"""Arrays. Each names its allocation, which is stored once and whole, so arrays that shared memory still do."""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from treadle import pickles
from treadle.pickles import Picklable, Reduced, call
from treadle.pickling.common import keep_alive, subclass_of
from treadle.pickling.values import encoded, load_dtype
from treadle.runtime.api.array import array
from treadle.runtime.api.handles import owners
from treadle.runtime.api.indexed import indexedarray
from treadle.runtime.commands.command import Assign, Custom
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import check_host_read, stack, submit
from treadle.runtime.devices import CPU
from treadle.runtime.devices.device import Device, DeviceError, get_device
from treadle.runtime.memory.borrowing import indexed
from treadle.runtime.memory.buffers import is_real
from treadle.runtime.memory.layout import as_extents, layout_of
from treadle.runtime.memory.regions import Allocation, contents, host_region

_ALIGNMENT = 16
"""Borrowed memory may start anywhere. Zeros in front keep its arrays as aligned as they were."""

Link = tuple[list[int], str, Any]
"""The positions of some 64-bit words, and the object whose "data", "grad" or "id" they hold."""


def save_device(device: Device) -> Reduced:
    return call(pickles.device, device.alias)


def load_device(alias: str) -> Device:
    try:
        return get_device(alias)
    except DeviceError:
        warnings.warn(f"there is no device {alias!r}, so what was pickled there is loaded on the CPU", stacklevel=3)
        return CPU


class _Memory(Picklable):
    """Stands for an allocation. There is one for each, for as long as a pickler remembers it."""

    def __init__(self, allocation: Allocation) -> None:
        self.allocation = allocation

    def __reduce__(self) -> Reduced:
        check_host_read()
        memory = self.allocation
        content = bytes(memory.address % _ALIGNMENT) + (contents(memory.whole).tobytes() if memory.size else b"")
        stored = [buffer for buffer in memory.references.values() if isinstance(buffer, array) and buffer.size]
        links = list(_links(_words(content), stored))
        if links:  # Without the addresses, equal arrays give equal pickles.
            cleared = bytearray(content)
            _words(cleared)[[position for positions, _, _ in links for position in positions]] = 0
            content = bytes(cleared)
        return call(pickles.memory, memory.device, content, [(each, each._origin) for each in stored], links)


_memories: WeakValueDictionary[int, _Memory] = WeakValueDictionary()


def _words(content: bytes | bytearray) -> NDArray[np.uint64]:
    return np.frombuffer(content, np.uint64, len(content) // 8)


def _links(words: NDArray[np.uint64], stored: Sequence[array[Any]]) -> Iterator[Link]:
    """Kernels move descriptors and ids about, and make views, so those are found by the addresses in them."""
    targets: dict[int, tuple[str, Any]] = {number: ("id", owner) for number, owner in owners.items()}
    targets |= {each.grad._address: ("grad", each) for each in stored if each.grad is not None}
    targets |= {each._address: ("data", each) for each in stored}
    if not targets:
        return
    positions: dict[int, list[int]] = {}
    wanted = np.array(sorted(targets), np.uint64)
    candidates = np.flatnonzero((wanted[0] <= words) & (words <= wanted[-1]))
    for position in candidates[np.isin(words[candidates], wanted)].tolist():
        positions.setdefault(int(words[position]), []).append(position)
    for word, found in positions.items():
        yield found, *targets[word]


def load_memory(device: Device, content: bytes, stored: list[tuple[Any, Any]], links: list[Link]) -> Allocation:
    linked = bytearray(content) if links else content
    for positions, role, target in links:
        _words(linked)[positions] = target.id if role == "id" else (target.grad if role == "grad" else target)._address
    source = host_region(np.frombuffer(linked, np.uint8))
    memory = indexed(device.allocate(len(content), is_zeroed=False))
    for buffer, origin in stored:
        buffer._origin = origin
        memory.references[buffer._packed] = source._memory.references[buffer._packed] = buffer
    keep_alive(memory, [target for _, role, target in links if role == "id"])
    if content:
        device.copy(memory.whole, source)
        if stack.top.is_deferred:  # It is made only once, but must start each replay as new.
            submit(Assign(memory.whole, source))
    return memory


def save_array(values: array[Any]) -> Reduced:
    if not hasattr(values, "_layout"):
        return call(pickles.array_annotation, encoded(values.dtype), values.ndim, values._noted_shape)
    memory = values._memory
    offset = values._address - memory.address + memory.address % _ALIGNMENT if values.size else 0
    stand_in = _memories.setdefault(id(memory), _Memory(memory))
    place = stand_in, offset, encoded(values.dtype), values.shape, values.strides
    gradient = values._base, values.grad if values._base is None else None, values.retain_grad
    attributes = {name: value for name, value in vars(values).items() if name[0] != "_" and name != "pinned"}
    return *call(pickles.array, subclass_of(values, array), *place, *gradient), attributes or None


def load_array(
    cls: type[array[Any]] | None,
    memory: Allocation,
    offset: int,
    dtype: Any,
    shape: Sequence[int],
    strides: Sequence[int],
    base: array[Any] | None,
    grad: array[Any] | None,
    retain_grad: bool,
) -> array[Any]:
    layout = layout_of(load_dtype(dtype), as_extents(shape, "shape"), strides)
    if offset + layout.low < 0 or offset + layout.high > memory.size:
        raise pickle.UnpicklingError(f"this pickle is damaged: an array of shape {shape} lies outside its memory")
    made = (cls or array)._on(layout, memory, memory.address + offset)
    made.grad = grad
    made._base = base
    made._follow_base()
    made._retain_grad = retain_grad
    return made


def load_array_annotation(dtype: Any, ndim: int, shape: Any) -> array[Any]:
    made: array[Any] = array(dtype=load_dtype(dtype), ndim=ndim)
    if shape is not None:
        made.shape = shape
    return made


def copy_array(values: array[Any], memo: dict[int, Any]) -> array[Any]:
    """It starts anew, with the gradient that the array has so far. No derivative can pass through that."""
    has_elements = hasattr(values, "_layout") and values.size > 0
    if has_elements and stack.top.is_deferred:
        raise RuntimeError("a graph cannot capture `deepcopy` of an array: use `clone`")
    twin: array[Any] = Picklable.__deepcopy__(values, memo)
    if has_elements and stack.top is not EXECUTOR and is_real(values):
        submit(Custom("`deepcopy` (use `clone`)", None, [values], [twin]))
    return twin


def save_indexedarray(values: indexedarray[Any]) -> Reduced:
    return call(pickles.indexedarray, values.data, values.indices, encoded(values.dtype), values.ndim)


def load_indexedarray(data: Any, indices: list[Any], dtype: Any, ndim: int) -> indexedarray[Any]:
    return indexedarray(data, indices, load_dtype(dtype), ndim)
