"""Relaxing a graph whose nodes have lists of neighbours: loops of different lengths, with a gather in each turn."""

import numpy as np

from benchmarks.workloads import Cost, Program, field

VARIED = ("points",)
STEPS, RATE = 6, 0.02


def inputs(scale):
    random, count = np.random.default_rng(0), round(6000 * scale)
    degrees = random.integers(8, 25, count)
    nodes = np.repeat(np.arange(count, dtype=np.int32), degrees)
    others = np.int32((nodes + random.integers(1, 200, len(nodes))) % count)
    points = random.standard_normal((count, 3), np.float32)
    return {"points": points, "starts": np.int32([0, *np.cumsum(degrees)]), "nodes": nodes, "others": others}


def cost(data):
    return Cost(STEPS * 17 * len(data["others"]), STEPS * (data["others"].nbytes + 3 * data["points"].nbytes))


def on_warp(wp, data):
    @wp.kernel
    def relax(x: wp.array[wp.vec3], starts: wp.array[int], others: wp.array[int], y: wp.array[wp.vec3]):
        i = wp.tid()
        here, pull = x[i], wp.vec3()
        for edge in range(starts[i], starts[i + 1]):
            offset = x[others[edge]] - here
            pull += offset * (1.0 - 1.0 / wp.sqrt(wp.length_sq(offset) + 0.1))
        y[i] = here + pull * RATE

    @wp.kernel
    def spread(x: wp.array[wp.vec3], loss: wp.array[wp.float64]):
        wp.atomic_add(loss, 0, wp.float64(wp.length_sq(x[wp.tid()])))

    x = [wp.array(data["points"], wp.vec3, requires_grad=True) for _ in range(STEPS + 1)]
    starts, others = wp.array(data["starts"], int), wp.array(data["others"], int)
    loss = wp.zeros(1, wp.float64, requires_grad=True)

    def simulate():
        for t in range(STEPS):
            wp.launch(relax, len(x[t]), [x[t], starts, others], [x[t + 1]])
        wp.launch(spread, len(x[0]), [x[STEPS]], [loss])

    return Program(simulate, loss, [x[0]])


def on_taichi(ti, data):
    points, loss = field(ti, data["points"], ti.math.vec3, True), ti.field(ti.f64, (), needs_grad=True)
    x = ti.math.vec3.field(shape=(STEPS + 1, *points.shape), needs_grad=True)
    starts, others = field(ti, data["starts"]), field(ti, data["others"])

    @ti.kernel
    def start():
        for i in points:
            x[0, i] += points[i]

    @ti.kernel
    def relax(t: int):
        for i in points:
            x[t + 1, i] += x[t, i]
        for i in points:
            for edge in range(starts[i], starts[i + 1]):
                offset = x[t, others[edge]] - x[t, i]
                x[t + 1, i] += offset * (RATE - RATE / ti.sqrt(offset.norm_sqr() + 0.1))

    @ti.kernel
    def spread():
        for i in points:
            loss[None] += x[STEPS, i].norm_sqr()

    return Program(lambda: (start(), *map(relax, range(STEPS)), spread()), loss, [points], [x])


def on_jax(jax, data):
    def loss(points, starts, nodes, others):
        def relax(x, _):
            offset = x[others] - x[nodes]
            pulls = offset * (1 - jax.lax.rsqrt((offset**2).sum(1, keepdims=True) + 0.1))
            return x + RATE * jax.ops.segment_sum(pulls, nodes, len(x), indices_are_sorted=True), None

        return (jax.lax.scan(relax, points, length=STEPS)[0] ** 2).sum()

    return loss
