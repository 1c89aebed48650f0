"""Sparse Hessians, against second differences of the energy's own values, or closed forms."""

import numpy as np
import pytest

import treadle as wp
import treadle.taichi as ti

Doubles, Points, Pairs = wp.array[wp.float64], wp.array[wp.vec2d], wp.array[wp.vec2i]
POINTS = np.random.default_rng(0).uniform(0.0, 2.0, (5, 2))
PAIRS = [(0, 1), (1, 2), (4, 0), (2, 3)]


def dense(energy, x, **options):
    return wp.sparse.to_scipy(wp.autograd.hessian(energy, x, **options)).toarray()


def second_differences(function, at, step=1e-4):
    shifts = step * np.eye(at.size).reshape(-1, *at.shape)
    found = np.zeros((at.size, at.size))
    for i, a in enumerate(shifts):
        for j, b in enumerate(shifts[: i + 1]):
            corners = function(at + a + b) - function(at + a - b) - function(at - a + b) + function(at - a - b)
            found[i, j] = found[j, i] = corners / (4 * step**2)
    return found


def check(energy, at=POINTS, dtype=wp.vec2d):
    expected = second_differences(lambda x: energy(wp.array(x, dtype=dtype)).item(), at)
    assert np.abs(expected).max() > 0.1
    found = dense(energy, wp.array(at, dtype=dtype))
    np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())
    return found


def launching(kernel, dim, *others, dtype=wp.float64):
    def energy(x):
        total = wp.zeros(1, dtype=dtype)
        wp.launch(kernel, dim, [x, *others, total])
        return total

    return energy


def clamped(block):
    values, vectors = np.linalg.eigh(block)
    return vectors * np.maximum(values, 0) @ vectors.T


@wp.func
def spring(a: wp.vec2d, b: wp.vec2d):
    return (wp.length(a - b) - 1.5) ** 2.0


def spring_hessian(x, pairs, transform=lambda block: block):
    found = np.zeros((len(x), 2, len(x), 2))
    for i, j in pairs:
        length = np.linalg.norm(x[i] - x[j])
        along = np.outer(x[i] - x[j], x[i] - x[j]) / length**2
        block = transform(2 * along + 2 * (1 - 1.5 / length) * (np.eye(2) - along))
        for a, b, sign in [(i, i, 1), (j, j, 1), (i, j, -1), (j, i, -1)]:
            found[a, :, b] += sign * block
    return found.reshape(x.size, x.size)


@wp.kernel
def springs(x: Points, pairs: Pairs, total: Doubles):
    e = wp.tid()
    total[0] += spring(x[pairs[e][0]], x[pairs[e][1]])


@pytest.mark.parametrize("project", [False, True])
def test_pairs_that_change_between_calls(project):
    pairs, x = wp.zeros(4, dtype=wp.vec2i), wp.array(POINTS, dtype=wp.vec2d)
    for listed in (PAIRS, PAIRS, [(0, 3), (3, 0), (1, 4), (-1, 2)], PAIRS):
        pairs.assign(listed)
        hessian = wp.autograd.hessian(launching(springs, 4, pairs), x, project=project)
        expected = spring_hessian(POINTS, listed, clamped if project else np.array)
        np.testing.assert_allclose(wp.sparse.to_scipy(hessian).toarray(), expected, atol=1e-12)
        assert hessian.nnz_sync() == 5 + 2 * len({frozenset(pair) for pair in listed})
        hessian.columns.zero_()  # The next call must not share it.


@pytest.mark.parametrize("project", [False, True])
def test_many_chunks_and_patterns_that_differ_between_launches(project, monkeypatch):
    monkeypatch.setattr("treadle.hessians.launches.ENTRIES_IN_A_CHUNK", {"cpu": 500, "gpu": 500})
    rng = np.random.default_rng(1)
    x, first = rng.uniform(0, 3, (40, 2)), rng.integers(0, 40, 200)
    pairs = np.stack([first, (first + rng.integers(1, 40, 200)) % 40], 1)
    halves = [launching(springs, 100, wp.array(half, dtype=wp.vec2i)) for half in np.split(pairs, 2)]
    found = dense(lambda x: halves[0](x) + halves[1](x), wp.array(x, dtype=wp.vec2d), project=project)
    np.testing.assert_allclose(found, spring_hessian(x, pairs, clamped if project else np.array), atol=1e-10)


def test_an_index_that_is_repeated_is_one_unknown():
    @wp.kernel
    def products(x: Doubles, pairs: Pairs, total: Doubles):
        a, b = pairs[wp.tid()]
        total[0] += 3.0 * x[a] * x[a] - x[b] * x[b] + x[a] * x[b]

    energy, x = launching(products, 2, wp.array([(0, 0), (1, 2)], dtype=wp.vec2i)), wp.ones(3, dtype=wp.float64)
    expected = np.array([[6.0, 0, 0], [0, 6, 1], [0, 1, -2]])
    np.testing.assert_allclose(dense(energy, x), expected)
    np.testing.assert_allclose(dense(energy, x, project=True), clamped(expected), atol=1e-12)


@wp.kernel
def under_branches(x: Points, total: Doubles):
    i = wp.tid()
    height = x[i].y
    if height > 1.0:
        total[0] += spring(x[i], x[i - 1])
    elif i > 1:
        total[0] += height * wp.sin(x[i - 2][i % 2])
        return
    total[0] += height**3.0


@wp.kernel
def summed_over_neighbours(x: Points, total: Doubles):
    i = wp.tid()
    own = 2.0 * x[i]
    terms = wp.length_sq(own) * own.x
    for j in range(i):
        terms += spring(own, x[j]) / 3.0
        for k in range(j):
            if k != 1:
                total[0] += wp.dot(own, x[j]) * x[k].x
    total[0] += 0.5 * terms


@wp.kernel
def function_of_a_sum(x: Points, total: Doubles):
    i = wp.tid()
    density = wp.float64(0.0)
    for j in range(i):
        density += wp.exp(-wp.length_sq(x[i] - x[j]))
    total[0] += density * density


@wp.kernel
def carried_along(x: Points, total: Doubles):
    i = wp.tid()
    last = x[i]
    while i > 0 and last.x < 1.7:
        i -= 1
        total[0] += spring(last, x[i])
        last = x[i]


@wp.kernel
def in_a_local_array(x: Points, total: Doubles):
    i = wp.tid()
    local = wp.zeros(5, dtype=wp.vec2d)
    for j in range(i + 1):
        local[j] = x[j] * x[i].x
    local[0] = local[i] * local[0].y
    total[0] += wp.dot(local[0], local[i // 2])


@wp.kernel
def iterating_on_its_own(x: Points, total: Doubles):
    i = wp.tid()
    p = x[i]
    for _ in range(i + 1):
        p = wp.vec2d(wp.sin(p.y), p.x * p.y)
    total[0] += p.y


@pytest.mark.parametrize(
    "kernel",
    [under_branches, summed_over_neighbours, function_of_a_sum, carried_along, in_a_local_array, iterating_on_its_own],
    ids=lambda kernel: kernel.key,
)
def test_control_flow(kernel, monkeypatch):
    energy = launching(kernel, 5)
    found = check(energy)
    projected = dense(energy, wp.array(POINTS, dtype=wp.vec2d), project=True)
    assert min(np.linalg.eigvalsh(projected)[0], np.linalg.eigvalsh(projected - found)[0]) > -1e-10
    monkeypatch.setattr("treadle.hessians.launches.ENTRIES_IN_A_CHUNK", {"cpu": 1, "gpu": 1})
    np.testing.assert_allclose(dense(energy, wp.array(POINTS, dtype=wp.vec2d)), found, atol=1e-12)


def test_each_term_of_a_loop_is_an_element():
    @wp.kernel
    def near(x: Points, total: Doubles):
        i = wp.tid()
        own = x[i]
        terms = wp.float64(0.0)
        for j in range(i):
            if wp.length(own - x[j]) < 1.5:
                terms += spring(own, x[j])
        total[0] += terms

    x = np.random.default_rng(2).uniform(0, 9, (50, 2))
    pairs = [(i, j) for i in range(50) for j in range(i) if np.linalg.norm(x[i] - x[j]) < 1.5]
    hessian = wp.autograd.hessian(launching(near, 50), wp.array(x, dtype=wp.vec2d), project=True)
    np.testing.assert_allclose(wp.sparse.to_scipy(hessian).toarray(), spring_hessian(x, pairs, clamped), atol=1e-10)
    assert hessian.nnz_sync() == 50 + 2 * len(pairs)


@wp.kernel
def corotated(x: wp.array[wp.vec3d], total: Doubles):
    f = wp.matrix_from_cols(x[1] - x[0], x[2] - x[0], x[3] - x[0])
    u, sigma, v = wp.svd3(f)
    difference = f - u @ wp.transpose(v)
    total[0] += wp.ddot(difference, difference) + wp.log(sigma[0] * sigma[1] * sigma[2]) ** 2.0


@pytest.mark.parametrize("stretch", [(1, 1, 1), (1.3, 1.3, 0.8), (1.4, 1.1, 0.7)])
def test_singular_values_that_coincide(stretch):
    turn = np.linalg.qr(np.random.default_rng(3).normal(size=(3, 3)))[0]
    check(launching(corotated, 1), np.eye(4, 3, -1) * stretch @ (turn * np.linalg.det(turn)), wp.vec3d)


def test_a_custom_gradient_is_differentiated():
    @wp.func
    def square(x: wp.float64):
        return x * x

    @wp.func_grad(square)
    def _(x: wp.float64, adjoint: wp.float64):
        wp.adjoint[x] += 3.0 * x * x * adjoint

    @wp.kernel
    def twice(x: Doubles, total: Doubles):
        total[0] += square(x[wp.tid()]) ** 2.0

    x = np.array([0.5, 2.0])
    expected = 2 * (3 * x**2) ** 2 + 2 * x**2 * 6 * x
    np.testing.assert_allclose(dense(launching(twice, 2), wp.array(x)), np.diag(expected))


# Arrays between launches


@wp.kernel
def stretches(x: Points, pairs: Pairs, out: Doubles):
    e = wp.tid()
    out[e] = wp.length(x[pairs[e][0]] - x[pairs[e][1]])
    if e == 2:
        out[e] = x[e].x * x[e].y


@wp.kernel
def spread(x: Points, cells: Doubles):
    i = wp.tid()
    for j in range(i):
        cells[j % 3] += wp.dot(x[i], x[j])


@wp.kernel
def stored_and_loaded(x: Points, scratch: Points, total: Doubles):
    i = wp.tid()
    scratch[i] = x[i] * x[i - 1].x
    total[0] += wp.length_sq(scratch[i])


def lengths(x):
    out = wp.empty(4, dtype=wp.float64)
    wp.launch(stretches, 4, [x, wp.array(PAIRS, dtype=wp.vec2i), out])
    return out


def scattered(x):
    cells = wp.ones(3, dtype=wp.float64)
    wp.launch(spread, 5, [x, cells])
    return (cells * cells * cells).mean()


def in_place(x):
    y = lengths(x)
    total = (y * y).sum()
    y *= y
    y[1:2].fill_(2.0)
    wp.copy(y[:1], x.view(wp.float64)[3, 1:])
    y *= y
    total += y.sum()
    y.zero_()
    return total


def partly_constant(x):
    with wp.no_grad():
        weights = lengths(wp.array(POINTS, dtype=wp.vec2d))
    return (weights * lengths(x)).sum() * 2.5


def in_a_checkpoint(x):
    y = lengths(x)
    wp.autograd.checkpoint(lambda _: wp.map(wp.sin, y, out=y), 3)
    return y.sum()


def through_views(x):
    flat = x.view(wp.float64)
    return (flat[1:, 0] * flat[:-1, 1] * flat[::-1, 0][1:]).sum()


@pytest.mark.parametrize(
    "energy",
    [
        scattered,
        in_place,
        partly_constant,
        in_a_checkpoint,
        through_views,
        pytest.param(lambda x: wp.sqrt(lengths(x).sum()), id="function_of_the_total"),
        pytest.param(lambda x: launching(stored_and_loaded, 5, wp.empty_like(x))(x), id="stored_and_loaded"),
    ],
)
def test_the_chain_rule(energy):
    found = check(energy)
    projected = dense(energy, wp.array(POINTS, dtype=wp.vec2d), project=True)
    assert min(np.linalg.eigvalsh(projected)[0], np.linalg.eigvalsh(projected - found)[0]) > -1e-9


def test_x_may_be_a_strided_part_of_what_a_kernel_reads():
    @wp.kernel
    def grid(whole: wp.array2d[wp.float64], total: Doubles):
        i, j = wp.tid()
        total[0] += whole[i, j] * whole[i - 1, j] * whole[i, j - 1] * whole[i, j]

    start = np.random.default_rng(4).normal(size=(3, 4))
    whole = wp.array(start)
    expected = second_differences(lambda x: np.sum(x * x * np.roll(x, 1, 0) * np.roll(x, 1, 1)), start)
    chosen = np.arange(12).reshape(3, 4)[::-1, ::2].ravel()
    found = dense(lambda _: launching(grid, (3, 4))(whole), whole[::-1, ::2])
    np.testing.assert_allclose(found, expected[np.ix_(chosen, chosen)], atol=1e-5)


@wp.struct
class Body:
    mass: wp.float32
    label: int
    position: wp.vec2d


@pytest.mark.parametrize("dtype", [wp.float16, wp.bfloat16, wp.float32, wp.mat22, wp.quat])
def test_dtypes(dtype):
    scalar = getattr(dtype, "dtype", dtype) if dtype in (wp.mat22, wp.quat) else dtype

    def energy(x):
        flat = x.view(scalar).flatten()
        return wp.map(lambda a, b: 1000.0 * float(a) * float(a) * float(b), flat[1:], flat[:-1]).sum()

    values = np.arange(1.0, 9.0) * 8
    x = wp.array(values.reshape(-1, *getattr(dtype, "_shape_", ())), dtype=dtype)
    expected = 2000 * (np.diag([0, *values[:-1]]) + np.diag(values[1:], 1) + np.diag(values[1:], -1))
    np.testing.assert_allclose(dense(energy, x), expected, rtol=1e-6)


def test_structs():
    @wp.kernel
    def inertia(bodies: wp.array[Body], total: Doubles):
        body = bodies[wp.tid()]
        total[0] += wp.float64(body.mass) * wp.length_sq(body.position) * wp.float64(body.label)

    bodies = wp.array([Body(mass=3.0, label=2, position=wp.vec2d(5.0, 7.0))], dtype=Body)
    np.testing.assert_allclose(dense(launching(inertia, 1), bodies), [[0, 20, 28], [20, 12, 0], [28, 0, 12]])


def test_neighbours_from_a_grid_that_the_energy_builds():
    @wp.kernel
    def repel(x: wp.array[wp.vec3], grid: wp.uint64, total: wp.array[float]):
        i = wp.tid()
        for j in wp.hash_grid_query(grid, x[i], 1.0):
            if j < i:
                total[0] += wp.max(1.0 - wp.length_sq(x[i] - x[j]), 0.0) ** 3.0

    def energy(x):
        grid.build(x, 1.0)
        return launching(repel, 6, grid.id, dtype=float)(x)

    def twin(x):
        return np.sum(np.tril(np.maximum(1 - np.sum((x[:, None] - x) ** 2, -1), 0) ** 3, -1))

    grid, x = wp.HashGrid(8, 8, 8), np.random.default_rng(5).uniform(0, 1.5, (6, 3))
    np.testing.assert_allclose(dense(energy, wp.array(x, dtype=wp.vec3)), second_differences(twin, x), atol=1e-4)


def test_the_points_of_a_mesh():
    @wp.kernel
    def gap(_: wp.array[wp.vec3], mesh: wp.uint64, total: wp.array[float]):
        point = wp.vec3(0.3, 0.2, 0.5)
        query = wp.mesh_query_point_no_sign(mesh, point, 10.0)
        total[0] += wp.length_sq(wp.mesh_eval_position(mesh, query.face, query.u, query.v) - point)

    def twin(x):
        normal = np.cross(x[1] - x[0], x[2] - x[0])
        return (normal @ ([0.3, 0.2, 0.5] - x[0])) ** 2 / (normal @ normal)

    corners = np.array([[0, 0, 0], [1, 0, 0.2], [0, 1, -0.1]])
    mesh = wp.Mesh(wp.array(corners, dtype=wp.vec3), wp.array([0, 1, 2], dtype=int))
    found = dense(launching(gap, 1, mesh.id, dtype=float), mesh.points)
    np.testing.assert_allclose(found, second_differences(twin, corners), atol=1e-4)


def test_the_taichi_dialect(current_device):
    ti.init(arch=ti.cuda if current_device.is_cuda else ti.cpu, default_fp=ti.f64)
    x, length, total = ti.Vector.field(2, float, 5), ti.field(float, 4), ti.field(float, ())

    @ti.kernel
    def chain(count: int):
        total[None] = 0.0
        for i in range(count):
            length[i] = (x[i] - x[i + 1]).norm()
        for i in length:
            total[None] += (length[i] - 1.5) ** 2

    try:
        x.from_numpy(POINTS)
        found = dense(lambda _: (chain(4), total)[1], x)
    finally:
        ti.reset()
    np.testing.assert_allclose(found, spring_hessian(POINTS, [(i, i + 1) for i in range(4)]), atol=1e-10)


def test_energies_without_curvature():
    x = wp.array(POINTS, dtype=wp.vec2d)
    for energy in (launching(springs, 0, None), lambda x: x.view(wp.float64).sum(), lambda _: wp.ones(1)):
        np.testing.assert_array_equal(dense(energy, x), np.zeros((10, 10)))
    assert wp.autograd.hessian(launching(springs, 0, None), x[:0]).shape == (0, 0)


def test_projection_keeps_what_is_not_finite():
    energy = launching(springs, 1, wp.array([(0, 1)], dtype=wp.vec2i))
    assert np.isnan(dense(energy, wp.array([(0, np.inf), (1, 1)], dtype=wp.vec2d), project=True)).all()


# Under other transforms


def test_under_jit_and_in_a_graph():
    def curvature(x, pairs, v):
        return wp.autograd.hessian(lambda x: launching(springs, 4, pairs)(x) * 2.0, x) @ v

    x, pairs, v = wp.zeros(5, dtype=wp.vec2d), wp.zeros(4, dtype=wp.vec2i), wp.array(POINTS**2, dtype=wp.vec2d)
    with wp.ScopedCapture() as capture:
        replayed = curvature(x, pairs, v)
    jitted = wp.jit(curvature)
    for at, listed in [(POINTS, [(0, 1)] * 4), (3 * POINTS, PAIRS)]:
        x.assign(at)
        pairs.assign(listed)
        wp.capture_launch(capture.graph)
        for found in (replayed, jitted(x, pairs, v)):
            np.testing.assert_allclose(found.numpy().ravel(), 2 * spring_hessian(at, listed) @ v.numpy().ravel())
    with pytest.raises(RuntimeError, match=r"13 blocks.*`nnz`"):
        wp.jit(lambda x: wp.autograd.hessian(launching(springs, 4, pairs), x, nnz=6).values)(x)


def test_a_tape_goes_on_around_it_and_reports_a_gradient_through_it():
    energy = launching(springs, 4, wp.array(PAIRS, dtype=wp.vec2i))

    def loss(x, uses_hessian):
        values = wp.autograd.hessian(energy, x).scalar_values
        return (values if uses_hessian else x.view(wp.float64)).sum()

    x = wp.array(POINTS, dtype=wp.vec2d)
    np.testing.assert_array_equal(wp.value_and_grad(loss)(x, False)[1].numpy(), np.ones((5, 2)))
    with pytest.warns(wp.GradientWarning, match="stops at `hessian`"):
        wp.value_and_grad(loss)(x, True)


# What cannot be right


@wp.kernel
def racing(x: Points, total: Doubles):
    total[0] = wp.sin(total[0]) + x[wp.tid()].x


@wp.kernel
def largest(x: Points, total: Doubles):
    wp.atomic_max(total, 0, wp.length_sq(x[wp.tid()]))


@wp.kernel
def tiled(x: Points, total: Doubles):
    wp.tile_atomic_add(total, wp.tile_sum(wp.tile(wp.length_sq(x[wp.tid()]))))


@wp.custom_gradient
def doubled(x):
    return x * 2.0, lambda gradient: gradient * 2.0


def changing(x):
    x *= 2.0
    return lengths(x).sum()


@pytest.mark.parametrize(
    ("energy", "message"),
    [
        (launching(racing, 5), r"`racing`, which reads what the same launch may have written\n.*test_hessians.py"),
        (launching(largest, 5), "`largest`, which combines floats by an atomic"),
        (launching(tiled, 5), "`tiled`, which uses tiles"),
        (lambda x: lengths(doubled(x)).sum(), "passes through `doubled`"),
        (lambda x: wp.value_and_grad(scattered)(x)[0], "`value_and_grad`"),
        (lambda x: wp.autograd.jvp(scattered, x, [POINTS])[0], "`jvp`"),
        (changing, "must not change `x`"),
        (lengths, "`energy` must return an array of a single float"),
        (3, "`energy` must be a function"),
    ],
)
def test_mistakes(energy, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        wp.autograd.hessian(energy, wp.array(POINTS, dtype=wp.vec2d))


def test_a_hessian_that_would_be_dense_is_refused():
    with pytest.raises(MemoryError, match="dense"):
        wp.autograd.hessian(lambda x: wp.sqrt((x * x).sum()), wp.ones(20_000, dtype=wp.float64))


def test_a_number_that_python_has_read_is_reported():
    with pytest.warns(wp.GradientWarning):
        wp.autograd.hessian(lambda x: (x * x).sum() * (x * x).sum().item(), wp.array([1.234, 2.345]))
