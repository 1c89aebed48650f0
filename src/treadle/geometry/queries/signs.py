"""Four ways to tell whether a point is inside a mesh."""

import math

from treadle.geometry.queries.boxes import FAR, centre_of, squared_gap
from treadle.geometry.queries.faces import blend, leaf_triangle
from treadle.geometry.queries.intrinsics import peek
from treadle.geometry.queries.rays import cast_ray, count_all, keep_nearest
from treadle.geometry.queries.traversal import for_both_children, next_pending, search_tree
from treadle.geometry.queries.triangles import area_normal, nearest_on_triangle, solid_angle
from treadle.geometry.records import Box, MeshRecord
from treadle.library.definitions import helper
from treadle.library.linear_algebra import dot, length, length_sq, normalize, trace
from treadle.library.random import rand_init, randf
from treadle.library.scalar_math import atan2, sqrt
from treadle.types.generics import ref
from treadle.types.named import vec3
from treadle.types.scalars import float32, int32
from treadle.types.structs import struct


@helper
def is_inside_by_rays(mesh: MeshRecord, point: vec3) -> bool:
    """Whether most of three rays along the axes first hit the back of a face."""
    inside, outside = 0, 0
    while max(inside, outside) < 2:
        direction = vec3([float32(inside + outside == axis) for axis in (0, 1, 2)])
        leaf = cast_ray(mesh, point, direction, FAR, -1, keep_nearest).leaf
        is_behind = leaf >= 0 and dot(area_normal(leaf_triangle(mesh, leaf)), direction) > 0.0
        inside, outside = inside + int32(is_behind), outside + int32(not is_behind)
    return inside > outside


@helper
def is_inside_by_parity(mesh: MeshRecord, point: vec3, rays: int32, jitter: float32) -> bool:
    state = rand_init(1)
    odd = 0
    cast = 0
    while cast < rays:
        direction = vec3([1.0 + jitter * randf(state, -1.0, 1.0) for _ in (0, 1, 2)])
        odd += cast_ray(mesh, point, direction, FAR, -1, count_all).hits & 1
        cast += 1
    return 2 * odd >= rays


@struct
class Fan:
    """The faces around a point of a mesh."""

    mesh: MeshRecord
    point: vec3
    reach: float32
    """The squared distance within which points count as the same."""
    normal: vec3


@for_both_children
@helper
def fan_intersects(fan: Fan, box: Box) -> tuple[bool, float32]:
    return squared_gap(fan.point, box) <= fan.reach, 0.0


@helper
def add_to_fan(fan: ref[Fan], leaf: int32) -> bool:
    triangle = leaf_triangle(fan.mesh, leaf)
    if nearest_on_triangle(fan.point, triangle)[1] <= fan.reach:
        a, b, c = triangle.a, triangle.b, triangle.c
        normal = area_normal(triangle)
        # At an edge a face takes up half a turn, and at a corner its angle there.
        sine, cosine = 0.0, -1.0
        for corner, first, second in ((a, b, c), (b, c, a), (c, a, b)):
            if length_sq(corner - fan.point) <= fan.reach:
                sine, cosine = length(normal), dot(first - corner, second - corner)
        fan.normal += normalize(normal) * atan2(sine, cosine)
    return False


@helper
def is_inside_by_normal(mesh: MeshRecord, point: vec3, leaf: int32, epsilon: float32) -> bool:
    """Whether a point is behind the faces that join at its nearest point, each weighted by its angle there."""
    triangle = leaf_triangle(mesh, leaf)
    weights, _ = nearest_on_triangle(point, triangle)
    nearest = blend(triangle, weights[0], weights[1])
    normal = area_normal(triangle)
    a, b, c = triangle.a, triangle.b, triangle.c
    edges = vec3(length(b - a), length(c - b), length(a - c))
    if min(weights) <= epsilon or length(normal) <= epsilon * length_sq(edges):
        tolerance = epsilon * min(edges) + 1e-6 * max(max(max(abs(a), abs(b)), abs(c)))
        normal = search_tree(
            mesh.tree, -1, Fan(mesh, nearest, tolerance * tolerance), fan_intersects, add_to_fan
        ).normal
    return dot(point - nearest, normal) < 0.0


@helper
def winding_number(mesh: MeshRecord, point: vec3, accuracy: float32) -> float32:
    """How often a mesh wraps around a point. Nodes more than `accuracy` radii away count by their moments."""
    count = len(mesh.tree.items)
    total = 0.0
    node, trail = min(count, 1), 0
    while node > 0:
        box = peek(mesh.tree.boxes, node)
        offset = centre_of(box) - point
        squared = length_sq(offset)
        is_far = squared > 0.25 * accuracy * accuracy * length_sq(box.upper - box.lower)
        if node >= count:
            total += solid_angle(point, leaf_triangle(mesh, node - count))
        elif is_far:
            moments = peek(mesh.moments, node)
            second = trace(moments.spread) - 3.0 * dot(offset, moments.spread * offset) / squared
            total += (dot(offset, moments.normal) + second) / (squared * sqrt(squared))
        node, trail = next_pending(node, trail) if is_far | (node >= count) else (2 * node, 2 * trail + 1)
    return total / (4.0 * math.pi)
