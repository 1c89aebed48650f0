"""Threads that conflict on one element. The large launches are divided among workers."""

import os
import subprocess
import sys

import numpy as np
import pytest
from gradients.support import (
    Ints,
    Reals,
    Reals2d,
    assert_grad,
    backward_from,
    blank,
    check_program,
    drawn,
    integers,
    variable,
)

import treadle as wp

either_size = pytest.mark.parametrize("n", [37, 100_003], ids=["small", "large"])


def repeating(n, limit, seed=2):
    return integers(np.random.default_rng(seed).integers(0, limit, n))


@wp.kernel
def store_to_first(x: Reals, out: Reals):
    out[0] = x[wp.tid()]


@either_size
def test_of_many_stores_to_one_element_the_survivor_gets_the_gradient(n):
    x, out = variable(np.arange(n)), blank(1)
    with wp.Tape() as tape:
        wp.launch(store_to_first, n, [x, out])
    tape.backward(out)
    assert_grad(x, x.numpy() == out.numpy()[0])


@wp.kernel
def scatter(x: Reals, to: Ints, out: Reals):
    i = wp.tid()
    out[to[i]] = wp.sin(x[i])


@wp.kernel
def scatter_in_branches(x: Reals, to: Ints, out: Reals):
    i = wp.tid()
    if i % 3 == 0:
        out[to[i]] = wp.sin(x[i])
    else:
        out[to[i]] = x[i] * x[i]
    wp.atomic_add(out, to[i] // 2, x[i])


@wp.kernel
def scatter_in_a_ragged_loop(x: Reals, to: Ints, out: Reals):
    i = wp.tid()
    for k in range(1 + (i * 7) % 5):
        out[(to[i] + k) % out.shape[0]] = x[i] * wp.float64(k + 1)


@wp.kernel
def scatter_until_a_break(x: Reals, to: Ints, out: Reals):
    i = wp.tid()
    k = 0
    while True:
        out[(to[i] + k) % out.shape[0]] = x[i] * wp.float64(k + 1)
        k += 1
        if k > (i * 7) % 5:
            break


@wp.kernel
def scatter_minimum(x: Reals, to: Ints, out: Reals):
    i = wp.tid()
    wp.atomic_min(out, to[i], -x[i] - wp.float64(i % 1000) * wp.float64(2.0))


@wp.kernel
def scatter_exchange(x: Reals, to: Ints, out: Reals):
    i = wp.tid()
    old = wp.atomic_exch(out, to[i], x[i])
    x[i] = old * x[i]


@wp.kernel
def scatter_running_sum(x: Reals, to: Ints, out: Reals):
    i = wp.tid()
    x[i] = wp.sin(wp.atomic_add(out, to[i], x[i]))


@either_size
@pytest.mark.parametrize(
    "kernel",
    [scatter, scatter_in_branches, scatter_in_a_ragged_loop, scatter_until_a_break, scatter_minimum],
    ids=lambda kernel: kernel.key,
)
def test_scatter_with_repeated_indices(kernel, n):
    to = repeating(n, n // 6)

    def program(x, out):
        wp.launch(kernel, n, [x, to, out])
        return out

    check_program(program, drawn(n), drawn(n // 6, seed=1))


@either_size
@pytest.mark.parametrize("kernel", [scatter_exchange, scatter_running_sum], ids=lambda kernel: kernel.key)
def test_the_result_of_an_atomic_is_differentiated(kernel, n):
    to = repeating(n, n // 6)

    def program(x, out):
        wp.launch(kernel, n, [x, to, out])
        return x

    check_program(program, drawn(n), drawn(n // 6, seed=1))


@wp.kernel
def least(x: Reals, out: Reals):
    wp.atomic_min(out, 0, x[wp.tid()])


def test_threads_that_tie_for_a_minimum_share_one_gradient():
    x, out = variable([3, 1, 1, 2, 1]), variable([9])
    with wp.Tape() as tape:
        wp.launch(least, 5, [x, out])
    tape.backward(out)
    assert x.grad.numpy()[[1, 2, 4]].sum() == 1 and not x.grad.numpy()[[0, 3]].any()


@wp.kernel
def scatter_beside_a_stencil(x: Reals, to: Ints, out: Reals, smooth: Reals):
    i = wp.tid()
    out[to[i]] = wp.sin(x[i])
    wp.atomic_add(smooth, i, x[i])
    wp.atomic_add(smooth, i + 1, x[i])


@wp.kernel
def scatter_of_a_stencil(x: Reals, to: Ints, out: Reals, smooth: Reals):
    i = wp.tid()
    out[to[i]] = x[i] * x[i + 1]


@wp.kernel
def chain_beside_a_stencil(x: Reals, to: Ints, out: Reals, smooth: Reals):
    i = wp.tid()
    out[to[i]] = wp.sin(out[to[i]]) + x[i] * x[i + 1]


@either_size
@pytest.mark.parametrize(
    "kernel", [scatter_beside_a_stencil, scatter_of_a_stencil, chain_beside_a_stencil], ids=lambda kernel: kernel.key
)
def test_a_stencil_does_not_reorder_threads_that_must_keep_their_order(kernel, n):
    to = repeating(n, n // 6)

    def program(x):
        out = blank(n // 6)
        wp.launch(kernel, n, [x, to, out, blank(n + 1)])
        return out

    check_program(program, drawn(n + 1))


@wp.kernel
def sum_without_an_atomic(x: Reals, total: Reals):
    total[0] = total[0] + x[wp.tid()] * x[wp.tid()]


@either_size
def test_a_sum_without_an_atomic_has_the_serial_result(n):
    x, total = variable(drawn(n)), blank(1)
    with wp.Tape() as tape:
        wp.launch(sum_without_an_atomic, n, [x, total])
    tape.backward(total)
    np.testing.assert_allclose(total.numpy(), np.sum(drawn(n) ** 2))
    assert_grad(x, 2 * drawn(n))


@wp.kernel
def sum_under_a_lock(x: Reals, lock: Ints, total: Reals):
    while wp.atomic_cas(lock, 0, 0, 1) != 0:
        pass
    total[0] = total[0] + x[wp.tid()] * x[wp.tid()]
    wp.atomic_exch(lock, 0, 0)


def test_a_spin_lock_neither_deadlocks_nor_loses_a_term():
    x, total = variable(drawn(500)), blank(1)
    with wp.Tape() as tape:
        wp.launch(sum_under_a_lock, 500, [x, integers([0]), total])
    tape.backward(total)
    np.testing.assert_allclose(total.numpy(), np.sum(drawn(500) ** 2))
    assert_grad(x, 2 * drawn(500))


@wp.kernel
def compact(x: Reals, count: Ints, out: Reals):
    i = wp.tid()
    if i % 3 != 0:
        out[wp.atomic_add(count, 0, 1)] = x[i]


@either_size
def test_a_slot_from_an_atomic_counter_needs_no_replay_function(n):
    x, out = variable(np.arange(n)), blank(n)
    with wp.Tape() as tape:
        wp.launch(compact, n, [x, integers([0]), out])
    tape.backward(grads={out: wp.clone(out)})
    assert_grad(x, np.where(np.arange(n) % 3, np.arange(n), 0))


@wp.kernel
def gather_from_the_last_row(x: Reals2d, near: Ints, t: int):
    i = wp.tid()
    x[t + 1, i] = wp.sin(x[t, near[i]]) * x[t, i]


@wp.kernel
def add_to_the_next_row(x: Reals2d, near: Ints, t: int):
    i = wp.tid()
    wp.atomic_add(x, t + 1, near[i] % 50, wp.sin(x[t, i]) * wp.float64(1e-3))


@wp.kernel
def periodic_stencil(x: Reals2d, near: Ints, t: int):
    i = wp.tid()
    x[t + 1, i] = wp.sin(x[t, i - 1]) * x[t, (i + 1) % x.shape[1]]


@wp.kernel
def inner_stencil(x: Reals2d, near: Ints, t: int):
    i = wp.tid()
    if 0 < i < x.shape[1] - 1:
        x[t + 1, i] = wp.sin(x[t, i - 1]) * x[t, i + 1] + x[t - 1, i]


@either_size
@pytest.mark.parametrize(
    "kernel",
    [gather_from_the_last_row, add_to_the_next_row, periodic_stencil, inner_stencil],
    ids=lambda kernel: kernel.key,
)
def test_steps_of_a_history(kernel, n):
    near = repeating(n, n)

    def program(x):
        for t in range(3):
            wp.launch(kernel, n, [x, near, t])
        return x

    check_program(program, drawn(4, n))


@wp.kernel
def flat_history_step(x: Reals, near: Ints, t: int, n: int):
    i = wp.tid()
    x[(t + 1) * n + i] = wp.sin(x[t * n + near[i]]) * x[t * n + i]


@either_size
def test_a_flat_history_that_is_read_through_a_table(n):
    near = repeating(n, n)

    def program(x):
        for t in range(3):
            wp.launch(flat_history_step, n, [x, near, t, n])
        return x

    check_program(program, drawn(4 * n))


@wp.kernel
def blur(x: Reals2d, w: Reals, out: Reals2d):
    i, j = wp.tid()
    out[i, j] = w[0] * x[i, j] * x[i + 2, j + 1] + w[1] * wp.sin(x[i + 1, j + 2])


@wp.kernel
def sweep_in_place(x: Reals2d, w: Reals, out: Reals2d):
    i, j = wp.tid()
    x[i + 1, j + 1] = w[0] * wp.sin(x[i, j + 1] + x[i + 1, j]) * wp.float64(0.3)
    out[i, j] = x[i + 1, j + 1] * w[1]


@wp.kernel
def rows_and_columns(x: Reals2d, w: Reals, out: Reals2d):
    i, j = wp.tid()
    out[i, 0] = x[i, j] * w[0]
    wp.atomic_add(out, 0, j, x[i, j] * w[1])


@pytest.mark.parametrize("shape", [(5, 7), (300, 301), (30_000, 3)], ids=["small", "large", "large and narrow"])
@pytest.mark.parametrize("kernel", [blur, sweep_in_place, rows_and_columns], ids=lambda kernel: kernel.key)
def test_launches_of_two_dimensions(kernel, shape):
    def program(x, w):
        out = blank(*shape)
        wp.launch(kernel, shape, [x, w, out])
        return out

    check_program(program, drawn(shape[0] + 2, shape[1] + 2), drawn(2))


@wp.kernel
def forward_difference(a: Reals, out: Reals):
    i = wp.tid()
    out[i] = wp.where(i < a.shape[0] - 1, a[i + 1], wp.float64(0.0)) - wp.float64(2.0) * a[i - 1]


def test_a_negative_index_wraps_and_a_where_guards_its_load():
    a, out = variable([1, 2, 4]), blank(3)
    with wp.Tape() as tape:
        wp.launch(forward_difference, 3, [a, out])
    backward_from(tape, out)
    assert out.numpy().tolist() == [2 - 8, 4 - 2, 0 - 4]
    assert_grad(a, [-2, -1, -1])


def test_the_large_launches_with_eight_workers():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-x",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        "large and not eight",
    ]
    done = subprocess.run(command, env=os.environ | {"TREADLE_NUM_THREADS": "8"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
