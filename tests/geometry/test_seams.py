"""On a flat mesh, the closest point does not notice the edges and vertices within."""

import numpy as np
import pytest

import treadle as wp

SIDE = 4
WEIGHTS = np.array([1.0, 2.0, 3.0])


@wp.kernel
def project(mesh: wp.uint64, x: wp.array[wp.vec3], nearest: wp.array[wp.vec3]):
    i = wp.tid()
    found = wp.mesh_query_point_no_sign(mesh, x[i], 1000.0)
    nearest[i] = wp.mesh_eval_position(mesh, found.face, found.u, found.v)


def slopes(queries, rotation):
    """The gradients with respect to the queries, in the floor's frame, and their sum over the floor's points."""
    corners = np.array([(i, j, 0) for i in range(SIDE + 1) for j in range(SIDE + 1)])
    cells = [i * (SIDE + 1) + j for i in range(SIDE) for j in range(SIDE)]
    faces = np.add.outer(cells, [0, SIDE + 1, SIDE + 2, 0, SIDE + 2, 1]).ravel()
    points, x = (wp.array(np.array(p) @ rotation.T, dtype=wp.vec3, requires_grad=True) for p in (corners, queries))
    floor, nearest = wp.Mesh(points, wp.array(faces, dtype=int)), wp.zeros_like(x)
    with wp.Tape() as tape:
        wp.launch(project, len(x), [floor.id, x, nearest])
    tape.backward(grads={nearest: wp.full(len(x), wp.vec3(*rotation @ WEIGHTS))})
    return x.grad.numpy() @ rotation, points.grad.numpy().sum(0) @ rotation


TILTS = [np.eye(3), np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]]


@pytest.mark.parametrize("rotation", TILTS, ids=["level", "tilted"])
@pytest.mark.parametrize("height", [0.0, 1e-3, -0.1, 1.0, 30.0])
def test_it_slides_over_and_beside_every_seam(height, rotation):
    shifts = [0, 1e-7, -1e-6, 1e-5, -1e-4, 2e-4, -1e-3, 5e-3]
    along = np.add.outer([1, 1.5, 2, 2.25], shifts).ravel()
    queries = [(x, y, height) for x in along for y in along]
    by_query, by_floor = slopes(queries, rotation)
    np.testing.assert_allclose(by_query, [(1, 2, 0)] * len(queries), atol=1e-4)
    np.testing.assert_allclose(by_floor / len(queries), (0, 0, 3), atol=1e-3)


@pytest.mark.parametrize("rotation", TILTS, ids=["level", "tilted"])
def test_it_stays_on_the_rim(rotation):
    by_query, _ = slopes([(-0.01, 1.5, 30), (1.5, SIDE + 0.001, 1), (-0.01, -0.01, 1)], rotation)
    np.testing.assert_allclose(by_query, [(0, 2, 0), (1, 0, 0), (0, 0, 0)], atol=1e-4)
