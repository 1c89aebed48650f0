"""Quaternions, transforms and spatial algebra, against the matrices that they stand for."""

import itertools
import math

import numpy as np
import pytest
from applying import mapped

import treadle as wp

X, Y, Z = np.eye(3)
AXIS = np.array([1.0, -2.0, 2.0]) / 3
P, V = np.array([0.3, -1.2, 2.0]), np.array([1.5, 0.2, -0.7])


def skew(v):
    return np.cross(np.eye(3), v)


def rodrigues(axis, angle):
    return np.eye(3) + np.sin(angle) * skew(axis) + (1 - np.cos(angle)) * skew(axis) @ skew(axis)


def turn(axis, angle):
    return wp.quat_from_axis_angle(wp.vec3d(axis), float(angle))


def assert_close(found, expected, tolerance=1e-12):
    np.testing.assert_allclose(np.ravel(found).astype(float), np.ravel(expected), atol=tolerance)


def assert_rotates_as(quat, matrix, tolerance=1e-12):
    assert_close(wp.quat_to_matrix(quat), matrix, tolerance)


@pytest.mark.parametrize("axis", [X, Y, Z, AXIS])
@pytest.mark.parametrize("angle", [0.4, 3.0, np.pi, 5.0])
def test_conversions(axis, angle):
    matrix = rodrigues(axis, angle)
    assert_rotates_as(turn(axis, angle), matrix)
    assert_rotates_as(wp.quat_from_matrix(wp.mat33d(matrix)), matrix)
    found_axis, found_angle = wp.quat_to_axis_angle(turn(axis, angle))
    assert found_angle <= np.pi
    assert_close(rodrigues(np.array(found_axis), float(found_angle)), matrix)


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("middle", [0.6, np.pi / 2, -np.pi / 2])
def test_euler_angles(axes, middle):
    angles = np.array([0.3, -1.1, 2.5])
    angles[axes[1]] = middle
    first, second, third = (rodrigues(np.eye(3)[axis], angles[axis]) for axis in axes)
    quat = wp.quat_from_euler(wp.vec3d(angles), *axes)
    assert_rotates_as(quat, third @ second @ first)
    assert_rotates_as(wp.quat_from_euler(wp.quat_to_euler(quat, *axes), *axes), third @ second @ first)


def test_proper_euler_angles_and_rpy():
    assert_close(wp.quat_to_euler(turn(Z, 0.9) * turn(X, 0.5) * turn(Z, -0.3), 2, 0, 2), [0.5, 0.9, -0.3])
    assert_close(wp.quat_to_rpy(wp.quat_rpy(*np.array([0.3, -1.1, 2.5]))), [0.3, -1.1, 2.5])


def test_twist():
    quat = turn(np.cross(AXIS, X) / np.linalg.norm(np.cross(AXIS, X)), 0.8) * turn(AXIS, -0.5)
    assert_rotates_as(wp.quat_twist(wp.vec3d(AXIS), quat), rodrigues(AXIS, -0.5))
    assert_close([f(wp.vec3d(AXIS), quat) for f in (wp.quat_twist_angle, wp.quat_twist_angle_signed)], [0.5, -0.5])


@pytest.mark.parametrize("end", [V, P * 2, -P, 1e-7 * X - P])
def test_quat_between_vectors(end):
    quat = wp.quat_between_vectors(wp.vec3d(P), wp.vec3d(end))
    assert_close(wp.quat_rotate(quat, wp.vec3d(P / np.linalg.norm(P))), end / np.linalg.norm(end), 1e-8)


@pytest.mark.parametrize(("angle", "shortest"), [(1.0, 1.0), (1e-9, 1e-9), (5.0, 5.0 - 2 * np.pi)])
def test_slerp(angle, shortest):
    start = turn(X, 0.7)
    found = wp.quat_slerp(start, start * turn(AXIS, angle), 0.3)
    assert_rotates_as(found, rodrigues(X, 0.7) @ rodrigues(AXIS, 0.3 * shortest))


def test_slerp_has_a_gradient_between_equal_rotations():
    a, b = (wp.array([wp.quatd(0, 0, 0, 1)], requires_grad=True) for _ in range(2))
    with wp.Tape() as tape:
        [result] = mapped(wp.quat_slerp, a, b, wp.array([0.25], dtype=wp.float64))
    tape.backward(grads={result: wp.array([wp.quatd(1, 2, 3, 0)])})
    assert_close([a.grad.numpy()[0, :3], b.grad.numpy()[0, :3]], [[0.75, 1.5, 2.25], [0.25, 0.5, 0.75]])


def test_transforms_and_their_matrices():
    xform, R, scale = wp.transformd(P, turn(AXIS, 2.0)), rodrigues(AXIS, 2.0), np.array([2.0, 0.5, 3.0])
    matrix = np.block([[R, P[:, None]], [np.array([0, 0, 0, 1])]])
    assert_close(wp.transform_to_matrix(xform), matrix)
    assert_close(wp.transform_from_matrix(wp.mat44d(matrix)), xform)
    assert_close(wp.transform_to_matrix(xform * wp.transform_inverse(xform)), np.eye(4))
    for mover in (xform, wp.mat44d(matrix)):
        assert_close(wp.transform_point(mover, wp.vec3d(V)), R @ V + P)
        assert_close(wp.transform_vector(mover, wp.vec3d(V)), R @ V)
    composed = wp.transform_compose(xform.p, xform.q, wp.vec3d(scale))
    assert_close(composed, matrix * [*scale, 1])
    assert_close(np.concatenate(wp.transform_decompose(composed)), [*np.array(xform), *scale])


def test_spatial_algebra():
    R, zero = rodrigues(AXIS, 2.0), np.zeros((3, 3))
    xform, a, b = wp.transformd(P, turn(AXIS, 2.0)), wp.spatial_vectord(P, V), wp.spatial_vectord(V, AXIS)
    motion = np.block([[R, zero], [skew(P) @ R, R]])
    rate = np.block([[skew(P), zero], [skew(V), skew(P)]])
    assert_close(wp.spatial_adjoint(wp.mat33d(R), wp.mat33d(skew(P) @ R)), motion)
    assert_close(wp.transform_twist(xform, b), motion @ np.array(b))
    assert_close(wp.transform_wrench(xform, b), np.linalg.inv(motion).T @ np.array(b))
    assert_close(wp.spatial_cross(a, b), rate @ np.array(b))
    assert_close(wp.spatial_cross_dual(a, b), -rate.T @ np.array(b))
    assert_close(wp.velocity_at_point(a, wp.vec3d(AXIS)), V + np.cross(P, AXIS))


ANGLES = np.array([0, 1e-30, 1e-8, 1e-3, 0.1, 0.24, 0.26, 0.99, 1.01, 3.1])


def exponential(vector):
    """The series of the quaternion, which is analytic in the vector, and so can be given complex steps."""
    squared = (vector * vector).sum(-1, keepdims=True) / 4
    sine, cosine = (sum((-squared) ** k / math.factorial(2 * k + odd) for k in range(20)) for odd in (1, 0))
    return np.concatenate([vector * sine / 2, cosine], -1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(wp.float32, 2e-5), (wp.float64, 1e-9)])
def test_rotation_vectors_have_two_derivatives_at_every_angle(dtype, tolerance):
    vector, weights = wp.types.vector(3, dtype), np.array([0.3, -0.5, 0.7, 0.9])
    weight = wp.types.quaternion(dtype)(*weights)

    @wp.kernel
    def there_and_back(x: wp.array[vector], loss: wp.array[dtype], again: wp.array[vector]):
        i = wp.tid()
        quat = wp.quat_from_rotation_vector(x[i])
        again[i] = wp.quat_to_rotation_vector(quat * dtype(1 - 2 * (i % 2)))
        loss[0] += wp.dot(quat, weight) + again[i][0] * again[i][1]

    def slopes(points):
        steps = [exponential(points + 1e-40j * unit).imag @ weights / 1e-40 for unit in np.eye(3)]
        return np.stack(steps, -1) + points[:, [1, 0, 2]] * [1, 1, 0]

    points, way = np.outer(ANGLES, [2 / 3, -1 / 3, 2 / 3]), np.array([0.2, 0.9, -0.4])
    x, loss = wp.array(points, dtype=vector, requires_grad=True), wp.zeros(1, dtype, requires_grad=True)
    again = wp.zeros_like(x)
    with wp.Tape() as tape:
        wp.launch(there_and_back, len(x), [x, loss, again])
    np.testing.assert_allclose(again.numpy(), points, rtol=tolerance)
    tape.backward(loss)
    np.testing.assert_allclose(x.grad.numpy(), slopes(points), atol=tolerance)
    ways = wp.full(len(x), vector(*way))
    [product] = wp.autograd.hvp(lambda: wp.launch(there_and_back, len(x), [x, loss, again]), [x], [ways], loss)
    expected = (slopes(points + 1e-5 * way) - slopes(points - 1e-5 * way)) / 2e-5
    np.testing.assert_allclose(product.numpy(), expected, atol=tolerance)
