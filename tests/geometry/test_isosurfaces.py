"""Marching cubes."""

from collections import Counter

import numpy as np
import pytest
from differences import check_gradient
from geometry.brute_force import winding_numbers

import treadle as wp

extract = wp.geometry.IsoSurfaceMarchingCubes.extract


def crossings(field, threshold):
    """Where the field crosses a threshold on the edges of its grid, by node and then by axis."""
    found = []
    for node in np.ndindex(field.shape):
        for step in np.eye(3, dtype=int):
            if (node + step < field.shape).all() and (field[node] < threshold) != (
                field[tuple(node + step)] < threshold
            ):
                found.append(node + step * (threshold - field[node]) / (field[tuple(node + step)] - field[node]))
    return np.array(found)


def test_the_surface_of_noise_is_closed_and_has_the_low_nodes_inside():
    field = np.pad(np.random.default_rng(0).normal(size=(17, 15, 16)), 1, constant_values=1.0).astype(np.float32)
    corners = [field[x:, y:, z:][:18, :16, :17] < 0.1 for x in (0, 1) for y in (0, 1) for z in (0, 1)]
    assert len(np.unique(np.packbits(corners, axis=0))) == 256
    vertices, indices = (given.numpy() for given in extract(wp.array(field), 0.1))
    np.testing.assert_allclose(vertices, crossings(field, 0.1), atol=1e-5)
    faces = indices.reshape(-1, 3)
    edges = Counter(zip(faces.ravel().tolist(), np.roll(faces, 1, axis=1).ravel().tolist()))
    assert all(count == 1 and edges[b, a] == 1 for (a, b), count in edges.items())
    nodes = np.argwhere(abs(field - 0.1) > 0.01)[::97]
    np.testing.assert_allclose(winding_numbers(nodes, vertices[faces]), field[tuple(nodes.T)] < 0.1, atol=1e-3)


def test_vertices_lie_within_the_bounds_and_have_gradients():
    field = wp.array(np.random.default_rng(1).normal(size=(3, 4, 2)), dtype=float, requires_grad=True)
    surface = wp.MarchingCubes(*field.shape, lower=(1.0, 2.0, 3.0), upper=wp.vec3(2.0, 8.0, 4.0))

    def program(field):
        surface.surface(field, 0.2)
        return surface.verts

    check_gradient(program, lambda field: crossings(field, 0.2) * [0.5, 2.0, 1.0] + [1.0, 2.0, 3.0], field)


def test_a_field_may_be_infinite_or_have_no_surface():
    field = np.full((3, 3, 3), np.inf, np.float32)
    assert [len(part) for part in extract(wp.array(field))] == [0, 0]
    field[1, 1, 1] = -np.inf
    vertices, indices = extract(wp.array(field))
    assert len(indices) == 24 and (abs(vertices.numpy() - 1).sum(axis=1) == 0.5).all()


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (np.zeros((4, 1, 4), np.float32), "at least 2 nodes"),
        (np.zeros((4, 4), np.float32), "3 dimensions"),
        (np.zeros((2, 2, 2)), "array of float32"),
        (np.full((2, 2, 2), np.nan, np.float32), "NaN"),
    ],
)
def test_a_field_that_has_no_meaning_is_refused(field, message):
    with pytest.raises(ValueError, match=message):
        extract(wp.array(field))
