"""Random kernels that mix tiles, threads and control flow, against a NumPy twin and its differences."""

import random
import runpy

import numpy as np
from tile_programs import variable

import treadle as wp
from treadle import autograd

# Each statement as a kernel has it, and as NumPy does. A, B, C are square tiles, R, S rows, U, V values of threads.
STATEMENTS = [
    ("A = wp.tile_map(wp.sin, B * C + A)", "A = np.sin(B * C + A)"),
    ("A = wp.tile_map(wp.tanh, B @ wp.tile_transpose(C))", "A = np.tanh(B @ C.T)"),
    ("A = +B", "A = B.copy()"),
    ("A, B = B * 1.0, wp.tile_transpose(A * 0.5)", "A, B = B * 1.0, (A * 0.5).T"),
    ("A *= wp.tile_map(wp.cos, B)", "A *= np.cos(B)"),
    ("A -= wp.tile_transpose(B)", "A -= B.T.copy()"),
    ("wp.tile_matmul(B, C, A, alpha=0.125, beta=0.5)", "A[:] = 0.125 * B @ C + 0.5 * A"),
    ("A[1:] = B[:-1] * wp.sin(R[0])", "A[1:] = B[:-1] * np.sin(R[0])"),
    ("A[step % N] = R * wp.sin(U)", "A[step % N] = R * np.sin(U)"),
    ("R = wp.tile_sum(A * B, axis=0) / wp.float64(N)", "R = (A * B).sum(0) / N"),
    ("R = wp.tile(U * wp.cos(V))", "R = U * np.cos(V)"),
    ("R = wp.tile_map(wp.sin, wp.tile_scan_inclusive(S))", "R = np.sin(S.cumsum())"),
    ("R[j] = wp.sin(R[j - 1] * U)", "R[:] = np.sin(np.roll(R, 1) * U)"),
    ("R[j // 2] += wp.sin(S[j] * U)", "np.add.at(R, j // 2, np.sin(S * U))"),
    ("if j % 3 == 0: A[j, 1] = U * wp.cos(A[j, 0])", "A[::3, 1] = (U * np.cos(A[:, 0]))[::3]"),
    ("if j > 0: R[j] = R[j - 1] * U; V = R[j - 1]", "R[1:] = R[:-1] * U[1:]; V = np.append(V[0], R[:-1])"),
    ("U = wp.sin(V * A[j, step % N] + R[1])", "U = np.sin(V * A[:, step % N] + R[1])"),
    ("U = wp.untile(R) * wp.sin(wp.tile_sum(A)[0])", "U = R * np.sin(A.sum())"),
    ("for k in range(j % 3): U = wp.sin(U * R[k])", "for k in range(2): U = np.where(k < j % 3, np.sin(U * R[k]), U)"),
    ("U = wp.sin(x[j, 0] * V); x[j, 0] = U", "U = np.sin(x[:, 0] * V); x[:, 0] = U"),
    ("wp.tile_store(x[1], R * wp.tile_load(x[1], N))", "x[1] = R * x[1]"),
    ("wp.tile_atomic_add(y, A); A = wp.tile_load(x, (N, N))", "y += A; A = x.copy()"),
    ("R = wp.tile_lower_solve(wp.tile_map(wp.sin, A) + 9.0, S)", "R = np.linalg.solve(np.tril(np.sin(A) + 9), S)"),
]
HEADINGS = [
    "for step in range(2):",
    "for step in range(x.shape[0] % 3 + 1):",
    "if step % 2 == 0:",
    "if R[0] > A[1, 1]:",
]
KERNEL = """
import numpy as np
import treadle as wp
N = {size}

@wp.kernel
def kernel(x: wp.array2d[wp.float64], y: wp.array2d[wp.float64]):
    _, j = wp.tid()
    a = wp.tile_load(x, (N, N))
    b, c, r, s, u, v, step = a * a, -a, a[0] * 1.0, a[:, 1] * 1.0, x[j, j], x[2, j], 0
{0}
    wp.tile_atomic_add(y, a + b * c + wp.tile_broadcast(r * s + wp.tile(u * v), (N, N)))

def twin(x):
    x, y, j = x.copy(), np.zeros((N, N)), np.arange(N)
    a = x.copy()
    b, c, r, s, u, v, step = a * a, -a, a[0] * 1.0, a[:, 1] * 1.0, x[j, j], x[2] * 1.0, 0
{1}
    return y + a + b * c + r * s + u * v
"""


def lines(rng, depth):
    for _ in range(rng.randint(2, 4)):
        names = {}
        for group in ("ABC", "RS", "UV"):
            names.update(zip(map(ord, group), rng.sample(group.lower(), len(group))))
        if depth < 3 and rng.random() < 0.35:
            yield ["    " * depth + rng.choice(HEADINGS).translate(names)] * 2
            yield from lines(rng, depth + 1)
        else:
            yield ["    " * depth + text.translate(names) for text in rng.choice(STATEMENTS)]


def test_values_gradients_and_tangents(program_seed, tmp_path):
    rng = random.Random(program_seed)
    size = rng.choice([3, 4, 7, 16])
    (path := tmp_path / "program.py").write_text(KERNEL.format(*map("\n".join, zip(*lines(rng, 1))), size=size))
    program = runpy.run_path(str(path))
    x, weights, direction = (variable(size, size, seed=seed, make=lambda x: x - 1) for seed in range(3))

    def run():
        wp.launch_tiled(program["kernel"], 1, [wp.clone(x), y := wp.zeros_like(x)], block_dim=size)
        return y

    with wp.Tape() as tape:
        y = run()
    tape.backward(grads={y: weights})
    before, here, after = (program["twin"](x.numpy() + k * 1e-6 * direction.numpy()) for k in (-1, 0, 1))
    slope = (after - before) / 2e-6
    np.testing.assert_allclose(y.numpy(), here, rtol=1e-8, atol=1e-9)
    scale = np.abs(slope).sum() * 1e-6
    np.testing.assert_allclose(np.vdot(x.grad.numpy(), direction.numpy()), np.vdot(weights.numpy(), slope), atol=scale)
    np.testing.assert_allclose(autograd.jvp(run, [x], [direction])[0].numpy(), slope, atol=scale)
