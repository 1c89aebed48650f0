"""`inverse` and `determinant` past four rows, against NumPy."""

from typing import Any

import numpy as np
import pytest

import treadle as wp


@wp.kernel
def solve(a: wp.array[Any], volumes: wp.array[Any], inverses: wp.array[Any]):
    i = wp.tid()
    volumes[i] = wp.determinant(a[i])
    inverses[i] = wp.inverse(a[i])


def arrays_for(matrices, dtype):
    a = wp.array(matrices, dtype=wp.types.matrix(matrices.shape[1:], dtype), requires_grad=True)
    return a, wp.zeros(len(a), dtype, requires_grad=True), wp.zeros_like(a)


def cofactors(a):
    def entry(i, j):
        return (-1) ** (i + j) * np.linalg.det(np.delete(np.delete(a, i, 0), j, 1))

    return np.array([[entry(i, j) for j in range(len(a))] for i in range(len(a))])


@pytest.mark.parametrize(("n", "dtype", "tolerance"), [(5, wp.float64, 1e-10), (6, wp.float32, 1e-3)])
def test_values_and_gradients_where_pivots_are_needed(n, dtype, tolerance):
    rng = np.random.default_rng(n)
    matrices = np.array([rng.permutation(np.eye(n)) + size * rng.normal(size=(n, n)) for size in (0, 1e-9, 0.3, 0.3)])
    weights = rng.normal(size=matrices.shape)
    a, volumes, inverses = arrays_for(matrices, dtype)
    with wp.Tape() as tape:
        wp.launch(solve, len(a), [a, volumes, inverses])
    expected = np.linalg.inv(matrices)
    np.testing.assert_allclose(volumes.numpy(), np.linalg.det(matrices), rtol=tolerance)
    np.testing.assert_allclose(inverses.numpy(), expected, rtol=tolerance, atol=tolerance)
    tape.backward(grads={volumes: wp.ones_like(volumes), inverses: wp.array(weights, dtype=a.dtype)})
    transposed = expected.swapaxes(1, 2)
    slopes = np.array(list(map(cofactors, matrices))) - transposed @ weights @ transposed
    np.testing.assert_allclose(a.grad.numpy(), slopes, rtol=tolerance, atol=tolerance)


def test_a_singular_matrix_has_the_inverse_zero_and_the_derivatives_of_its_determinant():
    rng = np.random.default_rng(0)
    matrices, ways = rng.normal(size=(2, 4, 5, 5))
    matrices[0, :, 0] = matrices[1, 2] = matrices[2, :, 1:3] = matrices[3] = 0
    a, volumes, inverses = arrays_for(matrices, wp.float64)
    with wp.Tape() as tape:
        wp.launch(solve, len(a), [a, volumes, inverses])
    assert not volumes.numpy().any() and not inverses.numpy().any()
    tape.backward(grads={volumes: wp.ones_like(volumes)})
    np.testing.assert_allclose(a.grad.numpy(), list(map(cofactors, matrices)), atol=1e-12)

    def total():
        wp.launch(solve, len(a), [a, volumes, inverses])
        return wp.utils.array_sum(volumes, out=wp.zeros(1, wp.float64))

    [product] = wp.autograd.hvp(total, [a], [wp.array(ways, dtype=a.dtype)])
    expected = [(cofactors(m + 1e-6 * way) - cofactors(m - 1e-6 * way)) / 2e-6 for m, way in zip(matrices, ways)]
    np.testing.assert_allclose(product.numpy(), expected, atol=1e-7)
