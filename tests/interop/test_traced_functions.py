"""Operations that are made from Python functions, which run as routines where nobody can tell."""

import contextlib
import dataclasses
import itertools
import math
import time
import tracemalloc
from functools import partial

import numpy as np
import pytest
from shared_kernels import Floats, add_squares, simulate, simulate_twin, step

import treadle as wp
from treadle.interop.operation import Operation
from treadle.interop.purity import guards_of

torch = pytest.importorskip("torch")
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


@wp.kernel
def scale(x: Floats, factor: float, y: Floats):
    y[wp.tid()] = factor * x[wp.tid()] ** 2.0


def random(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(shape, generator=generator).add(0.5).requires_grad_() for shape in shapes]


def with_gradients(function, *inputs):
    output = function(*inputs)
    return output, torch.autograd.grad(output, inputs, random(output.shape))


@pytest.fixture
def runs(monkeypatch):
    """An entry for each time that the Python of an operation runs."""
    entries, run = [], Operation.run
    monkeypatch.setattr(Operation, "run", lambda *args: entries.append(None) or run(*args))
    return entries


def test_a_function_runs_once_for_each_value_of_its_numbers(runs):
    simulated, inputs = wp.torch_function(simulate, output_dims=1), random(5, 5)
    for steps in (2, 30, 2, 30):
        expected = with_gradients(lambda *x, n=steps: simulate_twin(torch, *x, n), *inputs)
        assert_close(with_gradients(lambda *x, n=steps: simulated(*x, n), *inputs), expected)
    jacobian = torch.func.jacrev(lambda x: simulated(x, x, 2) * x)(inputs[0])
    assert_close(jacobian, torch.func.jacrev(lambda x: simulate_twin(torch, x, x, 2) * x)(inputs[0]))
    assert len(runs) == 2


def test_jax_runs_a_function_once_for_each_pass(runs):
    jax = pytest.importorskip("jax")
    simulated, batch = wp.jax_callable(simulate, output_dims=1), np.random.default_rng(0).random((9, 4), np.float32)
    expected = jax.vmap(jax.value_and_grad(lambda x: simulate_twin(jax.numpy, x, x, 3)[0]))(batch)
    for _ in range(3):
        actual = jax.vmap(jax.value_and_grad(lambda x: simulated(x, x, 3)[0][0]))(batch)
        np.testing.assert_allclose(np.column_stack(actual), np.column_stack(expected), rtol=1e-4, atol=1e-7)
    assert len(runs) == 2


def test_a_function_that_returns_its_arrays(runs):
    def both(x: Floats):
        states = [wp.array([1.0, 2.0, 3.0], float)]
        wp.launch(step, 3, [x, states[0]])
        states.append(wp.zeros(1))
        wp.launch(add_squares, 3, [states[0], states[1]])
        return states

    def twin(x):
        state = torch.tensor([1.0, 2.0, 3.0]).sin() * x
        return state, state.square().sum()[None]

    function = wp.torch_function(both, num_outputs=0)
    for x in random(3, 3):
        assert_close(
            with_gradients(lambda x: torch.cat(function(x)), x), with_gradients(lambda x: torch.cat(twin(x)), x)
        )
    assert len(runs) == 1


@dataclasses.dataclass
class Model:
    factor: float

    def advance(self, x: Floats, y: Floats):
        wp.launch(scale, len(x), [x, self.factor * math.cos(0.0), y])


def test_a_trace_follows_what_the_function_reads(runs):
    factor, settings, model, [x] = 1.0, {"factors": [1.0]}, Model(1.0), random(3)

    def advance(x: Floats, y: Floats):
        wp.launch(scale, len(x), [x, factor * settings["factors"][0], y])

    functions = wp.torch_function(advance), wp.torch_function(model.advance)
    earlier = [function(x) for function in functions]
    for factor, item in ((2.0, 1.0), (2.0, 3.0), (2.0, 3.0)):
        settings["factors"][0], model.factor = item, factor * item
        for function in functions:
            assert_close(with_gradients(function, x), with_gradients(lambda x: model.factor * x * x, x))
    assert_close([torch.autograd.grad(y.sum(), x)[0] for y in earlier], [2 * x] * 2)
    assert len(runs) == 6


def test_a_trace_follows_the_attributes_of_an_array(runs):
    weights = wp.ones(1)

    def advance(x: Floats, y: Floats):
        wp.launch(scale, weights.shape, [x * weights, weights.gain, y])

    function = wp.torch_function(advance)
    for weights.gain in (2.0, 3.0, 3.0):
        assert function(torch.ones(1)).item() == weights.gain
    assert len(runs) == 2


@pytest.mark.parametrize("size", [3, 1 << 15])
def test_arrays_around_a_function_may_change_before_its_backward_pass(runs, size):
    rate, state, [x] = wp.full(size, 2.0), wp.zeros(size), random(size)

    def advance(x: Floats, y: Floats):
        wp.copy(state, x)
        for _ in range(2):
            wp.launch(step, size, [rate, state])
        wp.launch(scale, size, [state, 1.0, y])
        wp.copy(state, y)

    def twin(x, rate):
        return (rate * (rate * x.sin()).sin()) ** 2

    function = wp.torch_function(advance)
    first = function(x)
    rate.fill_(0.5)
    total = first + function(2 * x) + torch.vmap(function)(torch.stack([x, 3 * x])).sum(0)
    rate.zero_()
    expected = twin(x, 2.0) + twin(2 * x, 0.5) + twin(x, 0.5) + twin(3 * x, 0.5)
    for _ in range(2):
        gradients = (torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (total, expected))
        assert_close(*gradients)
    assert len(runs) == 2
    assert_close(torch.tensor(state.numpy()), twin(3 * x, 0.5))


def test_a_tape_saves_what_a_warm_function_overwrites():
    state, loss = wp.ones(1, requires_grad=True), wp.zeros(1, requires_grad=True)

    def overwrite(x: Floats, y: Floats):
        wp.copy(state, x)

    function = wp.torch_function(overwrite)
    function(torch.tensor([3.0]))
    with wp.Tape() as tape:
        wp.launch(add_squares, 1, [state, loss])
    function(torch.tensor([5.0]))
    tape.backward(loss)
    assert state.grad.list() == [6.0]


def test_an_input_may_be_an_array_that_the_function_writes():
    state = wp.ones(9)

    @wp.kernel
    def double_onwards(x: Floats, y: Floats):
        y[wp.tid() + 1] = 2.0 * x[wp.tid()]

    def advance(x: Floats, y: Floats):
        wp.launch(double_onwards, 8, [x, state])
        wp.copy(y, state)

    function = wp.torch_function(advance)
    assert function(torch.ones(9)).tolist() == [1] + [2] * 8
    assert function(wp.to_torch(state)).tolist() == [2**k for k in range(9)]


@pytest.mark.filterwarnings("error")
def test_a_function_may_read_its_arrays():
    def branch(x: Floats, y: Floats):
        wp.launch(scale, 1, [x, 2.0 if x.list()[0] > 1 else 3.0, y])

    def catch(x: Floats, y: Floats):
        try:
            branch(x, y)
        except RuntimeError:
            y.zero_()

    for function in map(wp.torch_function, (branch, catch)):
        assert [function(torch.tensor([x])).item() for x in (2.0, 1.0, 2.0)] == [8, 3, 8]


def test_a_batch_of_a_function_that_cannot_be_traced():
    def branch(x: Floats, w: Floats, y: Floats):
        wp.copy(y, x * w if x.list()[0] > 1 else x + w)

    def derivatives(function):
        def batched(x, w):
            return torch.vmap(torch.vmap(function, (0, None)), (1, None))(x, w).mul_(2)

        inputs = random((2, 3, 1), 1)
        return with_gradients(batched, *inputs), torch.autograd.functional.jacobian(batched, (*inputs,), vectorize=True)

    assert_close(derivatives(wp.torch_function(branch)), derivatives(lambda x, w: torch.where(x > 1, x * w, x + w)))


def test_side_effects_happen_once_for_each_call(capsys):
    count, log = 0, []

    def counted(x: Floats, y: Floats):
        nonlocal count
        count += 1

    def logged(x: Floats, y: Floats):
        log.append(len(x))

    def printed(x: Floats, y: Floats):
        print("called")

    for function in map(wp.torch_function, (counted, logged, printed)):
        for _ in range(3):
            function(*random(2))
    assert (count, log, capsys.readouterr().out) == (3, [2] * 3, "called\n" * 3)


def test_which_functions_count_as_pure():
    counts, model, numbers, host, kept = [0], Model(1.0), itertools.count(), np.ones(1), wp.zeros(1)
    model.log = []

    @wp.struct
    class Pair:
        values: Floats

    def fills_a_struct():
        pair = Pair()
        pair.values = kept

    def counts_an_item():
        counts[0] += 1

    def counts_an_attribute():
        model.factor += 1

    def counts_on_itself():
        counts_on_itself.calls += 1

    def extends(items=counts):
        items += [1]

    def imports():
        import os

        return os.getpid()

    def suppresses():
        with contextlib.suppress(RuntimeError):
            kept.numpy()

    pure = [simulate, fills_a_struct, model.advance, partial(simulate, steps=1), lambda: [counts[0], math.pi, kept]]
    impure = [counts_an_item, counts_an_attribute, counts_on_itself, extends, imports, suppresses]
    impure += [lambda: model.log.append(1), lambda: counts.pop(), lambda: next(numbers), lambda: Model(2.0)]
    impure += [lambda: time.time(), lambda: torch.rand(1), lambda: np.random.rand(), lambda: host.fill(0)]
    impure += [lambda: kept.ptr, lambda: wp.ScopedTimer("step"), lambda: counts_an_item(), torch.no_grad()(simulate)]
    impure += [lambda: wp.printf("called"), lambda show=wp.print: show(1), lambda: wp.expect_eq(1, 1)]
    assert [guards_of(function) is not None for function in pure + impure] == [True] * len(pure) + [False] * len(impure)


def test_temporary_arrays_share_their_memory():
    size = 1 << 16

    def chain(x: Floats, y: Floats):
        for _ in range(100):
            wp.launch(scale, size, [x, 1.0, x := wp.empty(size)])
        wp.copy(y, x)

    function, x = wp.torch_function(chain), torch.ones(size)
    function(x)
    tracemalloc.start()
    try:
        assert torch.equal(function(x), x)
        assert tracemalloc.get_traced_memory()[1] < 4 * x.nbytes
    finally:
        tracemalloc.stop()


def test_numbers_that_never_repeat_are_not_traced_for_ever():
    def advance(x: Floats, factor: float, y: Floats):
        wp.launch(scale, 1, [x, factor, y])

    function = wp.torch_function(advance)
    assert [function(torch.ones(1), k).item() for k in range(100)] == list(range(100))
    assert function._operation.trace_count < 20


def test_an_empty_input_beside_others():
    @wp.kernel
    def add_all(terms: Floats, x: Floats, y: Floats):
        y[0] = x[0] ** 2.0
        for k in range(len(terms)):
            y[0] += terms[k] ** 2.0

    terms, x = random(0, 1)
    assert_close(torch.autograd.grad(wp.torch_function(add_all, launch_dims=1)(terms, x), x)[0], 2 * x)
