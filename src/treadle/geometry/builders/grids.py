"""Sorting points into the cells of a hash grid."""

from __future__ import annotations

import math
from typing import Any

from treadle.geometry.kernels.grids import BLOCK, find_blocks, find_cells, find_starts, list_groups, unzip
from treadle.geometry.records import GridRecord
from treadle.runtime.api.array import array
from treadle.runtime.api.launching import launch
from treadle.types.scalars import int32
from treadle.utils.common import scratch
from treadle.utils.radix import Sorter

STARTS_FOR_A_POINT = 32
FEWEST_STARTS = 1024
"""With few points for its cells, a grid notes the start of only some, so that builds and tapes do not pay for all."""


def shape_of_starts(cell_count: int, point_count: int) -> tuple[int, int]:
    """The `shift` of a grid, and the size of its `starts`."""
    shift = ((cell_count - 1) // max(STARTS_FOR_A_POINT * point_count, FEWEST_STARTS)).bit_length()
    return shift, (((cell_count >> shift) + 1) // BLOCK + 1) * BLOCK


def sort_into_cells(grid: GridRecord, points: array[Any], groups: array[Any] | None) -> None:
    """Fill the arrays of a grid for these points."""
    count = len(points)
    blocks = len(grid.starts) // BLOCK
    device = points.device
    sorter = Sorter.of_one_row(count, device)
    if groups is not None:
        launch(list_groups, count, [groups], [sorter.pairs])
        sorter.sort()
    launch(find_cells, count, [points, grid.cells_per_unit, grid.dims, groups is None], [sorter.pairs])
    sorter.sort(0, (math.prod(grid.dims) - 1).bit_length())
    cells = grid.cells
    block_starts = scratch((blocks + 1,), int32, device)
    launch(unzip, count, [sorter.pairs, groups], [cells, grid.order, grid.groups])
    launch(find_blocks, blocks + 1, [cells, grid.shift], [block_starts])
    launch(find_starts, (blocks, BLOCK), [cells, grid.shift, block_starts], [grid.starts.reshape((blocks, BLOCK))])
