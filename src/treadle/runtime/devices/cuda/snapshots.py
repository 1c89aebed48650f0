"""Copies of all that a launch may write, by which it can be rolled back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from treadle.ir import ops
from treadle.ir.core import Value
from treadle.passes.accesses import INDIRECT, Access
from treadle.runtime.devices.cuda.base import CudaBase
from treadle.runtime.devices.cuda.moves import copying_apart, dense_like, dense_size
from treadle.runtime.kernels.effects import Invocation, MemoryEffects, Specialisation
from treadle.runtime.kernels.signatures import Buffers
from treadle.runtime.memory import handles
from treadle.runtime.memory.access_sets import View
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Allocation, Region, boxed, span
from treadle.types.layout import round_up


def can_roll_back(effects: MemoryEffects) -> bool:
    """Nothing bounds a write to a raw address."""
    origins = (a.inst.operands[0].inst for a in effects.accesses if a.root is INDIRECT and a.inst.op is not ops.LOAD)
    return not any(origin is not None and origin.op in (ops.CAST, ops.BITCAST) for origin in origins)


def stored_views(device: CudaBase, effects: MemoryEffects, buffers: Buffers, packed: bytes) -> dict[View, Buffer]:
    """What a launch can now reach through descriptors and ids, gradients included."""
    views = effects.views(INDIRECT, buffers)
    headers = map(handles.headers.get, effects.possible_ids([*buffers, *views], packed, may_read=False))
    behind_ids = [buffer for header in headers if header for buffer in handles.buffers_behind(header)]
    views += [*behind_ids, *(buffer.grad for buffer in behind_ids if buffer.grad is not None)]
    return {(view._address, view._layout): view for view in views if view._memory.device is device}


class Reach:
    """The memory that the accesses of one launch may touch."""

    def __init__(self, device: CudaBase, effects: MemoryEffects, call: Invocation) -> None:
        self.device = device
        self.effects = effects
        self.call = call
        self._footprints = effects.footprints(Specialisation.INTEGERS, call)

    def regions(self, accesses: Iterable[Access]) -> Iterator[Region]:
        happening = list(filter(self._footprints.happens, accesses))
        for root in dict.fromkeys(access.root for access in happening):
            own = [access for access in happening if access.root is root]
            for view in self._views(root):
                box = None if root is INDIRECT else self._footprints.box(own, view._layout.shape)
                if view._layout.size and all(low <= high for low, high in box or ()):
                    yield view if box is None else boxed(view, box)

    def _views(self, root: Value) -> Iterable[Region]:
        effects = self.effects
        call = self.call
        if root is INDIRECT:
            return stored_views(self.device, effects, call.buffers, call.packed).values()
        position, parameter = effects.parameters[root]
        if root is parameter.retained:
            grad = call.buffers[position].grad
            [address] = effects.signature.reader([root])(call.packed)
            return [Region(grad._memory, address, grad._layout)]
        return effects.views(root, call.buffers)


class Snapshot:
    """It needs `size` bytes of scratch, whose address its methods take. They only queue work.

    It keeps what it saves alive, which may be a mesh that the launch does not use.
    """

    def __init__(self, reach: Reach) -> None:
        self.device = device = reach.device
        written = reach.regions(access for access in reach.effects.accesses if access.inst.op is not ops.LOAD)
        self._parts = {(part._address, part._layout): part for part in map(_without_repeats, written)}.values()
        self.size = sum(round_up(dense_size(part), 16) for part in self._parts)
        device.keep_for_replays(self._parts)
        for part, saved in self._pairs(0):  # The scratch is aligned for any word, so this loads the kernels.
            copying_apart(device, part, saved, guard=1)

    def _pairs(self, scratch: int) -> Iterator[tuple[Region, Region]]:
        for part in self._parts:
            yield part, dense_like(part, Allocation(self.device, scratch, dense_size(part), None))
            scratch += round_up(dense_size(part), 16)

    def save(self, stream: int, scratch: int) -> None:
        for part, saved in self._pairs(scratch):
            copying_apart(self.device, saved, part).enqueue(stream, 0)

    def restore(self, stream: int, scratch: int, guard: int = 0) -> None:
        for part, saved in self._pairs(scratch):
            copying_apart(self.device, part, saved, guard).enqueue(stream, 0)


def _without_repeats(region: Region) -> Region:
    """Its bytes, unless it has gaps: another stream may be writing to those."""
    low, high = span(region)
    return region if dense_size(region) < high - low else region._memory.region(low, high)
