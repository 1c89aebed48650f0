"""What a tree needs to know of a mesh's faces."""

from treadle.geometry.kernels.common import build_kernel
from treadle.geometry.kernels.trees import TOP_NODES, levels
from treadle.geometry.queries.boxes import centre_of
from treadle.geometry.queries.triangles import Triangle, area_normal
from treadle.geometry.records import Box, Moments
from treadle.library.definitions import helper
from treadle.library.intrinsics import require, tid
from treadle.library.linear_algebra import outer
from treadle.library.scalar_math import isfinite
from treadle.runtime.arrays import array
from treadle.runtime.launching import launch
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
    centres[tid()] = centre_of(checked_face(points, indices, tid())[1])


@build_kernel
def fit_faces(
    points: array[vec3], indices: array[int32], faces: array[int32], corners: array[vec4i], leaves: array[Box]
):
    leaf = tid()
    own, leaves[leaf] = checked_face(points, indices, faces[leaf])
    corners[leaf] = vec4i(own, faces[leaf])


@build_kernel
def weigh_faces(points: array[vec3], corners: array[vec4i], boxes: array[Box], moments: array[Moments]):
    leaf = tid()
    triangle = Triangle(*[points[corners[leaf][k]] for k in (0, 1, 2)])
    normal, centroid = 0.5 * area_normal(triangle), (triangle.a + triangle.b + triangle.c) / 3.0
    moments[leaf] = Moments(normal, outer(centroid - centre_of(boxes[leaf]), normal))


@helper
def weigh_parent(boxes: array[Box], node: int32, left: Moments, right: Moments) -> Moments:
    spread = left.spread + right.spread
    for k, child in enumerate((left, right)):
        spread += outer(centre_of(boxes[2 * node + k]) - centre_of(boxes[node]), child.normal)
    return Moments(left.normal + right.normal, spread)


@build_kernel
def weigh_level(boxes: array[Box], first: int32, children: array[Moments], parents: array[Moments]):
    k = tid()
    parents[k] = weigh_parent(boxes, first + k, children[2 * k], children[2 * k + 1])


@build_kernel
def weigh_top(boxes: array[Box], count: int32, moments: array[Moments]):
    for node in range(count - 1, 0, -1):
        moments[node] = weigh_parent(boxes, node, moments[2 * node], moments[2 * node + 1])


def find_moments(points: array, corners: array, boxes: array, moments: array) -> None:
    count = len(corners)
    launch(weigh_faces, count, [points, corners, boxes[count:]], [moments[count:]])
    for children, parents in levels(count):
        launch(weigh_level, parents.stop - parents.start, [boxes, parents.start, moments[children]], [moments[parents]])
    launch(weigh_top, 1, [boxes, min(count, TOP_NODES)], [moments])
