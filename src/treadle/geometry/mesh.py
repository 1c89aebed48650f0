"""Triangle meshes."""

from __future__ import annotations

from typing import Any

from treadle.geometry.builders.meshes import Fitter, quads_of
from treadle.geometry.bvh import BvhConstructor, arrange_tree, check_method, empty_tree
from treadle.geometry.checks import GeometryError, check_array, checked_row
from treadle.geometry.kernels.meshes import find_face_centres
from treadle.geometry.records import MESH, MeshArrays, MeshRecord
from treadle.runtime.api.array import array
from treadle.runtime.api.handles import Identified
from treadle.runtime.api.launching import launch
from treadle.runtime.devices.device import Device
from treadle.types.named import vec3, vec3i
from treadle.types.scalars import int32
from treadle.utils.common import building, scratch


class Mesh(Identified):
    """Triangles that kernels query by the mesh's `id`. `indices` holds three indices into `points` for each.

    The arrays are not copied, and the gradients of queries go to those of `points` and `velocities`. `groups` gives
    each face a number, and lets a ray be confined to the faces that have one. `support_winding_number` prepares for
    `mesh_query_point_sign_winding_number`. `bvh_constructor` and `bvh_leaf_size` are as for a `Bvh`.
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
        self._tree = empty_tree(count, 8 * quads_of(count), groups is not None, self.device)
        with building():
            centres = scratch((count,), vec3, self.device)
            launch(find_face_centres, count, [row, self._faces()], [centres])
            arrange_tree(self._tree, centres, groups, bvh_constructor)
            fitter = self._fitter = Fitter(self._tree, support_winding_number)
        self._fit(row)
        searched = [x for x in (self._tree.boxes, fitter.coins, fitter.moments) if x is not None]
        arrays = {"points": row, "velocities": self._checked_velocities(velocities, row.size), "indices": indices}
        built = {"tree": self._tree, "corners": fitter.corners, "coins": fitter.coins, "moments": fitter.moments}
        originals = {"points": points, "velocities": velocities}
        self._take_id(MESH, MeshRecord, self.device, searched, originals, **arrays, **built)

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
        with building():
            self._fitter.fit(points, self._faces())

    def _faces(self) -> array[Any]:
        indices: array[Any] = self._indices.contiguous()
        return indices._view((len(indices) // 3,), None, dtype=vec3i)

    def _checked_velocities(self, velocities: array[Any] | None, size: int) -> array[Any] | None:
        if velocities is None:
            return None
        return checked_row("velocities", velocities, vec3, self.device, size)


def _checked_points(points: array[Any], device: Device | None = None, size: int | None = None) -> array[Any]:
    row = checked_row("points", points, vec3, device, size)
    if not row.is_contiguous:
        raise GeometryError("the `points` of a mesh must be contiguous: pass `points.contiguous()`")
    return row
