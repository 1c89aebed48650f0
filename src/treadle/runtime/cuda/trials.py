"""Launches on trial. One whose threads may meet, or whose loops may outgrow their room, can be taken back."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.backends.cuda.interface import CONFLICT_GROUP_SIZE, Outcome, Report
from treadle.ir import ops
from treadle.ir.core import Value
from treadle.passes.accesses import INDIRECT, Access
from treadle.runtime.cuda.status import FLAGS_SIZE, REPORTS_SIZE, read_reports
from treadle.runtime.launches.arguments import Arrays
from treadle.runtime.launches.effects import Specialisation
from treadle.runtime.launches.handles import arrays_behind_ids
from treadle.runtime.memory.spans import span
from treadle.runtime.memory.views import DeviceView

if TYPE_CHECKING:
    from treadle.runtime.cuda.plans import GpuPlan

_CONFLICT_TABLE_START = 256


class Trial:
    """It holds a copy of all that the launch may write, and the memory in which the launch says how it went."""

    def __init__(self, plan: GpuPlan, arrays: Arrays, packed: bytes) -> None:
        self.plan, self.arrays, self.packed = plan, arrays, packed
        effects, device = plan.effects, plan.device
        self.footprints = effects.footprints(Specialisation.INTEGERS, plan.grid.extents, arrays, packed)
        writes = [access for access in effects.accesses if access.inst.op is not ops.LOAD]
        self.can_be_undone = not any(_is_at_raw_address(access) for access in writes)
        written = [DeviceView(device, None, low, [high - low]) for low, high in set(self._ranges(writes))]
        self.saved = [(view, view.copy()) for view in written]
        self.conflict_groups = self._conflict_groups()
        self.memory = DeviceView.empty(
            device, [_CONFLICT_TABLE_START + self.conflict_groups * CONFLICT_GROUP_SIZE], np.uint8
        )
        self.flags, self.reports = self.memory.address, self.memory.address + FLAGS_SIZE
        self.conflict_table = self.memory.address + _CONFLICT_TABLE_START
        self.memory[...] = 0

    def outcomes(self) -> dict[Outcome, Report]:
        """Wait for the launch."""
        return read_reports(np.asarray(self.memory[FLAGS_SIZE : FLAGS_SIZE + REPORTS_SIZE]).tobytes())

    def undo(self, keeps_conflict_table: bool) -> None:
        for view, content in self.saved:
            view[...] = content
        self.memory[: _CONFLICT_TABLE_START if keeps_conflict_table else None] = 0

    def _ranges(self, accesses: list[Access]) -> Iterator[tuple[int, int]]:
        for root in {access.root for access in accesses}:
            own = [access for access in accesses if access.root is root and self.footprints.happens(access)]
            for view, distance in self._views(root):
                box = None if root is INDIRECT else self.footprints.box(own, view.shape)
                if view.size and own and all(low <= high for low, high in box or ()):
                    low, high = span(view, box)
                    yield low + distance, high + distance

    def _views(self, root: Value) -> list[tuple[Any, int]]:
        """Arrays, and how far from each the memory lies that a root reaches."""
        effects = self.plan.effects
        if root is INDIRECT:
            named = [each for each in arrays_behind_ids() if each.device is self.plan.device]
            views = [*effects.views(root, self.arrays), *named, *(each.grad for each in named if each.requires_grad)]
            return [(view, 0) for view in views]
        if root is not effects.parameters[root][1].retained:
            return [(view, 0) for view in effects.views(root, self.arrays)]
        grad, [copy] = self.arrays[effects.parameters[root][0]].grad, effects.signature.reader([root])(self.packed)
        return [(grad, copy - grad._address)]

    def _conflict_groups(self) -> int:
        """A power of two, with room for twice what the launch can touch. With too few it would only run in order."""
        plan, grain = self.plan, self.plan.code.needs.grain
        accesses = [access for access in plan.effects.accesses if access.root in plan.code.variant.watched]
        groups = sum((high - low) // (32 * grain) + 2 for low, high in self._ranges(accesses))
        if not plan.code.needs.has_blocks and not any(access.in_loop for access in accesses):
            pieces = sum(value.type._size_ // grain for access in accesses for value in access.scalars)
            groups = min(groups, pieces * math.prod(plan.grid.extents))
        groups = min(2 * groups + 16, plan.device.total_memory // (8 * CONFLICT_GROUP_SIZE))
        return 1 << (groups - 1).bit_length() if accesses else 0


def _is_at_raw_address(access: Access) -> bool:
    origin = access.inst.operands[0].inst
    return access.root is INDIRECT and origin is not None and origin.op in (ops.CAST, ops.BITCAST)
