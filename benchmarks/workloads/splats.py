"""Every pixel sums the same Gaussians: a long uniform loop, whose adjoint adds to addresses that all threads share."""

import numpy as np

from benchmarks.workloads import Cost, Program, field

VARIED = ("centres", "conics", "colours")
COUNT, WIDTH = 96, 128


def inputs(scale):
    random = np.random.default_rng(0).random
    conics = (random((COUNT, 3), np.float32) + np.float32([1, -0.5, 1])) * 40
    target = random((round(96 * scale), WIDTH, 3), np.float32)
    centres, colours = random((COUNT, 2), np.float32), random((COUNT, 3), np.float32) / 4
    return {"centres": centres, "conics": conics, "colours": colours, "target": target}


def cost(data):
    return Cost(flops=17 * COUNT * data["target"].size / 3, bytes=3 * data["target"].nbytes)


def on_warp(wp, data):
    @wp.kernel
    def draw(
        centres: wp.array[wp.vec2], conics: wp.array[wp.vec3], colours: wp.array[wp.vec3], image: wp.array2d[wp.vec3]
    ):
        i, j = wp.tid()
        pixel = wp.vec2(float(i) / float(image.shape[0]), float(j) / float(WIDTH))
        total = wp.vec3()
        for k in range(centres.shape[0]):
            d, conic = pixel - centres[k], conics[k]
            total += colours[k] * wp.exp(-(conic[0] * d[0] * d[0] + conic[1] * d[0] * d[1] + conic[2] * d[1] * d[1]))
        image[i, j] = total

    @wp.kernel
    def compare(image: wp.array2d[wp.vec3], target: wp.array2d[wp.vec3], loss: wp.array[wp.float64]):
        i, j = wp.tid()
        wp.atomic_add(loss, 0, wp.float64(wp.length_sq(image[i, j] - target[i, j])))

    varied = [wp.array(data[n], t, requires_grad=True) for n, t in zip(VARIED, (wp.vec2, wp.vec3, wp.vec3))]
    target, loss = wp.array(data["target"], wp.vec3), wp.zeros(1, wp.float64, requires_grad=True)
    image = wp.zeros_like(target, requires_grad=True)

    def simulate():
        wp.launch(draw, image.shape, varied, [image])
        wp.launch(compare, image.shape, [image, target], [loss])

    return Program(simulate, loss, varied)


def on_taichi(ti, data):
    vec2, vec3 = ti.math.vec2, ti.math.vec3
    centres, conics, colours = (field(ti, data[n], t, True) for n, t in zip(VARIED, (vec2, vec3, vec3)))
    target, image = field(ti, data["target"], vec3), field(ti, 0 * data["target"], vec3, True)
    loss = ti.field(ti.f64, (), needs_grad=True)

    @ti.kernel
    def draw():
        for i, j in image:
            for k in range(COUNT):
                d, conic = vec2(i / image.shape[0], j / WIDTH) - centres[k], conics[k]
                image[i, j] += colours[k] * ti.exp(-(conic.x * d.x * d.x + conic.y * d.x * d.y + conic.z * d.y * d.y))

    @ti.kernel
    def compare():
        for i, j in image:
            loss[None] += (image[i, j] - target[i, j]).norm_sqr()

    return Program(lambda: (draw(), compare()), loss, [centres, conics, colours], [image])


def on_jax(jax, data):
    jnp, rows = jax.numpy, len(data["target"])

    def loss(centres, conics, colours, target):
        x = jnp.arange(rows)[:, None, None] / rows - centres[:, 0]
        y = jnp.arange(WIDTH)[None, :, None] / WIDTH - centres[:, 1]
        weights = jnp.exp(-(conics[:, 0] * x * x + conics[:, 1] * x * y + conics[:, 2] * y * y))
        return ((weights @ colours - target) ** 2).sum()

    return loss
