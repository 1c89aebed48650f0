"""Where saved values lie on a GPU.

Each table has a capacity that the launch chooses, so a frame is only a number: that of its parent times the capacity,
plus the iteration. The threads' copies of one slot lie side by side, so that a warp moves them in one access.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from treadle.ir.ops import LOG_ROOT, SCRATCH_ROOT, Slot, Table


class Frames:
    def __init__(self, slots: Iterable[Slot]) -> None:
        self.offsets: dict[Slot, int] = {}
        self.sizes: dict[Table, int] = defaultdict(int)
        self.tables: list[Table] = []
        """All but the roots, each after its parent."""
        for slot in dict.fromkeys(slots):
            self.add(slot.table)
            self.offsets[slot] = self.sizes[slot.table]
            self.sizes[slot.table] += slot.type._size_

    def add(self, table: Table) -> None:
        if table.parent is not None and table not in self.tables:
            self.add(table.parent)
            self.tables.append(table)

    def place(self, capacities: Mapping[Table, int]) -> tuple[list[int], dict[Table, int]]:
        """Return the capacity and the start of each table in turn, and for each root the bytes that a thread needs."""
        frames = {LOG_ROOT: 1, SCRATCH_ROOT: 1}
        words = list[int]()
        ends = {root: self.sizes[root] for root in frames}
        for table in self.tables:
            frames[table] = frames[table.parent or table] * capacities[table]
            words += capacities[table], ends[table.root]
            ends[table.root] += frames[table] * self.sizes[table]
        return words, ends
