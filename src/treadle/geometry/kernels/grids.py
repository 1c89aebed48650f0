"""Sorting points by their cells, and finding where each cell starts."""

from typing import Any

from treadle.geometry.kernels.sorting import key_of_int
from treadle.geometry.queries.access import first_from
from treadle.geometry.queries.intrinsics import peek
from treadle.geometry.queries.neighbours import cell_number, unwrapped_cell, wrapped
from treadle.library.intrinsics import tid
from treadle.library.precision import widened
from treadle.runtime.api.array import array, array2d
from treadle.types.named import vec3i
from treadle.types.scalars import float64, int32, int64, uint32
from treadle.utils.common import build_kernel
from treadle.utils.kernels.radix import Pairs, item_of, paired

BLOCK = 128
"""Entries of `starts`. A search finds where each block starts, and its entries count from there."""


@build_kernel
def list_groups(groups: array[int32], pairs: Pairs):
    """Pair each point with its group."""
    pairs[0, tid()] = paired(key_of_int(groups[tid()]), tid())


@build_kernel
def find_cells(points: array[Any], cells_per_unit: float64, dims: vec3i, in_order: bool, pairs: Pairs):
    """Pair each point with its cell, in the order of the points or else in that which `pairs` has."""
    index = uint32(tid()) if in_order else item_of(pairs[0, tid()])
    cell = vec3i([unwrapped_cell(widened(x), cells_per_unit) for x in points[index]])
    pairs[0, tid()] = paired(uint32(cell_number(wrapped(cell, dims), dims)), index)


@build_kernel
def unzip(pairs: Pairs, groups: array[int32], cells: array[int32], order: array[int32], own_groups: array[int32]):
    """Split pairs into their cells and their points, and put the groups in that order, if there are any."""
    pair = pairs[0, tid()]
    cells[tid()], order[tid()] = int32(pair), int32(item_of(pair))
    if len(groups) > 0:
        own_groups[tid()] = groups[item_of(pair)]


@build_kernel
def find_blocks(cells: array[int32], shift: int32, block_starts: array[int32]):
    """Find where each block starts among the sorted cells."""
    block_starts[tid()] = first_from(cells, 0, len(cells), int64((tid() * BLOCK) << shift))


@build_kernel
def find_starts(cells: array[int32], shift: int32, block_starts: array[int32], starts: array2d[int32]):
    """Find where each entry of a block starts among the sorted cells."""
    block, k = tid()
    start, cell = block_starts[block], (block * BLOCK + k) << shift
    for position in range(block_starts[block], block_starts[block + 1]):
        start += int32(peek(cells, position) < cell)
    starts[block, k] = start
