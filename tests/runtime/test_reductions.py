"""Sums and means of arrays, and their single values in Python."""

import numpy as np
import pytest
from differences import check_gradient

import treadle as wp

pytestmark = pytest.mark.filterwarnings("error::treadle.GradientWarning")
close = np.testing.assert_allclose


def random(shape, dtype=wp.float64, **options):
    values = np.random.default_rng(0).uniform(0.5, 1.5, (*shape, *getattr(dtype, "_shape_", ())))
    return wp.array(values, dtype=dtype, **options)


@pytest.mark.parametrize("method", ["sum", "mean"])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), ()])
@pytest.mark.parametrize("dtype", [wp.float32, wp.vec2d])
def test_values_and_gradients(method, axis, dtype):
    axes = (0, 1, 2) if axis is None else tuple(np.arange(3)[list(np.atleast_1d(axis).astype(int))])
    x = random((2, 3, 4), dtype, requires_grad=True)
    check_gradient(lambda a: getattr(a, method)(axis), lambda a: getattr(a, method)(axes), x)
    assert getattr(x, method)(axis).shape == (np.zeros(x.shape).sum(axes).shape or (1,))
    assert getattr(x, method)(axis, keepdims=True).shape == np.zeros(x.shape).sum(axes, keepdims=True).shape


@pytest.mark.parametrize("dtype", [wp.mat22, wp.quat, wp.transform, wp.vec3h])
def test_composites_are_added_as_such(dtype):
    x = random((300,), dtype)
    assert type(x.sum().item()) is dtype
    close(x.mean().numpy()[0], x.numpy().astype(float).mean(0), rtol=1e-3)


def test_views_and_indexed_arrays():
    x = random((4, 5), requires_grad=True)
    rows = wp.array([3, 0, 3], dtype=int)
    check_gradient(
        lambda a: (a.transpose()[::2].sum(1), a[rows].mean(0)), lambda a: (a.T[::2].sum(1), a[[3, 0, 3]].mean(0)), x
    )


@pytest.mark.parametrize(("dtype", "count"), [(wp.float32, 3_000_000), (wp.float16, 50_000), (wp.bfloat16, 50_000)])
def test_rounding_does_not_add_up(dtype, count):
    count //= 1 if wp.get_device().is_cpu else 20
    x = wp.full(count, 0.1, dtype)
    term = float(dtype(0.1))
    assert float(x.sum()) == float(dtype(term * count))
    assert float(x.mean()) == term
    assert x.reshape((-1, 2)).mean(0).list() == [term, term]
    assert f"{x.reshape((-1, 2)).mean():.6f}" == f"{term:.6f}"


def test_integers_and_bools():
    small, flags = wp.array([100, 100, 101], dtype=wp.int8), wp.array([True, False, True, True], dtype=wp.bool)
    assert (small.sum().dtype, int(small.sum()), small.mean().dtype) == (wp.int32, 301, wp.float32)
    assert (flags.sum().item(), flags.mean().item()) == (3, 0.75)
    assert wp.array([2**62, 1], dtype=wp.int64).sum().item() == 2**62 + 1


def test_no_elements():
    x = wp.zeros((0, 2))
    assert (x.sum().list(), x.sum(0).list(), x.sum(1).shape) == ([0.0], [0.0, 0.0], (0,))
    assert np.isnan(float(x.mean()))


def test_forward_mode_and_second_derivatives():
    x, v = random((400,), wp.float32), np.linspace(0.0, 1.0, 400)
    values = x.numpy(copy=True).astype(float)

    def loss(a):
        return wp.sin(a).mean() * a.sum()

    [tangent] = wp.autograd.jvp(loss, [x], [v])
    close(float(tangent), np.cos(values) @ v * values.mean() + np.sin(values).mean() * v.sum(), rtol=1e-5)
    [product] = wp.autograd.hvp(loss, [x], [v])
    expected = -np.sin(values) * v * values.mean() + np.cos(values) * v.mean() + np.cos(values) @ v / 400
    close(product.numpy(), expected, atol=1e-5)


def test_each_replay_of_a_graph_starts_from_zero():
    x = wp.ones(300, requires_grad=True)
    with wp.ScopedCapture() as capture:
        with wp.Tape() as tape:
            loss = (x * x).mean() + x[:2].sum()
        tape.backward(loss)
    for value in (2.0, 3.0):
        x.fill_(value)
        x.grad.zero_()
        wp.capture_launch(capture.graph)
        assert float(loss) == value * value + 2 * value
        close(x.grad.numpy()[1:3], [value / 150 + 1, value / 150], rtol=1e-6)


def test_numpys_functions_still_give_numpys_results():
    x = wp.array([[1.0, 2.0], [3.0, 6.0]], dtype=wp.vec2)
    assert (np.sum(x), np.mean(x), np.sum(x, axis=1, dtype=np.float64).tolist()) == (12.0, 3.0, [3.0, 9.0])


def test_a_copy_for_numpy_does_not_follow_the_array():
    x = wp.ones(2)
    kept = x.numpy(copy=True)
    x.zero_()
    kept += 1
    assert (kept.tolist(), x.list()) == ([2.0, 2.0], [0.0, 0.0])


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda x: x.sum(1), IndexError, "axis 1 is out of bounds"),
        (lambda x: x.sum((0, -1)), ValueError, "twice"),
        (lambda x: x.mean(0.0), TypeError, "`axis` must be"),
        (lambda x: x.sum(dim=0), TypeError, "not `dim`"),
        (lambda x: x.item(), ValueError, "one element"),
        (float, TypeError, "one scalar"),
        (lambda x: float(wp.zeros(1, wp.vec2)), TypeError, "one scalar"),
        (lambda x: x.fill_(x.sum()), ValueError, "`item"),
    ],
)
def test_bad_input(act, error, message):
    with pytest.raises(error, match=message):
        act(wp.ones(2))
