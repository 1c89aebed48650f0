"""Warm derivatives make the host wait for nothing, and captured ones are one CUDA graph."""

import numpy as np
import pytest
from on_both import replay_as_one_graph

import treadle as wp


@wp.kernel
def square(x: wp.array[float], y: wp.array[float]):
    i = wp.tid()
    y[i] = x[i] * x[i]


@wp.kernel
def decay(rate: wp.array[float], x: wp.array[float]):
    i = wp.tid()
    x[i] -= 0.1 * rate[i] * wp.sin(x[i])


@wp.struct
class Holder:
    values: wp.array[float]


@wp.kernel
def square_held(holders: wp.array[Holder], y: wp.array[float]):
    y[wp.tid()] = holders[1].values[wp.tid()] ** 2.0


def new(**options):
    return wp.array([0.5, 1.0, 1.5], float, requires_grad=True, **options)


def taped(retain_grad=False, steps=0, seeds="loss"):
    x, y, loss = new(), new(retain_grad=retain_grad), wp.zeros(1, requires_grad=True)
    rates = [wp.full(3, t / 9) for t in range(steps)]

    def run():
        x.grad.zero_(), y.grad.zero_()
        with wp.Tape() as tape:
            wp.launch(square, 3, [x, y])
            wp.autograd.checkpoint(lambda t: wp.launch(decay, 3, [rates[t], y]), steps)
            wp.copy(loss, (y * y).sum())
        if seeds == "set":
            loss.grad.fill_(1.0)
            tape.backward()
        else:
            tape.backward(loss) if seeds == "loss" else tape.backward(grads={loss: wp.array([2.0], float)})
        return x.grad, y.grad

    return run


def twice_without_seeds():
    rate, x = wp.ones(3), new()

    def run():
        x.assign([0.5, 1.0, 1.5])
        with wp.Tape() as tape:
            wp.launch(decay, 3, [rate, x])
        x.grad.fill_(1.0)
        tape.backward(), tape.backward()
        return [x.grad]

    return run


def by_hand():
    x, y = new(), new(retain_grad=True)

    def run():
        x.grad.zero_(), y.grad.assign([1.0, 2.0, 3.0])
        wp.launch(square, 3, [x, y], adjoint=True)
        return x.grad, y.grad

    return run


def with_constants(x):
    y, rate = wp.clone(x), wp.zeros(3)
    rate.assign([1.0, 2.0, 3.0])
    wp.autograd.checkpoint(lambda t: wp.launch(decay, 3, [rate * wp.array([t, 1.0, 1.0], float), y]), 5)
    return y.sum()


def through_structs(x):
    wp.launch(square_held, 3, [wp.array([Holder(x * 2.0), Holder(x)], Holder), y := wp.zeros(3)])
    return y.sum()


def called(function):
    x = wp.array([0.5, 1.0, 1.5], float)
    return lambda: function(x)


PROGRAMS = {
    "tape": taped,
    "seeds from a list": lambda: taped(seeds="list"),
    "seeds in the gradient": lambda: taped(seeds="set"),
    "retain_grad": lambda: taped(retain_grad=True),
    "checkpoint": lambda: taped(steps=5),
    "no seeds but results": twice_without_seeds,
    "jit of retain_grad": lambda: wp.jit(taped(retain_grad=True)),
    "jit of a tape with a checkpoint": lambda: wp.jit(taped(steps=5)),
    "adjoint by hand": by_hand,
    "value_and_grad": lambda: called(wp.value_and_grad(with_constants)),
    "jit": lambda: called(wp.jit(wp.value_and_grad(with_constants))),
    "arrays in structs": lambda: called(wp.value_and_grad(through_structs)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_warm_call_waits_for_nothing_and_a_captured_one_is_one_graph(driver, gpu, name):
    expected = np.concatenate([result.numpy() for result in PROGRAMS[name]()()])

    def check(results):
        np.testing.assert_allclose(np.concatenate([result.numpy() for result in results]), expected, rtol=1e-5)

    with wp.ScopedDevice(gpu):
        run = PROGRAMS[name]()
        run(), run(), driver.calls.clear()
        before = driver.waits
        results = run()
        assert driver.waits == before and driver.calls["cuGraphLaunch"] == name.startswith("jit")
        check(results)
        with wp.ScopedCapture() as capture:
            results = run()
        wp.capture_launch(capture.graph)
        replay_as_one_graph(driver, capture.graph)
        check(results)


Halves = wp.array[wp.float16]


@wp.kernel
def weigh(x: Halves, weights: Halves, totals: Halves):
    i = wp.tid()
    totals[i % 2] += x[i] * weights[0]


@pytest.mark.parametrize("how", ["value_and_grad", "checkpoint", "jit"])
def test_long_sums_of_halves_are_nodes_of_one_graph(driver, gpu, how):
    def loss(weights, x):
        totals = wp.zeros(3, wp.float16)
        if how == "checkpoint":
            wp.autograd.checkpoint(lambda t: wp.launch(weigh, len(x), [x, weights, totals[::-2]]), 2)
        else:
            wp.launch(weigh, len(x), [x, weights, totals[::-2]]), wp.launch(weigh, len(x), [x, weights, totals[::-2]])
        return totals.sum()

    step = wp.jit(wp.value_and_grad(loss)) if how == "jit" else wp.value_and_grad(loss)
    with wp.ScopedDevice(gpu):
        x, weights = wp.ones(8192, wp.float16), wp.array([0.5], wp.float16)
        step(weights, x)
        with wp.ScopedCapture() as capture:
            value, gradient = step(weights, x)
        wp.capture_launch(capture.graph), wp.capture_launch(capture.graph)
        for number in (1.0, 0.25):
            x.fill_(number)
            replay_as_one_graph(driver, capture.graph)
            assert (value.list(), gradient.list()) == ([8192 * number], [16384 * number])


def test_seeds_from_another_library_are_not_read(driver, gpu):
    x, y = new(device=gpu), new(device=gpu)
    for _ in range(2):
        y.grad = wp.from_dlpack(wp.ones(3, device=gpu))
        before = driver.waits
        with wp.Tape() as tape:
            wp.launch(square, 3, [x, y])
        tape.backward()
        assert driver.waits == before
    assert x.grad.list() == [2, 4, 6]


def test_the_warning_of_a_stale_gradient_comes_at_the_next_wait(driver, gpu):
    rate, x, loss = new(device=gpu), new(device=gpu), wp.zeros(1, device=gpu, requires_grad=True)
    for _ in range(2):
        with wp.Tape() as tape:
            wp.launch(decay, 3, [rate, x])
            wp.copy(loss, x.sum())
        before = driver.waits
        tape.backward(loss)
        assert driver.waits == before
    with pytest.warns(wp.GradientWarning, match="an earlier backward pass left a gradient"):
        rate.grad.numpy()


@pytest.mark.parametrize("message", ["left other values", "a new array with other values"])
def test_the_error_of_a_checkpoint_that_diverges_comes_by_the_next_wait(gpu, message):
    x, calls, hidden = new(device=gpu), iter(range(1, 99)), wp.zeros(3, device=gpu)

    def step(t):
        rate = hidden if message.startswith("left") else wp.zeros(3, device=gpu)
        gpu.fill([rate], np.float32(next(calls)).tobytes())  # No tape sees this.
        wp.launch(decay, 3, [rate, x])

    with wp.Tape() as tape:
        wp.autograd.checkpoint(step, 2, snapshots=1)
    with pytest.raises(RuntimeError, match=message):
        tape.backward(grads={x: wp.ones_like(x)})
        x.grad.numpy()
