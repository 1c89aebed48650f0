"""Dense layers written as plain loops, one thread for each output. JAX calls a tuned matrix product here."""

import numpy as np

from benchmarks.workloads import Cost, Program, field

VARIED = ("weights",)
LAYERS, WIDTH = 3, 48


def inputs(scale):
    normal = np.random.default_rng(0).standard_normal
    weights = normal((LAYERS, WIDTH, WIDTH), np.float32) / 7
    return {"weights": weights, "samples": normal((round(1024 * scale), WIDTH), np.float32)}


def cost(data):
    return Cost(flops=LAYERS * 2 * WIDTH * data["samples"].size, bytes=LAYERS * 4 * data["samples"].nbytes)


def on_warp(wp, data):
    @wp.kernel
    def multiply(weights: wp.array3d[float], layer: int, x: wp.array2d[float], y: wp.array2d[float]):
        sample, j = wp.tid()
        total = float(0.0)
        for k in range(x.shape[1]):
            total += x[sample, k] * weights[layer, k, j]
        y[sample, j] = total

    @wp.kernel
    def activate(y: wp.array2d[float], x: wp.array2d[float]):
        sample, j = wp.tid()
        x[sample, j] = wp.tanh(y[sample, j])

    @wp.kernel
    def compare(x: wp.array2d[float], loss: wp.array[wp.float64]):
        sample, j = wp.tid()
        wp.atomic_add(loss, 0, wp.float64(x[sample, j] * x[sample, j]))

    weights, loss = wp.array(data["weights"], float, requires_grad=True), wp.zeros(1, wp.float64, requires_grad=True)
    x = [wp.array(data["samples"], float, requires_grad=layer > 0) for layer in range(LAYERS + 1)]
    y = [wp.zeros_like(x[0], requires_grad=True) for _ in range(LAYERS)]

    def simulate():
        for layer in range(LAYERS):
            wp.launch(multiply, x[0].shape, [weights, layer, x[layer]], [y[layer]])
            wp.launch(activate, x[0].shape, [y[layer]], [x[layer + 1]])
        wp.launch(compare, x[0].shape, [x[LAYERS]], [loss])

    return Program(simulate, loss, [weights])


def on_taichi(ti, data):
    weights, loss = field(ti, data["weights"], None, True), ti.field(ti.f64, (), needs_grad=True)
    x = [field(ti, data["samples"], None, layer > 0) for layer in range(LAYERS + 1)]
    y = [field(ti, data["samples"], None, True) for _ in range(LAYERS)]

    @ti.kernel
    def multiply(layer: int, x: ti.template(), y: ti.template()):
        for sample, j in y:
            for k in range(WIDTH):
                y[sample, j] += x[sample, k] * weights[layer, k, j]

    @ti.kernel
    def activate(y: ti.template(), x: ti.template()):
        for sample, j in y:
            x[sample, j] = ti.tanh(y[sample, j])

    @ti.kernel
    def compare(x: ti.template()):
        for sample, j in x:
            loss[None] += x[sample, j] ** 2

    def simulate():
        for layer in range(LAYERS):
            multiply(layer, x[layer], y[layer])
            activate(y[layer], x[layer + 1])
        compare(x[LAYERS])

    return Program(simulate, loss, [weights], y)


def on_jax(jax, data):
    def loss(weights, samples):
        for layer in weights:
            samples = jax.numpy.tanh(samples @ layer)
        return (samples**2).sum()

    return loss
