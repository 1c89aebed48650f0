"""`retain_grad`: an intermediate's gradient stays readable, and the inputs' gradients do not change for it."""

import warnings
from contextlib import nullcontext

import numpy as np
import pytest
from gradients.support import Reals, Reals2d, assert_grad, backward_from, blank, variable

import treadle as wp


@wp.kernel
def square(x: Reals, out: Reals):
    out[wp.tid()] = x[wp.tid()] * x[wp.tid()]


@wp.kernel
def add_triple(x: Reals, out: Reals):
    out[wp.tid()] += wp.float64(3.0) * x[wp.tid()]


def chain(middle):
    x, out = variable([2, 5]), blank(2)
    with wp.Tape() as tape:
        wp.launch(square, 2, [x, middle])
        wp.launch(add_triple, 2, [middle, out])
    return tape, x, out


def test_a_store_takes_the_gradient_unless_it_is_retained():
    for retained, expected in ((False, 0), (True, 3)):
        middle = blank(2, retain_grad=retained)
        tape, x, out = chain(middle)
        backward_from(tape, out)
        assert_grad(middle, [expected] * 2)
        assert_grad(x, [12, 30])


def test_a_retained_gradient_does_not_flow_again_in_a_second_pass():
    middle = blank(2, retain_grad=True)
    tape, x, out = chain(middle)
    for passes in (1, 2, 3):
        backward_from(tape, out)
        assert_grad(middle, [3 * passes] * 2)
        assert_grad(x, [12 * passes, 30 * passes])
    tape.zero()
    backward_from(tape, out)
    assert_grad(middle, [3, 3])
    assert_grad(x, [12, 30])


def test_a_retained_gradient_does_not_flow_into_the_next_tape():
    middle = blank(2, retain_grad=True)
    for _ in range(2):
        tape, x, out = chain(middle)
        backward_from(tape, out)
        assert_grad(x, [12, 30])


def test_a_store_that_was_overwritten_passes_nothing_on():
    lost, kept, middle, out = variable([2, 5]), variable([1, 4]), blank(2, retain_grad=True), blank(2)
    with wp.Tape() as tape:
        wp.launch(square, 2, [lost, middle])
        wp.launch(square, 2, [kept, middle])
        wp.launch(add_triple, 2, [middle, out])
    backward_from(tape, out)
    assert_grad(lost, [0, 0])
    assert_grad(kept, [6, 24])
    assert_grad(middle, [3, 3])


def test_the_gradients_of_all_that_an_element_held_are_summed():
    x, middle, out = variable([2, 5]), blank(2, retain_grad=True), blank(2)
    with wp.Tape() as tape:
        for _ in range(2):
            wp.launch(square, 2, [x, middle])
            wp.launch(add_triple, 2, [middle, out])
    backward_from(tape, out)
    assert_grad(middle, [6, 6])
    assert_grad(x, [24, 60])


def test_an_accumulator_that_is_cleared_retains_its_gradient():
    x, middle, out = variable([2, 5]), blank(2, retain_grad=True), blank(2)
    with wp.Tape() as tape:
        for _ in range(2):
            middle.zero_()
            wp.launch(add_triple, 2, [x, middle])
            wp.launch(add_triple, 2, [middle, out])
    backward_from(tape, out)
    assert_grad(x, [18, 18])
    assert_grad(middle, [6, 6])


def test_an_output_keeps_its_seed():
    x, out = variable([2, 5]), blank(2, retain_grad=True)
    with wp.Tape() as tape:
        wp.launch(square, 2, [x, out])
    out.grad.fill_(1.0)
    for passes in (1, 2):
        tape.backward()
        assert_grad(out, [1, 1])
        assert_grad(x, [4 * passes, 10 * passes])


def test_a_value_that_is_stored_and_loaded_again_by_one_thread():
    @wp.kernel
    def both(x: Reals, middle: Reals, out: Reals):
        i = wp.tid()
        middle[i] = x[i] * x[i]
        out[i] = wp.float64(3.0) * middle[i]

    x, middle, out = variable([2, 5]), blank(2, retain_grad=True), blank(2)
    with wp.Tape() as tape:
        wp.launch(both, 2, [x, middle, out])
    backward_from(tape, out)
    assert_grad(middle, [3, 3])
    assert_grad(x, [12, 30])


def test_the_rows_of_a_history_through_views():
    history = variable([[2], [0], [0]], retain_grad=True)
    with wp.Tape() as tape:
        for t in range(2):
            wp.launch(square, 1, [history[t], history[t + 1]])
    tape.backward(history[2])
    assert_grad(history, [[32], [8], [1]])


def test_a_row_that_is_taken_within_a_kernel():
    @wp.kernel
    def step(history: Reals2d, t: int):
        row = history[t + 1]
        row[0] = history[t, 0] * history[t, 0]

    history = variable([[2], [0], [0]], retain_grad=True)
    with wp.Tape() as tape:
        for t in range(2):
            wp.launch(step, 1, [history, t])
    tape.backward(history[2])
    assert_grad(history, [[32], [8], [1]])


def test_an_array_that_a_branch_chooses():
    @wp.kernel
    def store_to_either(x: Reals, even: Reals, odd: Reals):
        i = wp.tid()
        target = even
        if i % 2 == 1:
            target = odd
        target[i] = x[i] * x[i]

    x, even, odd, out = variable([2, 5]), blank(2, retain_grad=True), blank(2), blank(2)
    with wp.Tape() as tape:
        wp.launch(store_to_either, 2, [x, even, odd])
        wp.launch(add_triple, 2, [even, out])
        wp.launch(add_triple, 2, [odd, out])
    backward_from(tape, out)
    assert_grad(x, [12, 30])
    assert_grad(even, [3, 3])
    assert_grad(odd, [3, 0])


def test_a_manual_adjoint():
    x, out = variable([2, 5]), blank(2, retain_grad=True)
    wp.launch(square, 2, [x, out])
    out.grad.fill_(1.0)
    wp.launch(square, 2, [x, out], adjoint=True)
    assert_grad(out, np.ones(2))
    assert_grad(x, [4, 10])


@pytest.mark.parametrize("steps", ["pass", "part pass", "pass python", "pass pass branch pass", "pass graph"])
def test_each_replay_retains_what_the_plain_program_does(steps):
    """Some of these passes are captured and others run from Python, and each must know the results of the last."""

    def results(is_captured):
        middle, always, seed = blank(2, retain_grad=True), wp.ones(1, int), wp.ones(2, wp.float64)
        x, out = variable([2, 5]), blank(2)

        def differentiate(calls_python=False):
            with wp.Tape() as own:
                wp.launch(square, 2, [x, middle])
                wp.launch(square, 2, [middle, out])
                if calls_python:
                    own.record_func(lambda: None, [out])
            own.backward(grads={out: seed})

        with wp.ScopedCapture() as inner:
            differentiate()
        actions = {
            "pass": differentiate,
            "python": lambda: differentiate(calls_python=True),
            "part": lambda: wp.launch(square, 1, [seed, middle.grad]),
            "branch": lambda: wp.capture_if(always, lambda: middle.grad[:1].fill_(7.0)),
            "graph": lambda: wp.capture_launch(inner.graph),
        }

        def program():
            for step in steps.split():
                actions[step]()

        with wp.ScopedCapture() as capture:
            is_captured and program()
        for _ in range(3):
            wp.capture_launch(capture.graph) if is_captured else program()
            yield x.grad.list(), middle.grad.list()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", wp.GradientWarning)  # Nothing clears the gradients.
        assert list(results(is_captured=True)) == list(results(is_captured=False))


@pytest.mark.parametrize("size", [2, 40_000])
@pytest.mark.parametrize("is_argument", [False, True])
def test_what_a_jitted_function_retains_is_no_seed(size, is_argument):
    x, middles = variable(np.full(size, 2.0)), [blank(size, retain_grad=True) for _ in range(2)]

    def differentiate(x, middle):
        middle = blank(size, retain_grad=True) if middle is None else middle
        with wp.Tape() as tape:
            wp.launch(square, size, [x, middle])
            wp.launch(add_triple, size, [middle, out := blank(size)])
        backward_from(tape, out)
        return middle

    jitted = wp.jit(differentiate)
    for call in range(4):
        middle = jitted(x, middles[call % 2] if is_argument else None)
        assert_grad(x, np.full(size, 12 * (call + 1)))
    differentiate(x, middle)
    assert_grad(x, np.full(size, 60))
    assert_grad(middle, np.full(size, 9 if is_argument else 6))


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_part_of_a_retained_seed_stays_cleared(is_captured):
    x, y = variable([1, 1]), blank(2, retain_grad=True)
    with wp.Tape() as tape:
        wp.launch(square, 2, [x, y])
    y.grad.fill_(1.0)
    with wp.ScopedCapture() if is_captured else nullcontext() as capture:
        tape.backward()
        y.grad[:1].zero_()
        tape.backward()
    is_captured and wp.capture_launch(capture.graph)
    assert_grad(x, [2, 4])
