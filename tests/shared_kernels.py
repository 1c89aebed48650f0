"""Kernels and functions that the tests of PyTorch and of JAX both wrap, each with its twin in the other library."""

import treadle as wp

Floats = wp.array[float]


@wp.kernel
def spin(v: wp.array[wp.vec3], w: Floats, scale: float, turned: wp.array[wp.vec3], length: Floats):
    i = wp.tid()
    turned[i] = v[i] * wp.sin(w[i]) * scale
    length[i] = wp.length(v[i])


def spin_twin(library, v, w, scale):
    return v * library.sin(w)[:, None] * scale, library.sqrt((v * v).sum(1))


@wp.kernel
def step(rate: Floats, state: Floats):
    i = wp.tid()
    state[i] = wp.sin(state[i]) * rate[i]


@wp.kernel
def add_squares(x: Floats, total: Floats):
    total[0] += x[wp.tid()] ** 2.0


def simulate(x: Floats, rate: Floats, steps: int, total: Floats):
    state = wp.zeros(x.shape, float)
    wp.copy(state, x)
    for _ in range(steps):
        wp.launch(step, x.shape, [rate, state])
    wp.launch(add_squares, len(x) - 1, [state[1:], total])


def simulate_twin(library, x, rate, steps):
    for _ in range(steps):
        x = library.sin(x) * rate
    return (x[1:] ** 2).sum()[None]


def restart(x: Floats, total: Floats):
    total.zero_()
    wp.launch(add_squares, x.shape, [x, total])
