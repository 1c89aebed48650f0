"""Whole functions: a gradient by `value_and_grad`, plain and under `jit`, beside JAX's."""

import importlib.util
import time
from functools import partial

import numpy as np

import treadle as wp
from benchmarks.measure import best_time

Floats = wp.array[float]
STEPS = 1000


@wp.kernel
def vibrate(x: Floats, v: Floats, stiffness: Floats, moved: Floats):
    i = wp.tid()
    stretch = x[(i + 1) % x.shape[0]] - x[i]
    v[i] += 0.001 * (stiffness[i] * wp.tanh(stretch) - x[i])
    moved[i] = x[i] + 0.001 * v[i]


def string(start, stiffness):
    x, moved, v = wp.clone(start), wp.empty_like(start), wp.zeros_like(start)
    for _ in range(STEPS):
        wp.launch(vibrate, len(x), [x, v, stiffness, moved])
        x, moved = moved, x
    return (x * x).sum()


def string_in_jax(jax, start, stiffness):
    def step(state, _):
        x, v = state
        v += 0.001 * (stiffness * jax.numpy.tanh(jax.numpy.roll(x, -1) - x) - x)
        return (x + 0.001 * v, v), None

    x = jax.lax.scan(step, (start, 0 * start), length=STEPS)[0][0]
    return (x * x).sum()


def operators(library, x, y):
    for _ in range(5):
        x = library.sin(x) * y + 0.5 * x
    return (x * x).mean()


def programs():
    """For each, the size of its arrays, the function, and its counterpart as a function of the module `jax`."""
    yield f"{STEPS:,} steps", 256, string, string_in_jax
    for size in (100, 4_000_000):
        yield "20 operators", size, partial(operators, wp), lambda jax, *args: operators(jax.numpy, *args)


def first_call(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main():
    jax = importlib.import_module("jax") if importlib.util.find_spec("jax") else None
    print(f"{'':32}{'plain, ms':>11}{'jit, ms':>11}{'JAX, ms':>11}{'first jit, s':>14}{'first JAX, s':>14}")
    for name, size, function, rival in programs():
        values = np.random.default_rng(0).random((2, size), np.float32)
        plain = wp.value_and_grad(function, (0, 1))
        calls = [partial(own, *map(wp.array, values)) for own in (plain, wp.jit(plain))]
        if jax:
            theirs = partial(jax.jit(jax.value_and_grad(partial(rival, jax), (0, 1))), *map(jax.numpy.asarray, values))
            calls.append(lambda: jax.block_until_ready(theirs()))  # noqa: B023
        firsts = [*map(first_call, calls[1:]), np.nan]
        found = [np.asarray(call()[1][1]) for call in calls]
        assert all(np.linalg.norm(other - found[0]) < 1e-3 * np.linalg.norm(found[0]) for other in found)
        times = [*map(min, zip(*([best_time(call, 0.1) for call in calls] for _ in range(3)))), np.nan]
        columns = [f"{seconds * 1e3:11.3f}" for seconds in times[:3]] + [f"{seconds:14.2f}" for seconds in firsts[:2]]
        print(f"{f'{name} on {size:,} floats':32}{''.join(columns)}")


if __name__ == "__main__":
    main()
