"""Every query of a mesh against brute force, on ordinary meshes and on awkward ones."""

import numpy as np
import pytest
from geometry.brute_force import distances, ints, make_mesh, ray_hits, soup, torus, vec3s, winding_numbers

import treadle as wp


def with_degenerate_faces():
    points, faces = soup(30, seed=3)
    triangles = points[faces]
    triangles[:5, 1] = triangles[:5, 0]
    triangles[5:10] = triangles[5:10, :1]
    triangles[10:15] = np.round(triangles[10:15, :1] * 8) / 8 + np.array([0, 1, 3])[:, None] * [0.125, 0.25, -0.125]
    return triangles.reshape(-1, 3), np.concatenate([faces, faces[10:], faces[20:, ::-1]])


def nested_scales():
    """Each triangle is a little smaller than the last, which makes a tree that splits by area into a list."""
    return (soup(300, seed=4)[0] + 1) * 0.97 ** np.repeat(np.arange(300), 3)[:, None], np.arange(900).reshape(-1, 3)


MESHES = {
    "torus": torus(30, 12),
    **{f"{count} triangles": soup(count, seed=count) for count in (1, 2, 3, 6, 65, 600)},
    "degenerate": with_degenerate_faces(),
    "all the same": (soup(1)[0], np.tile([0, 1, 2], (100, 1))),
    "nested scales": nested_scales(),
}
QUERIES = np.random.default_rng(0).uniform(-1.6, 1.6, (203, 3)).astype(np.float32)
each_mesh = pytest.mark.parametrize(("points", "faces"), MESHES.values(), ids=MESHES)


@wp.struct
class Found:
    face: int
    position: wp.vec3


@wp.func
def located(mesh: wp.uint64, query: wp.MeshQueryPoint):
    if not query.result:
        return Found(-1, wp.vec3())
    return Found(query.face, wp.mesh_eval_position(mesh, query.face, query.u, query.v))


@wp.kernel
def find_extremes(
    mesh: wp.uint64, queries: wp.array[wp.vec3], limit: float, near: wp.array[Found], far: wp.array[Found]
):
    i = wp.tid()
    near[i] = located(mesh, wp.mesh_query_point_no_sign(mesh, queries[i], limit))
    far[i] = located(mesh, wp.mesh_query_furthest_point_no_sign(mesh, queries[i], 6.0 * limit))


def extremes(mesh, queries, limit):
    outputs = [wp.zeros(len(queries), dtype=Found) for _ in range(2)]
    wp.launch(find_extremes, len(queries), [mesh.id, vec3s(queries), limit], outputs)
    return [(out["face"], np.linalg.norm(out["position"] - queries, axis=1)) for out in map(wp.array.numpy, outputs)]


@each_mesh
def test_nearest_and_furthest_points(points, faces):
    mesh, each = make_mesh(points, faces), distances(QUERIES, points[faces])
    furthest = np.linalg.norm(points[faces].reshape(-1, 3) - QUERIES[:, None], axis=-1).max(axis=1)
    for limit in (0.0, 0.4, np.inf):
        (face, distance), (far_face, far_distance) = extremes(mesh, QUERIES, limit)
        found, far_found = each.min(axis=1) < limit, furthest > 6 * limit
        np.testing.assert_array_equal((face >= 0, far_face >= 0), (found, far_found))
        np.testing.assert_allclose(distance[found], each.min(axis=1)[found], atol=2e-6)
        np.testing.assert_allclose(distance[found], each[found, face[found]], atol=2e-6)
        np.testing.assert_allclose(far_distance[far_found], furthest[far_found], atol=2e-6)


def test_a_build_of_degenerate_faces_computes_nothing_that_is_not_finite(monkeypatch):
    monkeypatch.setattr(wp.config, "verify_fp", True)
    mesh = make_mesh(*with_degenerate_faces())
    assert np.isfinite(mesh._fitter.coins.numpy()["radius"][1:]).all()


def test_a_refit_follows_indices_that_are_strided():
    points, faces = soup(65, seed=1)
    indices = wp.zeros((faces.size, 2), dtype=int)[:, 1]
    mesh = wp.Mesh(vec3s(points), indices)
    indices.assign(faces.ravel())
    mesh.refit()
    np.testing.assert_allclose(extremes(mesh, QUERIES, 9.0)[0][1], distances(QUERIES, points[faces]).min(1), atol=2e-6)


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0.0), (1e6, 0.0), (1.0, 300.0)])
def test_queries_do_not_depend_on_the_unit_or_the_origin(scale, shift):
    points, faces = MESHES["torus"]
    points, queries = ((x * scale + shift).astype(np.float32) for x in (points, 3 * QUERIES))
    mesh, tolerance = make_mesh(points, faces), 1e-5 * scale + 3e-7 * shift
    (_, distance), _ = extremes(mesh, queries, np.inf)
    np.testing.assert_allclose(distance, distances(queries, points[faces]).min(axis=1), atol=tolerance)
    directions = points[faces[: len(queries)]].mean(axis=1) - queries
    expected = ray_hits(queries, directions, points[faces]).min(axis=1)
    np.testing.assert_allclose(cast(mesh, queries, directions)[0]["t"], expected, rtol=1e-4)


@wp.kernel
def cast_rays(
    mesh: wp.uint64,
    starts: wp.array[wp.vec3],
    directions: wp.array[wp.vec3],
    max_t: float,
    group: int,
    hits: wp.array[wp.MeshQueryRay],
    counts: wp.array[wp.vec2i],
):
    i, root = wp.tid(), wp.mesh_get_group_root(mesh, group)
    hits[i] = wp.mesh_query_ray(mesh, starts[i], directions[i], max_t, root)
    counts[i][0] = int(wp.mesh_query_ray_anyhit(mesh, starts[i], directions[i], max_t, root))
    counts[i][1] = wp.mesh_query_ray_count_intersections(mesh, starts[i], directions[i], root)


def cast(mesh, starts, directions, max_t=np.inf, group=-1):
    hits, counts = wp.zeros(len(starts), dtype=wp.MeshQueryRay), wp.zeros(len(starts), dtype=wp.vec2i)
    wp.launch(cast_rays, len(starts), [mesh.id, vec3s(starts), vec3s(directions), max_t, group], [hits, counts])
    return hits.numpy(), *counts.numpy().T


@each_mesh
@pytest.mark.parametrize("group", [-1, 1])
def test_rays(points, faces, group):
    rng, groups = np.random.default_rng(1), (np.arange(len(faces)) + 1) % 3
    triangles, mesh = points[faces].astype(np.float32), make_mesh(points, faces, groups=ints(groups))
    targets = triangles[rng.integers(len(faces), size=len(QUERIES))].mean(axis=1) + rng.normal(0, 0.03, QUERIES.shape)
    directions = ((targets - QUERIES) * (rng.random(QUERIES.shape) < 0.9)).astype(np.float32)
    each = np.where((groups == group) | (group < 0), ray_hits(QUERIES, directions, triangles), np.inf)
    hits, any_hits, counts = cast(mesh, QUERIES, directions, 1.01, group)
    found = each.min(axis=1) < 1.01
    assert found.any()
    np.testing.assert_array_equal((hits["result"], any_hits, counts), (found, found, np.isfinite(each).sum(axis=1)))

    hits, starts, directions = hits[found], QUERIES[found], directions[found]
    np.testing.assert_allclose(hits["t"], each.min(axis=1)[found], atol=1e-4)
    a, b, c = np.moveaxis(triangles[hits["face"]].astype(np.float64), 1, 0)
    u, v, normals = hits["u"][:, None], hits["v"][:, None], np.cross(b - a, c - a)
    np.testing.assert_allclose(a * u + b * v + c * (1 - u - v), starts + hits["t"][:, None] * directions, atol=1e-5)
    np.testing.assert_allclose(hits["normal"], normals / np.linalg.norm(normals, axis=1, keepdims=True), atol=1e-4)
    np.testing.assert_array_equal(hits["sign"], -np.sign((normals * directions).sum(axis=1)))


def cube(size):
    corners = np.array([[x, y, z] for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)]) * size
    sides = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
    return corners.astype(np.float32), np.array([side[k] for side in sides for k in (0, 1, 2, 0, 2, 3)]).reshape(-1, 3)


@pytest.mark.parametrize(
    ("points", "faces", "inside"),
    [(*torus(60, 20), (1.0, 0.02, 0.01)), (*cube(1.0), (0.0, 0.0, 0.0)), (*cube([1e3, 0.1, 1e-2]), (3.0, 0.03, 0.0))],
    ids=["torus", "cube", "blade"],
)
def test_no_ray_leaks_through_an_edge_or_a_corner(points, faces, inside):
    rng = np.random.default_rng(2)
    chosen = faces[rng.integers(len(faces), size=30_000)]
    fractions = rng.choice([0.0, 0.5, 0.501, *rng.random(50)], (len(chosen), 1))
    targets = points[chosen[:, 0]] + fractions * (points[chosen[:, 1]] - points[chosen[:, 0]])
    starts = np.array(inside) * (1 + 0.05 * rng.random(targets.shape))
    hits, any_hits, counts = cast(make_mesh(points, faces), starts, targets - starts)
    assert (hits["result"] & (any_hits > 0) & (counts > 0)).all()


@wp.kernel
def find_signs(mesh: wp.uint64, queries: wp.array[wp.vec3], signs: wp.array[wp.vec4]):
    point = queries[wp.tid()]
    by_normal, face, u, v = 0.0, 0, 0.0, 0.0
    wp.mesh_query_point_sign_normal(mesh, point, 1e6, by_normal, face, u, v)
    signs[wp.tid()] = wp.vec4(
        wp.mesh_query_point(mesh, point, 1e6).sign,
        wp.mesh_query_point_sign_parity(mesh, point, 1e6, 3).sign,
        by_normal,
        wp.mesh_query_point_sign_winding_number(mesh, point, 1e6).sign,
    )


def signs_of(mesh, queries):
    signs = wp.zeros(len(queries), dtype=wp.vec4)
    wp.launch(find_signs, len(queries), [mesh.id, vec3s(queries)], [signs])
    return signs.numpy()


def spike():
    """A thin tetrahedron with one side in many slivers, where the nearest face often looks the other way."""
    base = [(1.5, -0.2 + 0.4 * k / 8, -0.1) for k in range(9)]
    slivers = [face for k in range(2, 10) for face in ((0, k + 1, k), (1, k, k + 1))]
    points = np.array([(-0.5, 0.0, 0.0), (1.5, 0.0, 0.2), *base], np.float32)
    return points, np.array([*slivers, (0, 1, 10), (0, 2, 1)])


@pytest.mark.parametrize("support_winding_number", [True, False])
@pytest.mark.parametrize(("points", "faces"), [torus(30, 12), cube(1.0), spike()], ids=["torus", "cube", "spike"])
def test_all_signs_agree_on_a_closed_mesh(points, faces, support_winding_number):
    lattice = np.stack(np.meshgrid(*[[-2.0, -0.25, 0.0, 0.25, 2.0]] * 3), axis=-1).reshape(-1, 3)
    queries = np.concatenate([QUERIES, lattice, 0.6 * points[faces].mean(axis=1) + 0.4 * points[faces[::-1, 0]]])
    queries = queries[distances(queries, points[faces]).min(axis=1) > 1e-3]
    winding = winding_numbers(queries, points[faces])
    assert set(np.round(winding, 3)) == {0.0, 1.0}
    signs = signs_of(make_mesh(points, faces, support_winding_number=support_winding_number), queries)
    np.testing.assert_array_equal(signs, np.tile(np.where(winding > 0.5, -1.0, 1.0)[:, None], 4))


def test_the_winding_number_copes_with_holes_and_follows_a_refit():
    points, faces = torus(40, 16)
    faces = faces[np.random.default_rng(3).random(len(faces)) < 0.8]
    mesh = make_mesh(points[:, ::-1] * 2, faces, support_winding_number=True)
    mesh.points.assign(points)
    mesh.refit()
    queries = np.concatenate([QUERIES, QUERIES * [1.0, 1.0, 0.2]])
    winding = winding_numbers(queries, points[faces])
    clear = abs(winding - 0.5) > 0.03
    np.testing.assert_array_equal(signs_of(mesh, queries)[clear, 3], np.where(winding > 0.5, -1.0, 1.0)[clear])


@wp.kernel
def mark_faces(mesh: wp.uint64, centres: wp.array[wp.vec3], radius: float, marks: wp.array3d[int]):
    i = wp.tid()
    for face in wp.mesh_query_aabb(mesh, centres[i] - wp.vec3(radius), centres[i] + wp.vec3(radius)):
        marks[0, i, face] += 1
    for face in wp.mesh_query_sphere(mesh, centres[i], radius):
        marks[1, i, face] += 1


def marked(mesh, centres, radius):
    marks = wp.zeros((2, len(centres), len(mesh.indices) // 3), dtype=int)
    wp.launch(mark_faces, len(centres), [mesh.id, vec3s(centres), radius], [marks])
    return marks.numpy()


@each_mesh
def test_boxes_and_spheres_after_a_refit(points, faces):
    mesh, triangles = make_mesh(points[::-1] * 3, faces), points[faces]
    mesh.points = vec3s(points)
    by_box, by_sphere = marked(mesh, QUERIES, 0.7)
    offsets = triangles - QUERIES[:, None, None]
    np.testing.assert_array_equal(by_box, ((offsets.min(axis=2) <= 0.7) & (offsets.max(axis=2) >= -0.7)).all(axis=-1))
    np.testing.assert_array_equal(by_sphere, distances(QUERIES, triangles) <= 0.7)


@pytest.mark.parametrize("is_empty", [True, False])
def test_an_empty_mesh_or_a_query_that_is_not_finite_finds_nothing(is_empty):
    points, faces = (np.zeros((0, 3)), []) if is_empty else torus()
    mesh = make_mesh(points, faces, support_winding_number=True)
    queries = QUERIES if is_empty else np.array([[np.nan, 0, 0], [0, np.inf, 0], [np.nan] * 3], np.float32)
    assert all((face == -1).all() for limit in (0.0, 10.0) for face, _ in extremes(mesh, queries, limit))
    for starts, directions in ((queries, np.ones_like(queries)), (np.zeros_like(queries), queries)):
        hits, any_hits, counts = cast(mesh, starts, directions)
        assert not (hits["result"].any() or any_hits.any() or counts.any())
    assert not signs_of(mesh, queries).any() and not marked(mesh, queries, 5.0).any()


@wp.func
def first_velocity(mesh: wp.Mesh):
    return mesh.velocities[mesh.indices[0]] if len(mesh.velocities) > 0 else wp.vec3(-1.0)


@wp.kernel
def look_up(mesh: wp.uint64, index: int, out: wp.array[wp.vec3]):
    out[0], out[1] = wp.mesh_get_point(mesh, index), wp.mesh_get_velocity(mesh, index)
    out[2], out[3] = wp.mesh_eval_velocity(mesh, 0, 1.0, 0.0), first_velocity(wp.mesh_get(mesh))
    out[4] = wp.vec3(float(wp.mesh_get_index(mesh, index)))


def test_looking_up_points_and_velocities():
    points, faces = torus()
    mesh, out, index = make_mesh(points, faces), wp.zeros(5, dtype=wp.vec3), faces.ravel()[7]
    wp.launch(look_up, 1, [mesh.id, 7], [out])
    np.testing.assert_array_equal(out.numpy(), [points[index], [0] * 3, [0] * 3, [-1] * 3, [index] * 3])
    mesh.velocities = vec3s(2 * points)
    wp.launch(look_up, 1, [mesh.id, 7], [out])
    np.testing.assert_array_equal(out.numpy()[1:4], 2 * points[[index, faces[0, 0], faces[0, 0]]])
