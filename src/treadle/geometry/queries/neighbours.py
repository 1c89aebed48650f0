"""Queries of a `HashGrid`. Cells that follow each other along x hold one range of points, so a query goes by rows."""

from typing import Any

from treadle.geometry.queries.access import first_from, grid_of
from treadle.geometry.queries.intrinsics import either, peek
from treadle.geometry.records import GridRecord
from treadle.library.annotations import Vec3
from treadle.library.definitions import helper
from treadle.library.intrinsics import require
from treadle.library.precision import widened
from treadle.library.scalar_math import floor, isnan
from treadle.types.functions import builtin
from treadle.types.generics import Float, ref
from treadle.types.named import vec3i
from treadle.types.scalars import float64, int32, int64, uint32, uint64
from treadle.types.structs import struct


@struct
class HashGridQuery:
    """The state of a query of a `HashGrid`. A `for` loop over it gives the index of each point that it finds."""

    grid: GridRecord
    first: vec3i
    size: vec3i
    """The block of cells to visit, which starts within the grid and may wrap around it."""
    done: vec3i
    """How far into that block the next range of cells is."""
    position: int32
    end: int32
    """The points that remain of the present range."""
    has_group: bool
    group: int32

    def __class_getitem__(cls, dtype: Any) -> Any:
        return cls


@helper
def unwrapped_cell(x: Float, cells_per_unit: float64) -> int32:
    """It never decreases as `x` grows, and that is all that builds and queries need to agree."""
    scaled = floor(x * type(x)(cells_per_unit))
    return 0 if isnan(scaled) else 2147483647 if scaled >= 2147483648.0 else int32(max(scaled, -2147483648.0))


@helper
def wrapped(cell: vec3i, dims: vec3i) -> vec3i:
    return vec3i([either(rest < 0, rest + size, rest) for rest, size in zip(cell % dims, dims)])


@helper
def cell_number(cell: vec3i, dims: vec3i) -> int32:
    return (cell[2] * dims[1] + cell[1]) * dims[0] + cell[0]


@builtin
def hash_grid_query(id: uint64, point: Vec3, max_dist: Float) -> HashGridQuery:
    """Begin a query for the points in the cells that come within ``max_dist`` of a point along every axis.

    Some of them are further away, so test the distance. With a ``group``, only its points are given.
    """
    grid = grid_of(id)
    reach = widened(max_dist)
    low = vec3i([unwrapped_cell(widened(x) - reach, grid.cells_per_unit) for x in point])
    high = vec3i([unwrapped_cell(widened(x) + reach, grid.cells_per_unit) for x in point])
    size = vec3i([int32(min(uint32(b - a), uint32(n - 1))) + 1 for a, b, n in zip(low, high, grid.dims)])
    if (high[0] < low[0]) | (high[1] < low[1]) | (high[2] < low[2]) | (len(grid.order) == 0):
        size[2] = 0
    return HashGridQuery(grid, wrapped(low, max(grid.dims, vec3i(1))), size)


@builtin
def hash_grid_query(id: uint64, point: Vec3, max_dist: Float, group: int32) -> HashGridQuery:
    query = hash_grid_query(id, point, max_dist)
    query.has_group = len(query.grid.groups) > 0
    query.group = group
    return query


@helper
def next_range(query: HashGridQuery, done: ref[vec3i]) -> tuple[int32, int32]:
    """The points of the next cells that follow each other in memory."""
    grid, size = query.grid, query.size
    cell = vec3i([either(k < n, k, k - n) for k, n in zip(query.first + done, grid.dims)])
    cells = 1 if query.has_group else min(size[0] - done[0], grid.dims[0] - cell[0])
    number = cell_number(cell, grid.dims)
    if grid.shift == 0:
        position, end = peek(grid.starts, number), peek(grid.starts, number + cells)
    else:
        position, end = peek(grid.starts, number >> grid.shift), peek(grid.starts, ((number + cells) >> grid.shift) + 1)
        position = first_from(grid.cells, position, end, int64(number))
        end = first_from(grid.cells, position, end, int64(number + cells))
    if query.has_group:
        position = first_from(grid.groups, position, end, int64(query.group))
        end = first_from(grid.groups, position, end, int64(query.group) + 1)
    done[0] += cells
    for axis in (0, 1):
        if done[axis] == size[axis]:
            done[axis], done[axis + 1] = 0, done[axis + 1] + 1
    return position, end


@helper
def next_points(query: HashGridQuery) -> tuple[int32, int32, vec3i]:
    """The `position`, `end` and `done` of a query once it has points left in its range, or has no range left."""
    position, end, done = query.position, query.end, query.done
    if (position == end) & (done[2] < query.size[2]):
        while True:
            position, end = next_range(query, done)
            if (position < end) | (done[2] == query.size[2]):
                break
    return position, end, done


@builtin
def hash_grid_query_next(query: ref[HashGridQuery], index: ref[int32]) -> bool:
    """Set ``index`` to the next point of a query, and return whether there was one."""
    position, end, done = next_points(query)
    is_found = position < end
    if is_found:
        index = peek(query.grid.order, position)
    query.position = position + int32(is_found)
    query.end = end
    query.done = done
    return is_found


@builtin
def hash_grid_point_id(id: uint64, index: int32) -> int32:
    """Return the index of the point that comes at position ``index`` in the order of the cells, or -1 before a build.

    Threads that take their points in this order are near their neighbours, and their queries run faster.
    """
    grid = grid_of(id)
    if len(grid.starts) == 0:
        return -1
    exists = uint32(index) < uint32(len(grid.order))
    return peek(grid.order, require(exists, index, IndexError, "the grid has no point at position {value}"))


@helper
def take_points(query: HashGridQuery) -> Any:
    position, end, query.done = next_points(query)
    query.position, query.end = 0, 0
    return query, position < end, range(position, end)


@helper
def point_at(query: HashGridQuery, position: int32) -> int32:
    return peek(query.grid.order, position)


# A `for` loop goes range by range. The lanes of a vector then look for their next cells together, and not in turn.
HashGridQuery._next_, HashGridQuery._at_ = take_points, point_at
