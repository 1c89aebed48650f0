"""The points, velocities and faces of a mesh. Gradients flow through these to the mesh's own arrays."""

from typing import Any

from treadle.geometry.queries.access import mesh_of
from treadle.geometry.queries.intrinsics import peek
from treadle.geometry.queries.traversal import group_root
from treadle.geometry.queries.triangles import Triangle, area_normal
from treadle.geometry.records import MeshArrays, MeshRecord
from treadle.library.definitions import helper
from treadle.library.intrinsics import require
from treadle.library.linear_algebra import normalize
from treadle.types.functions import builtin
from treadle.types.named import vec3
from treadle.types.scalars import float32, int32, uint32, uint64


@helper
def leaf_triangle(mesh: MeshRecord, leaf: int32) -> Triangle:
    """For a search: it has no gradient."""
    corners = peek(mesh.corners, leaf)
    return Triangle(*[peek(mesh.points, corners[k]) for k in (0, 1, 2)])


@helper
def found_triangle(mesh: MeshRecord, leaf: int32) -> tuple[Triangle, int32]:
    """The triangle of a leaf with its gradient, and its face."""
    corners = peek(mesh.corners, leaf)
    return Triangle(*[mesh.points[uint32(corners[k])] for k in (0, 1, 2)]), corners[3]


@helper
def at_corners(mesh: MeshRecord, values: Any, face: int32) -> Triangle:
    exists = uint32(face) < uint32(len(mesh.corners))
    face = require(exists, face, IndexError, "the mesh has no face {value}")
    return Triangle(*[values[mesh.indices[3 * face + k]] for k in (0, 1, 2)])


@helper
def blend(values: Triangle, u: float32, v: float32) -> vec3:
    return values.a * u + values.b * v + values.c * (1.0 - u - v)


@builtin
def mesh_get(id: uint64) -> MeshArrays:
    """Return a mesh's ``points``, ``velocities`` and ``indices``, as the fields of a struct."""
    mesh = mesh_of(id)
    return MeshArrays(mesh.points, mesh.velocities, mesh.indices)


@builtin
def mesh_get_bvh(id: uint64) -> uint64:
    """Return an id for the ``bvh_query_*`` functions, whose items are the bounding boxes of a mesh's faces."""
    return mesh_of(id).id


@builtin
def mesh_get_group_root(id: uint64, group: int32) -> int32:
    """Return the ``root`` that confines a ray to a group. For a group with no faces it is -1, the whole mesh."""
    return group_root(mesh_of(id).tree, group)


@builtin
def mesh_get_index(id: uint64, index: int32) -> int32:
    """Return ``indices[index]``."""
    return mesh_of(id).indices[index]


@builtin
def mesh_get_point(id: uint64, index: int32) -> vec3:
    """Return ``points[indices[index]]``."""
    mesh = mesh_of(id)
    return mesh.points[mesh.indices[index]]


@builtin
def mesh_get_velocity(id: uint64, index: int32) -> vec3:
    """Return ``velocities[indices[index]]``, or zero if the mesh has no velocities."""
    mesh = mesh_of(id)
    return mesh.velocities[mesh.indices[index]] if len(mesh.velocities) > 0 else vec3()


@builtin
def mesh_eval_position(id: uint64, face: int32, bary_u: float32, bary_v: float32) -> vec3:
    """Return the point of a face at which its first two corners have the weights ``bary_u`` and ``bary_v``."""
    mesh = mesh_of(id)
    return blend(at_corners(mesh, mesh.points, face), bary_u, bary_v)


@builtin
def mesh_eval_velocity(id: uint64, face: int32, bary_u: float32, bary_v: float32) -> vec3:
    """Return the velocity at a point of a face, or zero if the mesh has no velocities."""
    mesh = mesh_of(id)
    return blend(at_corners(mesh, mesh.velocities, face), bary_u, bary_v) if len(mesh.velocities) > 0 else vec3()


@builtin
def mesh_eval_face_normal(id: uint64, face: int32) -> vec3:
    """Return the unit normal on the side from which a face's corners run anticlockwise, or zero if it has no area."""
    mesh = mesh_of(id)
    return normalize(area_normal(at_corners(mesh, mesh.points, face)))
