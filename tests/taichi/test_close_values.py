"""Gradients through Taichi's decompositions, as the gaps between values go from zero to one."""

import numpy as np
import pytest

import treadle.taichi as ti

pytestmark = pytest.mark.filterwarnings("error::treadle.GradientWarning")

GAPS = [0.0, *10.0 ** np.arange(-15.0, 1.0)]


def T(stack):
    return np.swapaxes(stack, -1, -2)


@ti.func
def by_svd(A):
    U, S, V = ti.svd(A)
    return U @ S @ S @ S @ V.transpose()


@ti.func
def by_polar(A):
    R, S = ti.polar_decompose(A)
    return R @ S @ S @ S


@ti.func
def by_eigenvectors(A):
    values, Q = ti.sym_eig((A + A.transpose()) / 2)
    S = 0 * A
    for k in ti.static(range(A.n)):
        S[k, k] = values[k] ** 3
    return Q @ S @ Q.transpose()


@pytest.mark.parametrize(("dtype", "tolerance"), [(ti.f32, 2e-3), (ti.f64, 1e-8)])
@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize("cubed", [by_svd, by_polar, by_eigenvectors])
def test_gradients_at_every_gap(cubed, n, dtype, tolerance, current_device):
    ti.init(arch=ti.cuda if current_device.is_cuda else ti.cpu, default_fp=dtype)
    rng = np.random.default_rng(0)
    spectra = [values[:n] for g in GAPS for values in [(1 + g, 1, 1), (1, g, 0), (1 + g, -1, 0.5), (g, 0, 0)]]
    diagonals = np.array([np.diag(values) for values in spectra])
    turns = np.linalg.qr(rng.normal(size=diagonals.shape))[0]
    A = np.concatenate([diagonals, turns @ diagonals @ T(turns)])
    W = rng.uniform(-1, 1, A.shape)
    a, w = ti.Matrix.field(n, n, dtype, len(A), needs_grad=True), ti.Matrix.field(n, n, dtype, len(A))
    loss = ti.field(dtype, (), needs_grad=True)

    @ti.kernel
    def weigh():
        for i in a:
            loss[None] += (cubed(a[i]) * w[i]).sum()

    a.from_numpy(A)
    w.from_numpy(W)
    with ti.ad.Tape(loss):
        weigh()
    if cubed is by_eigenvectors:
        W = (W + T(W)) / 2
    np.testing.assert_allclose(a.grad.to_numpy(), W @ A @ A + A @ T(W) @ A + A @ A @ W, atol=tolerance)
