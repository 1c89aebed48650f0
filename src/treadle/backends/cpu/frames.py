"""Where saved values lie. A frame holds a vector for each of its slots, and a cell for each table that it owns."""

from collections import defaultdict
from collections.abc import Iterable

from treadle.ir.ops import Slot, Table

CELL_SIZE = 16
"""A table's address and its capacity in frames. All zeros is an empty table."""
LOG_HEADER_SIZE = 64
"""A log starts with the list of the memory that its tables hold. The root frame of each vector of threads follows."""


class FrameLayout:
    def __init__(self, slots: Iterable[Slot], width: int) -> None:
        self.width = width
        self.offsets: dict[Slot | Table, int] = {}
        self.sizes: dict[Table, int] = defaultdict(int)
        for slot in slots:
            self._place(slot, slot.table, width * slot.type._size_)

    def _place(self, part: Slot | Table, table: Table, size: int) -> None:
        if part not in self.offsets:
            self.offsets[part] = self.sizes[table]
            self.sizes[table] += size
            if table.parent:
                self._place(table, table.parent, CELL_SIZE)
