"""`no_grad` and `custom_gradient`."""

import numpy as np
import pytest
from functions.programs import TRANSFORMS, close, doubles, square_in_place

import treadle as wp

pytestmark = pytest.mark.filterwarnings("error")


def taped(function):
    def differentiate(x):
        x = wp.clone(x, requires_grad=True)
        with wp.Tape() as tape:
            loss = function(x)
        tape.backward(loss)
        return loss, x.grad

    return differentiate


WAYS = TRANSFORMS | {"tape": taped, "jit_of_tape": lambda f: wp.jit(taped(f))}


@pytest.fixture(params=WAYS)
def differentiate(request):
    return WAYS[request.param]


def test_what_no_grad_overwrites_is_constant(differentiate):
    def loss(x):
        scratch = x * x
        first = scratch.sum()
        with wp.no_grad():
            wp.copy(scratch, 5.0 * x)
            scale = x.sum()
        return first + (scratch * x).sum() * scale

    assert differentiate(loss)(doubles([2.0]))[1].item() == 24.0
    assert wp.autograd.jvp(loss, [doubles([2.0])], [[1.0]])[0].item() == 24.0


def test_an_update_in_no_grad_is_reported(differentiate):
    def loss(x):
        y = x * x
        with wp.no_grad():
            wp.launch(square_in_place, 1, [y])
        return y.sum()

    with pytest.warns(wp.GradientWarning, match="`no_grad` has changed in part"):
        differentiate(loss)(doubles([2.0]))


def test_a_gradient_inside_no_grad(differentiate):
    @wp.no_grad()
    def slope(x):
        return wp.value_and_grad(lambda y: (y * y * y).sum())(x)[1]

    assert differentiate(lambda x: (slope(x) * x).sum())(doubles([2.0]))[1].item() == 12.0


@wp.custom_gradient
def solve(matrix, load):
    inverse = np.linalg.inv(matrix.numpy())

    def pullback(adjoint):
        by_load = inverse.T @ adjoint.numpy()
        return doubles(-np.outer(by_load, inverse @ load.numpy())), doubles(by_load)

    return doubles(inverse @ load.numpy()), pullback


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_numpy_does_steps_on_a_state_that_is_overwritten(differentiate, has_checkpoint):
    def loss(matrix):
        x = doubles([1.0, 2.0], requires_grad=matrix.requires_grad)
        step = lambda t: wp.copy(x, solve(2.0 * matrix, x))  # noqa: E731
        if has_checkpoint:
            wp.autograd.checkpoint(step, 3)
        else:
            for t in range(3):
                step(t)
        return x.sum()

    def exact(matrix):
        return (np.linalg.matrix_power(2 * matrix, -3) @ [1.0, 2.0]).sum()

    function = differentiate(loss)
    for matrix in np.eye(2) + 0.3 * np.random.default_rng(0).random((3, 2, 2)):
        value, grad = function(doubles(matrix))
        close(value.item(), exact(matrix))
        close(grad.list(), [exact(matrix + 1e-30j * unit.reshape(2, 2)).imag * 1e30 for unit in np.eye(4)])


def test_trees_none_and_a_pullback_that_returns_what_it_is_given(differentiate):
    @wp.custom_gradient
    def rounded(parts, scale):
        result = {"near": wp.round(parts[0]), "same": parts[1]}
        return result, lambda adjoint: ([adjoint["near"], None], None)

    def loss(x):
        found = rounded([x, x], 2.0)
        return (found["near"] * found["near"] + found["same"]).sum()

    assert differentiate(loss)(doubles([2.7]))[1].item() == 6.0


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x, "its result and a pullback"),
        (lambda x: (x, lambda adjoint: adjoint.numpy()), "must give an array like"),
        (lambda x: (x, lambda adjoint: doubles([1.0, 2.0])), "must give an array like"),
        (lambda x: (x.__imul__(2.0), lambda adjoint: adjoint), "cannot write to its arguments"),
    ],
)
def test_bad_custom_gradients(differentiate, function, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        differentiate(lambda x: wp.custom_gradient(function)(x).sum())(doubles([1.0]))


def test_a_result_whose_shape_is_data_is_refused_under_jit():
    positives = wp.custom_gradient(lambda x: (doubles(x.numpy()[x.numpy() > 0]), lambda adjoint: None))
    function = wp.jit(lambda x: positives(x).sum())
    assert function(doubles([1.0, -1.0])).item() == 1.0
    with pytest.raises(RuntimeError, match="the same shapes"):
        function(doubles([1.0, 1.0]))


def test_finding_the_shapes_has_no_effect_on_other_arrays():
    state = doubles([2.0])

    @wp.jit
    def step():
        wp.launch(square_in_place, 1, [state])
        return solve(state.reshape((1, 1)), doubles([1.0]))

    assert [step().item() for _ in range(2)] == [1 / 4, 1 / 16]


def test_forward_mode_is_refused():
    with pytest.raises(RuntimeError, match="custom gradient"):
        wp.autograd.jvp(lambda x: solve(doubles([[2.0]]), x), [doubles([1.0])], [[1.0]])


def test_python_state_that_moves_on_before_a_replay_is_refused():
    def function(x):
        for k in (2.0, 3.0):
            x = wp.custom_gradient(lambda y: (y * k, lambda adjoint: adjoint * k))(x)  # noqa: B023
        return x

    assert function(doubles([1.0])).item() == 6.0
    with pytest.raises(RuntimeError, match="`k` as it was"):
        wp.jit(function)(doubles([1.0]))


def test_what_a_custom_function_overwrites_is_constant(differentiate):
    def loss(x):
        scratch = x * x

        @wp.custom_gradient
        def same(y):
            scratch.fill_(1.0)
            return y, lambda adjoint: adjoint

        return same(x) + scratch

    assert differentiate(loss)(doubles([3.0]))[1].item() == 1.0
