"""Shapes of kernel that are common in real programs, on the CPU, beside Warp's if that is installed.

    python -m benchmarks shapes [NAME...]

The two engines take turns, and each figure is the best of the repeats. Their outputs are compared first.
"""

import importlib
import importlib.util
import sys
from typing import Any, NamedTuple

import numpy as np

from benchmarks.geometry import best_times

SHAPES = {}
REPEATS = 9


class Case(NamedTuple):
    kernel: Any
    dim: Any
    inputs: list
    output: Any
    has_gradient: bool = True


def shape(build):
    SHAPES[build.__name__] = build
    return build


def floats(wp, rng, *extents, dtype=float):
    values = rng.random((*extents, *getattr(dtype, "_shape_", ())), np.float32)
    return wp.array(values, dtype=dtype, requires_grad=True)


def ragged(wp, rng, count, shortest, longest):
    starts = np.concatenate([[0], np.cumsum(rng.integers(shortest, longest, count))])
    columns = (np.repeat(np.arange(count), np.diff(starts)) + rng.integers(-200, 200, starts[-1])) % count
    return wp.array(starts, dtype=int), wp.array(columns, dtype=int)


@shape
def own_rows(wp, rng):
    def kernel(a: wp.array2d[float], v: wp.array[float], y: wp.array[float]):
        i = wp.tid()
        total = float(0.0)
        for j in range(a.shape[1]):
            total += a[i, j] * v[j]
        y[i] = total

    return Case(kernel, 2048, [floats(wp, rng, 2048, 100), floats(wp, rng, 100)], floats(wp, rng, 2048))


@shape
def short_last_axis(wp, rng):
    def kernel(x: wp.array2d[float], gain: wp.array[float], y: wp.array2d[float]):
        i, j = wp.tid()
        y[i, j] = x[i, j] * gain[j] + 1.0

    return Case(kernel, (40_000, 3), [floats(wp, rng, 40_000, 3), floats(wp, rng, 3)], floats(wp, rng, 40_000, 3))


@shape
def batch_of_trees(wp, rng):
    def kernel(parents: wp.array[int], x: wp.array2d[wp.vec3], y: wp.array2d[float]):
        world, link = wp.tid()
        own, total, above = x[world, link], float(0.0), int(parents[link])
        while above >= 0:
            total += wp.dot(x[world, above], own)
            above = parents[above]
        y[world, link] = total

    parents = wp.array([k - 1 if k % 6 or k < 7 else 5 for k in range(27)], dtype=int)
    return Case(kernel, (512, 27), [parents, floats(wp, rng, 512, 27, dtype=wp.vec3)], floats(wp, rng, 512, 27))


@shape
def elements_by_index(wp, rng):
    def kernel(
        owner: wp.array[int], q: wp.array[wp.quat], m: wp.array[wp.mat33], x: wp.array[wp.vec3], y: wp.array[wp.vec3]
    ):
        i = wp.tid()
        k = owner[i]
        y[i] = wp.quat_rotate(q[k], m[k] * x[k])

    owner = wp.array(rng.integers(0, 4000, 50_000), dtype=int)
    tables = [floats(wp, rng, 4000, dtype=dtype) for dtype in (wp.quat, wp.mat33, wp.vec3)]
    return Case(kernel, 50_000, [owner, *tables], floats(wp, rng, 50_000, dtype=wp.vec3))


@shape
def bilinear_samples(wp, rng):
    def kernel(image: wp.array2d[float], at: wp.array[wp.vec2], y: wp.array[float]):
        p = at[wp.tid()] * 254.0
        i, j = int(p[0]), int(p[1])
        s, t = p[0] - float(i), p[1] - float(j)
        y[wp.tid()] = wp.lerp(
            wp.lerp(image[i, j], image[i, j + 1], t), wp.lerp(image[i + 1, j], image[i + 1, j + 1], t), s
        )

    inputs = [floats(wp, rng, 256, 256), floats(wp, rng, 100_000, dtype=wp.vec2)]
    return Case(kernel, 100_000, inputs, floats(wp, rng, 100_000))


@shape
def flat_grid(wp, rng):
    def kernel(u: wp.array[float], n: int, y: wp.array[float]):
        i, j = wp.tid() // n, wp.tid() % n
        around = u[wp.max(i - 1, 0) * n + j] + u[wp.min(i + 1, n - 1) * n + j]
        y[i * n + j] = around + u[i * n + wp.max(j - 1, 0)] + u[i * n + wp.min(j + 1, n - 1)] - 4.0 * u[i * n + j]

    return Case(kernel, 300 * 300, [floats(wp, rng, 300 * 300), 300], floats(wp, rng, 300 * 300))


@shape
def flat_grid_of_rows(wp, rng):
    def kernel(u: wp.array2d[float], y: wp.array2d[float]):
        n = u.shape[1]
        i, j = wp.tid() // n, wp.tid() % n
        y[i, j] = u[i, j] * u[(i + 1) % u.shape[0], j] + u[i, (j + 1) % n]

    return Case(kernel, 300 * 300, [floats(wp, rng, 300, 300)], floats(wp, rng, 300, 300))


@shape
def dense_layer(wp, rng):
    def kernel(x: wp.array2d[float], weights: wp.array2d[float], y: wp.array2d[float]):
        sample, j = wp.tid()
        total = float(0.0)
        for k in range(x.shape[1]):
            total += x[sample, k] * weights[k, j]
        y[sample, j] = total

    return Case(kernel, (500, 64), [floats(wp, rng, 500, 64), floats(wp, rng, 64, 64)], floats(wp, rng, 500, 64))


@shape
def dense_layer_by_rows(wp, rng):
    def kernel(x: wp.array2d[float], weights: wp.array2d[float], y: wp.array2d[float]):
        sample, j = wp.tid()
        total = float(0.0)
        for k in range(x.shape[1]):
            total += x[sample, k] * weights[j, k]
        y[sample, j] = total

    return Case(kernel, (500, 64), [floats(wp, rng, 500, 64), floats(wp, rng, 64, 64)], floats(wp, rng, 500, 64))


@shape
def ragged_rows(wp, rng):
    def kernel(
        starts: wp.array[int], columns: wp.array[int], values: wp.array[float], x: wp.array[float], y: wp.array[float]
    ):
        i = wp.tid()
        total = float(0.0)
        for k in range(starts[i], starts[i + 1]):
            total += values[k] * x[columns[k]]
        y[i] = total

    starts, columns = ragged(wp, rng, 20_000, 4, 28)
    inputs = [starts, columns, floats(wp, rng, len(columns)), floats(wp, rng, 20_000)]
    return Case(kernel, 20_000, inputs, floats(wp, rng, 20_000))


@shape
def indexed_stores(wp, rng):
    def kernel(x: wp.array[wp.vec3], order: wp.array[int], y: wp.array[wp.vec3]):
        i = wp.tid()
        y[order[i]] = x[i] * wp.length(x[i])

    inputs = [floats(wp, rng, 200_000, dtype=wp.vec3), wp.array(rng.permutation(200_000), dtype=int)]
    return Case(kernel, 200_000, inputs, floats(wp, rng, 200_000, dtype=wp.vec3))


@shape
def updates_in_place(wp, rng):
    def kernel(pairs: wp.array[wp.vec2i], x: wp.array[wp.vec3]):
        pair = pairs[wp.tid()]
        a, b = x[pair[0]], x[pair[1]]
        push = 0.25 * (1.0 - wp.length(b - a)) * wp.normalize(b - a)
        x[pair[0]] = a - push
        x[pair[1]] = b + push

    pairs = wp.array(rng.permutation(100_000).reshape(-1, 2), dtype=wp.vec2i)
    return Case(kernel, 50_000, [pairs], floats(wp, rng, 100_000, dtype=wp.vec3), has_gradient=False)


@shape
def histogram_with_ranks(wp, rng):
    def kernel(x: wp.array[float], counts: wp.array[int], y: wp.array[float]):
        value = x[wp.tid()]
        if value > 0.5:
            rank = wp.atomic_add(counts, 0, 1)
            y[wp.tid()] = wp.where(rank >= 0, value, 0.0)

    inputs = [floats(wp, rng, 200_000), wp.zeros(1, dtype=int)]
    return Case(kernel, 200_000, inputs, floats(wp, rng, 200_000), has_gradient=False)


def passes(wp, name):
    """Return the forward pass, the gradient if Warp's is right, and the output."""
    kernel, dim, inputs, output, has_gradient = SHAPES[name](wp, np.random.default_rng(0))
    kernel, seed = wp.kernel(kernel, module="unique"), wp.ones_like(output)

    def forward():
        wp.launch(kernel, dim, inputs, [output])

    def gradient():
        with wp.Tape() as tape:
            forward()
        tape.backward(grads={output: seed})

    forward()
    return [forward, gradient][: 1 + has_gradient], output.numpy().copy()


def main(names):
    modules = [importlib.import_module(name) for name in ("treadle", "warp") if importlib.util.find_spec(name)]
    for wp in modules:
        wp.config.log_level = wp.LOG_WARNING
        wp.set_device("cpu")
    print(f"{'ms, and speed-up over Warp':<28}{'forward':>18}{'gradient':>18}")
    for name in names or SHAPES:
        runs, outputs = zip(*(passes(wp, name) for wp in modules))
        np.testing.assert_allclose(outputs[0], outputs[-1], rtol=1e-3, atol=1e-4, err_msg=name)
        times = [best_times(list(engines), REPEATS) for engines in zip(*runs)]
        print(f"{name:<28}" + "".join(f"{ms[0]:10.3f}{ms[-1] / ms[0]:8.1f}" for ms in times), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
