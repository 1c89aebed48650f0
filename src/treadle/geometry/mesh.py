"""Triangle meshes."""

from __future__ import annotations

from typing import Any

from treadle.geometry.builders.meshes import summarise
from treadle.geometry.builders.trees import fit_parents
from treadle.geometry.bvh import BvhConstructor, arrange_tree, check_method, empty_tree
from treadle.geometry.checks import GeometryError, check_array, checked_row
from treadle.geometry.kernels.common import building
from treadle.geometry.kernels.meshes import COINS, MOMENTS, find_face_centres, fit_faces
from treadle.geometry.records import MESH, Coin, MeshArrays, MeshRecord, Moments
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty, zeros
from treadle.runtime.api.handles import Identified
from treadle.runtime.api.launching import launch
from treadle.runtime.devices.device import Device
from treadle.types.named import vec3, vec4i
from treadle.types.scalars import int32


class Mesh(Identified):
    """Triangles that kernels query by the mesh's `id`. `indices` holds three indices into `points` for each.

    The arrays are not copied, and the gradients of queries go to those of `points` and `velocities`. `groups` gives
    each face a number, and lets a ray be confined to the faces that have one. `support_winding_number` prepares for
    `mesh_query_point_sign_winding_number`. `bvh_constructor` and `bvh_leaf_size` change nothing.
    """

    _in_kernels_ = MeshArrays

    _pickled_as_ = "mesh"

    def __init__(
        self,
        points: array[Any],
        indices: array[Any],
        velocities: array[Any] | None = None,
        support_winding_number: bool = False,
        bvh_constructor: BvhConstructor | str | None = None,
        bvh_leaf_size: int | None = None,
        groups: array[Any] | None = None,
    ) -> None:
        check_method(bvh_constructor, bvh_leaf_size)
        row = _checked_points(points)
        self.device = points.device
        self.groups = groups
        self._indices = indices
        check_array("indices", indices, int32, self.device)
        if indices.ndim != 1 or indices.size % 3:
            raise GeometryError(
                f"`indices` must have one dimension and three entries for each face, but is {indices!r}"
            )
        count = indices.size // 3
        self._tree = empty_tree(count, groups is not None, self.device)
        with building():
            self._corners = zeros(count, vec4i, self.device)
            self._coins = zeros(2 * count, Coin, self.device)
            self._moments = zeros(2 * count, Moments, self.device) if support_winding_number else None
            centres = empty(count, vec3, self.device)
            launch(find_face_centres, count, [row, indices], [centres])
            arrange_tree(self._tree, centres, groups)
        self._fit(row)
        searched = [x for x in (self._tree.boxes, self._coins, self._moments) if x is not None]
        self._take_id(MESH, MeshRecord, self.device, searched)
        arrays = {"points": row, "velocities": self._checked_velocities(velocities, row.size), "indices": indices}
        built = {"tree": self._tree, "corners": self._corners, "coins": self._coins, "moments": self._moments}
        self._handle.publish({"points": points, "velocities": velocities}, **arrays, **built)

    @property
    def indices(self) -> array[Any]:
        """Three indices into `points` for each face. After changing them in place, call `refit`."""
        return self._indices

    @property
    def points(self) -> array[Any]:
        """After changing these in place, call `refit`. Assigning another array of the same size does that itself."""
        points: array[Any] = self._handle.record.originals["points"]
        return points

    @points.setter
    def points(self, points: array[Any]) -> None:
        row = _checked_points(points, self.device, self.points.size)
        self._fit(row)
        self._handle.publish({"points": points}, points=row)

    @property
    def velocities(self) -> array[Any] | None:
        """One for each point, or None."""
        return self._handle.record.originals["velocities"]  # type: ignore[no-any-return]

    @velocities.setter
    def velocities(self, velocities: array[Any] | None) -> None:
        self._handle.publish(
            {"velocities": velocities}, velocities=self._checked_velocities(velocities, self.points.size)
        )

    def refit(self) -> None:
        """Follow changes to what `points` and `indices` hold."""
        self._fit(_checked_points(self.points))

    def _fit(self, points: array[Any]) -> None:
        tree = self._tree
        count = len(self._corners)
        with building():
            launch(
                fit_faces, count, [points, self._indices, tree.items], [self._corners, tree.boxes[count : 2 * count]]
            )
            fit_parents(tree.boxes)
            for summary, values in ((COINS, self._coins), (MOMENTS, self._moments)):
                if values is not None:
                    summarise(summary, points, self._corners, tree.boxes, values)

    def _checked_velocities(self, velocities: array[Any] | None, size: int) -> array[Any] | None:
        if velocities is None:
            return None
        return checked_row("velocities", velocities, vec3, self.device, size)


def _checked_points(points: array[Any], device: Device | None = None, size: int | None = None) -> array[Any]:
    row = checked_row("points", points, vec3, device, size)
    if not row.is_contiguous:
        raise GeometryError("the `points` of a mesh must be contiguous: pass `points.contiguous()`")
    return row
