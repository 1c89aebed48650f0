"""Random sequences of launches, copies and fills on views that overlap, however they are recorded and run again."""

import numpy as np
import pytest
from gradients.support import Ints, Reals, Reals2d, integers, variable

import treadle as wp

ROWS, COLUMNS, STEP = 6, 20, 1e-6


@wp.kernel
def combine(a: Reals, b: Reals, out: Reals):
    i = wp.tid()
    out[i] = wp.sin(a[i] * b[i] + a[i])


@wp.kernel
def scatter(a: Reals, table: Ints, out: Reals):
    i = wp.tid()
    out[table[i]] += wp.sin(a[i])


@wp.kernel
def advance(x: Reals2d, source: int, target: int, shift: int):
    i = wp.tid()
    x[target, i] = wp.sin(x[source, i - shift] + x[source, i]) + x[target, i] * wp.float64(0.5)


def random_view(rng, arrays, size):
    whole = arrays[rng.integers(len(arrays))]
    line = whole.flatten() if rng.random() < 0.5 else whole[int(rng.integers(ROWS))]
    stride = int(rng.choice([1, 1, -1, 2] if 2 * size <= len(line) else [1, -1]))
    start = int(rng.integers(len(line) - abs(stride) * (size - 1)))
    return line[start : start + abs(stride) * (size - 1) + 1][::stride]


def random_step(rng, arrays, table):
    size, kind = int(rng.integers(1, 3)) * 9, rng.integers(8)
    a, b, c = (random_view(rng, arrays, size) for _ in range(3))
    if kind < 2:
        wp.launch(combine, size, [a, b, c])
    elif kind == 2:
        table.assign(rng.integers(0, size, len(table)))
        wp.launch(scatter, size, [a, table, c])
    elif kind < 5:
        rows = rng.integers(-ROWS, ROWS, 2).tolist()
        wp.launch(advance, size, [arrays[rng.integers(len(arrays))], *rows, int(rng.integers(2))])
    elif kind == 5:
        wp.copy(c, a)
    elif kind == 6:
        c.fill_(float(rng.integers(2)))
    else:
        wp.launch(combine, size, [wp.clone(a), b, a])


def program(seed, arrays, loop):
    table = integers(np.zeros(COLUMNS))
    for each in arrays:  # From here on, a fill is a store.
        wp.launch(advance, COLUMNS, [each, 0, 1, 0])
    for part in range(3):
        (loop if part == 1 else plain_loop)(
            lambda t, part=part: random_step(np.random.default_rng([seed, part, t]), arrays, table), 7
        )


def plain_loop(step, steps):
    for t in range(steps):
        step(t)


def contents(arrays):
    return np.stack([each.numpy() for each in arrays])


@pytest.mark.cpu_only("threads that overlap must run in order")
@pytest.mark.parametrize("way", ["tape", "checkpoint", "graph", "jvp"])
def test_derivatives_match_differences(way, program_seed):
    rng = np.random.default_rng(program_seed)
    values, direction, weights = rng.uniform(-1, 1, (3, 2, ROWS, COLUMNS))

    def results(reach):
        arrays = list(map(variable, values + reach * direction))
        with wp.Tape():
            program(program_seed, arrays, plain_loop)
        return contents(arrays)

    expected = pytest.approx(np.vdot(weights, results(STEP) - results(-STEP)) / (2 * STEP), rel=1e-6, abs=1e-6)
    arrays = list(map(variable, values))
    if way == "jvp":
        tangents = wp.autograd.jvp(lambda: program(program_seed, arrays, plain_loop), arrays, list(direction), arrays)
        assert np.vdot(weights, contents(tangents)) == expected
        return
    if way == "graph":
        with wp.ScopedCapture() as capture, wp.Tape() as tape:
            program(program_seed, arrays, plain_loop)
        wp.capture_launch(capture.graph)
        for each, first in zip(arrays, values):
            each.assign(first)
        wp.capture_launch(capture.graph)
    else:
        snapshots = int(rng.integers(1, 5))
        with wp.Tape() as tape:
            program(
                program_seed, arrays, plain_loop if way == "tape" else lambda *a: wp.autograd.checkpoint(*a, snapshots)
            )
    np.testing.assert_allclose(contents(arrays), results(0.0), atol=1e-12)
    for _ in range(2):
        random_step(rng, arrays, integers(np.zeros(COLUMNS)))
        left = contents(arrays)
        tape.zero()
        tape.backward(grads=dict(zip(arrays, map(variable, weights))))
        assert np.vdot(contents(each.grad for each in arrays), direction) == expected
        np.testing.assert_array_equal(contents(arrays), left)
