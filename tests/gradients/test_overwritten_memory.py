"""Arrays that are written again: by launches, from Python, through other views, and after the tape has closed."""

import tracemalloc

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


@wp.kernel
def multiply(a: Reals, b: Reals, out: Reals):
    i = wp.tid()
    out[i] = a[i] * b[i]


@wp.kernel
def multiply_2d(a: Reals2d, b: Reals2d, out: Reals2d):
    i, j = wp.tid()
    out[i, j] = a[i, j] * b[i, j]


@wp.kernel
def add_into(x: Reals, total: Reals):
    wp.atomic_add(total, wp.tid(), x[wp.tid()])


@wp.kernel
def pick_square(x: Reals, which: Ints, out: Reals):
    i = wp.tid()
    out[i] += x[which[i]] * x[which[i]]


def product(a, b, out=None):
    out = blank(len(a)) if out is None else out
    wp.launch(multiply, len(a), [a, b, out])
    return out


def test_two_buffers_that_trade_places():
    def program(a, b):
        for _ in range(3):
            a, b = product(a, a, b), a
        return a

    check_program(program, drawn(20), drawn(20, seed=1))


def test_one_kernel_with_distinct_and_then_aliased_arguments():
    def program(a, b):
        c = product(a, b)
        product(c, a, c)
        product(c, c, c)
        product(a, c, a)
        return product(a, b)

    check_program(program, drawn(20), drawn(20, seed=1))


VIEWS = {
    "shifted up": lambda x: (x[:-1], x[1:]),
    "shifted down": lambda x: (x[1:], x[:-1]),
    "reversed": lambda x: (x, x[::-1]),
    "interleaved": lambda x: (x[::2], x[1::2]),
    "halves": lambda x: (x[:18], x[18:]),
    "strided onto dense": lambda x: (x[::2], x[:18]),
    "a row and a column": lambda x: (x.reshape((6, 6))[2], x.reshape((6, 6))[:, 3]),
}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_views_of_one_allocation(views):
    def program(x, w):
        source, target = views(x)
        product(source, w[: len(source)], target)
        product(target, target, source)
        return product(x, x)

    check_program(program, drawn(36), drawn(36, seed=1))


def test_one_plan_does_not_serve_views_that_overlap_in_different_ways():
    def program(x, w):
        for start in (20, 1, 0, 30):
            product(x[start : start + 20], w, x[1:21])
            product(x[:20], w, x[start : start + 20])
        return x

    check_program(program, drawn(50), drawn(20, seed=1))


def test_a_matrix_times_its_own_transpose_in_place():
    def program(x):
        wp.launch(multiply_2d, x.shape, [x, x.transpose(), x])
        return x

    check_program(program, drawn(9, 9))


def test_copies_between_overlapping_views():
    def program(x):
        product(x, x, x)
        wp.copy(x[2:], x[:-2])
        x[:5].assign(wp.clone(x[::2]))
        wp.copy(x, product(x, x), dest_offset=1, src_offset=4, count=3)
        return product(x, x[::-1].contiguous())

    check_program(program, drawn(10))


def test_an_accumulator_that_is_cleared_at_each_step():
    x, force, total = variable([1, 2]), blank(2), blank(2)
    with wp.Tape() as tape:
        for _ in range(3):
            force.zero_()
            wp.launch(add_into, 2, [x, force])
            wp.launch(add_into, 2, [force, total])
    backward_from(tape, total)
    assert_grad(x, [3, 3])


HOST_WRITES = {
    "zero_": lambda x: x.zero_(),
    "fill_": lambda x: x.fill_(2.0),
    "fill_ of a view": lambda x: x[::-2].fill_(2.0),
    "assign of NumPy": lambda x: x.assign(np.arange(1.0, 7.0)),
    "assign of an array": lambda x: x.assign(wp.array(np.arange(1.0, 7.0), dtype=wp.float64)),
    "copy": lambda x: wp.copy(x, wp.full(3, 2.0, dtype=wp.float64), dest_offset=2),
    "element": lambda x: x.__setitem__(1, 3.0),
    "indexed": lambda x: x[integers([4, 0])].fill_(2.0),
}
each_host_write = pytest.mark.parametrize("write", HOST_WRITES.values(), ids=HOST_WRITES)


@each_host_write
def test_a_host_write_to_an_array_in_use_is_a_store(write):
    def program(x):
        square = product(x, x)
        write(x)
        return product(square, product(x, x), x)

    check_program(program, drawn(6))


@each_host_write
def test_a_parameter_that_is_set_inside_the_tape_keeps_its_gradient(write):
    x, w = variable(drawn(6)), variable(drawn(6, seed=1))
    with wp.Tape() as tape:
        write(x)
        out = product(x, w)
    backward_from(tape, out)
    assert_grad(x, w.numpy())


def test_a_clone_of_constants_made_inside_the_tape_is_an_input():
    with wp.Tape() as tape:
        x = wp.clone(wp.array([1, 2], dtype=wp.float64), requires_grad=True)
        out = product(x, x)
    backward_from(tape, out)
    assert_grad(x, [2, 4])


@each_host_write
def test_a_host_write_after_recording_changes_nothing(write):
    check_program(lambda x: product(product(x, x), x), drawn(6), afterwards=lambda x, out: (write(x), write(x)))


def test_launches_after_recording_change_nothing():
    def overwrite(x, out):
        product(x[:3], x[:3], x[3:])
        product(out, out, x)

    check_program(lambda x: product(product(x, x), x), drawn(6), afterwards=overwrite)


def test_an_array_of_indices_that_is_rewritten():
    def program(x):
        which, out = integers([0, 0, 1]), blank(3)
        wp.launch(pick_square, 3, [x, which, out])
        which.assign([3, 2, 2])
        wp.launch(pick_square, 3, [x, which, out])
        which.zero_()
        return out

    check_program(program, drawn(4))


@wp.kernel
def move(x: Reals, sources: Ints, targets: Ints):
    i = wp.tid()
    x[targets[i]] = x[sources[i]] * x[sources[i]]


def test_a_plan_does_not_outlive_the_indices_that_it_was_made_for():
    def program(x):
        sources, targets = integers(range(20)), integers(range(20, 40))
        wp.launch(move, 20, [x, sources, targets])
        targets.assign(np.random.default_rng(0).permutation(20))
        wp.launch(move, 20, [x, sources, targets])
        return x

    check_program(program, 0.9 + 0.1 * drawn(40))


@wp.kernel
def square_at_a_distance(x: Reals, distance: int):
    i = wp.tid()
    x[i + distance] = wp.sin(x[i]) * x[i]


def test_a_plan_does_not_outlive_the_integers_that_it_was_made_for():
    def program(x):
        for distance in (20, 0, 1, -1, -20, 20):
            wp.launch(square_at_a_distance, 20, [x, distance])
        return x

    check_program(program, 1 + drawn(40))


def test_two_tapes_keep_what_each_needs_of_one_array():
    x, outputs, tapes = variable([2, 3]), [], [wp.Tape(), wp.Tape()]
    for tape in tapes:
        with tape:
            outputs.append(product(x, x))
        x.assign(x.numpy() + 10)
    for k in (0, 1, 0):
        x.grad.zero_()
        backward_from(tapes[k], outputs[k])
        assert_grad(x, 2 * (np.array([2, 3]) + 10 * k))
    assert x.numpy().tolist() == [22, 23]


def test_a_chain_that_goes_through_two_tapes():
    x, first, second = variable([2, 3]), wp.Tape(), wp.Tape()
    for tape in (first, second):
        with tape:
            product(x, x, x)
    backward_from(second, x)
    first.backward()
    assert_grad(x, [4 * 2**3, 4 * 3**3])


def test_a_tape_that_is_entered_again_after_a_write():
    x, w, total, tape = variable([2, 3]), variable([5, 7]), blank(2), wp.Tape()
    for values in ([1, 2], [10, 20]):
        w.assign(values)
        with tape:
            wp.launch(add_into, 2, [product(x, w), total])
    backward_from(tape, total)
    assert_grad(x, [11, 22])


def test_gradients_that_are_attached_after_recording():
    x, middle, out = (wp.array([2, 3, 4], dtype=wp.float64) for _ in range(3))
    with wp.Tape() as tape:
        wp.copy(middle, x)
        product(middle[::-1], middle[::-1], middle[::-1])
        product(middle, x, out)
        middle.zero_()
    for each in (x, middle, out):
        each.requires_grad = True
    backward_from(tape, out)
    assert_grad(x, [12, 27, 48])


def test_a_gradient_that_is_replaced_between_backward_passes():
    x, w = variable([2, 3]), variable([5, 7])
    with wp.Tape() as tape:
        out = product(x, w)
    backward_from(tape, out)
    first, x.grad, w.requires_grad = x.grad, wp.zeros(2, dtype=wp.float64), False
    backward_from(tape, out)
    assert first.numpy().tolist() == x.grad.numpy().tolist() == [5, 7]


def test_a_second_backward_pass_adds_to_the_first():
    x = variable([2, 3])
    with wp.Tape() as tape:
        y = product(x, x)
        product(y, y, y)
    for _ in range(2):
        backward_from(tape, y)
    assert_grad(x, [2 * 4 * 2**3, 2 * 4 * 3**3])


def test_values_come_back_even_if_a_backward_pass_fails():
    def fail():
        raise KeyError("halfway")

    x = variable([2, 3])
    with wp.Tape() as tape:
        tape.record_func(fail, [x])
        y = product(x, x)
        x.fill_(9.0)
    with pytest.raises(KeyError, match="halfway"):
        backward_from(tape, y)
    assert x.numpy().tolist() == [9, 9]


@wp.kernel
def square_selected(x: wp.indexedarray[wp.float64], out: wp.indexedarray[wp.float64]):
    i = wp.tid()
    out[i] = x[i] * x[i]


def test_indexed_arrays_with_repeats_and_overlap():
    def program(x):
        sources, targets = integers([0, 0, 3, 5]), integers([1, 3, 4, 4])
        wp.launch(square_selected, 4, [x[sources], x[targets]])
        wp.copy(x[integers([2, 0])], x[integers([4, 3])])
        gathered = x[targets].contiguous()
        sources.zero_()
        targets.zero_()
        return product(gathered, x[:4])

    check_program(program, drawn(6))


@wp.kernel
def row_step(x: Reals2d, t: int):
    i = wp.tid()
    x[t + 1, i] = wp.sin(x[t, i]) * x[t, i - 1]


@wp.kernel
def flat_step(x: Reals, near: Ints, t: int, n: int):
    i = wp.tid()
    x[(t + 1) * n + i] = wp.sin(x[t * n + near[i]])


def memory_kept_by(program):
    with wp.Tape():
        program()
    tracemalloc.start()
    try:
        with wp.Tape() as tape:
            program()
        return tracemalloc.get_traced_memory()[0], tape
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("style", ["arrays", "rows", "views", "linear in place"])
def test_a_program_that_overwrites_nothing_it_needs_saves_nothing(style):
    n, steps = 50_000, 8
    history = variable(drawn(steps + 1, n))
    states = [variable(drawn(n)) for _ in range(steps + 1)]
    step = {
        "arrays": lambda t: product(states[t], states[t], states[t + 1]),
        "rows": lambda t: wp.launch(row_step, n, [history, t]),
        "views": lambda t: product(history[t], history[t], history[t + 1]),
        "linear in place": lambda t: wp.launch(add_into, n, [states[t % 2], states[1 - t % 2]]),
    }[style]
    kept, _ = memory_kept_by(lambda: [step(t) for t in range(steps)])
    assert kept < 8 * n / 4


def test_a_flat_history_that_is_read_through_a_table_costs_at_most_one_row_for_each_step():
    n, steps = 50_000, 16
    history, near = variable(drawn((steps + 1) * n)), integers(np.arange(n)[::-1])
    kept, _ = memory_kept_by(lambda: [wp.launch(flat_step, n, [history, near, t, n]) for t in range(steps)])
    assert kept / (8 * n) < steps


def test_a_state_that_is_overwritten_costs_at_most_two_copies_for_each_step():
    n, steps = 50_000, 8
    x = variable(np.ones(n))
    kept, _ = memory_kept_by(lambda: [product(x, x, x) for _ in range(steps)])
    assert 0.9 * steps < kept / (8 * n) < 2.1 * steps


@wp.kernel
def square_last_row(x: Reals2d, out: Reals):
    i = wp.tid()
    x[x.shape[0] - 1, i] = x[x.shape[0] - 1, i] * x[x.shape[0] - 2, i]
    out[i] = x[-1, i]


def test_offsets_past_two_gibibytes():
    x, out = wp.zeros((2**18 + 2, 1024), dtype=wp.float64, requires_grad=True), blank(4)
    x.numpy()[-2:, :4] = [[1, 2, 3, 4], [5, 6, 7, 8]]
    with wp.Tape() as tape:
        wp.launch(square_last_row, 4, [x, out])
        x[-2].zero_()
    backward_from(tape, out)
    assert out.numpy().tolist() == [5, 12, 21, 32]
    assert x.grad.numpy()[-2:, :4].tolist() == [[5, 6, 7, 8], [1, 2, 3, 4]]
