"""Grids that find the points near a point."""

from __future__ import annotations

import math
import operator
from typing import Any

from treadle.geometry.builders.grids import fill_grid, shape_of_starts, sorted_by_cell
from treadle.geometry.checks import GeometryError, check_array
from treadle.geometry.records import HASH_GRID, GridRecord
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import zeros
from treadle.runtime.api.handles import Identified
from treadle.runtime.devices.device import DeviceLike, get_device
from treadle.types.composites import vector
from treadle.types.generics import as_type, type_name
from treadle.types.named import vec3i
from treadle.types.scalars import float16, float32, float64, int32
from treadle.utils.common import building, first_of

MAX_CELLS = 2**30


class HashGrid(Identified):
    """Cubic cells that hold the indices of points, which kernels query by the grid's `id`.

    Space has no bounds: along each axis, cells that are a whole grid apart share their storage. `dtype` is the scalar
    type of the points.
    """

    _pickled_as_ = "hash_grid"

    def __init__(
        self, dim_x: int, dim_y: int, dim_z: int, device: DeviceLike = None, dtype: type | None = None
    ) -> None:
        self.device = get_device(device)
        self.dtype = as_type(float32 if dtype is None else dtype)
        if self.dtype not in (float16, float32, float64):
            raise GeometryError(
                f"the `dtype` of a grid must be float16, float32 or float64, not {type_name(self.dtype)}"
            )
        dims = [operator.index(dim) for dim in (dim_x, dim_y, dim_z)]
        if min(dims) < 1:
            raise GeometryError(f"a grid must have at least one cell along each axis, not {dims}")
        if math.prod(dims) > MAX_CELLS:
            raise GeometryError(f"the cell count exceeds supported limit: {math.prod(dims):,} is over {MAX_CELLS:,}")
        self._dims = dims
        self._storage: dict[str, array[Any]] = {}
        self._take_id(HASH_GRID, GridRecord, self.device, dims=vec3i(*dims))

    def build(self, points: array[Any], radius: float, groups: array[Any] | None = None) -> None:
        """Sort points into cells of the width `radius`, which is best near that of the queries.

        `groups` gives each point a number, and lets a query be confined to the points that have one.
        """
        check_array("points", points, vector(3, self.dtype), self.device)
        if groups is not None:
            check_array("groups", groups, int32, self.device, points.size)
        if not 0.0 < float(radius) < math.inf:
            raise GeometryError(f"the width of a cell must be positive and finite, not {radius}")
        shift, starts = shape_of_starts(math.prod(self._dims), points.size)
        cells_per_unit, own_groups = 1.0 / float(radius), None if groups is None else _as_row(groups)
        with building():
            pairs = sorted_by_cell(_as_row(points), own_groups, cells_per_unit, self._dims)  # A GPU starts meanwhile.
            self._handle.publish(
                cells_per_unit=cells_per_unit,
                order=self._reserved("order", points.size),
                cells=self._reserved("cells", points.size),
                starts=self._reserved("starts", starts),
                shift=shift,
                groups=None if groups is None else self._reserved("groups", points.size),
            )
            if points.size:
                fill_grid(self._handle.record.content, pairs, own_groups)

    def reserve(self, num_points: int, with_groups: bool = False) -> None:
        """Allocate now what a grid of up to `num_points` points keeps."""
        if operator.index(num_points) < 0:
            raise GeometryError(f"cannot reserve room for {num_points} points")
        self._reserved("order", num_points)
        self._reserved("cells", num_points)
        if with_groups:
            self._reserved("groups", num_points)

    def _reserved(self, name: str, size: int) -> array[Any]:
        if name not in self._storage or self._storage[name].size < size:
            self._storage[name] = zeros(size, int32, self.device)
        return first_of(self._storage[name], size)


def _as_row(values: array[Any]) -> array[Any]:
    return values if values.ndim == 1 else values.contiguous().flatten()
