"""`ti.ad` and `kernel.grad`."""

import tracemalloc

import numpy as np
import pytest
from differences import finite_differences

import treadle as wp
import treadle.taichi as ti
from treadle.taichi.math import vec3, vec4

N = 11
START = np.random.default_rng(0).uniform(0.5, 1.5, N).astype(np.float32)


def variable(values=0.0, shape=N):
    field = ti.field(float, shape, needs_grad=True, needs_dual=True)
    field.from_numpy(np.broadcast_to(values, field.shape))
    return field


def assert_close(field, expected):
    np.testing.assert_allclose(field.to_numpy(), expected, rtol=1e-4, atol=1e-5)


@ti.kernel
def add_squares(x: ti.template(), loss: ti.template()):
    for i in x:
        loss[None] += x[i] ** 2


@ti.kernel
def sine(x: ti.template(), y: ti.template()):
    for i in x:
        y[i] = ti.sin(x[i])


def test_loops_updates_in_place_and_serial_code_differentiate_in_both_modes():
    x, loss = variable(START), variable(shape=())

    def plain(x, loss):
        total = 0.0
        for i in range(N):
            while x[i] < 4.0:
                x[i] *= x[i] + 1.0
                if x[i] > 3.0:
                    break
            total += x[i]
        scale = 1 / total
        for i in range(N):
            loss[None] += x[i] * x[i] * scale

    def twin(x):
        plain(x, loss := {None: 0.0})
        return loss[None]

    plain.__annotations__ = {"x": ti.template(), "loss": ti.template()}
    run, [expected] = ti.kernel(plain), finite_differences(twin, START)
    with ti.ad.Tape(loss):
        run(x, loss)
    assert_close(x.grad, expected)
    x.from_numpy(START)
    with ti.ad.FwdMode(loss, x, seed=list(range(N))):
        run(x, loss)
        assert_close(loss.dual, expected @ np.arange(N))
    assert_close(x.dual, 0)


def test_grad_fills_the_gradients_of_tensors():
    torch = pytest.importorskip("torch")

    @ti.func
    def basis(normal: vec3) -> vec4:
        x, y, z = normal
        return vec4(1, x * y, z, x * x)

    @ti.kernel
    def shade(weights: ti.types.ndarray(vec4, 2), normals: ti.types.ndarray(vec3, 1), out: ti.types.ndarray(vec3, 1)):
        for i in normals:
            for j in range(weights.shape[1]):
                out[i][j] = basis(normals[i]).dot(weights[i, j])

    weights, normals, out = (torch.rand(N, *shape, requires_grad=True) for shape in [(3, 4), (3,), (3,)])
    shade(weights, normals, out)
    out.grad = torch.ones_like(out)
    shade.grad(weights, normals, out)
    x, y, z = normals.unbind(1)
    twin = (weights * torch.stack([x**0, x * y, z, x * x], 1)[:, None]).sum(2)
    torch.testing.assert_close(
        (out, weights.grad, normals.grad), (twin, *torch.autograd.grad(twin.sum(), [weights, normals]))
    )


def test_grad_finds_again_the_variables_that_pass_between_loops():
    x, y = variable(START), variable()

    @ti.kernel
    def normalise():
        total = 0.0
        for i in x:
            total += x[i]
        for i in x:
            y[i] = x[i] / total

    normalise()
    y.grad.from_numpy(np.arange(N))
    normalise.grad()
    assert_close(x.grad, finite_differences(lambda x: np.arange(N) @ x / x.sum(), START)[0])


def test_grad_refuses_to_read_what_a_later_loop_overwrote():
    x = variable(shape=(3, N))

    @ti.kernel
    def step(t: int, cleared: int):
        for i in range(N):
            x[t + 1, i] = x[t, i] ** 2
        for i in range(N):
            x[cleared, i] = 0

    x.fill(3)
    x.grad.fill(1)
    step.grad(0, 2)
    assert_close(x.grad, np.repeat([[7], [0], [0]], N, 1))
    with pytest.raises(RuntimeError, match=r"(?s)values of `x` that the kernel overwrites.*ti\.ad\.Tape"):
        step.grad(0, 0)


def test_a_backward_pass_draws_the_same_random_numbers():
    x, y, loss = variable(1.0), variable(), variable(shape=())

    @ti.kernel
    def jitter():
        for i in x:
            y[i] = x[i] * ti.random()
            loss[None] += y[i]

    with ti.ad.Tape(loss):
        jitter()
    assert_close(x.grad, y.to_numpy())
    jitter()
    x.grad.fill(0)
    jitter.grad()
    assert_close(x.grad, y.to_numpy())
    with pytest.raises(RuntimeError, match="random numbers"):
        jitter.grad()


def test_a_parameter_that_is_set_inside_the_tape_keeps_its_gradient():
    x, y, loss = variable(shape=()), variable(), variable(shape=())

    @ti.kernel
    def spread():
        for i in y:
            y[i] += x[None]

    with ti.ad.Tape(loss):
        x[None] = 3
        for _ in range(3):
            y.fill(0)
            spread()
        y[0] = 1
        add_squares(y, loss)
    assert x.grad[None] == 2 * 3 * (N - 1)


@pytest.mark.parametrize("is_flat", [False, True])
def test_a_long_history_saves_no_copies_of_its_field(is_flat):
    steps, width = 300, 256
    x, loss = variable(1.0, (steps + 1) * width if is_flat else (steps + 1, width)), variable(shape=())
    neighbour = ti.field(int, width)
    neighbour.from_numpy(np.roll(np.arange(width), 1))

    @ti.func
    def at(t, i):
        return [t * width + i] if ti.static(is_flat) else [t, i]

    @ti.kernel
    def step(t: int):
        for i in neighbour:
            x[at(t + 1, i)] = x[at(t, neighbour[i])] ** 1.001
            if t == steps - 1:
                loss[None] += x[at(t + 1, i)]

    def gradient():
        with ti.ad.Tape(loss):
            for t in range(steps):
                step(t)

    gradient()
    tracemalloc.start()
    gradient()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5 * x.to_numpy().nbytes
    np.testing.assert_allclose(x.grad.to_numpy().ravel()[:width], 1.001**steps, rtol=1e-4)


def test_the_derivative_of_abs_is_zero_at_zero_and_a_tie_goes_to_the_second_argument():
    x, loss = variable(0.0, 3), variable(shape=())

    @ti.kernel
    def kinks():
        loss[None] = abs(x[0]) + ti.max(x[1], x[2])

    with ti.ad.Tape(loss):
        kinks()
    assert x.grad.to_numpy().tolist() == [0, 0, 1]


def test_entering_a_tape_clears_the_loss_and_by_default_the_gradients():
    x, loss = variable(START), variable(5.0, ())
    for clears, times in [(True, 1), (False, 2), (True, 1)]:
        with ti.ad.Tape(loss, clear_gradients=clears):
            add_squares(x, loss)
        assert_close(loss, START @ START)
        assert_close(x.grad, 2 * START * times)
    ti.ad.clear_all_gradients()
    assert_close(x.grad, 0)


def test_a_replaced_gradient_may_recompute_into_scratch_fields():
    x, y, z, scratch, loss = variable(START), variable(), variable(), variable(), variable(shape=())

    @ti.ad.grad_replaced
    def twice(a, b):
        sine(a, scratch)
        sine(scratch, b)

    @ti.ad.grad_for(twice)
    def twice_backward(a, b):
        sine(a, scratch)
        sine.grad(scratch, b)
        sine.grad(a, scratch)

    with ti.ad.Tape(loss):
        twice(x, y)
        twice(y, z)
        add_squares(z, loss)
    assert_close(x.grad, finite_differences(lambda x: (np.sin(np.sin(np.sin(np.sin(x)))) ** 2).sum(), START)[0])


def test_no_grad_and_stop_grad_hold_in_both_modes():
    x, loss = variable(START), variable(shape=())

    @ti.kernel
    def once_counted():
        for i in x:
            ti.stop_grad(x)
            loss[None] += x[i] ** 3
        for i in x:
            loss[None] += x[i]

    for mode in (ti.ad.Tape(loss), ti.ad.FwdMode(loss, x, [1] * N)):
        with mode:
            once_counted()
            ti.ad.no_grad(add_squares)(x, loss)
    assert_close(x.grad, 1)
    assert_close(loss.dual, N)


def test_an_ndarray_can_be_kept_out_of_the_gradient():
    @ti.kernel
    def product(a: ti.types.ndarray(needs_grad=False), b: ti.types.ndarray(), loss: ti.types.ndarray()):
        loss[None] = a[None] * b[None]

    a, b, loss = (ti.ndarray(float, (), needs_grad=True) for _ in range(3))
    a[None], b[None] = 2, 3
    with ti.ad.Tape(loss):
        product(a, b, loss)
    assert (a.grad[None], b.grad[None]) == (0, 2)


def test_lazy_grad_reaches_the_members_of_structs():
    springs, loss = ti.Struct.field({"length": float, "count": int}), ti.field(float)
    ti.root.dense(ti.i, N).place(springs)
    ti.root.place(loss)
    ti.root.lazy_grad()
    springs.from_numpy({"length": START, "count": np.arange(N)})

    @ti.kernel
    def energy():
        for i in springs:
            spring = springs[i]
            loss[None] += spring.count * spring.length**2

    with ti.ad.Tape(loss):
        energy()
    assert_close(springs.grad.length, 2 * np.arange(N) * START)


def test_kernels_of_both_dialects_share_a_tape():
    x, y, loss = variable(START), variable(), variable(shape=())

    @wp.kernel
    def cube(x: wp.array[float], y: wp.array[float]):
        i = wp.tid()
        y[i] = x[i] * x[i] * x[i]

    with ti.ad.Tape(loss):
        wp.launch(cube, N, [x.array, y.array])
        add_squares(y, loss)
    assert_close(x.grad, 6 * START**5)


@pytest.mark.filterwarnings("ignore:the gradient stops")
@pytest.mark.parametrize("needs_grad", [True, False])
def test_a_gradient_passes_from_a_store_to_a_load_only_through_a_field_that_has_one(needs_grad):
    x, between, loss = variable(START), ti.field(float, N, needs_grad=needs_grad), variable(shape=())

    @ti.kernel
    def square():
        for i in x:
            between[i] = x[i]
            loss[None] += between[i] * x[i]

    with ti.ad.Tape(loss):
        square()
    assert_close(x.grad, START * (1 + needs_grad))


def test_large_matrices_take_indices_that_are_not_constant():
    x, loss, stored = variable(START), variable(shape=()), ti.Matrix.field(12, 12, float, 2, needs_grad=True)

    @ti.func
    def fill_row(m: ti.template(), row):
        for k in x:
            m[row, k] = x[k] * (row + 1)

    @ti.kernel
    def run(row: int):
        shared = ti.Matrix.zero(float, 12, 12)
        fill_row(shared, row)
        for i in stored:
            own = shared * 2
            own[row, i] *= x[i]
            for k in range(N):
                stored[i][k, i] = own[row, k]
                loss[None] += stored[i][k, i]

    with ti.ad.Tape(loss):
        run(2)
    assert_close(loss, 12 * START.sum() + 6 * (START[:2] ** 2 - START[:2]).sum())
    assert_close(x.grad, 12 + 6 * (2 * START - 1) * (np.arange(N) < 2))


@pytest.mark.parametrize("matrix", [[[2, 0], [0, 2]], [[0, 0], [0, 0]], [[1, -3], [-3, 2]], [[-5, 0], [0, 4]]])
def test_eigenvectors_in_two_dimensions_have_a_gradient_at_equal_values_too(matrix):
    a, loss = ti.Matrix.field(2, 2, ti.f32, (), needs_grad=True), ti.field(ti.f32, (), needs_grad=True)
    found = ti.Vector.field(2, ti.f32, ())

    @ti.kernel
    def rebuild():
        values, vectors = ti.sym_eig(a[None])
        again = vectors @ ti.Matrix([[values[0], 0], [0, values[1]]]) @ vectors.transpose()
        found[None], loss[None] = values, again[0, 1] + 3 * again[0, 0]

    a[None] = matrix
    with ti.ad.Tape(loss):
        rebuild()
    np.testing.assert_allclose(found.to_numpy(), np.linalg.eigvalsh(matrix)[::-1], atol=1e-5)
    np.testing.assert_allclose(a.grad.to_numpy(), [[3, 0.5], [0.5, 0]], atol=1e-3)


def test_a_tensor_for_a_parameter_that_needs_no_gradient_is_given_none():
    torch = pytest.importorskip("torch")

    @ti.kernel
    def dot(fixed: ti.types.ndarray(needs_grad=False), x: ti.types.ndarray(), loss: ti.types.ndarray()):
        for i in x:
            loss[0] += fixed[i] * x[i]

    fixed, x, loss = (torch.tensor(values, requires_grad=True) for values in ([2.0, 3.0], [5.0, 7.0], [0.0]))
    with ti.ad.Tape(loss):
        dot(fixed, x, loss)
    assert fixed.grad is None and x.grad.tolist() == [2, 3]
