"""Rays through a voxel grid: a loop of trilinear samples, whose adjoint scatters all over the grid."""

import numpy as np

from benchmarks.workloads import Cost, Program, field

VARIED = ("voxels",)
SIZE, SAMPLES = 32, 40


def inputs(scale):
    u, v = np.meshgrid(np.linspace(2, 28, round(80 * scale)), np.linspace(2, 28, 96), indexing="ij")
    starts = np.float32([u, v, 0.5 + 0 * u]).reshape(3, -1).T.copy()
    ends = np.float32([0.6 * u + 9, 0.7 * v + 0.1 * u + 2, 30 + 0 * u]).reshape(3, -1).T
    voxels = np.random.default_rng(0).random((SIZE,) * 3, np.float32) / SAMPLES
    return {"voxels": voxels, "starts": starts, "steps": np.ascontiguousarray(ends - starts) / SAMPLES}


def cost(data):
    return Cost(flops=SAMPLES * 31 * len(data["starts"]), bytes=sum(each.nbytes for each in data.values()))


def on_warp(wp, data):
    @wp.func
    def along(voxels: wp.array3d[float], i: int, j: int, k: int, t: float):
        return wp.lerp(voxels[i, j, k], voxels[i, j, k + 1], t)

    @wp.kernel
    def march(voxels: wp.array3d[float], starts: wp.array[wp.vec3], steps: wp.array[wp.vec3], depth: wp.array[float]):
        ray = wp.tid()
        start, step, total = starts[ray], steps[ray], float(0.0)
        for sample in range(SAMPLES):
            p = start + step * float(sample)
            i, j, k = int(p[0]), int(p[1]), int(p[2])
            f = p - wp.vec3(float(i), float(j), float(k))
            near = wp.lerp(along(voxels, i, j, k, f[2]), along(voxels, i, j + 1, k, f[2]), f[1])
            far = wp.lerp(along(voxels, i + 1, j, k, f[2]), along(voxels, i + 1, j + 1, k, f[2]), f[1])
            total += wp.lerp(near, far, f[0])
        depth[ray] = total

    @wp.kernel
    def brightness(depth: wp.array[float], loss: wp.array[wp.float64]):
        wp.atomic_add(loss, 0, wp.float64(wp.exp(-depth[wp.tid()])))

    voxels, loss = wp.array(data["voxels"], float, requires_grad=True), wp.zeros(1, wp.float64, requires_grad=True)
    starts, steps = wp.array(data["starts"], wp.vec3), wp.array(data["steps"], wp.vec3)
    depth = wp.zeros(len(starts), float, requires_grad=True)

    def simulate():
        wp.launch(march, len(depth), [voxels, starts, steps], [depth])
        wp.launch(brightness, len(depth), [depth], [loss])

    return Program(simulate, loss, [voxels])


def on_taichi(ti, data):
    voxels, mix = field(ti, data["voxels"], None, True), ti.math.mix
    starts, steps = field(ti, data["starts"], ti.math.vec3), field(ti, data["steps"], ti.math.vec3)
    depth, loss = ti.field(ti.f32, starts.shape, needs_grad=True), ti.field(ti.f64, (), needs_grad=True)

    @ti.func
    def along(i, j, k, t):
        return mix(voxels[i, j, k], voxels[i, j, k + 1], t)

    @ti.kernel
    def march():
        for ray in starts:
            for sample in range(SAMPLES):
                p = starts[ray] + steps[ray] * sample
                i, j, k = int(p.x), int(p.y), int(p.z)
                near = mix(along(i, j, k, p.z - k), along(i, j + 1, k, p.z - k), p.y - j)
                far = mix(along(i + 1, j, k, p.z - k), along(i + 1, j + 1, k, p.z - k), p.y - j)
                depth[ray] += mix(near, far, p.x - i)

    @ti.kernel
    def brightness():
        for ray in starts:
            loss[None] += ti.exp(-depth[ray])

    return Program(lambda: (march(), brightness()), loss, [voxels], [depth])


def on_jax(jax, data):
    jnp = jax.numpy

    def loss(voxels, starts, steps):
        points = starts.T[:, :, None] + steps.T[:, :, None] * jnp.arange(SAMPLES)
        return jnp.exp(-jax.scipy.ndimage.map_coordinates(voxels, list(points), 1, "nearest").sum(1)).sum()

    return loss
