"""Arrays whose descriptors are stored in memory. The allocation that holds a descriptor keeps its array alive."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.memory.borrowing import allocation_at
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.layout import layout_of
from treadle.runtime.memory.regions import Allocation, Region, contents, covers
from treadle.types.arrays import ArrayType
from treadle.types.datatypes import StoredType
from treadle.types.structs import array_fields

References = Mapping[bytes, Any]
_SMALLEST_DESCRIPTOR = 36


def references_to(buffers: Iterable[Buffer]) -> References:
    """Each buffer as it is now, by its descriptor."""
    found = {}
    for buffer in buffers:
        stored = buffer._with_grad(buffer.grad)
        stored._origin = buffer if buffer._origin is None else buffer._origin
        found[stored._packed] = stored
    return found


def add_references(memory: Allocation, references: References) -> None:
    """The latest come last."""
    for key, referent in list(references.items()):
        memory.references.pop(key, None)
        memory.references[key] = referent


def note_written(target: Region, references: References, is_replaced: bool) -> None:
    """A write has put some references in a region. If it `is_replaced`, the region holds no others."""
    memory = target._memory
    if is_replaced and covers(target, memory.whole):
        memory.references = dict(references)
        return
    add_references(memory, references)
    if len(memory.references) > 2 * (memory.size // _SMALLEST_DESCRIPTOR) + 2:
        held = contents(memory.whole).tobytes()
        addresses = set(np.frombuffer(held, np.uint64, len(held) // 8).tolist())
        memory.references = {key: kept for key, kept in memory.references.items() if kept._address in addresses}


def reachable_buffers(holders: Iterable[Region]) -> list[Buffer]:
    """The buffers whose descriptors are stored in these, and so on."""
    found: dict[bytes, Buffer] = {}
    pending = list(holders)
    while pending:
        for key, other in pending.pop()._memory.references.items():
            if key not in found:
                found[key] = other
                pending.append(other)
    return list(found.values())


def buffers_described_by(elements: NDArray[Any], dtype: StoredType, cls: type[Buffer]) -> Iterator[Buffer]:
    """The buffers in some structs of which only the bytes are known, as when they have been through NumPy."""
    packed = elements.tobytes()
    for path, inner, leaf in array_fields(dtype):
        starts = range(dtype._leaves_[leaf][0], len(packed), dtype._size_)
        for descriptor in {packed[start : start + inner.descriptor.size] for start in starts}:
            if (buffer := described_buffer(descriptor, inner, cls, ".".join(path))) is not None:
                yield buffer


def described_buffer(descriptor: bytes, dtype: ArrayType, cls: type[Buffer], name: str) -> Buffer | None:
    data, grad, offset, *extents = dtype.descriptor.unpack(descriptor)
    shape: Sequence[int] = extents[: dtype.ndim]
    if not data or 0 in shape:
        return None
    layout = layout_of(dtype.dtype, shape, extents[dtype.ndim :])

    def at(address: int) -> Buffer:
        memory = allocation_at(address + layout.low, address + layout.high)
        if memory is None:
            raise ValueError(f"the field `{name}` holds an array that has been freed: keep a reference to that array")
        return cls._on(layout, memory, address)

    return at(data + offset)._with_grad(at(grad + offset) if grad else None)
