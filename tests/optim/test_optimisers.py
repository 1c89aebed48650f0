"""Adam and SGD against their textbook formulas in NumPy."""

import numpy as np
import pytest

import treadle as wp
from treadle.optim import SGD, Adam


def adam(x, grads, lr=0.001, betas=(0.9, 0.999), eps=1e-8):
    m = v = 0
    for t, g in enumerate(grads, 1):
        m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g * g
        x = x - lr * (m / (1 - betas[0] ** t)) / (np.sqrt(v / (1 - betas[1] ** t)) + eps)
    return x


def sgd(x, grads, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False):
    b = None
    for g in grads:
        g = g + weight_decay * x
        if momentum:
            b = g if b is None else momentum * b + (1 - dampening) * g
            g = g + momentum * b if nesterov else b
        x = x - lr * g
    return x


CASES = [
    (Adam, adam, {}),
    (Adam, adam, {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.1}),
    (SGD, sgd, {"lr": 0.1, "dampening": 0.5}),
    (SGD, sgd, {"lr": 0.1, "momentum": 0.8, "dampening": 0.25, "weight_decay": 0.1}),
    (SGD, sgd, {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
]
either = pytest.mark.parametrize("kind", [Adam, SGD])


@pytest.mark.parametrize(("kind", "formula", "settings"), CASES)
@pytest.mark.parametrize(
    ("dtype", "shape", "tolerance"),
    [(wp.float64, (2, 3), 1e-12), (wp.quat, (3, 4), 1e-5), (wp.mat22, (2, 1, 2, 2, 2), 1e-5), (wp.float16, (5,), 5e-3)],
    ids=["float64", "quat", "mat22", "float16"],
)
def test_four_steps(kind, formula, settings, dtype, shape, tolerance):
    start, *grads = np.random.default_rng(0).normal(size=(5, *shape))
    x = wp.array(start, dtype=dtype)
    optimiser = kind([x], **settings)
    for _ in range(2):
        x.assign(start)
        for g in grads:
            optimiser.step([wp.array(g, dtype=dtype)])
        np.testing.assert_allclose(x.numpy(), formula(start, grads, **settings), atol=tolerance)
        optimiser.reset_internal_state()


def test_a_strided_view_is_updated_in_place_and_off_the_tape():
    x = wp.ones(4, requires_grad=True)
    with wp.Tape() as tape:
        SGD([x[::2]], lr=0.5).step([wp.ones(4)[1::2]])
    assert x.numpy().tolist() == [0.5, 1, 0.5, 1] and not tape.launches


def test_state_is_kept_only_for_parameters_of_the_same_form():
    optimiser = Adam([wp.ones(2, dtype=wp.float16), wp.ones(2)])
    first, second = optimiser.m
    optimiser.set_params([wp.ones(2, dtype=wp.float16), wp.ones(3)])
    assert optimiser.m[0] is first and first.dtype is wp.float32
    assert optimiser.m[1] is not second and optimiser.m[1].shape == (3,)


@either
@pytest.mark.parametrize(
    ("last", "error", "fact"),
    [
        ([], ValueError, "2 parameters, but was given 1"),
        ([None], TypeError, "parameter 1 .* array of float32"),
        ([wp.ones(2, dtype=int)], TypeError, "parameter 1 .* array of float32"),
        ([wp.ones(3)], ValueError, r"parameter 1 .* shape \(2,\)"),
    ],
)
def test_a_step_with_a_bad_gradient_changes_nothing(kind, last, error, fact):
    x = wp.ones(2)
    optimiser = kind([x, wp.ones(2)])
    with pytest.raises(error, match=fact):
        optimiser.step([wp.ones(2), *last])
    assert x.numpy().tolist() == [1, 1] and optimiser.t == 0


@either
def test_bad_parameters(kind):
    with pytest.raises(RuntimeError, match="no parameters"):
        kind().step([])
    with pytest.raises(TypeError, match="list of parameters"):
        kind(wp.ones(2))
    with pytest.raises(TypeError, match="array of floats"):
        kind([wp.ones(2, dtype=int)])


def test_a_graph_follows_a_learning_rate_that_is_an_array():
    x, rate = wp.zeros(1), wp.full(1, 1.0)
    optimiser = wp.optim.SGD([x], lr=rate)
    with wp.ScopedCapture() as capture:
        optimiser.step([wp.ones(1)])
    for value in (0.5, 0.25):
        rate.fill_(value)
        wp.capture_launch(capture.graph)
    assert float(x) == -0.75
