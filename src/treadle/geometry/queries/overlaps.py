"""Queries that give, one after another, the items of a `Bvh` or the faces of a `Mesh` that a shape intersects."""

import math
from typing import Any

from treadle.geometry.queries.access import mesh_of, tree_of
from treadle.geometry.queries.boxes import FAR, Beam, beam_along, beam_intersects, overlap, squared_gap
from treadle.geometry.queries.faces import leaf_triangle
from treadle.geometry.queries.intrinsics import peek
from treadle.geometry.queries.traversal import Cursor, for_both_children, group_root, start_at, walk
from treadle.geometry.queries.triangles import nearest_on_triangle
from treadle.geometry.records import Box, MeshRecord, TreeRecord
from treadle.library.definitions import helper
from treadle.library.scalar_math import clamp, isnan
from treadle.types.functions import builtin
from treadle.types.generics import ref
from treadle.types.named import vec3
from treadle.types.scalars import float32, int32, uint64
from treadle.types.structs import struct

BOX, SPHERE, BEAM = range(3)


@struct
class Shape:
    """Where a kernel makes only one kind, the code for the others is left out."""

    kind: int32
    box: Box
    """For a sphere, its centre twice."""
    beam: Beam
    reach: float32
    """The length of a beam, or the squared radius of a sphere."""


@struct
class BvhQuery:
    """The state of a query of a `Bvh`. A `for` loop over it gives the index of each item that it finds."""

    tree: TreeRecord
    cursor: Cursor
    shape: Shape


@struct
class MeshQuery:
    """The state of a query of a `Mesh`. A `for` loop over it gives the index of each face that it finds."""

    mesh: MeshRecord
    cursor: Cursor
    shape: Shape


@helper
def box_shape(low: vec3, high: vec3) -> Shape:
    return Shape(kind=BOX, box=Box(low, high))


@helper
def sphere_shape(center: vec3, radius: float32) -> Shape:
    radius = clamp(radius, 0.0, FAR)
    return Shape(kind=SPHERE, box=Box(center, center), reach=radius * radius)


@helper
def shape_intersects(query: Any, box: Box) -> tuple[bool, float32]:
    shape = query.shape
    if shape.kind == BOX:
        return overlap(shape.box, box), 0.0
    if shape.kind == SPHERE:
        return squared_gap(shape.box.lower, box) <= shape.reach, 0.0
    return beam_intersects(shape.beam, shape.reach, box)


shape_intersects_children = for_both_children(shape_intersects)


@helper
def intersects_item(query: BvhQuery, leaf: int32) -> bool:
    """Its parent has tested its box, unless the walk began there. But a ray may have been longer then."""
    if len(query.tree.items) > 1 and not query.cursor.is_confined and query.shape.kind != BEAM:
        return True
    return shape_intersects(query, peek(query.tree.boxes, len(query.tree.items) + leaf))[0]


@helper
def intersects_face(query: MeshQuery, leaf: int32) -> bool:
    mesh, shape = query.mesh, query.shape
    if shape.kind == BOX:
        return intersects_item(BvhQuery(mesh.tree, query.cursor, shape), leaf)
    return nearest_on_triangle(shape.box.lower, leaf_triangle(mesh, leaf))[1] <= shape.reach


@helper
def advance(tree: TreeRecord, query: ref[Any], search: Any, visit: Any, index: ref[int32]) -> bool:
    leaf = walk(tree, query.cursor, search, shape_intersects_children, visit)
    if leaf >= 0:
        index = peek(tree.items, leaf)
    return leaf >= 0


@builtin
def bvh_query_aabb(id: uint64, low: vec3, high: vec3, root: int32 = -1) -> BvhQuery:
    """Begin a query for the items whose boxes intersect the box from ``low`` to ``high``, if only by touching it."""
    tree = tree_of(id)
    return BvhQuery(tree, start_at(tree, root), box_shape(low, high))


@builtin
def bvh_query_sphere(id: uint64, center: vec3, radius: float32, root: int32 = -1) -> BvhQuery:
    """Begin a query for the items whose boxes come within ``radius`` of a point."""
    tree = tree_of(id)
    return BvhQuery(tree, start_at(tree, root), sphere_shape(center, radius))


@builtin
def bvh_query_capsule(id: uint64, start: vec3, dir: vec3, radius: float32, root: int32 = -1) -> BvhQuery:
    """Begin a query for the items whose boxes a ray intersects once they have grown by ``radius`` on every side."""
    tree = tree_of(id)
    cursor = start_at(tree, root)
    if isnan(start) or isnan(dir):
        cursor.node = 0
    return BvhQuery(tree, cursor, Shape(kind=BEAM, beam=beam_along(start, dir, radius)))


@builtin
def bvh_query_ray(id: uint64, start: vec3, dir: vec3, root: int32 = -1) -> BvhQuery:
    """Begin a query for the items whose boxes a ray intersects."""
    return bvh_query_capsule(id, start, dir, 0.0, root)


@builtin
def bvh_query_next(query: ref[BvhQuery], index: ref[int32], max_dist: float32 = math.inf) -> bool:
    """Set ``index`` to the next item of a query, and return whether there was one.

    A ray ends at ``max_dist`` times its direction. That may shrink from one call to the next, but not grow.
    """
    search = query
    if query.shape.kind == BEAM:
        search.shape.reach = min(max_dist, FAR) * query.shape.beam.speed
    return advance(query.tree, query, search, intersects_item, index)


@builtin
def bvh_get_group_root(id: uint64, group: int32) -> int32:
    """Return the ``root`` that confines a query to a group. For a group with no items it is -1, the whole tree."""
    return group_root(tree_of(id), group)


@builtin
def mesh_query_aabb(id: uint64, low: vec3, high: vec3) -> MeshQuery:
    """Begin a query for the faces whose bounding boxes intersect the box from ``low`` to ``high``."""
    mesh = mesh_of(id)
    return MeshQuery(mesh, start_at(mesh.tree, -1), box_shape(low, high))


@builtin
def mesh_query_sphere(id: uint64, center: vec3, radius: float32) -> MeshQuery:
    """Begin a query for the faces that come within ``radius`` of a point."""
    mesh = mesh_of(id)
    return MeshQuery(mesh, start_at(mesh.tree, -1), sphere_shape(center, radius))


@builtin
def mesh_query_next(query: ref[MeshQuery], index: ref[int32]) -> bool:
    """Set ``index`` to the next face of a query, and return whether there was one."""
    return advance(query.mesh.tree, query, query, intersects_face, index)


@builtin
def mesh_query_aabb_next(query: ref[MeshQuery], index: ref[int32]) -> bool:
    """The same as ``mesh_query_next``."""
    return mesh_query_next(query, index)


def iterate_with(query_type: Any, find_next: Any) -> None:
    """Let `for` loop over queries of a type."""

    @helper
    def step(query: Any) -> Any:
        index = -1
        found = find_next(query, index)
        return query, found, index

    query_type._next_ = step


iterate_with(BvhQuery, bvh_query_next)
iterate_with(MeshQuery, mesh_query_next)
