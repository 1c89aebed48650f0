"""Sorting points into the cells of a hash grid."""

from __future__ import annotations

import math
from typing import Any

from treadle.geometry.kernels.grids import BLOCK, find_blocks, find_cells, find_starts, list_groups, unzip
from treadle.geometry.records import GridRecord
from treadle.runtime.api.array import array
from treadle.runtime.api.launching import launch
from treadle.types.named import vec3i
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


def sorted_by_cell(points: array[Any], groups: array[Any] | None, cells_per_unit: float, dims: list[int]) -> array[Any]:
    """The pairs of each point's cell and its index."""
    count = len(points)
    sorter = Sorter.of_one_row(count, points.device)
    if groups is not None:
        launch(list_groups, count, [groups], [sorter.pairs])
        sorter.sort()
    launch(find_cells, count, [points, cells_per_unit, vec3i(*dims), groups is None], [sorter.pairs])
    sorter.sort(0, (math.prod(dims) - 1).bit_length())
    return sorter.pairs


def fill_grid(grid: GridRecord, pairs: array[Any], groups: array[Any] | None) -> None:
    """Fill its arrays from those pairs."""
    cells, blocks = grid.cells, len(grid.starts) // BLOCK
    block_starts = scratch((blocks + 1,), int32, pairs.device)
    launch(unzip, len(cells), [pairs, groups], [cells, grid.order, grid.groups])
    launch(find_blocks, blocks + 1, [cells, grid.shift], [block_starts])
    launch(find_starts, (blocks, BLOCK), [cells, grid.shift, block_starts], [grid.starts.reshape((blocks, BLOCK))])
