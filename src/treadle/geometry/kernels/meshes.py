"""What a tree needs to know of a mesh's faces."""

from typing import Any

from treadle.geometry.kernels.common import build_kernel
from treadle.geometry.queries.boxes import about_axis, centre_of, furthest_corner
from treadle.geometry.queries.intrinsics import peek
from treadle.geometry.queries.triangles import Triangle, area_normal
from treadle.geometry.records import Box, Coin, Moments
from treadle.library.definitions import helper
from treadle.library.intrinsics import require, tid
from treadle.library.linear_algebra import dot, length, normalize, outer
from treadle.library.scalar_math import isfinite
from treadle.runtime.api.array import array
from treadle.types.functions import Function
from treadle.types.named import vec3, vec3i, vec4i
from treadle.types.scalars import int32, uint32


@helper
def checked_face(points: array[vec3], indices: array[int32], face: int32) -> tuple[vec3i, Box]:
    """The indices of a face's corners, and its box."""
    corners = vec3i([indices[3 * face + k] for k in (0, 1, 2)])
    for index in corners:
        exists = uint32(index) < uint32(len(points))
        require(
            exists, index, IndexError, "the `indices` of a mesh hold {value}, which is out of range for its `points`"
        )
    a, b, c = [points[uint32(index)] for index in corners]
    for index, point in zip(corners, (a, b, c)):
        require(isfinite(point), index, ValueError, "point {value} of a mesh is NaN or infinite")
    return corners, Box(min(min(a, b), c), max(max(a, b), c))


@build_kernel
def find_face_centres(points: array[vec3], indices: array[int32], centres: array[vec3]):
    """Find the centre of each face's box."""
    centres[tid()] = centre_of(checked_face(points, indices, tid())[1])


@build_kernel
def fit_faces(
    points: array[vec3], indices: array[int32], faces: array[int32], corners: array[vec4i], leaves: array[Box]
):
    """Give each leaf the corners and the box of its face."""
    leaf = tid()
    own, leaves[leaf] = checked_face(points, indices, faces[leaf])
    corners[leaf] = vec4i(own, faces[leaf])


class Summary:
    """The kernels that give each node a value: a leaf by its triangle, and a parent by its children."""

    def __init__(self, of_face: Function, of_parent: Function) -> None:
        @build_kernel
        def at_leaves(points: array[vec3], corners: array[vec4i], boxes: array[Box], values: array[Any]):
            leaf = tid()
            values[leaf] = of_face(Triangle(*[points[uint32(corners[leaf][k])] for k in (0, 1, 2)]), boxes[leaf])

        @build_kernel
        def at_level(boxes: array[Box], first: int32, children: array[Any], parents: array[Any]):
            k, node = tid(), first + tid()
            both = [(peek(boxes, 2 * node + side), peek(children, 2 * k + side)) for side in (0, 1)]
            parents[k] = of_parent(peek(boxes, node), both)

        @build_kernel
        def at_top(boxes: array[Box], count: int32, values: array[Any]):
            for node in range(count - 1, 0, -1):
                values[node] = of_parent(boxes[node], [(boxes[k], values[k]) for k in (2 * node, 2 * node + 1)])

        self.at_leaves = at_leaves
        self.at_level = at_level
        self.at_top = at_top


@helper
def unit_or_up(direction: vec3) -> vec3:
    """A direction scaled to unit length, or the z axis if it is degenerate."""
    size = max(abs(direction))
    return normalize(direction / size) if size > 1e-30 and size < 1e30 else vec3(0.0, 0.0, 1.0)


@helper
def coin_of_face(triangle: Triangle, box: Box) -> Coin:
    """The bounding cylinder of a triangle."""
    normal = unit_or_up(area_normal(triangle))
    parts = [about_axis(corner - centre_of(box), normal) for corner in (triangle.a, triangle.b, triangle.c)]
    heights, radii = [vec3([part[k] for part in parts]) for k in (0, 1)]
    return Coin(normal, min(heights), max(heights), max(radii))


@helper
def coin_of_parent(box: Box, children: tuple) -> Coin:
    """It holds as much of the children's coins as lies within its box."""
    first, second = [coin.normal * (coin.radius * coin.radius) for _, coin in children]
    normal = unit_or_up(first + second if dot(first, second) >= 0.0 else first - second)
    corner = furthest_corner(centre_of(box), box)
    reach = dot(abs(normal), corner)
    low, high, radius = reach, -reach, 0.0
    for own, coin in children:
        height, aside = about_axis(centre_of(own) - centre_of(box), normal)
        cosine, sine = about_axis(coin.normal, normal)
        low = min(low, height + min(cosine * coin.low, cosine * coin.high) - sine * coin.radius)
        high = max(high, height + max(cosine * coin.low, cosine * coin.high) + sine * coin.radius)
        radius = max(radius, aside + coin.radius + sine * max(-coin.low, coin.high))
    rounding = 1e-6 * length(corner)
    return Coin(
        normal, max(low, -reach) - rounding, min(high, reach) + rounding, min(radius, length(corner)) + rounding
    )


@helper
def moments_of_face(triangle: Triangle, box: Box) -> Moments:
    """The moments of a triangle about the centre of its box."""
    normal, centroid = 0.5 * area_normal(triangle), (triangle.a + triangle.b + triangle.c) / 3.0
    return Moments(normal, outer(centroid - centre_of(box), normal))


@helper
def moments_of_parent(box: Box, children: tuple) -> Moments:
    """The sum of the children's moments, about the centre of the parent's box."""
    spreads = [moments.spread + outer(centre_of(own) - centre_of(box), moments.normal) for own, moments in children]
    return Moments(sum([moments.normal for _, moments in children]), sum(spreads))


COINS = Summary(coin_of_face, coin_of_parent)
MOMENTS = Summary(moments_of_face, moments_of_parent)
