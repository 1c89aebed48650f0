"""Rays against a mesh."""

from typing import Any

from treadle.geometry.queries.access import kept, mesh_of
from treadle.geometry.queries.boxes import FAR, Beam, beam_along, beam_intersects, furthest_corner
from treadle.geometry.queries.faces import found_triangle, leaf_triangle
from treadle.geometry.queries.intrinsics import peek
from treadle.geometry.queries.traversal import for_both_children, start_at, walk
from treadle.geometry.queries.triangles import area_normal, frame_along, ray_through
from treadle.geometry.records import Box, MeshRecord
from treadle.library.definitions import helper
from treadle.library.linear_algebra import dot, normalize
from treadle.library.scalar_math import isfinite
from treadle.types.functions import builtin
from treadle.types.generics import ref
from treadle.types.named import mat33, vec3
from treadle.types.scalars import float32, int32, uint64
from treadle.types.structs import struct

ROUNDING = 2.0**-21
"""How far rounding may move a corner as a ray sees it, as a fraction of its distance. Boxes get as much margin."""


@struct
class MeshQueryRay:
    """Where a ray hits a mesh: at `t` times its direction, on a `face` whose first corners have the weights `u`, `v`.

    `sign` is 1 if it hits the front of the face and -1 if the back. Without a `result`, all is zero.
    """

    result: bool
    sign: float32
    face: int32
    t: float32
    u: float32
    v: float32
    normal: vec3


@struct
class Cast:
    mesh: MeshRecord
    beam: Beam
    frame: mat33
    reach: float32
    leaf: int32
    hits: int32


@for_both_children
@helper
def cast_intersects(search: Cast, box: Box) -> tuple[bool, float32]:
    return beam_intersects(search.beam, search.reach, box)


@helper
def hit_within_reach(search: Cast, leaf: int32) -> tuple[bool, float32]:
    hits, _, height = ray_through(search.beam.start, search.frame, leaf_triangle(search.mesh, leaf))
    return hits & (height >= 0.0) & (height < search.reach), height


@helper
def keep_nearest(search: ref[Cast], leaf: int32) -> bool:
    is_hit, height = hit_within_reach(search, leaf)
    if is_hit:
        search.reach, search.leaf = height, leaf
    return False


@helper
def stop_at_any(search: ref[Cast], leaf: int32) -> bool:
    is_hit, _ = hit_within_reach(search, leaf)
    search.hits = int32(is_hit)
    return is_hit


@helper
def count_all(search: ref[Cast], leaf: int32) -> bool:
    search.hits += int32(hit_within_reach(search, leaf)[0])
    return False


@helper
def cast_ray(mesh: MeshRecord, start: vec3, direction: vec3, max_t: float32, root: int32, visit: Any) -> Cast:
    bounds = peek(mesh.tree.boxes, int32(1)) if len(mesh.tree.items) > 0 else Box()
    beam = beam_along(start, direction, ROUNDING * max(furthest_corner(start, bounds)))
    search = Cast(mesh, beam, frame_along(direction), min(max_t, FAR) * beam.speed, -1, 0)
    cursor = start_at(mesh.tree, root)
    if not (isfinite(start) & isfinite(direction) & (max_t > 0.0) & (beam.speed > 0.0)):
        cursor.node = 0
    walk(mesh.tree, cursor, search, cast_intersects, visit)
    return search


@helper
def first_hit(mesh: MeshRecord, start: vec3, direction: vec3, max_t: float32, root: int32) -> MeshQueryRay:
    leaf = kept(cast_ray(mesh, start, direction, max_t, root, keep_nearest).leaf)
    if leaf < 0:
        return MeshQueryRay()
    triangle, face = found_triangle(mesh, leaf)
    frame = frame_along(direction)
    normal = area_normal(triangle)
    _, weights, height = ray_through(start, frame, triangle)
    side = 1.0 if dot(normal, direction) < 0.0 else -1.0
    return MeshQueryRay(True, side, face, height / dot(frame[2], direction), weights[0], weights[1], normalize(normal))


@builtin
def mesh_query_ray(id: uint64, start: vec3, dir: vec3, max_t: float32, root: int32 = -1) -> MeshQueryRay:
    """Find where a ray first hits a mesh, from either side, short of ``max_t`` times its direction.

    The form with more parameters assigns to them if there is a hit, and returns whether there is.
    """
    return first_hit(mesh_of(id), start, dir, max_t, root)


@builtin
def mesh_query_ray(
    id: uint64,
    start: vec3,
    dir: vec3,
    max_t: float32,
    t: ref[float32],
    bary_u: ref[float32],
    bary_v: ref[float32],
    sign: ref[float32],
    normal: ref[vec3],
    face: ref[int32],
    root: int32 = -1,
) -> bool:
    hit = mesh_query_ray(id, start, dir, max_t, root)
    if hit.result:
        t, bary_u, bary_v, sign, normal, face = hit.t, hit.u, hit.v, hit.sign, hit.normal, hit.face
    return hit.result


@builtin
def mesh_query_ray_anyhit(id: uint64, start: vec3, dir: vec3, max_t: float32, root: int32 = -1) -> bool:
    """Return whether a ray hits a mesh short of ``max_t`` times its direction."""
    return kept(cast_ray(mesh_of(id), start, dir, max_t, root, stop_at_any).hits) > 0


@builtin
def mesh_query_ray_count_intersections(id: uint64, start: vec3, dir: vec3, root: int32 = -1) -> int32:
    """Return how many faces a ray hits. Through an edge or a corner exactly, it hits every face there."""
    return kept(cast_ray(mesh_of(id), start, dir, FAR, root, count_all).hits)
