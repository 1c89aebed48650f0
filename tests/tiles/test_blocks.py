"""Threads and tiles together: barriers, values that cross them, loops, functions and the ways to launch."""

import numpy as np
import pytest
from differences import check_gradient, finite_differences
from tile_programs import Matrix, Row, launching, variable

import treadle as wp
from treadle import autograd


@pytest.mark.parametrize("block_dim", [4, 32])
def test_a_tree_of_products_with_barriers_inside_a_loop(block_dim):
    @wp.kernel
    def tree(x: Matrix, y: Row):
        i, j = wp.tid()
        t, k = wp.tile(x[i, j]), wp.block_dim() // 2
        while k > 0:
            if j < k:
                t[j] += t[j + k] * t[j] * wp.float64(0.01)
            k //= 2
        y[i] = t[0]

    def twin(x):
        while x.shape[1] > 1:
            x = x[:, : x.shape[1] // 2] * (1 + 0.01 * x[:, x.shape[1] // 2 :])
        return x

    check_gradient(launching(tree, 2, dim=2, block_dim=block_dim), twin, variable(2, block_dim))


def test_all_threads_read_a_tile_before_any_writes_it():
    @wp.kernel
    def rotate(x: Row, y: Row):
        _, j = wp.tid()
        t = wp.tile_load(x, 40)
        for _ in range(3):
            t[j] = t[j - 1] * t[j]
        wp.tile_store(y, t)

    def twin(x):
        for _ in range(3):
            x = np.roll(x, 1) * x
        return x

    check_gradient(launching(rotate, 40, block_dim=40), twin, variable(40))


def test_threads_keep_in_step_inside_a_branch_that_only_some_take():
    @wp.kernel
    def shift(x: Row, y: Row):
        _, j = wp.tid()
        t, own = wp.tile_load(x, 24), x[j]
        if j > 0:
            t[j] *= t[j - 1]
            if j % 2 == 0:
                t[j - 1] = t[j - 2] * own
            else:
                own = wp.log(t[j])
            own *= t[j - 1]
        y[j] = own + t[j]

    def twin(x):
        t, own = np.append(x[0], x[1:] * x[:-1]), x.copy()
        t[1:-1:2] = t[:-2:2] * x[2::2]
        own[1::2] = np.log(t[1::2])
        own[1:] *= t[:-1]
        return own + t

    check_gradient(launching(shift, 24, block_dim=24), twin, variable(24))


def test_an_atomic_counts_once_for_each_thread_and_a_tile_operation_once_for_the_block():
    @wp.kernel
    def count(x: Row, y: Row):
        total = wp.tile_sum(wp.tile_load(x, 5))
        wp.atomic_add(y, 0, total[0])
        wp.tile_atomic_add(y, total, 1)
        y[2] = total[0]

    check_gradient(launching(count, 3, block_dim=64), lambda x: x.sum() * np.array([64, 1, 1]), variable(5))


def test_values_and_local_arrays_of_threads_cross_tile_operations_in_loops_and_branches():
    @wp.kernel
    def relax(x: Matrix, y: Matrix):
        i, j = wp.tid()
        own, history = x[i, j], wp.zeros(3, dtype=wp.float64)
        for step in range(x.shape[0]):
            history[(step + j) % 3] += own
            if step != i:
                own = wp.sin(own * wp.tile_sum(wp.tile(own))[0])
            else:
                own *= wp.tile_from_thread(1, own, 2)[0]
        y[i, j] = own + history[0] * history[1]

    def twin(x):
        for i, own in enumerate(x):
            history = np.zeros((3, 5))
            for step in range(3):
                history[(step + np.arange(5)) % 3, np.arange(5)] += own
                own = np.sin(own * own.sum()) if step != i else own * own[2]
            x[i] = own + history[0] * history[1]
        return x

    check_gradient(launching(relax, (3, 5), dim=3, block_dim=5), twin, variable(3, 5))


def test_tiles_are_carried_swapped_and_chosen():
    @wp.func
    def larger(a: wp.tile[wp.float64, 3, 3], b: wp.tile[wp.float64]):
        if a[0, 0] > b[0, 0]:
            return a
        return wp.tile_transpose(b)

    @wp.kernel
    def recur(x: Matrix, y: Matrix):
        a, b = wp.tile_load(x, (3, 3)), wp.tile_load(x, (3, 3), (3, 0))
        for _ in range(x.shape[1]):
            for k in range(2):
                a, b = b, wp.tile_map(wp.sin, a * larger(a, b))
                if k == 0:
                    a, b = b, a
            last = a + b
        wp.tile_store(y, last)

    def twin(x):
        a, b = x[:3], x[3:]
        for k in [0, 1] * 3:
            a, b = b, np.sin(a * (a if a[0, 0] > b[0, 0] else b.T))
            a, b = (b, a) if k == 0 else (a, b)
        return a + b

    check_gradient(launching(recur, (3, 3)), twin, variable(6, 3))


def test_a_function_changes_the_callers_tile_but_assignment_copies():
    @wp.func
    def square(t: wp.tile(dtype=wp.float64, shape=(4,))):
        t *= t
        t[0] = t[1]

    @wp.kernel
    def change(x: Row, y: Row):
        t = wp.tile_load(x, 4)
        before = t
        for _ in range(x.shape[0] // 2):
            square(t)
        wp.tile_store(y, t + before)

    check_gradient(launching(change, 4), lambda x: x[[1, 1, 2, 3]] ** 4 + x, variable(4))


def test_a_kernel_that_overwrites_the_array_it_loads():
    @wp.kernel
    def sweep(x: Matrix):
        for row in range(1, x.shape[0]):
            offset = wp.tid() * 10
            wp.tile_store(x[row], wp.tile_load(x[row], 10, offset) * wp.tile_load(x[row - 1], 10, offset), offset)

    def program(x):
        wp.launch_tiled(sweep, 2, [y := wp.clone(x)], block_dim=4)
        return y

    check_gradient(program, lambda x: x.cumprod(0), variable(3, 17))


@pytest.mark.parametrize("dim", [(2, 8), (3, 4), (3, 7), (1, 3)])
def test_launch_cuts_any_grid_into_blocks_and_absent_threads_do_not_count(dim):
    @wp.kernel
    def normalise(x: Matrix, y: Matrix):
        i, j = wp.tid()
        t = wp.tile_map(wp.log, wp.tile(x[i, j] + wp.float64(1.0)))
        y[i, j] = wp.untile(t * t) / wp.tile_min(t)[0] + wp.tile_sum(t)[0] * wp.tile_reduce(wp.mul, t)[0]

    def program(x):
        wp.launch(normalise, dim, [x, y := wp.zeros_like(x)], block_dim=4)
        return y

    def twin(x):
        blocks = np.split(np.log(x.ravel() + 1), range(4, x.size, 4))
        return np.concatenate([t * t / t.min() + t.sum() * t.prod() for t in blocks])

    check_gradient(program, twin, variable(*dim))


def test_vectors_go_along_the_leading_axis_and_elements_see_the_value_of_their_thread():
    @wp.kernel
    def layer(w: Matrix, x: wp.array[wp.vec2d], y: wp.array[wp.vec2d]):
        _, j = wp.tid()
        y[j] = wp.untile(wp.tile_load(w, (2, 2)) @ wp.tile(x[j]) * x[j][0])

    program = launching(layer, 6, block_dim=6, dtype=wp.vec2d)
    check_gradient(program, lambda w, x: x @ w.T * x[:, :1], variable(2, 2), variable(6, 2, dtype=wp.vec2d))


def test_scatters_and_bitwise_updates_are_atomic():
    @wp.kernel
    def histogram(x: Row, y: Row):
        _, j = wp.tid()
        bins, bits = wp.tile_zeros(3, dtype=wp.float64), wp.tile_zeros(1, dtype=int)
        wp.tile_scatter_add(bins, j % 2, x[j] * x[j], j > 0)
        wp.tile_scatter_masked(bins, j - 5, x[j], j == 7)
        bits[0] |= 1 << j
        wp.tile_store(y, bins + wp.float64(bits[0]))

    check_gradient(
        launching(histogram, 3), lambda x: np.array([x[2::2] @ x[2::2], x[1::2] @ x[1::2], x[7]]) + 255, variable(8)
    )


def test_custom_gradients_take_tiles_and_values_of_threads():
    @wp.func
    def scaled_total(t: wp.tile[wp.float64, 4], scale: wp.float64):
        return wp.tile_sum(t)[0] * scale

    @wp.func_grad(scaled_total)
    def _(t: wp.tile[wp.float64, 4], scale: wp.float64, seed: wp.float64):
        wp.adjoint[t] += wp.tile_broadcast(wp.tile_sum(wp.tile(seed * scale)), (4,)) * 10.0
        wp.adjoint[scale] += seed * wp.tile_sum(t)[0]

    @wp.kernel
    def use(x: Row, scales: Row, y: Row):
        _, j = wp.tid()
        y[j] = scaled_total(wp.tile_load(x, 4), scales[j])

    x, scales = variable(4), variable(8)
    with wp.Tape() as tape:
        [y] = launching(use, 8)(x, scales)
    tape.backward(grads={y: wp.ones_like(y)})
    np.testing.assert_allclose(x.grad.numpy(), np.full(4, 10 * scales.numpy().sum()))
    np.testing.assert_allclose(scales.grad.numpy(), np.full(8, x.numpy().sum()))


@wp.kernel
def log_determinant(x: Matrix, loss: Row):
    t = wp.tile_load(x, (3, 3))
    factor = wp.tile_cholesky(wp.tile_diag_add(t @ wp.tile_transpose(t), wp.tile_ones(3, dtype=wp.float64)))
    factor *= factor
    wp.tile_store(loss, wp.tile_sum(wp.tile(wp.log(factor[wp.tid(), wp.tid()]))))


def log_determinant_twin(x):
    return np.linalg.slogdet(x @ x.T + np.eye(3))[1]


def test_forward_mode_second_derivatives_and_the_checking_tools_see_through_tiles():
    x, loss, direction, step = variable(3, 3), variable(1), variable(3, 3, seed=2).numpy(), 1e-3

    def run():
        wp.launch(log_determinant, 3, [x, loss], block_dim=4)
        return loss

    before, here, after = (log_determinant_twin(x.numpy() + k * step * direction) for k in (-1, 0, 1))
    [slope], [curvature] = autograd.jvp(run, [x], [direction]), autograd.hvp(run, [x], [direction])
    np.testing.assert_allclose(slope.numpy(), (after - before) / (2 * step), rtol=1e-4)
    np.testing.assert_allclose(np.vdot(curvature.numpy(), direction), (after - 2 * here + before) / step**2, rtol=1e-4)
    assert autograd.gradcheck(log_determinant, 3, inputs=[x], outputs=[loss], block_dim=4, show_summary=False)


def test_an_adjoint_launched_by_hand_and_a_recorded_launch():
    x, loss = variable(3, 3), variable(1)
    wp.launch(log_determinant, 3, [x, loss], block_dim=4, record_cmd=True).launch()
    np.testing.assert_allclose(loss.numpy(), log_determinant_twin(x.numpy()))
    loss.grad.fill_(1.0)
    wp.launch(log_determinant, 3, [x, loss], adj_inputs=[None, None], adjoint=True, block_dim=4)
    np.testing.assert_allclose(x.grad.numpy(), *finite_differences(log_determinant_twin, x.numpy()), rtol=1e-6)


@pytest.mark.timeout(30)
def test_a_lock_among_the_threads_of_a_block_does_not_hang():
    @wp.kernel
    def locked(lock: wp.array[int], total: wp.array[int]):
        amount = wp.tile_sum(wp.tile(1))[0]
        while wp.atomic_cas(lock, 0, 0, 1) == 1:
            pass
        total[0] = total[0] + amount
        wp.atomic_exch(lock, 0, 0)

    total = wp.zeros(1, dtype=int)
    wp.launch_tiled(locked, 2, [wp.zeros(1, dtype=int), total], block_dim=16)
    assert total.numpy()[0] == 2 * 16 * 16


def test_a_chain_of_operations_on_elements_is_one_loop():
    @wp.kernel
    def chain(x: wp.array[float], y: wp.array[float]):
        t = wp.tile_load(x, 64, wp.tid() * 64)
        y[wp.tid()] = wp.tile_sum(wp.tile_map(wp.sin, t) * t + 1.0)[0]

    assert wp.explain(chain, "ir").count("foreach") == 1


@wp.kernel
def share_of_block(x: wp.array2d[wp.float64], y: wp.array2d[wp.float64]):
    i, j = wp.tid()
    y[i, j] = x[i, j] / wp.tile_sum(wp.tile(x[i, j]))[0]


@pytest.mark.parametrize("shape", [(2, 4), (1, 8), (3, 3)])
def test_checking_a_tape_launches_its_blocks_as_they_were(shape, monkeypatch):
    x = wp.array(np.random.default_rng(0).uniform(1, 2, shape), requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(share_of_block, shape, [x], [wp.zeros_like(x)], block_dim=4)
    launches = set()

    def note(kernel, dim, args, **options):
        launches.add((dim, options["block_dim"], len(args)))
        wp.launch(kernel, dim, args, **options)

    monkeypatch.setattr("treadle.autograd.subjects.launch", note)
    assert wp.autograd.gradcheck_tape(tape, show_summary=False) and launches == {(shape, 4, 2)}
