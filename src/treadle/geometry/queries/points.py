"""The points of a mesh that are nearest to a point and furthest from it."""

from treadle.geometry.queries.access import kept, mesh_of
from treadle.geometry.queries.boxes import (
    FAR,
    centre_of,
    furthest_corner,
    greater,
    lesser,
    squared_gap,
    squared_gap_to_coin,
)
from treadle.geometry.queries.faces import found_triangle, leaf_triangle
from treadle.geometry.queries.intrinsics import peek
from treadle.geometry.queries.signs import is_inside_by_normal, is_inside_by_parity, is_inside_by_rays, winding_number
from treadle.geometry.queries.traversal import for_both_children, search_tree
from treadle.geometry.queries.triangles import is_over, nearest_on_triangle, sliding_weights
from treadle.geometry.records import Box, Children, Coins, MeshRecord
from treadle.library.definitions import helper
from treadle.library.linear_algebra import length_sq
from treadle.library.scalar_math import clamp, isfinite, sqrt
from treadle.types.functions import builtin
from treadle.types.generics import ref
from treadle.types.named import vec3
from treadle.types.scalars import float32, int32, uint64
from treadle.types.structs import struct

ROUNDING = 5e-7
"""A bound on the error of a squared distance to a face, for each unit of that distance and of that to a corner."""


@struct
class MeshQueryPoint:
    """A point of a mesh, on a `face` whose first two corners have the weights `u` and `v` there.

    `sign` is -1 if the query's point is inside the mesh and 1 if outside. Without a `result`, all is zero.
    """

    result: bool
    sign: float32
    face: int32
    u: float32
    v: float32


@struct
class Probe:
    mesh: MeshRecord
    point: vec3
    best: float32
    """The squared distance to beat."""
    leaf: int32
    corner: int32


@helper
def may_be_nearer(probe: Probe, node: int32, children: Children) -> tuple[bool, float32, bool, float32]:
    left, right = squared_gap(probe.point, children.left), squared_gap(probe.point, children.right)
    # From afar, hundreds of the boxes around a slanting surface reach nearer than it does. Few of their coins do.
    nearer = lesser(left, right)
    is_far = nearer > 2.0 * length_sq(children.left.upper - children.left.lower)
    if (nearer < probe.best) & is_far & (2 * node < len(probe.mesh.coins)):
        coins = peek(probe.mesh.coins, node, Coins)
        left = greater(squared_gap_to_coin(probe.point, children.left, coins.left), left)
        right = greater(squared_gap_to_coin(probe.point, children.right, coins.right), right)
    # The gaps alone are a poor guide to which child holds the nearest face, since a loose bound makes a small one.
    to_left, to_right = [length_sq(probe.point - centre_of(box)) for box in (children.left, children.right)]
    return left < probe.best, left + to_left, right < probe.best, right + to_right


@helper
def keep_nearer(probe: ref[Probe], leaf: int32) -> bool:
    triangle = leaf_triangle(probe.mesh, leaf)
    _, squared = nearest_on_triangle(probe.point, triangle)
    if squared < probe.best:
        # Near a seam, rounding makes the edges of the neighbours as near as the face that the point is over.
        rounding = ROUNDING * sqrt(squared) * sqrt(length_sq(probe.point - triangle.a))
        score = squared if is_over(probe.point, triangle) else squared + rounding
        if score < probe.best or probe.leaf < 0:
            probe.best, probe.leaf = min(score, probe.best), leaf
    return False


@for_both_children
@helper
def may_be_further(probe: Probe, box: Box) -> tuple[bool, float32]:
    squared = length_sq(furthest_corner(probe.point, box))
    return squared > probe.best, -squared


@helper
def keep_further(probe: ref[Probe], leaf: int32) -> bool:
    triangle = leaf_triangle(probe.mesh, leaf)
    for k, corner in enumerate((triangle.a, triangle.b, triangle.c)):
        squared = length_sq(corner - probe.point)
        if squared > probe.best:
            probe.best, probe.leaf, probe.corner = squared, leaf, k
    return False


@helper
def nearest_point(mesh: MeshRecord, point: vec3, max_dist: float32) -> tuple[MeshQueryPoint, int32]:
    """The point, with no sign, and its leaf."""
    reach = min(max_dist, FAR) if isfinite(point) & (max_dist > 0.0) else 0.0
    leaf = kept(search_tree(mesh.tree, -1, Probe(mesh, point, reach * reach, -1), may_be_nearer, keep_nearer).leaf)
    if leaf < 0:
        return MeshQueryPoint(), leaf
    triangle, face = found_triangle(mesh, leaf)
    weights = sliding_weights(point, triangle)
    return MeshQueryPoint(True, 0.0, face, weights[0], weights[1]), leaf


@helper
def sign_for(is_inside: bool) -> float32:
    return float32(kept(-1 if is_inside else 1))


@helper
def assigned(found: MeshQueryPoint, sign: ref[float32], face: ref[int32], u: ref[float32], v: ref[float32]) -> bool:
    if found.result:
        sign, face, u, v = found.sign, found.face, found.u, found.v
    return found.result


@builtin
def mesh_query_point_no_sign(id: uint64, point: vec3, max_dist: float32) -> MeshQueryPoint:
    """Find the nearest point of a mesh, if that is nearer than ``max_dist``. Its ``sign`` is 0."""
    return nearest_point(mesh_of(id), point, max_dist)[0]


@builtin
def mesh_query_furthest_point_no_sign(id: uint64, point: vec3, min_dist: float32) -> MeshQueryPoint:
    """Find the furthest point of a mesh, if that is further than ``min_dist``. Its ``sign`` is 0."""
    mesh = mesh_of(id)
    least = clamp(min_dist, -1.0, FAR) if isfinite(point) else FAR
    probe = search_tree(mesh.tree, -1, Probe(mesh, point, least * abs(least), -1), may_be_further, keep_further)
    leaf, corner = kept(probe.leaf), kept(probe.corner)
    if leaf < 0 or not isfinite(point):
        return MeshQueryPoint()
    return MeshQueryPoint(True, 0.0, peek(mesh.corners, leaf)[3], float32(corner == 0), float32(corner == 1))


@builtin
def mesh_query_point(id: uint64, point: vec3, max_dist: float32) -> MeshQueryPoint:
    """Find the nearest point of a mesh, with a sign from the faces that three rays along the axes hit first."""
    mesh = mesh_of(id)
    found, _ = nearest_point(mesh, point, max_dist)
    if found.result:
        found.sign = sign_for(is_inside_by_rays(mesh, point))
    return found


@builtin
def mesh_query_point_sign_parity(
    id: uint64, point: vec3, max_dist: float32, n_sample: int32 = 1, perturbation_scale: float32 = 0.1
) -> MeshQueryPoint:
    """Find the nearest point of a mesh, with a sign from whether rays hit an odd number of faces.

    The point is inside if half or more of ``n_sample`` rays do. Each component of their directions is 1, give or take
    ``perturbation_scale``, and they are the same in every call.
    """
    mesh = mesh_of(id)
    found, _ = nearest_point(mesh, point, max_dist)
    if found.result:
        found.sign = sign_for(is_inside_by_parity(mesh, point, n_sample, perturbation_scale))
    return found


@builtin
def mesh_query_point_sign_normal(id: uint64, point: vec3, max_dist: float32, epsilon: float32 = 1e-3) -> MeshQueryPoint:
    """Find the nearest point of a mesh, with a sign from the normals of the faces that join there.

    Those are the faces within ``epsilon`` times the length of the nearest one's shortest edge.
    """
    mesh = mesh_of(id)
    found, leaf = nearest_point(mesh, point, max_dist)
    if found.result:
        found.sign = sign_for(is_inside_by_normal(mesh, point, leaf, epsilon))
    return found


@builtin
def mesh_query_point_sign_winding_number(
    id: uint64, point: vec3, max_dist: float32, accuracy: float32 = 2.0, threshold: float32 = 0.5
) -> MeshQueryPoint:
    """Find the nearest point of a mesh. The point is inside if the mesh winds around it more than ``threshold`` times.

    Parts that are over ``accuracy`` times their radius away are approximated. A mesh that was made without
    ``support_winding_number`` gives the sign that ``mesh_query_point`` does.
    """
    mesh = mesh_of(id)
    found, _ = nearest_point(mesh, point, max_dist)
    if found.result:
        if len(mesh.moments) > 0:
            is_inside = winding_number(mesh, point, accuracy) > threshold
        else:
            is_inside = is_inside_by_rays(mesh, point)
        found.sign = sign_for(is_inside)
    return found


# The forms that assign to their parameters if they find a point, and return whether they do.

Sign, Face, Weight = ref[float32], ref[int32], ref[float32]


@builtin
def mesh_query_point_no_sign(
    id: uint64, point: vec3, max_dist: float32, face: Face, bary_u: Weight, bary_v: Weight
) -> bool:
    return assigned(mesh_query_point_no_sign(id, point, max_dist), 0.0, face, bary_u, bary_v)


@builtin
def mesh_query_furthest_point_no_sign(
    id: uint64, point: vec3, min_dist: float32, face: Face, bary_u: Weight, bary_v: Weight
) -> bool:
    return assigned(mesh_query_furthest_point_no_sign(id, point, min_dist), 0.0, face, bary_u, bary_v)


@builtin
def mesh_query_point(
    id: uint64, point: vec3, max_dist: float32, inside: Sign, face: Face, bary_u: Weight, bary_v: Weight
) -> bool:
    return assigned(mesh_query_point(id, point, max_dist), inside, face, bary_u, bary_v)


@builtin
def mesh_query_point_sign_parity(
    id: uint64,
    point: vec3,
    max_dist: float32,
    inside: Sign,
    face: Face,
    bary_u: Weight,
    bary_v: Weight,
    n_sample: int32 = 1,
    perturbation_scale: float32 = 0.1,
) -> bool:
    found = mesh_query_point_sign_parity(id, point, max_dist, n_sample, perturbation_scale)
    return assigned(found, inside, face, bary_u, bary_v)


@builtin
def mesh_query_point_sign_normal(
    id: uint64,
    point: vec3,
    max_dist: float32,
    inside: Sign,
    face: Face,
    bary_u: Weight,
    bary_v: Weight,
    epsilon: float32 = 1e-3,
) -> bool:
    return assigned(mesh_query_point_sign_normal(id, point, max_dist, epsilon), inside, face, bary_u, bary_v)


@builtin
def mesh_query_point_sign_winding_number(
    id: uint64,
    point: vec3,
    max_dist: float32,
    inside: Sign,
    face: Face,
    bary_u: Weight,
    bary_v: Weight,
    accuracy: float32 = 2.0,
    threshold: float32 = 0.5,
) -> bool:
    found = mesh_query_point_sign_winding_number(id, point, max_dist, accuracy, threshold)
    return assigned(found, inside, face, bary_u, bary_v)
