"""What a backward pass starts from: its seeds, and never the results of an earlier pass. Values are closed forms."""

import threading
import tracemalloc

import numpy as np
import pytest
from gradients.support import Reals, add_products, assert_grad, backward_from, blank, multiply, square, variable

import treadle as wp

pytestmark = pytest.mark.filterwarnings("error::treadle.GradientWarning")


def constant(values):
    return wp.array(np.asarray(values, float), dtype=wp.float64)


def record_update_in_place():
    """The loss is `factor**2 * sum(x**2)`."""
    x, factor, loss = variable([1, 3]), variable([2]), blank(1)
    with wp.Tape() as tape:
        wp.launch(multiply, 2, [x, factor])
        wp.launch(add_products, 2, [x, x, loss])
    return tape, x, factor, loss


@pytest.mark.parametrize("passes", [1, 2, 3])
def test_each_pass_adds_the_same_gradient(passes):
    tape, x, factor, loss = record_update_in_place()
    for _ in range(passes):
        tape.backward(loss)
    assert_grad(x, np.multiply(passes, [8, 24]))
    assert_grad(factor, [passes * 40])


def test_each_replay_of_a_captured_pass_adds_the_same_gradient():
    tape, x, factor, loss = record_update_in_place()
    with wp.ScopedCapture() as capture:
        tape.backward(loss)
    wp.capture_launch(capture.graph)
    wp.capture_launch(capture.graph)
    assert_grad(x, [16, 48])
    assert_grad(factor, [80])
    assert x.list() == [2, 6]


def test_a_seed_that_is_written_over_part_of_a_result_counts_and_the_rest_does_not():
    x, factor = variable([1, 3]), variable([2])
    with wp.Tape() as tape:
        wp.launch(multiply, 2, [x, factor])
    backward_from(tape, x)
    factor.grad.zero_()
    x.grad[:1].fill_(10.0)
    tape.backward()
    assert_grad(factor, [10])


def test_the_losses_of_one_tape_are_counted_once_each():
    x, y, first, second = variable([1, 3]), blank(2), blank(1), blank(1)
    with wp.Tape() as tape:
        wp.launch(square, 2, [x, y])
        wp.launch(add_products, 2, [x, x, first])
        wp.launch(add_products, 2, [x, y, second])
    tape.backward(first)
    tape.backward(second)
    assert_grad(x, [2 + 3, 6 + 27])


def test_seeds_add_up_where_their_views_overlap():
    x, y = variable([1, 2, 3, 4]), blank(4)
    with wp.Tape() as tape:
        wp.launch(square, 4, [x, y])
    tape.backward(grads={y[::2]: constant([1, 10]), y[2:]: constant([100, 1000])})
    assert_grad(x, [2, 0, 6 * 110, 8000])


def test_a_seed_may_be_a_view_of_the_gradient_that_it_seeds():
    x, y = variable([1, 2, 3]), blank(3)
    with wp.Tape() as tape:
        wp.launch(square, 3, [x, y])
    y.grad.assign([1.0, 10.0, 100.0])
    tape.backward(grads={y: y.grad[::-1]})
    assert_grad(x, [200, 40, 6])


def test_a_result_for_values_that_have_been_replaced_is_reported():
    tape, x, factor, loss = record_update_in_place()
    tape.backward(loss)
    later_loss = blank(1)
    with wp.Tape() as later:
        wp.launch(multiply, 2, [x, factor])
        wp.launch(add_products, 2, [x, x, later_loss])
    with pytest.warns(wp.GradientWarning, match="an earlier backward pass left a gradient"):
        later.backward(later_loss)


def test_the_result_of_a_later_tape_seeds_an_earlier_one():
    x, factor = variable([1, 3]), variable([2])
    tapes = [wp.Tape(), wp.Tape()]
    for tape in tapes:
        with tape:
            wp.launch(multiply, 2, [x, factor])
    backward_from(tapes[1], x)
    tapes[0].backward()
    assert_grad(x, [4, 4])
    assert_grad(factor, [2 * 2 * 4])


def test_a_fill_between_two_blocks_of_a_tape_takes_the_gradient():
    x, factor, tape = variable([1]), variable([3]), wp.Tape()
    with tape:
        wp.launch(multiply, 1, [x, factor])
    x.fill_(5.0)
    with tape:
        wp.launch(multiply, 1, [x, factor])
    tape.backward(x)
    assert_grad(x, [0])
    assert_grad(factor, [5])


def test_results_of_a_pass_in_the_steps_of_a_checkpoint_are_not_seeds():
    x, factor = variable([1, 3]), variable([2])

    def step(t):
        wp.launch(multiply, 2, [x, factor])
        probe, energy = wp.clone(x), blank(1)
        with wp.Tape() as inner:
            wp.launch(add_products, 2, [probe, probe, energy])
        inner.backward(energy)

    with wp.Tape() as tape:
        wp.autograd.checkpoint(step, 3)
    backward_from(tape, x)
    assert_grad(x, [8, 8])
    assert_grad(factor, [3 * 4 * 4])


@pytest.mark.cpu_only("each thread would need the device made current")
def test_threads_go_backward_through_one_overwritten_array():
    factor, runs = constant([3]), []
    for _ in range(4):
        x = variable([1])
        with wp.Tape() as tape:
            for _ in range(20):
                wp.launch(multiply, 1, [x, factor])
        runs.append((tape, x))
    factor.fill_(0.5)

    def repeat(tape, x):
        for _ in range(50):
            tape.zero()
            tape.backward(x)

    threads = [threading.Thread(target=repeat, args=run) for run in runs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [x.grad.list() for _, x in runs] == [[3.0**20]] * 4
    assert factor.list() == [0.5]


@wp.kernel
def advance(x: Reals, v: Reals):
    x[wp.tid()] = x[wp.tid()] + v[wp.tid()]


@wp.kernel
def set_ones(g: Reals):
    g[wp.tid()] = wp.float64(1.0)


def through_numpy(grad):
    if not grad.device.is_cpu:
        pytest.skip("only on the CPU does an array share its memory with NumPy")
    grad.numpy()[:] = 1


@pytest.mark.parametrize("write", [through_numpy, lambda g: wp.launch(set_ones, 2, [g]), lambda g: g.fill_(1.0)])
def test_a_seed_counts_although_the_last_pass_left_the_same_numbers(write):
    x, v, factor = variable([1, 2]), variable([3, 4]), variable([2])
    with wp.Tape() as tape:
        wp.launch(advance, 2, [x, v])
        wp.launch(multiply, 2, [v, factor])
    for _ in range(3):
        write(x.grad)
        write(v.grad)
        tape.backward()
        assert_grad(v, [1 + 2, 1 + 2])


def test_a_pass_with_no_other_seed_starts_from_the_last_result():
    x, factor = variable([1]), constant([3])
    with wp.Tape() as tape:
        wp.launch(multiply, 1, [x, factor])
    x.grad.fill_(1.0)
    for _ in range(4):
        tape.backward()
    assert_grad(x, [81])


def test_segments_that_are_recorded_last_to_first_pass_their_gradient_on():
    x, factor = variable([1]), variable([2])
    for segment in (2, 1, 0):
        x.fill_(2.0**segment)
        with wp.Tape() as tape:
            wp.launch(multiply, 1, [x, factor])
        tape.backward(x if segment == 2 else None)
    assert_grad(factor, [3 * 2**2])


def run_batch(x, factor, loss):
    x.fill_(1.0)
    with wp.Tape() as tape:
        wp.launch(multiply, 2, [x, factor])
        wp.launch(add_products, 2, [x, x, loss])
    tape.backward(loss)


@pytest.mark.parametrize("batches, replays", [(2, 1), (1, 2)])
def test_a_stale_result_is_reported_in_a_graph_too(batches, replays):
    arrays = blank(2), variable([2]), blank(1)
    with wp.ScopedCapture() as capture:
        for _ in range(batches):
            run_batch(*arrays)
    with pytest.warns(wp.GradientWarning, match="an earlier backward pass left a gradient"):
        for _ in range(replays):
            wp.capture_launch(capture.graph)


def test_a_state_that_is_replaced_between_two_tapes_does_not_chain_them_silently():
    x, factor, loss, tapes = blank(2), variable([2]), blank(1), [wp.Tape(), wp.Tape()]
    for tape in tapes:
        x.fill_(1.0)
        with tape:
            wp.launch(multiply, 2, [x, factor])
            wp.launch(add_products, 2, [x, x, loss])
    tapes[1].backward(loss)
    with pytest.warns(wp.GradientWarning, match="an earlier backward pass left a gradient"):
        tapes[0].backward(loss)


def test_passes_add_up_for_an_input_that_is_cleared_after_its_use():
    x, loss = variable([3]), blank(1)
    with wp.Tape() as tape:
        wp.launch(add_products, 1, [x, x, loss])
        x.zero_()
    tape.backward(loss)
    tape.backward(loss)
    assert_grad(x, [12])


def test_a_pass_that_failed_leaves_no_seed():
    x, y, loss, errors = variable([3]), blank(1), blank(1), [KeyError()]

    def fail_once():
        if errors:
            raise errors.pop()

    with wp.Tape() as tape:
        wp.launch(square, 1, [x, y])
        tape.record_func(fail_once, [y])
        wp.launch(add_products, 1, [y, y, loss])
    with pytest.raises(KeyError):
        tape.backward(loss)
    tape.backward(loss)
    assert_grad(x, [4 * 27])


def test_a_launch_between_two_blocks_takes_the_gradient_if_it_replaces_all_and_is_reported_if_not():
    def gradient(between):
        x, factor, tape = variable([5]), variable([3]), wp.Tape()
        with tape:
            wp.launch(multiply, 1, [x, factor])
        between(x)
        with tape:
            wp.launch(multiply, 1, [x, factor])
        tape.backward(x)
        return factor.grad.list()

    assert gradient(lambda x: wp.launch(set_ones, 1, [x])) == [1]
    with pytest.warns(wp.GradientWarning, match="between two blocks"):
        gradient(lambda x: wp.launch(multiply, 1, [x, constant([2])]))


@pytest.mark.cpu_only("each thread would need the device made current")
def test_a_recorded_function_may_wait_for_the_pass_of_another_thread():
    factor, x, y = variable([3]), variable([1]), variable([10])
    with wp.Tape() as other:
        wp.launch(multiply, 1, [y, factor])
    thread = threading.Thread(target=other.backward, args=[y], daemon=True)
    with wp.Tape() as tape:
        wp.launch(multiply, 1, [x, factor])
        tape.record_func(lambda: (thread.start(), thread.join()), [])
    tape.backward(x)
    assert_grad(factor, [11])


def test_tapes_that_share_a_graph_can_be_chained_after_each_replay():
    x, factor, tapes = blank(1), variable([2]), [wp.Tape(), wp.Tape()]
    with wp.ScopedCapture() as capture:
        x.fill_(1.0)
        for tape in tapes:
            with tape:
                wp.launch(multiply, 1, [x, factor])
    for _ in range(2):
        wp.capture_launch(capture.graph)
        tapes[1].backward(x)
        tapes[0].backward()
        assert_grad(factor, [4])
        tapes[0].zero()


def test_a_tape_between_two_blocks_of_another_is_not_inside_it():
    x, factor, first, second, losses = variable([1]), variable([2]), wp.Tape(), wp.Tape(), [blank(1), blank(1)]
    with first:
        wp.launch(multiply, 1, [x, factor])
    with second:
        wp.launch(multiply, 1, [x, factor])
        wp.launch(add_products, 1, [x, constant([1]), losses[1]])
    with first:
        wp.launch(add_products, 1, [factor, constant([10]), losses[0]])
    second.backward(losses[1])
    first.backward(losses[0])
    assert_grad(factor, [4 + 10])


def test_the_seed_of_a_retained_output_stays_for_a_pass_without_seeds():
    x, y = variable([3]), blank(1, retain_grad=True)
    with wp.Tape() as tape:
        wp.launch(square, 1, [x, y])
    tape.backward(y)
    tape.backward()
    assert_grad(x, [12])


def test_a_captured_pass_that_seeds_one_row_of_a_history_sets_the_others_aside():
    history, x, weights = blank(3, 1), variable([2]), constant([1])
    with wp.Tape() as tape:
        wp.launch(add_products, 1, [x, x, history[1]])
        wp.launch(add_products, 1, [history[1], x, history[2]])
    with wp.ScopedCapture() as capture:
        tape.backward(grads={history[2]: weights})
    for _ in range(3):
        wp.capture_launch(capture.graph)
    assert_grad(x, [3 * 12])


@pytest.mark.parametrize("is_cleared, passes", [(0, 3), (1, 1)])
def test_a_captured_pass_follows_a_branch_that_may_clear_the_gradients(is_cleared, passes):
    tape, _, factor, loss = record_update_in_place()
    tape.backward(loss)
    condition = wp.full(1, is_cleared, dtype=int)
    with wp.ScopedCapture() as capture:
        wp.capture_if(condition, tape.zero)
        tape.backward(loss)
    wp.capture_launch(capture.graph)
    wp.capture_launch(capture.graph)
    assert_grad(factor, [passes * 40])


def test_an_accumulator_that_each_tape_clears_at_its_end_needs_no_zero():
    x, y, loss = variable([2]), blank(1), blank(1)
    for _ in range(2):
        with wp.Tape() as tape:
            wp.launch(add_products, 1, [x, x, y])
            wp.launch(add_products, 1, [y, x, loss])
            y.zero_()
        tape.backward(loss)
    assert_grad(x, [2 * 12])


@pytest.mark.cpu_only("this measures Python's memory")
def test_a_new_seed_for_one_row_costs_no_copy_of_a_history():
    history, weights = blank(200, 1000), constant(np.ones(1000))

    def differentiate():
        with wp.Tape() as tape:
            for t in range(199):
                wp.launch(square, 1000, [history[t], history[t + 1]])
            wp.launch(multiply, 1000, [history[199], weights])
        tape.backward(grads={history[199]: weights})

    differentiate()
    tracemalloc.start()
    differentiate()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < history.capacity / 2
