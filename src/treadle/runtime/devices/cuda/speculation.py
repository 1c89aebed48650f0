"""Speculative launches. One whose threads may race, or whose loops may outgrow their tables, can be rolled back."""

from __future__ import annotations

import math
from collections.abc import Iterator

from treadle.backends.cuda.interface import CONFLICT_GROUP_SIZE, Outcome, Report
from treadle.ir import ops
from treadle.ir.core import Value
from treadle.passes.accesses import INDIRECT, Access
from treadle.runtime.devices.cuda.base import CudaBase
from treadle.runtime.devices.cuda.code import GpuCode
from treadle.runtime.devices.cuda.status import FLAGS_SIZE, REPORTS_SIZE, read_reports
from treadle.runtime.kernels.effects import Invocation, MemoryEffects, Specialisation
from treadle.runtime.memory import handles
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Allocation, boxed, span

_CONFLICT_TABLE_START = 256


class Speculation:
    """It holds a copy of all that the launch may write, and the memory in which the launch says how it went."""

    def __init__(self, device: CudaBase, effects: MemoryEffects, code: GpuCode, call: Invocation) -> None:
        self.device = device
        self.effects = effects
        self.call = call
        self._held: list[Buffer] = []
        """The collector could otherwise free an unused mesh between its save and its restore."""
        self.footprints = effects.footprints(Specialisation.INTEGERS, call)
        writes = [access for access in effects.accesses if access.inst.op is not ops.LOAD]
        self.can_roll_back = not any(_is_at_raw_address(access) for access in writes)
        written = [Allocation(device, low, high - low, None) for low, high in set(self._ranges(writes))]
        self.saved = [(part.whole, device.allocate(part.size, False).whole) for part in written]
        for region, content in self.saved:
            device.copy(content, region)
        self.conflict_groups = self._conflict_groups(code)
        self.memory = device.allocate(_CONFLICT_TABLE_START + self.conflict_groups * CONFLICT_GROUP_SIZE)
        self.flags = self.memory.address
        self.reports = self.flags + FLAGS_SIZE
        self.conflict_table = self.flags + _CONFLICT_TABLE_START

    def outcomes(self) -> dict[Outcome, Report]:
        """Wait for the launch."""
        return read_reports(self.device.read(self.memory.region(self.reports, self.reports + REPORTS_SIZE)).tobytes())

    def roll_back(self, keeps_conflict_table: bool) -> None:
        for region, content in self.saved:
            self.device.copy(region, content)
        cleared = self.memory.region(self.flags, self.conflict_table) if keeps_conflict_table else self.memory.whole
        self.device.fill([cleared], b"")

    def _ranges(self, accesses: list[Access]) -> Iterator[tuple[int, int]]:
        for root in {access.root for access in accesses}:
            own = [access for access in accesses if access.root is root and self.footprints.happens(access)]
            for view, distance in self._views(root):
                box = None if root is INDIRECT else self.footprints.box(own, view.shape)
                if view.size and own and all(low <= high for low, high in box or ()):
                    low, high = span(view if box is None else boxed(view, box))
                    yield low + distance, high + distance

    def _views(self, root: Value) -> list[tuple[Buffer, int]]:
        """Buffers, and how far from each the memory lies that a root reaches."""
        effects = self.effects
        views = effects.views(root, self.call.buffers)
        if root is INDIRECT:
            headers = [header for header in list(handles.headers.values()) if header.device is self.device]
            behind_ids = [buffer for header in headers for buffer in handles.buffers_behind(header)]
            views += [*behind_ids, *(buffer.grad for buffer in behind_ids if buffer.grad is not None)]
            self._held += views
        elif root is effects.parameters[root][1].retained:
            grad = self.call.buffers[effects.parameters[root][0]].grad
            [retained] = effects.signature.reader([root])(self.call.packed)
            return [(grad, retained - grad._address)]
        return [(view, 0) for view in views]

    def _conflict_groups(self, code: GpuCode) -> int:
        """A power of two, with room for twice what the launch can touch. With too few it would only run in order."""
        grain = code.needs.grain
        accesses = [access for access in self.effects.accesses if access.root in code.variant.watched]
        groups = sum((high - low) // (32 * grain) + 2 for low, high in self._ranges(accesses))
        if not code.needs.has_blocks and not any(access.in_loop for access in accesses):
            pieces = sum(value.type._size_ // grain for access in accesses for value in access.scalars)
            groups = min(groups, pieces * math.prod(self.call.extents))
        groups = min(2 * groups + 16, self.device.total_memory // (8 * CONFLICT_GROUP_SIZE))
        return 1 << (groups - 1).bit_length() if accesses else 0


def _is_at_raw_address(access: Access) -> bool:
    origin = access.inst.operands[0].inst
    return access.root is INDIRECT and origin is not None and origin.op in (ops.CAST, ops.BITCAST)
