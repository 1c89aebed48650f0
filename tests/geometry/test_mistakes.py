"""Bad meshes, bad ids and bad arguments give errors that say what is wrong, and leave things usable."""

import gc
import warnings

import numpy as np
import pytest
from geometry.brute_force import ints, make_mesh, torus, vec3s

import treadle as wp

POINTS, FACES = torus()


@wp.kernel
def first_corner(mesh: wp.uint64, face: int, out: wp.array[wp.vec3]):
    out[0] = wp.mesh_eval_position(mesh, face, 1.0, 0.0)


def corner_of(mesh_id, face=0):
    out = wp.zeros(1, dtype=wp.vec3)
    wp.launch(first_corner, 1, [mesh_id, face], [out])
    return out.numpy()[0]


def test_the_id_of_a_freed_mesh_is_an_error_even_once_another_has_its_place():
    gc.collect()
    freed = make_mesh(POINTS, FACES).id
    for later in (lambda: None, lambda: make_mesh(POINTS, FACES)):
        kept = later()
        with pytest.raises(ValueError, match=r"(?s)Mesh with this id has been freed.*test_mistakes.py"):
            corner_of(freed)
    assert kept.id % 2**48 == freed % 2**48
    np.testing.assert_array_equal(corner_of(kept.id), POINTS[0])


def test_a_number_that_is_not_the_id_of_a_mesh():
    others = wp.HashGrid(1, 1, 1), wp.Bvh(vec3s(POINTS), vec3s(POINTS))
    mesh = make_mesh(POINTS, FACES)
    for number in (0, 52, 2**64 - 1, mesh.id + 1, mesh.id % 2**32, mesh.points.ptr, *(other.id for other in others)):
        with pytest.raises(ValueError, match="is not the id of a Mesh"):
            corner_of(number)


@pytest.mark.parametrize("face", [-1, len(FACES), 2**31 - 1, 1431655766])
def test_a_face_that_does_not_exist(face):
    mesh = make_mesh(POINTS, FACES)
    with pytest.raises(IndexError, match=f"no face {face}"):
        corner_of(mesh.id, face)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_point_that_is_not_finite(value):
    points, mesh = POINTS.copy(), make_mesh(POINTS, FACES)
    points[17, 1] = value
    with pytest.raises(ValueError, match="point 17 of a mesh is NaN or infinite"):
        make_mesh(points, FACES)
    with pytest.raises(ValueError, match="point 17"):
        mesh.points = vec3s(points)
    np.testing.assert_array_equal(corner_of(mesh.id), POINTS[0])
    make_mesh(points, FACES[(FACES != 17).all(axis=1)])


@pytest.mark.parametrize("index", [-1, len(POINTS)])
def test_an_index_out_of_range(index):
    with pytest.raises(IndexError, match=f"`indices` of a mesh hold {index}"):
        make_mesh(POINTS, [*FACES, (0, 1, index)])
    mesh = make_mesh(POINTS, FACES)
    mesh.indices[5:6].fill_(index)
    with pytest.raises(IndexError, match=f"hold {index}"):
        mesh.refit()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wp.Mesh(POINTS, ints(FACES)), "`points` must be an array of vec3f"),
        (lambda: wp.Mesh(vec3s(POINTS)[::2], ints([])), "contiguous"),
        (lambda: wp.Mesh(vec3s(POINTS), ints([0, 1])), "three entries"),
        (lambda: wp.Mesh(vec3s(POINTS), wp.array(FACES, dtype=int)), "one dimension"),
        (
            lambda: wp.Mesh(vec3s(POINTS), wp.array(FACES.ravel(), dtype=wp.int64)),
            "`indices` must be an array of int32",
        ),
        (lambda: make_mesh(POINTS, FACES, velocities=vec3s(POINTS[1:])), "`velocities` must have 96 elements"),
        (lambda: make_mesh(POINTS, FACES, groups=ints([0])), "`groups` must have 192 elements"),
        (lambda: make_mesh(POINTS, FACES, bvh_constructor="best"), "'best'"),
        (lambda: setattr(make_mesh(POINTS, FACES), "points", vec3s(POINTS[1:])), "96 elements"),
        (lambda: wp.Bvh(vec3s(POINTS), vec3s(POINTS[1:])), "`uppers` must have 96 elements"),
        (lambda: wp.Bvh(vec3s(POINTS), vec3s(POINTS), leaf_size=0), "at least 1"),
        (lambda: wp.Bvh(vec3s([0, 0, 0]), vec3s([0, np.nan, 0])), "item 0 of a Bvh holds a NaN"),
        (lambda: wp.HashGrid(4, 0, 4), "at least one cell"),
        (lambda: wp.HashGrid(2000, 2000, 2000), "exceeds"),
        (lambda: wp.HashGrid(4, 4, 4, dtype=int), "not int32"),
        (lambda: wp.HashGrid(4, 4, 4).build(vec3s(POINTS), np.nan), "positive and finite"),
        (lambda: wp.HashGrid(4, 4, 4, dtype=wp.float64).build(vec3s(POINTS), 1.0), "array of vec3d"),
    ],
)
def test_arguments_that_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_debug_mode_finds_nothing_wrong_with_rays_along_axes_or_endless_queries():
    @wp.kernel(module="unique", module_options={"mode": "debug"})
    def probe(mesh: wp.uint64, out: wp.array[float]):
        found = wp.mesh_query_point(mesh, wp.vec3(1.0, 0.1, 0.0), wp.inf)
        out[0] = found.sign + wp.length(wp.mesh_eval_position(mesh, found.face, found.u, found.v))

    mesh, out = wp.Mesh(vec3s(POINTS, requires_grad=True), ints([*FACES, (3, 3, 3)])), wp.zeros(1, requires_grad=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with wp.Tape() as tape:
            wp.launch(probe, 1, [mesh.id], [out])
        tape.backward(out)
    assert np.isfinite(mesh.points.grad.numpy()).all() and mesh.points.grad.numpy().any()
