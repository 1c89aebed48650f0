import gc
import os
import signal
import sys
import threading

import numpy as np
import pytest

import treadle as wp


@wp.kernel
def square(x: wp.array[float]):
    i = wp.tid()
    x[i] = x[i] * x[i]


@wp.kernel
def product(a: wp.array[float], b: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    out[i] = a[i] * b[i]


@wp.kernel
def total(x: wp.array[float], loss: wp.array[float]):
    loss[0] += x[wp.tid()]


@wp.kernel
def add(x: wp.array[int], amount: int):
    x[wp.tid()] += amount


@wp.kernel
def power_in_place(x: wp.array[float], base: wp.array[float], times: wp.array[int]):
    i = wp.tid()
    for _ in range(times[0]):
        x[i] *= base[i]


@wp.kernel
def pass_on(x: wp.array[int], source: wp.array[int], target: wp.array[int]):
    i = wp.tid()
    x[target[i]] = x[source[i]] + 1


@wp.func
def identity(x: float, index: wp.array[int], table: wp.array[float]):
    return x


@wp.func_grad(identity)
def weighted(x: float, index: wp.array[int], table: wp.array[float], adj: float):
    wp.adjoint[x] += adj * table[index[0]]


@wp.kernel
def may_fail_backward(x: wp.array[float], index: wp.array[int], table: wp.array[float], out: wp.array[float]):
    i = wp.tid()
    out[i] = identity(x[i], index, table)


X = np.array([0.5, -1.0, 1.5, 2.0, 0.25], np.float32)


class Cubes:
    """The sum of x ** 3, through an array that is overwritten after the tape has read it."""

    def __init__(self, stride=1, **options):
        self.x = wp.array(X, requires_grad=True)
        self.y = wp.zeros(len(X) * stride, requires_grad=True, **options)[::stride]
        self.z, self.loss = wp.zeros(len(X), requires_grad=True), wp.zeros(1, requires_grad=True)

    def record(self):
        self.loss.zero_()
        with wp.Tape() as tape:
            wp.launch(product, len(X), [self.x, self.x, self.y])
            wp.launch(product, len(X), [self.x, self.y, self.z])
            self.y.fill_(7.0)
            wp.launch(total, len(X), [self.z, self.loss])
        return tape

    def check(self, x):
        np.testing.assert_allclose(self.loss.numpy(), (x**3).sum(), rtol=1e-6)
        np.testing.assert_allclose(self.x.grad.numpy(), 3 * x**2, rtol=1e-6)
        np.testing.assert_array_equal(self.y.numpy(), 7.0)


def captured(function, *args):
    with wp.ScopedCapture() as capture:
        function(*args)
    return capture.graph


def test_nothing_runs_until_the_graph_is_launched():
    x = wp.zeros(3, int)
    wp.capture_begin()
    assert wp.get_device().is_capturing
    wp.launch(add, 3, [x, 2])
    graph = wp.capture_end()
    assert x.list() == [0, 0, 0]
    wp.capture_launch(graph)
    wp.capture_launch(graph)
    assert x.list() == [4, 4, 4]


def test_fills_and_copies_of_any_strides():
    def program(a, b):
        b[:, ::2].fill_(wp.vec3(1.0, 2.0, 3.0))
        b[1::2, 1].zero_()
        wp.copy(a[1:, 1], a[:-1, 1])
        wp.copy(b[2], a[:, 1])
        wp.copy(a[0], a[3], count=2, dest_offset=1)
        b[0].assign(np.full((4, 3), 9.0))
        a[wp.array([2], int)].fill_(5.0)

    data = np.arange(48.0).reshape(4, 4, 3)
    eager, replayed = ([wp.array(data, wp.vec3), wp.array(-data, wp.vec3)] for _ in range(2))
    program(*eager)
    graph = captured(program, *replayed)
    np.testing.assert_array_equal(replayed[1].numpy(), -data)
    gc.collect()
    wp.capture_launch(graph)
    for got, wanted in zip(replayed, eager):
        np.testing.assert_array_equal(got.numpy(), wanted.numpy())


def test_arrays_made_in_a_capture_start_each_replay_anew():
    source = wp.zeros(2, int)
    with wp.ScopedCapture() as capture:
        made = [wp.zeros(2, int), wp.full(2, 3), wp.array([5, 6], int), wp.clone(source), wp.array(source)]
        for each in made:
            wp.launch(add, 2, [each, 1])
    for value in (10, 20):
        source.fill_(value)
        wp.capture_launch(capture.graph)
        assert [each.list() for each in made] == [[1, 1], [4, 4], [6, 7], [value + 1] * 2, [value + 1] * 2]


def test_a_replay_does_not_rely_on_the_indices_of_the_capture():
    n = 64
    x, source, target = wp.zeros(2 * n, int), wp.array(np.arange(n), int), wp.array(np.arange(n) + n, int)
    graph = captured(wp.launch, pass_on, n, [x, source, target])
    target.assign(np.arange(n) + 1)
    wp.capture_launch(graph)
    assert x.list()[: n + 1] == list(range(n + 1))


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"retain_grad": True}])
def test_a_tape_and_its_backward_pass_in_one_graph(options):
    cubes = Cubes(**options)
    with wp.ScopedCapture() as capture:
        cubes.x.grad.zero_()
        tape = cubes.record()
        tape.backward(cubes.loss)
    for x in (X, X + 1, X * 2):
        cubes.x.assign(x)
        wp.capture_launch(capture.graph)
        cubes.check(x)


def test_a_replay_calls_no_python_for_each_launch():
    def count_calls(steps):
        x = wp.ones(3, requires_grad=True)
        with wp.ScopedCapture() as capture:
            with wp.Tape() as tape:
                for _ in range(steps):
                    y = wp.clone(x)
                    wp.launch(product, 3, [y, y, x])
                    y.zero_()
            tape.backward(grads={x: wp.ones(3)})
        calls = []
        sys.setprofile(lambda *event: calls.append(event[1]))
        wp.capture_launch(capture.graph)
        sys.setprofile(None)
        assert x.grad.list() == [2.0**steps] * 3
        return len(calls)

    assert count_calls(20) <= count_calls(2) + 10


@pytest.mark.parametrize("backward_is_captured", [False, True])
def test_a_replay_refreshes_its_tape_which_survives_overwrites(backward_is_captured):
    cubes = Cubes()
    with wp.ScopedCapture() as ahead:
        tape = cubes.record()
    back = captured(tape.backward, cubes.loss)
    for x in (X, X + 1, X * 2):
        cubes.x.assign(x)
        cubes.x.grad.zero_()
        wp.capture_launch(ahead.graph)
        cubes.x.fill_(100.0)
        wp.capture_launch(back) if backward_is_captured else tape.backward(cubes.loss)
        cubes.check(x)
        assert cubes.x.list() == [100.0] * len(X)


def test_a_captured_backward_pass_outlives_its_tape():
    cubes = Cubes()
    back = captured(cubes.record().backward, cubes.loss)
    gc.collect()
    cubes.x.zero_()
    wp.capture_launch(back)
    cubes.check(X)


def test_a_replay_saves_what_other_tapes_need():
    cubes = Cubes()
    graph = captured(wp.launch, square, len(X), [cubes.x])
    tape = cubes.record()
    wp.capture_launch(graph)
    wp.capture_launch(graph)
    tape.backward(cubes.loss)
    cubes.check(X)
    np.testing.assert_array_equal(cubes.x.numpy(), X**4)


def test_logs_grow_and_shrink_between_replays():
    base, times = wp.array(X, requires_grad=True), wp.zeros(1, int)
    with wp.ScopedCapture() as capture:
        base.grad.zero_()
        x = wp.ones_like(base)
        with wp.Tape() as tape:
            wp.launch(power_in_place, len(X), [x, base, times])
        tape.backward(grads={x: wp.ones_like(x)})
    for n in (2, 30, 3):
        times.fill_(n)
        wp.capture_launch(capture.graph)
        np.testing.assert_allclose(base.grad.numpy(), n * X ** (n - 1), rtol=1e-5)


def test_a_failure_names_its_kernel_and_arrays_keep_their_values():
    x, y, z = (wp.array(X, requires_grad=True) for _ in range(3))
    index, table = wp.array([9], int), wp.ones(1)
    with wp.ScopedCapture() as capture:
        with wp.Tape() as tape:
            wp.launch(may_fail_backward, len(X), [x, index, table, y])
            wp.launch(product, len(X), [y, y, z])
            y.fill_(7.0)
        tape.backward(grads={z: wp.ones_like(z)})
    with pytest.raises(IndexError, match="may_fail_backward"):
        wp.capture_launch(capture.graph)
    assert y.list() == [7.0] * len(X)


@pytest.mark.parametrize("is_captured", [False, True])
def test_branches_and_loops(is_captured):
    left, flag, out = wp.zeros(1, int), wp.zeros(1, int), wp.zeros(1, int)
    add_ten = captured(wp.launch, add, 1, [out, 10])

    def step(amount):
        wp.launch(add, 1, [left, -1])
        wp.capture_if(flag, lambda: wp.launch(add, 1, [out, amount]), add_ten)

    def program():
        out.zero_()
        wp.capture_while(left, step, amount=1)

    graph = captured(program)
    for trips, chosen, wanted in [(3, 1, 3), (2, 0, 20), (0, 1, 0)]:
        left.fill_(trips)
        flag.fill_(chosen)
        wp.capture_launch(graph) if is_captured else program()
        assert out.list() == [wanted]


@pytest.mark.parametrize(
    ("dtype", "value", "holds"),
    [
        (wp.bool, True, True),
        (wp.int8, 0, False),
        (wp.int64, -(2**63), True),
        (wp.float16, -0.0, False),
        (float, np.nan, True),
    ],
)
def test_a_replayed_branch_looks_at_one_number_of_any_type(dtype, value, holds):
    condition, out = wp.array([value, 1], dtype), wp.zeros(1, int)
    wp.capture_launch(captured(wp.capture_if, condition, lambda: out.fill_(1), lambda: out.fill_(2)))
    assert out.list() == [1 if holds else 2]


def test_a_replayed_branch_saves_what_an_earlier_tape_needs():
    cubes, flag = Cubes(), wp.zeros(1, int)
    graph = captured(wp.capture_if, flag, cubes.x.zero_, cubes.x.grad.zero_)
    for chosen in (0, 1):
        tape = cubes.record()
        flag.fill_(chosen)
        wp.capture_launch(graph)
        tape.backward(cubes.loss)
        cubes.check(X)
        tape.zero()
        cubes.loss.zero_()


def test_a_failure_in_a_replayed_loop_names_its_kernel_and_ends_the_loop():
    @wp.kernel
    def mark(at: wp.array[int], marks: wp.array[int]):
        marks[at[0]] = 1

    at, marks = wp.ones(1, int), wp.zeros(3, int)
    graph = captured(wp.capture_while, at, lambda: (wp.launch(mark, 1, [at, marks]), wp.launch(add, 1, [at, 1])))
    with pytest.raises(IndexError, match=r"index 3 .* `marks`.*mark"):
        wp.capture_launch(graph)
        wp.synchronize()
    assert marks.list() == [0, 1, 1]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_ends_an_endless_replayed_loop():
    graph = captured(wp.capture_while, wp.ones(1, int, device="cpu"), lambda: None)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            wp.capture_launch(graph)
    finally:
        signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("count", [0, 3, 5_000])
def test_a_fill_with_a_value_sets_just_its_elements(count, is_captured):
    points = wp.zeros(count + 2, wp.vec3)
    arguments = points[1 : count + 1].fill_, wp.vec3(1.0, 2.0, 3.0)
    wp.capture_launch(captured(*arguments)) if is_captured else arguments[0](arguments[1])
    assert points.numpy().tolist() == [[0, 0, 0], *[[1, 2, 3]] * count, [0, 0, 0]]


def test_a_branch_that_overwrites_between_a_tape_and_its_backward_pass():
    cubes, flag = Cubes(), wp.ones(1, int)
    with wp.ScopedCapture() as capture:
        tape = cubes.record()
        wp.capture_if(flag, cubes.x.zero_)
        tape.backward(cubes.loss)
    wp.capture_launch(capture.graph)
    cubes.check(X)
    assert not cubes.x.numpy().any()


def test_a_tape_that_does_not_describe_what_ran_is_refused():
    x, flag = wp.ones(1, requires_grad=True), wp.ones(1, int)

    def step():
        wp.launch(square, 1, [x])

    for program, reason in [
        (lambda: captured(step), "has not run"),
        (lambda: captured(wp.capture_if, flag, step), "has not run"),
        (lambda: (step(), captured(step)), "only some"),
    ]:
        with wp.Tape() as tape:
            program()
        with pytest.raises(RuntimeError, match=reason):
            tape.backward(x)


@pytest.mark.parametrize("order", ["sg", "gs", "gg", "g"])
@pytest.mark.parametrize("is_captured_inside", [False, True])
def test_an_open_tape_records_each_replay(order, is_captured_inside):
    x = wp.full(1, 1.5, requires_grad=True)

    def step():
        wp.launch(square, 1, [x])

    graph = None if is_captured_inside else captured(step)
    with wp.Tape() as tape:
        graph = graph or captured(step)
        for kind in order:
            wp.capture_launch(graph) if kind == "g" else step()
    tape.backward(x)
    power = 2 ** len(order)
    assert x.grad.list() == [power * 1.5 ** (power - 1)]


def test_a_tape_around_a_capture_stands_for_the_last_replay_after_it():
    x, y = wp.full(1, 3.0, requires_grad=True), wp.zeros(1, requires_grad=True)
    with wp.Tape() as tape:
        graph = captured(wp.launch, product, 1, [x, x, y])
        wp.capture_launch(graph)
    for value in (4.0, 5.0):
        x.fill_(value)
        wp.capture_launch(graph)
        tape.zero()
        tape.backward(y)
        assert x.grad.list() == [2 * value]


def test_a_recorded_function_after_a_graph_takes_the_place_of_its_adjoints():
    x, y = wp.full(1, 3.0, requires_grad=True), wp.zeros(1, requires_grad=True)
    graph = captured(wp.launch, product, 1, [x, x, y])
    with wp.Tape() as tape:
        wp.capture_launch(graph)
        with pytest.warns(wp.GradientWarning, match="in place of the adjoints"):
            tape.record_func(lambda: x.grad.assign(6 * y.grad.numpy()), [x, y])
    tape.backward(y)
    assert x.grad.list() == [6]


def test_an_open_tape_warns_of_what_it_does_not_record():
    x = wp.ones(1, requires_grad=True)
    command = wp.launch(square, 1, [x], record_cmd=True)
    with wp.Tape(), pytest.warns(wp.GradientWarning, match="does not record"):
        command.launch()
    with wp.ScopedCapture() as capture, wp.Tape():
        wp.launch(square, 1, [x])
    with wp.Tape() as tape:
        wp.capture_launch(capture.graph)
    with pytest.warns(wp.GradientWarning, match="stops at a graph that holds a tape"):
        tape.backward(x)


def test_misuse_is_reported_and_ends_the_capture():
    with pytest.raises(RuntimeError, match="already"), wp.ScopedCapture():
        wp.capture_begin()
    with pytest.raises(RuntimeError, match="no graph"):
        wp.capture_end()
    with pytest.raises(TypeError, match="takes a graph"):
        wp.capture_launch(None)
    with pytest.raises(TypeError, match="condition"):
        wp.capture_if(True, print)


def test_a_recorded_launch_can_be_changed_and_captured():
    x, y = wp.zeros(4, int), wp.zeros(4, int)
    command = wp.launch(add, 4, [x, 1], record_cmd=True)
    assert x.list() == [0] * 4
    command.launch()
    command.set_dim(2)
    command.set_param_by_name("x", y)
    command.set_param_at_index(1, 5)
    wp.capture_launch(captured(command.launch))
    assert (x.list(), y.list()) == ([1] * 4, [5, 5, 0, 0])
    with pytest.raises(TypeError, match="amount"):
        command.set_param_at_index(1, 0.5)
