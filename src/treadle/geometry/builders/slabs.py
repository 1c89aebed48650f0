"""Arranging items in a tree, quickly on a GPU. `geometry.kernels.slabs` describes the method."""

from __future__ import annotations

from typing import Any

from treadle.geometry.kernels.slabs import list_offsets, take_items
from treadle.geometry.records import TreeRecord
from treadle.runtime.api.array import array
from treadle.runtime.api.launching import launch
from treadle.types.scalars import uint64
from treadle.utils.common import scratch
from treadle.utils.radix import Sorter

LEVELS = 3
"""For each sort. The slabs of more would be so thin that queries visit many more nodes."""
KEY_BITS = 24
SHORTEST_ROW = 4096
"""A block of the GPU sorts this many pairs, so narrower nodes share a row."""


def arrange_in_slabs(tree: TreeRecord, centres: array[Any]) -> None:
    """Decide which item each leaf holds."""
    count = len(centres)
    depth = (count - 1).bit_length()
    slots, sorted_width = 1 << depth, 0
    ordered, spare = (scratch((slots,), uint64, centres.device) for _ in range(2))
    for level in range(0, depth - 1, LEVELS):
        width = slots >> level
        length = max(width, min(slots, SHORTEST_ROW))
        sorter = Sorter(length, *(pairs._view((slots // length, length), None) for pairs in (spare, ordered)))
        launch(list_offsets, sorter.pairs.shape, [centres, ordered, sorted_width, width], [sorter.pairs])
        sorter.sort(32 - KEY_BITS, 32)
        if sorter.pairs._memory is spare._memory:
            ordered, spare = spare, ordered
        sorted_width = width
    launch(take_items, count, [ordered, sorted_width], [tree.items])
