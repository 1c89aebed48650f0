"""Forward kinematics of many poses of a jointed arm: a chain of sines and rotations, with a row of angles a thread."""

import numpy as np

from benchmarks.workloads import Cost, Program, field

VARIED = ("angles", "links")
JOINTS = 8


def inputs(scale):
    normal = np.random.default_rng(0).standard_normal
    angles, axes = normal((round(40_000 * scale), JOINTS), np.float32), normal((JOINTS, 3), np.float32)
    return {
        "angles": angles,
        "links": normal((JOINTS, 3), np.float32),
        "axes": axes / np.hypot.reduce(axes, 1)[:, None],
    }


def cost(data):
    return Cost(flops=37 * data["angles"].size, bytes=data["angles"].nbytes)


def on_warp(wp, data):
    @wp.kernel
    def reach(angles: wp.array2d[float], links: wp.array[wp.vec3], axes: wp.array[wp.vec3], loss: wp.array[wp.float64]):
        pose = wp.tid()
        tip = wp.vec3()
        for k in range(JOINTS):
            tip = wp.quat_rotate(wp.quat_from_axis_angle(axes[k], angles[pose, k]), tip + links[k])
        wp.atomic_add(loss, 0, wp.float64(wp.length_sq(tip - wp.vec3(1.0, 2.0, 3.0))))

    angles, links = (wp.array(data[n], t, requires_grad=True) for n, t in zip(VARIED, (float, wp.vec3)))
    axes, loss = wp.array(data["axes"], wp.vec3), wp.zeros(1, wp.float64, requires_grad=True)
    return Program(lambda: wp.launch(reach, len(angles), [angles, links, axes], [loss]), loss, [angles, links])


def on_taichi(ti, data):
    vec3, loss = ti.math.vec3, ti.field(ti.f64, (), needs_grad=True)
    angles, links = field(ti, data["angles"], None, True), field(ti, data["links"], vec3, True)
    axes = field(ti, data["axes"], vec3)

    @ti.kernel
    def reach():
        for pose in range(angles.shape[0]):
            tip = vec3(0.0)
            for k in ti.static(range(JOINTS)):
                p, axis, cosine = tip + links[k], axes[k], ti.cos(angles[pose, k])
                tip = p * cosine + axis.cross(p) * ti.sin(angles[pose, k]) + axis * (axis.dot(p) * (1 - cosine))
            loss[None] += (tip - vec3(1, 2, 3)).norm_sqr()

    return Program(reach, loss, [angles, links])


def on_jax(jax, data):
    jnp = jax.numpy

    def loss(angles, links, axes):
        def turn(tip, joint):
            angle, link, axis = joint[0], joint[1][:, None], joint[2][:, None]
            p, cosine = tip + link, jnp.cos(angle)
            along = axis * ((axis * p).sum(0) * (1 - cosine))
            return p * cosine + jnp.cross(axis, p, axis=0) * jnp.sin(angle) + along, None

        tip, _ = jax.lax.scan(turn, jnp.zeros((3, len(angles))), (angles.T, links, axes))
        return ((tip - jnp.float32([[1], [2], [3]])) ** 2).sum()

    return loss
