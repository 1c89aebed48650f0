"""A captured backward pass that seeds only a part of a gradient must not take its last results for seeds."""

from contextlib import nullcontext

import pytest
from gradients.support import Reals, assert_grad, variable

import treadle as wp

pytestmark = pytest.mark.filterwarnings("error::treadle.GradientWarning")


@wp.kernel
def multiply_first_by_last(x: Reals):
    x[0] = x[0] * x[1]


@wp.kernel
def triple(x: Reals, out: Reals):
    out[wp.tid()] = wp.float64(3.0) * x[wp.tid()]


@wp.kernel
def seed_first(grad: Reals):
    grad[0] = wp.float64(1.0)


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("seeding", ["views that overlap", "a kernel"])
def test_the_unseeded_part_gathers_results(seeding, is_captured):
    x, state, out = variable([1, 1]), variable([2, 5]), variable([0, 0])
    with wp.Tape() as tape:
        wp.launch(multiply_first_by_last, 1, [state])
        wp.launch(triple, 1, [state[1:], x])
        wp.launch(triple, 1, [state, out])
    one = wp.ones(1, wp.float64)

    def backward():
        if seeding == "a kernel":
            wp.launch(seed_first, 1, [x.grad])
            wp.launch(seed_first, 1, [state.grad[1:]])
            tape.backward(grads={out[:1]: one})
        else:
            tape.backward(grads={out[:1]: one, out[0:1]: one * 0.0, state[1:]: one, x[:1]: one})

    if is_captured:
        with wp.ScopedCapture() as capture:
            backward()
    for passes in (1, 2, 3):
        wp.capture_launch(capture.graph) if is_captured else backward()
        assert_grad(state, [15 * passes, 10])


@wp.kernel
def double(x: Reals):
    x[wp.tid()] *= wp.float64(2.0)


@pytest.mark.parametrize("way", ["plain", "graph", "jit", "jvp"])
@pytest.mark.parametrize("seed, expected", [(0.0, [4, 4]), (5.0, [10, 2])])
def test_a_pass_with_no_other_seeds_starts_from_the_results_of_the_last(way, seed, expected):
    state, seeds = variable([1, 1]), variable([seed])

    def run(scale):
        with wp.Tape() as tape:
            wp.launch(double, 2, [state])
        tape.backward(grads={state: wp.ones_like(state) * scale})
        wp.copy(state.grad[:1], seeds) if seed else None
        tape.backward()
        return wp.clone(state.grad)

    one = wp.ones(1, wp.float64)
    if way == "graph":
        with wp.ScopedCapture() as capture:
            run(one)
        wp.capture_launch(capture.graph)
    elif way == "jvp":
        [tangent] = wp.autograd.jvp(run, [one], [wp.clone(one)])
        assert tangent.list() == ([0, 2] if seed else [4, 4])
    else:
        (wp.jit(run) if way == "jit" else run)(one)
    assert_grad(state, expected)


def test_a_graph_warns_of_stale_results_beside_those_that_a_kernel_replaces():
    state, loss = variable([2, 5]), variable([0])
    with wp.ScopedCapture() as capture:
        with wp.Tape() as tape:
            wp.launch(double, 2, [state])
            wp.copy(loss, state.sum())
        wp.launch(seed_first, 1, [state.grad])
        tape.backward(loss)
    wp.capture_launch(capture.graph)
    with pytest.warns(wp.GradientWarning, match="an earlier backward pass left a gradient"):
        wp.capture_launch(capture.graph)
        wp.synchronize()


@pytest.mark.parametrize("is_tape_captured", [False, True])
def test_a_zero_that_is_captured_before_the_first_pass_clears_each_replay(is_tape_captured):
    x, out, seed, tape = variable([1, 2]), variable([0, 0]), variable([1, 1]), wp.Tape()
    with wp.ScopedCapture() if is_tape_captured else nullcontext() as forward, tape:
        wp.launch(triple, 2, [x, out])
    with wp.ScopedCapture() as backward:
        tape.zero()
        tape.backward(grads={out: seed})
    for _ in range(2):
        is_tape_captured and wp.capture_launch(forward.graph)
        wp.capture_launch(backward.graph)
        assert_grad(x, [3, 3])
