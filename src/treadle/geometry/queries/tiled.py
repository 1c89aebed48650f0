"""Queries that a block of threads makes together. The block walks the tree once, and deals the results out."""

from typing import Any

from treadle.geometry.queries.overlaps import (
    BvhQuery,
    MeshQuery,
    bvh_query_aabb,
    bvh_query_next,
    bvh_query_ray,
    mesh_query_aabb,
    mesh_query_next,
)
from treadle.library.definitions import helper
from treadle.tiles.constructors import block_dim, tile_full
from treadle.types.functions import builtin
from treadle.types.generics import ref
from treadle.types.named import vec3
from treadle.types.scalars import int32, uint64
from treadle.types.structs import struct


@struct
class BvhQueryTiled:
    """The state of a block's query of a `Bvh`."""

    query: BvhQuery
    is_valid: bool


@struct
class MeshQueryAABBTiled:
    """The state of a block's query of a `Mesh`."""

    query: MeshQuery
    is_valid: bool


@helper
def next_tile(tiled: ref[Any], find_next: Any) -> Any:
    indices = tile_full(block_dim(), -1, int32)
    query = tiled.query
    count = 0
    index = -1
    while count < block_dim() and find_next(query, index):
        indices[count] = index
        count += 1
    tiled.query.cursor.node = query.cursor.node
    tiled.query.cursor.trail = query.cursor.trail
    tiled.is_valid = count > 0
    return indices


@builtin
def tile_bvh_query_aabb(id: uint64, low: vec3, high: vec3) -> BvhQueryTiled:
    """Begin a ``bvh_query_aabb`` for a whole block, whose threads all give the same arguments."""
    return BvhQueryTiled(bvh_query_aabb(id, low, high), True)


@builtin
def tile_bvh_query_ray(id: uint64, start: vec3, dir: vec3) -> BvhQueryTiled:
    """Begin a ``bvh_query_ray`` for a whole block, whose threads all give the same arguments."""
    return BvhQueryTiled(bvh_query_ray(id, start, dir), True)


@builtin
def tile_mesh_query_aabb(id: uint64, low: vec3, high: vec3) -> MeshQueryAABBTiled:
    """Begin a ``mesh_query_aabb`` for a whole block, whose threads all give the same arguments."""
    return MeshQueryAABBTiled(mesh_query_aabb(id, low, high), True)


@builtin
def tile_bvh_query_next(query: ref[BvhQueryTiled]) -> Any:
    """Return a tile with the next item of a query for each thread, or -1 where there are no more."""
    return next_tile(query, bvh_query_next)


@builtin
def tile_mesh_query_aabb_next(query: ref[MeshQueryAABBTiled]) -> Any:
    """Return a tile with the next face of a query for each thread, or -1 where there are no more."""
    return next_tile(query, mesh_query_next)


@builtin
def tile_query_valid(query: BvhQueryTiled) -> bool:
    """Return whether a block's query may have more to give. It is false once a tile has held nothing but -1."""
    return query.is_valid


@builtin
def tile_query_valid(query: MeshQueryAABBTiled) -> bool:
    return query.is_valid


# Their older names
bvh_query_aabb_tiled, bvh_query_ray_tiled = tile_bvh_query_aabb, tile_bvh_query_ray
bvh_query_next_tiled, mesh_query_aabb_next_tiled = tile_bvh_query_next, tile_mesh_query_aabb_next
mesh_query_aabb_tiled = tile_mesh_query_aabb
