"""Semi-Lagrangian advection on a periodic grid: bilinear samples, whose adjoint scatters to computed cells."""

import numpy as np

from benchmarks.workloads import Cost, Program, field

VARIED = ("density", "flow")
STEPS, WIDTH = 24, 128


def inputs(scale):
    i, j = np.indices((round(128 * scale), WIDTH), np.float32) / 9
    return {"density": np.sin(i) * np.cos(2 * j), "flow": np.stack([np.sin(j + 0.1), np.cos(i + 0.1)], -1) * 1.7}


def cost(data):
    return Cost(flops=STEPS * 15 * data["density"].size, bytes=STEPS * 4 * data["density"].nbytes)


def on_warp(wp, data):
    @wp.func
    def at(grid: wp.array2d[float], i: int, j: int):
        return grid[(i + grid.shape[0]) % grid.shape[0], (j + WIDTH) % WIDTH]

    @wp.kernel
    def advect(density: wp.array2d[float], flow: wp.array2d[wp.vec2], moved: wp.array2d[float]):
        row, column = wp.tid()
        source = wp.vec2(float(row), float(column)) - flow[row, column]
        i, j = int(wp.floor(source[0])), int(wp.floor(source[1]))
        s, t = source[0] - float(i), source[1] - float(j)
        above = wp.lerp(at(density, i, j), at(density, i, j + 1), t)
        moved[row, column] = wp.lerp(above, wp.lerp(at(density, i + 1, j), at(density, i + 1, j + 1), t), s)

    @wp.kernel
    def compare(density: wp.array2d[float], loss: wp.array[wp.float64]):
        i, j = wp.tid()
        wp.atomic_add(loss, 0, wp.float64(density[i, j] * density[i, j]))

    density = [wp.array(data["density"], float, requires_grad=True) for _ in range(STEPS + 1)]
    flow, loss = wp.array(data["flow"], wp.vec2, requires_grad=True), wp.zeros(1, wp.float64, requires_grad=True)

    def simulate():
        for t in range(STEPS):
            wp.launch(advect, flow.shape, [density[t], flow], [density[t + 1]])
        wp.launch(compare, flow.shape, [density[STEPS]], [loss])

    return Program(simulate, loss, [density[0], flow])


def on_taichi(ti, data):
    first, flow = field(ti, data["density"], None, True), field(ti, data["flow"], ti.math.vec2, True)
    density, loss = ti.field(ti.f32, (STEPS + 1, *flow.shape), needs_grad=True), ti.field(ti.f64, (), needs_grad=True)

    @ti.func
    def at(step, i, j):
        return density[step, i % flow.shape[0], j % WIDTH]

    @ti.kernel
    def start():
        for i, j in first:
            density[0, i, j] = first[i, j]

    @ti.kernel
    def advect(step: int):
        for row, column in flow:
            source = ti.math.vec2(row, column) - flow[row, column]
            i, j = ti.floor(source.x, int), ti.floor(source.y, int)
            above = ti.math.mix(at(step, i, j), at(step, i, j + 1), source.y - j)
            below = ti.math.mix(at(step, i + 1, j), at(step, i + 1, j + 1), source.y - j)
            density[step + 1, row, column] = ti.math.mix(above, below, source.x - i)

    @ti.kernel
    def compare():
        for i, j in first:
            loss[None] += density[STEPS, i, j] ** 2

    return Program(lambda: (start(), *map(advect, range(STEPS)), compare()), loss, [first, flow])


def on_jax(jax, data):
    jnp, shape = jax.numpy, data["density"].shape

    def loss(density, flow):
        source = jnp.indices(shape, jnp.float32) - flow.transpose(2, 0, 1)

        def advect(density, _):
            (i, j), (s, t) = jnp.floor(source).astype(int), source - jnp.floor(source)
            (a, b), (c, d) = ([density[(i + p) % shape[0], (j + q) % WIDTH] for q in (0, 1)] for p in (0, 1))
            return (a * (1 - t) + b * t) * (1 - s) + (c * (1 - t) + d * t) * s, None

        return (jax.lax.scan(advect, density, length=STEPS)[0] ** 2).sum()

    return loss
