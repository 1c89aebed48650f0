from typing import Any

import numpy as np
import pytest
from applying import evaluated, mapped
from differences import finite_differences

import treadle as wp

PRECISIONS = [(wp.float32, 2e-6), (wp.float64, 4e-15)]


def rotations(rng, count, n):
    Q = np.linalg.qr(rng.normal(size=(count, n, n)))[0]
    Q[:, :, 0] *= np.linalg.det(Q)[:, None]
    return Q


def awkward_matrices(n, symmetric=False):
    """Random matrices, and those with repeated, zero, negative, huge and tiny values, both diagonal and turned."""
    rng = np.random.default_rng(n)
    spectra = [(1, 1, 1), (2, 2, 1), (2, 1, 1), (1, 0, 0), (0, 0, 0), (3, 2, 0), (1, -1, 1), (1, 1e-5, 1e-10)]
    spectra += [(1, 1 + 1e-6, 1 - 1e-6), (3e30, 1e30, 2e30), (1e-30, 3e-30, 2e-30), (0, 0, 1)]
    diagonals = np.array([np.diag(spectrum[:n]) for spectrum in spectra] * 20, float)
    left = rotations(rng, len(diagonals), n)
    right = left if symmetric else rotations(rng, len(diagonals), n)
    others = np.concatenate([rng.normal(size=(500, n, n)), rng.integers(-1, 2, (500, n, n))])
    return np.concatenate([diagonals, left @ diagonals @ T(right), others + T(others) if symmetric else others])


def T(stack):
    return np.swapaxes(stack, -1, -2)


def assert_near(found, expected, A, tolerance):
    scale = np.abs(A).max((1, 2)).reshape(-1, *[1] * (found.ndim - 1))
    assert (np.abs(found - expected) <= 2 * tolerance * scale).all()


def assert_orthogonal(Q, tolerance, is_rotation=True):
    assert np.abs(T(Q) @ Q - np.eye(Q.shape[1])).max() < tolerance
    assert not is_rotation or (np.linalg.det(Q) > 0).all()


def factors(function, A, dtype):
    return [part.astype(float) for part in evaluated(function, (wp.types.matrix(A.shape[1:], dtype), A))]


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize(("n", "svd"), [(2, wp.svd2), (3, wp.svd3)])
def test_singular_values(n, svd, dtype, tolerance):
    A = awkward_matrices(n)
    U, sigma, V = factors(svd, A, dtype)
    assert_orthogonal(U, tolerance, is_rotation=n == 3)
    assert_orthogonal(V, tolerance)
    assert_near(U * sigma[:, None] @ T(V), A, A, tolerance)
    assert_near(np.abs(sigma), np.linalg.svd(A)[1], A, tolerance)
    assert (sigma[:, :2] >= 0).all() and (np.diff(np.abs(sigma)) <= 0).all()


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_eigenvalues(dtype, tolerance):
    A = awkward_matrices(3, symmetric=True)
    Q, d = factors(wp.eig3, A, dtype)
    assert_orthogonal(Q, tolerance)
    assert_near(Q * d[:, None] @ T(Q), A, A, tolerance)
    assert_near(d, np.linalg.eigvalsh(A)[:, ::-1], A, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_qr(dtype, tolerance):
    A = awkward_matrices(3)
    Q, R = factors(wp.qr3, A, dtype)
    assert_orthogonal(Q, tolerance)
    assert_near(Q @ R, A, A, tolerance)
    assert not np.tril(R, -1).any()


def test_half_precision_is_computed_in_single():
    A = np.random.default_rng(0).normal(size=(50, 3, 3)) * 1000
    U, sigma, V = factors(wp.svd3, A, wp.float16)
    assert_near(U * sigma[:, None] @ T(V), A, A, 2e-3)


def test_nan_ends_the_iteration():
    assert np.isnan(wp.svd3(wp.mat33(wp.nan))[1][0]) and np.isnan(wp.eig3(wp.mat33(wp.nan))[1][0])


@wp.func
def polar(A: Any):
    U, _, V = wp.svd3(A)
    return U * wp.transpose(V)


@wp.func
def cubed3(A: Any):
    U, sigma, V = wp.svd3(A)
    return U * wp.diag(wp.cw_mul(sigma, wp.cw_mul(sigma, sigma))) * wp.transpose(V)


@wp.func
def cubed2(A: Any):
    U, sigma, V = wp.svd2(A)
    return U * wp.diag(wp.cw_mul(sigma, wp.cw_mul(sigma, sigma))) * wp.transpose(V)


@wp.func
def squared(A: Any):
    Q, d = wp.eig3(A)
    return Q * wp.diag(wp.cw_mul(d, d) + d) * wp.transpose(Q)


@wp.func
def energy(A: Any):
    return wp.length_sq(wp.svd3(A)[1]) + wp.length_sq(wp.eig3(A)[1])


def polar_twin(A):
    U, _, Vt = np.linalg.svd(A)
    return U @ Vt


def squared_twin(A):
    S = (A + A.T) / 2
    return S @ S + S


SMOOTH_AT_TIES = {
    "polar": (polar, polar_twin, 3),
    "cubed3": (cubed3, lambda A: A @ A.T @ A, 3),
    "cubed2": (cubed2, lambda A: A @ A.T @ A, 2),
    "squared": (squared, squared_twin, 3),
    "energy": (energy, lambda A: (A**2).sum() + ((A + A.T) ** 2).sum() / 4, 3),
}


@pytest.mark.parametrize("dtype", [wp.float32, wp.float64])
@pytest.mark.parametrize("name", SMOOTH_AT_TIES)
def test_gradients_at_repeated_values(name, dtype):
    function, twin, n = SMOOTH_AT_TIES[name]
    rng = np.random.default_rng(2)
    spectra = [(1, 1, 1), (1.5, 1.5, 1), (1.5, 1, 1), (1, 1 + 1e-6, 1 - 1e-5), (1, 1 + 2e-4, 1 - 1e-3)]
    spectra += [] if name == "polar" else [(1, -1, 1), (0, 0, 0), (1, 0, 0)]
    diagonals = np.array([np.diag(spectrum[:n]) for spectrum in spectra], float)
    turns = rotations(rng, len(spectra), n)
    matrices = np.concatenate([diagonals, turns @ diagonals @ T(turns)])
    A = wp.array(matrices, dtype=wp.types.matrix((n, n), dtype), requires_grad=True)
    with wp.Tape() as tape:
        [result] = mapped(function, A)
    weights = rng.uniform(-1, 1, result.numpy().shape)
    tape.backward(grads={result: wp.array(weights, dtype=result.dtype)})
    expected = [finite_differences(lambda x, w=w: np.sum(w * twin(x)), a)[0] for a, w in zip(matrices, weights)]
    tolerance = 1e-6 if dtype is wp.float64 else 1e-5 if name in ("polar", "energy") else 1e-3
    np.testing.assert_allclose(A.grad.numpy(), expected, atol=tolerance, rtol=tolerance)


def test_output_arguments():
    A, U, sigma, V = wp.mat33(1, 2, 3, -4, 5, 6, 7, 8, -9), wp.mat33(), wp.vec3(), wp.mat33()
    wp.svd3(A, U, sigma, V)
    assert (U, sigma, V) == wp.svd3(A)


def test_repeated_values_stay_exact_where_their_vectors_are_not_used():
    @wp.kernel
    def squares(A: wp.array[wp.mat33d], loss: wp.array[wp.float64]):
        _, d = wp.eig3(A[0])
        _, sigma, _ = wp.svd3(A[0])
        loss[0] = wp.dot(d, d) + wp.dot(sigma, sigma)

    A = wp.array(np.diag([2.0, 2.0, 3.0]), dtype=wp.mat33d, requires_grad=True)
    loss = wp.zeros(1, wp.float64, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(squares, 1, [A, loss])
    tape.backward(loss)
    np.testing.assert_allclose(A.grad.numpy(), 4 * A.numpy(), rtol=1e-14, atol=1e-14)
