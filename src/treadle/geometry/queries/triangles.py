"""Tests of one triangle against a point and against a ray. Weights come in the order of the corners."""

from treadle.geometry.queries.intrinsics import either
from treadle.library.definitions import helper
from treadle.library.intrinsics import stop_gradient, where
from treadle.library.linear_algebra import cross, dot, length, length_sq, matrix_from_rows
from treadle.library.scalar_math import atan2, sign
from treadle.types.named import mat33, vec3, vec3d
from treadle.types.scalars import float32
from treadle.types.structs import struct

SEAM = 1e-4
"""How far beyond an edge a point still counts as over its triangle, in units of the triangle's height there."""


@struct
class Triangle:
    a: vec3
    b: vec3
    c: vec3


@helper
def area_normal(triangle: Triangle) -> vec3:
    """The normal, as long as twice the area."""
    return cross(triangle.b - triangle.a, triangle.c - triangle.a)


@helper
def nearest_on_edge(offset: vec3, edge: vec3) -> tuple[float32, float32]:
    """How far along an edge it comes nearest to a point at `offset` from its start, and the squared distance."""
    along, squared = dot(offset, edge), length_sq(edge)
    fraction = where(along <= 0.0, 0.0, where(along >= squared, 1.0, along / squared))
    return fraction, length_sq(offset - edge * fraction)


@helper
def projection(point: vec3, triangle: Triangle) -> tuple[float32, float32, float32]:
    """The weights of `b` and `c` at the nearest point of a triangle's plane, and the number that divides both."""
    ab, ac = triangle.b - triangle.a, triangle.c - triangle.a
    normal = cross(ab, ac)
    across = cross(point - triangle.a, normal)
    return -dot(across, ac), dot(across, ab), length_sq(normal)


@helper
def is_over(point: vec3, triangle: Triangle) -> bool:
    """Whether a point lies straight over a triangle or its edges, as far as rounding lets one tell."""
    part_b, part_c, whole = projection(point, triangle)
    return min(min(part_b, part_c), whole - part_b - part_c) > -SEAM * whole


@helper
def sliding_weights(point: vec3, triangle: Triangle) -> vec3:
    """The weights of the nearest point. Straight over an edge or a corner, their derivatives are those within.

    Where a mesh goes on flat from there, those are the only ones. Elsewhere, they are those of one side.
    """
    weights, least = nearest_on_triangle(point, triangle)
    if is_over(point, triangle):
        part_b, part_c, whole = projection(point, triangle)
        free = vec3(1.0 - (part_b + part_c) / whole, part_b / whole, part_c / whole)
        ab, ac = triangle.b - triangle.a, triangle.c - triangle.a
        gap = length_sq(point - triangle.a - ab * free[1] - ac * free[2])
        if gap <= least * 1.00001 + SEAM * SEAM * length_sq(ab):  # Otherwise it is a sliver.
            return stop_gradient(weights) + (free - stop_gradient(free))
    return weights


@helper
def nearest_on_triangle(point: vec3, triangle: Triangle) -> tuple[vec3, float32]:
    """The weights of the nearest point, and its squared distance. A triangle with no area is just its edges."""
    ab, ac, offset = triangle.b - triangle.a, triangle.c - triangle.a, point - triangle.a
    on_ab, to_ab = nearest_on_edge(offset, ab)
    on_ac, to_ac = nearest_on_edge(offset, ac)
    on_bc, to_bc = nearest_on_edge(point - triangle.b, triangle.c - triangle.b)
    weights = either(to_ac < to_ab, vec3(1.0 - on_ac, 0.0, on_ac), vec3(1.0 - on_ab, on_ab, 0.0))
    least = min(to_ab, to_ac)
    weights = either(to_bc < least, vec3(0.0, 1.0 - on_bc, on_bc), weights)
    least = min(to_bc, least)

    part_b, part_c, whole = projection(point, triangle)
    if (part_b > 0.0) & (part_c > 0.0) & (part_b + part_c < whole):
        b, c = part_b / whole, part_c / whole
        inside = length_sq(offset - ab * b - ac * c)
        # The normal of a sliver is mostly rounding error, which may lead to a point that is further than an edge.
        if inside <= least * 1.00001:
            return vec3(1.0 - b - c, b, c), inside
    return weights, least


@helper
def frame_along(direction: vec3) -> mat33:
    """The shear that takes a direction to the z axis. Its last row picks the axis along which that runs most."""
    size = abs(direction)
    x, y, z = vec3(1.0, 0.0, 0.0), vec3(0.0, 1.0, 0.0), vec3(0.0, 0.0, 1.0)
    first, second, main = where(size[0] >= max(size), (y, z, x), where(size[1] >= size[2], (z, x, y), (x, y, z)))
    speed = dot(direction, main)
    slopes = direction / speed if speed != 0.0 else vec3()
    return matrix_from_rows(first - main * dot(slopes, first), second - main * dot(slopes, second), main * sign(speed))


@helper
def ray_through(start: vec3, frame: mat33, triangle: Triangle) -> tuple[bool, vec3, float32]:
    """Whether a line hits a triangle, edges included, and the weights and the height in `frame` of that point.

    Two triangles compute the same number, but for its sign, for the edge that they share, so no line passes between
    them. This is the test of Woop, Benthin and Wald.
    """
    a, b, c = [frame * (corner - start) for corner in (triangle.a, triangle.b, triangle.c)]
    xs, ys = vec3(a[0], b[0], c[0]), vec3(a[1], b[1], c[1])
    areas = cross(xs, ys)
    if (areas[0] == 0.0) | (areas[1] == 0.0) | (areas[2] == 0.0):
        areas = vec3(cross(vec3d(xs), vec3d(ys)))
    x, y, z = areas
    hits = ((x < 0.0) | (y < 0.0) | (z < 0.0)) ^ ((x > 0.0) | (y > 0.0) | (z > 0.0))
    weights = areas / (x + y + z if hits else 1.0)
    return hits, weights, dot(weights, vec3(a[2], b[2], c[2]))


@helper
def solid_angle(point: vec3, triangle: Triangle) -> float32:
    """The solid angle of a triangle, which is positive from behind it."""
    a, b, c = triangle.a - point, triangle.b - point, triangle.c - point
    p, q, r = length(a), length(b), length(c)
    return 2.0 * atan2(dot(a, cross(b, c)), p * q * r + dot(a, b) * r + dot(b, c) * p + dot(c, a) * q)
