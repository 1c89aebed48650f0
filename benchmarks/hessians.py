"""The sparse Hessian of a mesh of tetrahedra, beside the gradient of the same energy. Each size has its own process."""

import itertools
import subprocess
import sys
import time

import numpy as np

import treadle as wp
from benchmarks.measure import best_time, peak_megabytes

COUNTS = (10_000, 100_000, 1_000_000)
Doubles = wp.array[wp.float64]


@wp.kernel
def neo_hookean(x: wp.array[wp.vec3d], corners: wp.array[wp.vec4i], rest: wp.array[wp.mat33d], total: Doubles):
    e = wp.tid()
    a, b, c, d = corners[e]
    f = wp.matrix_from_cols(x[b] - x[a], x[c] - x[a], x[d] - x[a]) @ rest[e]
    swell = wp.log(wp.determinant(f))
    total[0] += wp.ddot(f, f) - 3.0 - 2.0 * swell + 4.0 * swell * swell


def solid(count):
    """A block of cubes, each cut into six. It returns the points, slightly moved, and the energy."""
    side = round((count / 6) ** (1 / 3))
    ids = np.arange((side + 1) ** 2 * (count // (6 * side**2) + 2)).reshape(-1, side + 1, side + 1)
    paths = [np.cumsum([0, *steps]) for steps in itertools.permutations([(side + 1) ** 2, side + 1, 1])]
    corners = (ids[:-1, :-1, :-1].reshape(-1, 1, 1) + paths).reshape(-1, 4)[:count]
    points = np.indices(ids.shape, float).reshape(3, -1).T
    rest = np.linalg.inv((points[corners[:6, 1:]] - points[corners[:6, :1]]).transpose(0, 2, 1))
    mesh = wp.array(corners, dtype=wp.vec4i), wp.array(np.resize(rest, (count, 3, 3)), dtype=wp.mat33d)

    def energy(x):
        total = wp.zeros(1, dtype=wp.float64)
        wp.launch(neo_hookean, count, [x, *mesh, total])
        return total

    return wp.array(points + np.random.default_rng(0).normal(0, 0.05, points.shape), dtype=wp.vec3d), energy


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(count):
    few, their_energy = solid(5_000)
    for project in (False, True):
        wp.autograd.hessian(their_energy, few, project)  # So that the figures below are without the compiler.
    x, energy = solid(count)
    calls = [lambda: wp.value_and_grad(energy)(x), lambda: wp.autograd.hessian(energy, x)]
    calls[0]()
    before = peak_megabytes()
    with_pattern = seconds(calls[1])
    gradient, hessian = map(min, zip(*([best_time(call, 0.1) for call in calls] for _ in range(2))))
    memory = peak_megabytes() - before
    projected = seconds(lambda: wp.autograd.hessian(energy, x, project=True))
    [expected] = wp.autograd.hvp(energy, x, x)
    assert np.allclose((calls[1]() @ x).numpy(), expected.numpy(), atol=1e-8)
    times = "".join(f"{each * 1e3:15.1f}" for each in (gradient, hessian, with_pattern, projected))
    print(f"{count:>12,}{times}{hessian / gradient:11.1f}{memory:12.0f}")


def main():
    names = "gradient, ms", "Hessian, ms", "new pattern", "projected"
    print(
        f"{'tetrahedra':>12}{''.join(f'{name:>15}' for name in names)}{'gradients':>11}{'memory, MB':>12}", flush=True
    )
    for count in COUNTS:
        subprocess.check_call([sys.executable, "-m", "benchmarks.hessians", str(count)])


if __name__ == "__main__":
    measure(int(sys.argv[1])) if sys.argv[1:] else main()
