"""Steps of a tetrahedral solid: four gathers and four conflicting scatters around 3x3 algebra."""

import itertools

import numpy as np

from benchmarks.workloads import Cost, Program, field

VARIED = ("velocities",)
STEPS, DT, MU, LAMBDA = 16, 2e-3, 30.0, 60.0


def inputs(scale):
    shape = (round(10 * scale) + 1, 11, 11)
    nodes = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    points = np.stack(np.indices(shape), -1).reshape(-1, 3).astype(np.float32)
    strides = np.array(nodes.strides, np.int32) // 4
    paths = [np.cumsum([0, *strides[list(order)]]) for order in itertools.permutations(range(3))]
    tets = (nodes[:-1, :-1, :-1].reshape(-1, 1, 1) + np.int32(paths)).reshape(-1, 4)
    rest = np.linalg.inv((points[tets[:, 1:]] - points[tets[:, :1]]).transpose(0, 2, 1))
    velocities = np.random.default_rng(0).standard_normal(points.shape, np.float32)
    return {"velocities": velocities, "points": points, "tets": tets, "rest": rest}


def cost(data):
    touched = data["tets"].nbytes + data["rest"].nbytes + 7 * data["points"].nbytes
    return Cost(flops=STEPS * 200 * len(data["tets"]), bytes=STEPS * touched)


def on_warp(wp, data):
    @wp.kernel
    def forces(x: wp.array[wp.vec3], tets: wp.array2d[int], rest: wp.array[wp.mat33], f: wp.array[wp.vec3]):
        t = wp.tid()
        a, b, c, d = tets[t, 0], tets[t, 1], tets[t, 2], tets[t, 3]
        strain = wp.matrix_from_cols(x[b] - x[a], x[c] - x[a], x[d] - x[a]) * rest[t]
        cofactor = wp.transpose(wp.inverse(strain))
        stress = (strain - cofactor) * MU + cofactor * (LAMBDA * wp.log(wp.determinant(strain)))
        rows = rest[t] * wp.transpose(stress)
        wp.atomic_add(f, a, rows[0] + rows[1] + rows[2])
        wp.atomic_sub(f, b, rows[0])
        wp.atomic_sub(f, c, rows[1])
        wp.atomic_sub(f, d, rows[2])

    @wp.kernel
    def advance(
        x: wp.array[wp.vec3], v: wp.array[wp.vec3], f: wp.array[wp.vec3], y: wp.array[wp.vec3], w: wp.array[wp.vec3]
    ):
        i = wp.tid()
        velocity = v[i] + f[i] * DT
        w[i] = velocity
        y[i] = x[i] + velocity * DT

    @wp.kernel
    def energy(v: wp.array[wp.vec3], loss: wp.array[wp.float64]):
        wp.atomic_add(loss, 0, wp.float64(wp.length_sq(v[wp.tid()])))

    def history(first):
        return [wp.array(data[first], wp.vec3, requires_grad=True) for _ in range(STEPS + 1)]

    x, v, f = history("points"), history("velocities"), history("points")
    tets, rest = wp.array(data["tets"], int), wp.array(data["rest"], wp.mat33)
    loss = wp.zeros(1, wp.float64, requires_grad=True)

    def simulate():
        for t in range(STEPS):
            wp.launch(forces, len(rest), [x[t], tets, rest], [f[t]])
            wp.launch(advance, len(x[t]), [x[t], v[t], f[t]], [x[t + 1], v[t + 1]])
        wp.launch(energy, len(x[0]), [v[STEPS]], [loss])

    return Program(simulate, loss, [v[0]], f)


def on_taichi(ti, data):
    count, vec3 = len(data["points"]), ti.math.vec3
    x, v, f = (vec3.field(shape=(STEPS + 1, count), needs_grad=True) for _ in range(3))
    points, velocities = field(ti, data["points"], vec3), field(ti, data["velocities"], vec3, True)
    tets, rest = field(ti, data["tets"]), ti.math.mat3.field(shape=len(data["rest"]))
    rest.from_numpy(data["rest"])
    loss = ti.field(ti.f64, (), needs_grad=True)

    @ti.kernel
    def start():
        for i in points:
            x[0, i], v[0, i] = points[i], velocities[i]

    @ti.kernel
    def forces(s: int):
        for t in rest:
            a, b, c, d = tets[t, 0], tets[t, 1], tets[t, 2], tets[t, 3]
            strain = ti.Matrix.cols([x[s, b] - x[s, a], x[s, c] - x[s, a], x[s, d] - x[s, a]]) @ rest[t]
            cofactor = strain.inverse().transpose()
            stress = (strain - cofactor) * MU + cofactor * (LAMBDA * ti.log(strain.determinant()))
            rows = rest[t] @ stress.transpose()
            for k in ti.static(range(3)):
                row = vec3(rows[k, 0], rows[k, 1], rows[k, 2])
                f[s, a] += row
                f[s, tets[t, k + 1]] -= row

    @ti.kernel
    def advance(s: int):
        for i in range(count):
            velocity = v[s, i] + f[s, i] * DT
            v[s + 1, i], x[s + 1, i] = velocity, x[s, i] + velocity * DT

    @ti.kernel
    def energy():
        for i in range(count):
            loss[None] += v[STEPS, i].norm_sqr()

    def simulate():
        start()
        for s in range(STEPS):
            forces(s)
            advance(s)
        energy()

    return Program(simulate, loss, [velocities], [f])


def on_jax(jax, data):
    jnp = jax.numpy

    def product(a, b):
        return (a[:, :, :, None] * b[:, None]).sum(2)

    def loss(velocities, points, tets, rest):
        def step(state, _):
            x, v = state
            strain = product((x[tets[:, 1:]] - x[tets[:, :1]]).transpose(0, 2, 1), rest)
            adjugate = jnp.cross(jnp.roll(strain, -1, 1), jnp.roll(strain, -2, 1))
            volume = (strain[:, 0] * adjugate[:, 0]).sum(1)[:, None, None]
            stress = strain * MU + adjugate / volume * (LAMBDA * jnp.log(volume) - MU)
            rows = product(rest, stress.transpose(0, 2, 1))
            v += DT * jnp.zeros_like(x).at[tets].add(jnp.concatenate([rows.sum(1, keepdims=True), -rows], 1))
            return (x + v * DT, v), None

        return (jax.lax.scan(step, (points, velocities), length=STEPS)[0][1] ** 2).sum()

    return loss
