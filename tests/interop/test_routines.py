"""Warm calls and batches of operations, which run as routines. Expected values are PyTorch's and JAX's own."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from shared_kernels import Floats, simulate, simulate_twin, spin, spin_twin, step

import treadle as wp

torch = pytest.importorskip("torch")
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


@wp.kernel
def iterate(rate: Floats, steps: int, state: Floats):
    """Its launch logs a value for each step."""
    i = wp.tid()
    for k in range(steps):
        state[2 * i + k % 2] = wp.sin(state[2 * i + 1 - k % 2]) * rate[i]


def iterate_twin(library, rate, steps, state):
    pair = [state[0::2], state[1::2]]
    for k in range(steps):
        pair[k % 2] = library.sin(pair[1 - k % 2]) * rate
    return library.stack(pair, 1).reshape(-1)


@wp.kernel
def shift(distance: int, size: int, x: Floats):
    """Its threads conflict unless the distance is at least the size."""
    i = wp.tid()
    if i < size:
        x[i + distance] = x[i] * x[i]


def random(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(shape, generator=generator).add(0.5).requires_grad_() for shape in shapes]


def with_gradients(function, *inputs):
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return outputs, torch.autograd.grad(outputs, inputs, random(*(output.shape for output in outputs)))


def count_python_calls(function):
    function()
    function()
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call")


def test_warm_calls_follow_shapes_values_and_seeds():
    spun = wp.torch_function(spin, 2)
    for size, scale, used in [(5, 2.0, [0, 1]), (5, -3, [0]), (9, 0.5, [1]), (5, np.float64(4), [0, 1]), (0, 1.0, [0])]:

        def select(function, v, w, scale=scale, used=used):
            return tuple(function(v, w, scale)[k] + 0 * w.sum() for k in used)

        inputs = random((size, 3), size)
        expected = with_gradients(partial(select, partial(spin_twin, torch)), *inputs)
        assert_close(with_gradients(partial(select, spun), *inputs), expected)


def test_a_warm_call_checks_its_arguments():
    spun, [v, w] = wp.torch_function(spin, 2), random((4, 3), 4)
    spun(v, w, 1.0)
    for wrong in (w.double(), w.detach().numpy(), w.to("meta"), w.to_sparse(), None):
        with pytest.raises(TypeError, match=r"`spin`.*`w`"):
            spun(v, wrong, 1.0)
    with pytest.raises(TypeError, match=r"`spin`.*`scale`"):
        spun(v, w, "1")
    for _ in range(2):
        with pytest.raises(IndexError, match=r"(?s)out of bounds for `w`.*thread 3.*turned\[i\] = v\[i\]"):
            spun(v, w[:3], 1.0)
        with pytest.raises(IndexError, match="out of bounds for `w`"):
            torch.vmap(spun, (0, None, None))(torch.stack([v, v]), w[:3], 1.0)


def test_each_call_has_a_log_of_its_own():
    iterated = wp.torch_function(iterate, in_out_argnames=["state"])

    def chain(function, rate, state):
        for steps in (3, 40, 1, 3):
            state = function(rate, steps, state)
        return state

    inputs = random(20, 40)
    expected = with_gradients(partial(chain, partial(iterate_twin, torch)), *inputs)
    assert_close(with_gradients(partial(chain, iterated), *inputs), expected)
    result, [seed] = chain(iterated, *inputs), random(40)
    for _ in range(2):
        assert_close(torch.autograd.grad(result, inputs, seed, retain_graph=True), expected[1])


def test_a_plan_for_some_integers_serves_no_others():
    shifted = wp.torch_function(shift, in_out_argnames=["x"], launch_dims=16)

    def twin(distance, size, x):
        elements = list(x)
        for i in range(size):
            elements[i + distance] = elements[i] * elements[i]
        return torch.stack(elements)

    [x] = random(40)
    for case in [(20, 16), (1, 3), (20, 16), (2, 5), (16, 16)]:
        assert_close(with_gradients(partial(shifted, *case), x), with_gradients(partial(twin, *case), x))
    batched = torch.vmap(shifted, (0, None, None))
    expected = with_gradients(lambda x: torch.stack([twin(20, 4, x), twin(1, 4, x)]), x)
    assert_close(with_gradients(partial(batched, torch.tensor([20, 1]), 4), x), expected)


@pytest.mark.parametrize("size", [4, 1 << 16])
@pytest.mark.parametrize("is_shared_before", [True, False])
def test_a_launch_may_overwrite_an_input_before_the_backward_pass(size, is_shared_before):
    stepped, [rate, state] = wp.torch_function(step, in_out_argnames=["state"]), random(size, size)
    expected = rate.detach() * state.detach().cos()
    shared = wp.from_torch(rate.detach()) if is_shared_before else None
    result = stepped(rate, state)
    shared = shared or wp.from_torch(rate.detach())
    shared.fill_(7.0)
    assert_close(torch.autograd.grad(result.sum(), state)[0], expected)
    del result
    assert not shared._memory.watchers


@pytest.mark.parametrize("size", [4, 1 << 16])
def test_changes_in_place_are_noticed(size):
    @wp.kernel
    def square_first_half(x: Floats):
        i = wp.tid()
        x[i + len(x) // 2] = x[i] * x[i]

    squared = wp.torch_function(square_first_half, in_out_argnames=["x"], launch_dims=size // 2)
    for changed in range(2):
        [x] = random(size)
        result = squared(x)
        (x, result)[changed].detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_tensors_whose_memory_does_not_hold_their_values():
    stepped, [rate, state] = wp.torch_function(step, in_out_argnames=["state"]), random(1, 1)
    negated = torch.complex(rate, rate).conj().imag
    assert_close(stepped(negated, state), -rate * state.sin())
    assert torch.autograd.grad(stepped(rate, state).sgn(), rate)[0].tolist() == [0]


def test_a_warm_call_sees_a_kernel_change():
    @wp.func
    def bend(x: float):
        return x * x

    @wp.kernel
    def apply(x: Floats, y: Floats):
        y[wp.tid()] = bend(x[wp.tid()])

    function, [x] = wp.torch_function(apply), random(3)
    assert_close(torch.autograd.grad(function(x).sum(), x)[0], 2 * x)

    @wp.func_grad(bend)
    def straight(x: float, seed: float):
        wp.adjoint[x] += seed

    assert_close(torch.autograd.grad(function(x).sum(), x)[0], torch.ones(3))


def test_threads_share_an_operation():
    iterated = wp.torch_function(iterate, in_out_argnames=["state"])

    def compare(steps):
        inputs = random(8 + steps % 2, 16 + steps % 2 * 2)
        actual = with_gradients(lambda rate, state: iterated(rate, steps, state), *inputs)
        return actual, with_gradients(lambda rate, state: iterate_twin(torch, rate, steps, state), *inputs)

    with ThreadPoolExecutor(4) as pool:
        for actual, expected in pool.map(compare, [1, 2, 3, 4, 5] * 8):
            assert_close(actual, expected)


def test_an_operation_with_tiles():
    @wp.kernel
    def row_sums(table: wp.array2d[float], scale: float, sums: Floats):
        row = wp.tile_load(table[wp.tid() // 8], 4)
        wp.tile_store(sums, wp.tile_sum(wp.tile_map(wp.sin, row)) * scale, wp.tid() // 8)

    summed = wp.torch_function(row_sums, launch_dims=24, output_dims=3, block_dim=8)
    for scale in (2.0, 3.0):
        expected = with_gradients(lambda x, s=scale: x.sin().sum(1) * s, *random((3, 4)))
        assert_close(with_gradients(lambda x, s=scale: summed(x, s), *random((3, 4))), expected)


def _functions(name):
    """An operation and its twin, as functions of one vector of 6 elements."""
    operation, twin, call = {
        "spin": (wp.torch_function(spin, 2), spin_twin, lambda f, x: f(x.view(2, 3), x[:2], 2.0)[0].flatten()),
        "iterate": (wp.torch_function(iterate, 1, None, None, ["state"]), iterate_twin, lambda f, x: f(x[:3], 3, x)),
        "simulate": (wp.torch_function(simulate, output_dims=1), simulate_twin, lambda f, x: f(x, x * x, 2) * x),
    }[name]
    return partial(call, operation), partial(call, partial(twin, torch))


@pytest.mark.parametrize("name", ["spin", "iterate", "simulate"])
def test_batched_derivatives(name):
    def derivatives(function):
        def loss(x):
            return function(x).square().sum()

        functional, func = torch.autograd.functional, torch.func
        x, batch = random(6, (2, 6, 3))
        nested = torch.vmap(torch.vmap(function, 1))
        jacobian = functional.jacobian(function, x, vectorize=True, create_graph=True)
        return [
            jacobian,
            torch.autograd.grad(jacobian.square().sum(), x),
            functional.jacobian(function, x, vectorize=True, strategy="forward-mode"),
            functional.hessian(loss, x, vectorize=True),
            functional.hessian(loss, x, vectorize=True, outer_jacobian_strategy="forward-mode"),
            func.jacrev(function)(x),
            func.jacfwd(function)(x),
            func.hessian(loss)(x),
            func.jacrev(func.grad(loss))(x),
            with_gradients(nested, batch),
            func.jacrev(nested)(batch),
            functional.jacobian(nested, batch, vectorize=True),
            torch.vmap(func.jacrev(function), 1)(batch[0]),
        ]

    function, twin = _functions(name)
    assert_close(derivatives(function), derivatives(twin), atol=1e-4)


def test_members_share_an_input_and_have_values_of_their_own():
    def derivatives(function):
        def loss(v, w):
            turned, length = torch.vmap(function, (1, None, 0))(v, w, torch.tensor([1.0, -2.0, 0.5]))
            return turned.square().sum() + length.prod()

        inputs = random((2, 3, 3), 2)
        return with_gradients(loss, *inputs), torch.func.hessian(loss, (0, 1))(*inputs)

    assert_close(derivatives(wp.torch_function(spin, 2)), derivatives(partial(spin_twin, torch)))


def test_python_does_no_more_for_a_larger_batch():
    stepped = wp.torch_function(step, in_out_argnames=["state"])

    def counts(size):
        x, batch = random(size, (size, 3))
        transforms = torch.func.jacrev, torch.func.jacfwd, lambda f: torch.func.hessian(lambda x: f(x).sum())
        calls = [partial(transform(lambda x: stepped(x, x)), x) for transform in transforms]
        calls.append(lambda: torch.autograd.functional.jacobian(stepped, (x, x), vectorize=True))
        calls.append(lambda: torch.vmap(stepped)(batch, batch).sum().backward())
        return np.array(list(map(count_python_calls, calls)))

    assert max(counts(60) - counts(10)) < 50


def test_batches_of_jax_are_not_run_member_by_member(monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setattr("treadle.interop.jax_bridge._members", None)
    rate, state = np.random.default_rng(0).random((2, 3000, 4), np.float32)

    def derivatives(function):
        batched = jax.vmap(lambda rate, state: function(rate, 3, state))
        jacobian = jax.vmap(jax.jacrev(function, (0, 2)), (0, None, None))(rate[:2, :2], 5, state[0])
        return [batched(rate[:, :2], state), jax.grad(lambda x: batched(rate[:, :2], x).sum())(state), *jacobian]

    iterated = wp.jax_kernel(iterate, in_out_argnames=["state"])
    for actual, expected in zip(derivatives(lambda *x: iterated(*x)[0]), derivatives(partial(iterate_twin, jax.numpy))):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def test_a_tensor_for_the_grid_may_change_in_place():
    count, function = torch.tensor(1), wp.torch_function(shift, in_out_argnames=["x"])
    for expected in ([2, 2, 4, 2], [2, 2, 4, 4]):
        assert function(2, 2, torch.full((4,), 2.0), launch_dims=[count]).tolist() == expected
        count += 1
