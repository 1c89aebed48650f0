"""Two edges, and two triangles."""

import numpy as np
from differences import check_gradient
from geometry.brute_force import distances, dot, ray_hits, vec3s

import treadle as wp


def edges_by_brute_force(ends):
    """The nearest points are those of the two lines, or else one of them is an end."""
    p, q = ends[:, 0], ends[:, 2]
    first, second = ends[:, 1] - p, ends[:, 3] - q
    with np.errstate(all="ignore"):
        normal = np.cross(first, second)
        options = [[dot(np.cross(q - p, other), normal) / dot(normal, normal) for other in (second, first)]]
        for end in np.zeros(len(p)), np.ones(len(p)):
            options.append([end, dot(p + end[:, None] * first - q, second) / dot(second, second)])
            options.append([dot(q + end[:, None] * second - p, first) / dot(first, first), end])
    s, t = np.clip(np.nan_to_num(np.moveaxis(options, 1, 0)), 0, 1)
    gaps = np.linalg.norm(p + s[..., None] * first - q - t[..., None] * second, axis=-1)
    return np.stack([s, t, gaps], axis=-1)[gaps.argmin(axis=0), np.arange(len(p))]


@wp.kernel
def between_edges(ends: wp.array[wp.vec3], out: wp.array[wp.vec3]):
    i = 4 * wp.tid()
    out[wp.tid()] = wp.closest_point_edge_edge(ends[i], ends[i + 1], ends[i + 2], ends[i + 3], 1e-12)


def nearest_between(ends):
    out = wp.zeros(len(ends) // 4, dtype=wp.vec3, requires_grad=True)
    wp.launch(between_edges, len(out), [ends], [out])
    return out


def test_edges_that_are_parallel_crossing_or_mere_points():
    ends = np.random.default_rng(0).integers(-1, 2, (3000, 4, 3)).astype(np.float64)
    distance = nearest_between(vec3s(ends, requires_grad=True)).numpy()[:, 2]
    np.testing.assert_allclose(distance, edges_by_brute_force(ends)[:, 2], atol=1e-6)


def test_the_gradient_between_edges():
    ends = vec3s(np.random.default_rng(1).normal(size=(60, 3)), requires_grad=True)
    check_gradient(nearest_between, lambda ends: edges_by_brute_force(ends.reshape(-1, 4, 3)), ends)


@wp.kernel
def intersect(corners: wp.array2d[wp.vec3], out: wp.array[int]):
    out[wp.tid()] = wp.intersect_tri_tri(*corners[wp.tid()][0:6])


def are_touching(first, second):
    """Triangles are nearest at a corner of one or on an edge of each, unless an edge goes through one."""
    edges = [[a, b, c, d] for a, b in zip(first, np.roll(first, 1, 0)) for c, d in zip(second, np.roll(second, 1, 0))]
    return edges_by_brute_force(np.array(edges))[:, 2].min() < 1e-9 or any(
        distances(own, [other]).min() < 1e-9 or ray_hits(own, np.roll(own, 1, 0) - own, [other]).min() <= 1
        for own, other in ((first, second), (second, first))
    )


def test_triangles_in_general_position_in_one_plane_and_with_no_area():
    rng = np.random.default_rng(2)
    lattice = rng.integers(-2, 3, (600, 6, 3)).astype(np.float64)
    lattice[:300, :, 2] = lattice[:300, :, 0] - lattice[:300, :, 1]
    lattice[::3, 1], lattice[::2, 4], lattice[::12, 5] = lattice[::3, 0], lattice[::2, 3], lattice[::12, 3]
    corners, out = np.concatenate([rng.normal(size=(200, 6, 3)), lattice]), wp.zeros(800, dtype=int)
    wp.launch(intersect, len(out), [wp.array(corners, dtype=wp.vec3)], [out])
    np.testing.assert_array_equal(out.numpy(), [are_touching(pair[:3], pair[3:]) for pair in corners])
