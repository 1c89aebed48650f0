"""What a tree needs to know of a mesh's faces.

The nodes from `m` up to `2 * m`, where `m` is a quarter of the faces, have all leaves below them and at most four each.
A thread fits one of these *quads* with all that lies below it, in its registers.
"""

from typing import Any

from treadle.geometry.kernels.trees import descendants
from treadle.geometry.queries.boxes import about_axis, centre_of, furthest_corner, greater, lesser, union
from treadle.geometry.queries.intrinsics import either, peek
from treadle.geometry.queries.triangles import Triangle, area_normal
from treadle.geometry.records import Box, Children, Coin, Coins, Moments
from treadle.library.definitions import helper
from treadle.library.intrinsics import require, tid
from treadle.library.linear_algebra import dot, length, length_sq, outer
from treadle.library.scalar_math import isfinite, sqrt
from treadle.runtime.api.array import array, array2d
from treadle.types.functions import Function
from treadle.types.named import vec3, vec3i, vec4i
from treadle.types.scalars import int32, uint32
from treadle.utils.common import build_kernel

FLOAT_MAX = 3.4e38
ROUNDING = 1e-6
"""A coin is larger by this part of its size."""


@helper
def checked_face(points: array[vec3], faces: array[vec3i], face: int32) -> tuple[vec3i, Triangle]:
    """The indices of a face's corners, and its triangle."""
    corners = faces[uint32(face)]
    missing = "the `indices` of a mesh hold {value}, which is out of range for its `points`"
    a, b, c = [peek(points, require(uint32(k) < uint32(len(points)), k, IndexError, missing)) for k in corners]
    if not isfinite(sum(a + b + c)):
        for index, point in zip(corners, (a, b, c)):
            require(isfinite(point), index, ValueError, "point {value} of a mesh is NaN or infinite")
    return corners, Triangle(a, b, c)


@helper
def box_of(triangle: Triangle) -> Box:
    """The bounding box of a triangle."""
    a, b, c = [Box(corner, corner) for corner in (triangle.a, triangle.b, triangle.c)]
    return union(union(a, b), c)


@build_kernel
def find_face_centres(points: array[vec3], faces: array[vec3i], centres: array[vec3]):
    """Find the centre of each face's box."""
    centres[tid()] = centre_of(box_of(checked_face(points, faces, tid())[1]))


@helper
def fitted_leaf(points: array[vec3], faces: array[vec3i], items: array[int32], node: int32, corners: Any) -> Triangle:
    """Store the corners of a leaf, and return its triangle. A node below the leaves stands for the leaf above it."""
    count = len(items)
    for _ in (0, 1):
        node = either(node < 2 * count, node, node >> 1)
    face = items[uint32(node - count)]
    own, triangle = checked_face(points, faces, face)
    corners[uint32(node - count)] = vec4i(own, face)
    return triangle


@build_kernel
def fit_quads(
    points: array[vec3],
    faces: array[vec3i],
    items: array[int32],
    corners: array[vec4i],
    leaf_boxes: array2d[Children],
    pair_boxes: array[Children],
    boxes: array[Box],
    pair_coins: array[Coins],
    coins: array[Coin],
):
    """Give each quad and its children their boxes and coins, and its leaves their boxes and corners."""
    quad = tid()
    a, b, c, d = [fitted_leaf(points, faces, items, 4 * (len(boxes) + quad) + k, corners) for k in (0, 1, 2, 3)]
    leaf_boxes[quad, 0], leaf_boxes[quad, 1] = Children(box_of(a), box_of(b)), Children(box_of(c), box_of(d))
    left, right = union(box_of(a), box_of(b)), union(box_of(c), box_of(d))
    pair_boxes[quad], boxes[quad] = Children(left, right), union(left, right)
    to_left, to_right = aligned_sum(area_normal(a), area_normal(b)), aligned_sum(area_normal(c), area_normal(d))
    pair_coins[quad] = Coins(coin_around((a, b), left, to_left), coin_around((c, d), right, to_right))
    coins[quad] = coin_around((a, b, c, d), union(left, right), aligned_sum(to_left, to_right))


class Summary:
    """The kernels that give each parent its box, and a value, from those of its children."""

    def __init__(self, of_parent: Function) -> None:
        @helper
        def joined(boxes: Children, left: Any, right: Any) -> tuple[Box, Any]:
            box = union(boxes.left, boxes.right)
            return box, of_parent(box, ((boxes.left, left), (boxes.right, right)))

        @build_kernel
        def at_level(child_boxes: array[Box], children: array[Any], boxes: array[Box], values: array[Any]):
            k = tid()
            boxes[k], values[k] = joined(peek(child_boxes, k, Children), children[2 * k], children[2 * k + 1])

        @build_kernel
        def in_subtrees(first: int32, height: int32, count: int32, boxes: array[Box], values: array[Any]):
            for level in range(height - 1, -1, -1):
                for k in descendants(first + tid(), level, count):
                    children = Children(boxes[2 * k], boxes[2 * k + 1])
                    boxes[k], values[k] = joined(children, values[2 * k], values[2 * k + 1])

        self.at_level = at_level
        self.in_subtrees = in_subtrees


@helper
def aligned_sum(a: vec3, b: vec3) -> vec3:
    """The sum of two normals, one of which is turned round if they oppose each other."""
    return a + either(dot(a, b) < 0.0, -b, b)


@helper
def unit_or_up(direction: vec3) -> vec3:
    """A direction scaled to unit length, or the z axis if it is degenerate."""
    squared = length_sq(direction)
    unit = direction * (1.0 / sqrt(greater(squared, 1e-35)))
    return either((squared > 1e-35) & (squared < 1e35), unit, vec3(0.0, 0.0, 1.0))


@helper
def coin_around(triangles: tuple, box: Box, direction: vec3) -> Coin:
    """The bounding cylinder of some triangles."""
    normal = unit_or_up(direction)
    low, high, squared = FLOAT_MAX, -FLOAT_MAX, 0.0
    for triangle in triangles:
        for corner in (triangle.a, triangle.b, triangle.c):
            offset = corner - centre_of(box)
            height = dot(offset, normal)
            low, high = lesser(low, height), greater(high, height)
            squared = greater(squared, length_sq(offset - normal * height))
    radius = sqrt(squared)
    rounding = ROUNDING * (radius + greater(high, -low))
    return Coin(normal, low - rounding, high + rounding, radius + rounding)


@helper
def coin_of_parent(box: Box, children: tuple) -> Coin:
    """It holds as much of the children's coins as lies within its box."""
    normal = unit_or_up(aligned_sum(*[coin.normal * (coin.radius * coin.radius) for _, coin in children]))
    corner = furthest_corner(centre_of(box), box)
    reach = dot(abs(normal), corner)
    low, high, radius = reach, -reach, 0.0
    for own, coin in children:
        height, aside = about_axis(centre_of(own) - centre_of(box), normal)
        cosine, sine = about_axis(coin.normal, normal)
        low = lesser(low, height + lesser(cosine * coin.low, cosine * coin.high) - sine * coin.radius)
        high = greater(high, height + greater(cosine * coin.low, cosine * coin.high) + sine * coin.radius)
        radius = greater(radius, aside + coin.radius + sine * greater(-coin.low, coin.high))
    low, high, radius = greater(low, -reach), lesser(high, reach), lesser(radius, length(corner))
    rounding = ROUNDING * length(corner)
    return Coin(normal, low - rounding, high + rounding, radius + rounding)


@build_kernel
def find_face_moments(points: array[vec3], corners: array[vec4i], boxes: array[Box], moments: array[Moments]):
    """Give each leaf the moments of its triangle about the centre of its box."""
    leaf = tid()
    a, b, c = [points[uint32(corners[leaf][k])] for k in (0, 1, 2)]
    normal = 0.5 * area_normal(Triangle(a, b, c))
    moments[leaf] = Moments(normal, outer((a + b + c) / 3.0 - centre_of(boxes[leaf]), normal))


@helper
def moments_of_parent(box: Box, children: tuple) -> Moments:
    """The sum of the children's moments, about the centre of the parent's box."""
    spreads = [moments.spread + outer(centre_of(own) - centre_of(box), moments.normal) for own, moments in children]
    return Moments(sum([moments.normal for _, moments in children]), sum(spreads))


COINS = Summary(coin_of_parent)
MOMENTS = Summary(moments_of_parent)
