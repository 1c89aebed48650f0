"""Diffusion in a box with a seven-point stencil and clamped edges: little arithmetic for each byte."""

import numpy as np

from benchmarks.workloads import Cost, Program, field

VARIED = ("heat", "rate")
STEPS, WIDTH = 12, 64


def inputs(scale):
    heat, rate = np.random.default_rng(0).random((2, round(32 * scale), WIDTH, WIDTH), np.float32)
    return {"heat": heat, "rate": rate / 6}


def cost(data):
    return Cost(flops=STEPS * 9 * data["heat"].size, bytes=STEPS * 3 * data["heat"].nbytes)


def on_warp(wp, data):
    @wp.func
    def at(u: wp.array3d[float], i: int, j: int, k: int):
        return u[wp.clamp(i, 0, u.shape[0] - 1), wp.clamp(j, 0, u.shape[1] - 1), wp.clamp(k, 0, u.shape[2] - 1)]

    @wp.kernel
    def diffuse(u: wp.array3d[float], rate: wp.array3d[float], v: wp.array3d[float]):
        i, j, k = wp.tid()
        around = at(u, i - 1, j, k) + at(u, i + 1, j, k) + at(u, i, j - 1, k) + at(u, i, j + 1, k)
        around += at(u, i, j, k - 1) + at(u, i, j, k + 1)
        v[i, j, k] = u[i, j, k] + rate[i, j, k] * (around - 6.0 * u[i, j, k])

    @wp.kernel
    def energy(u: wp.array3d[float], loss: wp.array[wp.float64]):
        i, j, k = wp.tid()
        wp.atomic_add(loss, 0, wp.float64(u[i, j, k] * u[i, j, k]))

    u = [wp.array(data["heat"], float, requires_grad=True) for _ in range(STEPS + 1)]
    rate, loss = wp.array(data["rate"], float, requires_grad=True), wp.zeros(1, wp.float64, requires_grad=True)

    def simulate():
        for t in range(STEPS):
            wp.launch(diffuse, rate.shape, [u[t], rate], [u[t + 1]])
        wp.launch(energy, rate.shape, [u[STEPS]], [loss])

    return Program(simulate, loss, [u[0], rate])


def on_taichi(ti, data):
    heat, rate = (field(ti, data[name], None, True) for name in VARIED)
    u, loss = ti.field(ti.f32, (STEPS + 1, *rate.shape), needs_grad=True), ti.field(ti.f64, (), needs_grad=True)

    @ti.func
    def at(t, i, j, k):
        i = ti.min(ti.max(i, 0), rate.shape[0] - 1)
        return u[t, i, ti.min(ti.max(j, 0), WIDTH - 1), ti.min(ti.max(k, 0), WIDTH - 1)]

    @ti.kernel
    def start():
        for i, j, k in rate:
            u[0, i, j, k] = heat[i, j, k]

    @ti.kernel
    def diffuse(t: int):
        for i, j, k in rate:
            around = at(t, i - 1, j, k) + at(t, i + 1, j, k) + at(t, i, j - 1, k) + at(t, i, j + 1, k)
            around += at(t, i, j, k - 1) + at(t, i, j, k + 1)
            u[t + 1, i, j, k] = u[t, i, j, k] + rate[i, j, k] * (around - 6 * u[t, i, j, k])

    @ti.kernel
    def energy():
        for i, j, k in rate:
            loss[None] += u[STEPS, i, j, k] ** 2

    return Program(lambda: (start(), *map(diffuse, range(STEPS)), energy()), loss, [heat, rate])


def on_jax(jax, data):
    def loss(heat, rate):
        def diffuse(u, _):
            p, m = jax.numpy.pad(u, 1, "edge"), slice(1, -1)
            around = p[:-2, m, m] + p[2:, m, m] + p[m, :-2, m] + p[m, 2:, m] + p[m, m, :-2] + p[m, m, 2:]
            return u + rate * (around - 6 * u), None

        return (jax.lax.scan(diffuse, heat, length=STEPS)[0] ** 2).sum()

    return loss
