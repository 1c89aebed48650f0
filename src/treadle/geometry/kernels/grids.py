"""Sorting points by their cells, and finding where each cell starts."""

from typing import Any

from treadle.geometry.kernels.common import build_kernel
from treadle.geometry.kernels.sorting import Pairs, gather_groups, sorted_by_group, sorted_by_key
from treadle.geometry.queries.access import first_from
from treadle.geometry.queries.intrinsics import peek
from treadle.geometry.queries.neighbours import cell_number, unwrapped_cell, wrapped
from treadle.geometry.records import GridRecord
from treadle.library.intrinsics import tid
from treadle.library.precision import widened
from treadle.runtime.arrays.array import array, array2d
from treadle.runtime.arrays.creation import empty
from treadle.runtime.launches.launching import launch
from treadle.types.named import vec2ui, vec3i
from treadle.types.scalars import float64, int32, int64, uint32

BLOCK = 128
"""Entries of `starts`. A search finds where each block starts, and its entries count from there."""
STARTS_FOR_A_POINT, FEWEST_STARTS = 32, 1024
"""With few points for its cells, a grid notes the start of only some, so that builds and tapes do not pay for all."""


@build_kernel
def number_points(pairs: Pairs):
    pairs[0, tid()] = vec2ui(uint32(0), uint32(tid()))


@build_kernel
def find_cells(points: array[Any], cells_per_unit: float64, dims: vec3i, in_order: bool, pairs: Pairs):
    index = uint32(tid()) if in_order else pairs[0, tid()][1]
    cell = vec3i([unwrapped_cell(widened(x), cells_per_unit) for x in points[index]])
    pairs[0, tid()] = vec2ui(uint32(cell_number(wrapped(cell, dims), dims)), index)


@build_kernel
def unzip(pairs: Pairs, cells: array[int32], order: array[int32]):
    cells[tid()], order[tid()] = [int32(part) for part in pairs[0, tid()]]


@build_kernel
def find_blocks(cells: array[int32], shift: int32, block_starts: array[int32]):
    block_starts[tid()] = first_from(cells, 0, len(cells), int64((tid() * BLOCK) << shift))


@build_kernel
def find_starts(cells: array[int32], shift: int32, block_starts: array[int32], starts: array2d[int32]):
    block, k = tid()
    start, cell = block_starts[block], (block * BLOCK + k) << shift
    for position in range(block_starts[block], block_starts[block + 1]):
        start += int32(peek(cells, position) < cell)
    starts[block, k] = start


def shape_of_starts(cell_count: int, point_count: int) -> tuple[int, int]:
    """The `shift` of a grid, and the size of its `starts`."""
    shift = ((cell_count - 1) // max(STARTS_FOR_A_POINT * point_count, FEWEST_STARTS)).bit_length()
    return shift, (((cell_count >> shift) + 1) // BLOCK + 1) * BLOCK


def sort_into_cells(grid: GridRecord, points: array, groups: array | None) -> None:
    count, blocks, device = len(points), len(grid.starts) // BLOCK, points.device
    pairs = empty((1, count), vec2ui, device)
    if groups is not None:
        launch(number_points, count, [pairs])
        pairs = sorted_by_group(pairs, groups)
    launch(find_cells, count, [points, grid.cells_per_unit, grid.dims, groups is None], [pairs])
    pairs = sorted_by_key(pairs, (grid.dims[0] * grid.dims[1] * grid.dims[2] - 1).bit_length())
    cells, block_starts = grid.cells, empty(blocks + 1, int32, device)
    launch(unzip, count, [pairs], [cells, grid.order])
    if groups is not None:
        launch(gather_groups, count, [grid.order, groups], [grid.groups])
    launch(find_blocks, blocks + 1, [cells, grid.shift], [block_starts])
    launch(find_starts, (blocks, BLOCK), [cells, grid.shift, block_starts], [grid.starts.reshape((blocks, BLOCK))])
