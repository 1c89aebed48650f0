"""`stop_gradient`, in kernels of both dialects and on arrays."""

import numpy as np
import pytest

import treadle as wp
import treadle.taichi as ti

pytestmark = pytest.mark.filterwarnings("error::treadle.GradientWarning")


@wp.struct
class Pair:
    v: wp.vec2
    n: int


@wp.kernel
def fourth_power(x: wp.array[float], y: wp.array[float]):
    i = wp.tid()
    pair, one = wp.stop_gradient((Pair(wp.vec2(x[i], 0.0), 1), 1.0))
    y[i] = x[i] * x[i] * pair.v.x * float(wp.stop_gradient(wp.float16(x[i]))) * float(pair.n) * one


def in_a_kernel(x):
    y = wp.empty_like(x)
    wp.launch(fourth_power, len(x), [x, y])
    return y.sum()


def on_arrays(x):
    return (x * x * wp.stop_gradient(x * x)).sum()


@pytest.mark.parametrize("loss_of", [in_a_kernel, on_arrays])
def test_both_modes_and_second_order(loss_of):
    x = wp.array([2.0, 3.0], dtype=float, requires_grad=True)
    with wp.Tape() as tape:
        loss = loss_of(x)
    tape.backward(loss)
    assert (float(loss), x.grad.list()) == (97.0, [16.0, 54.0])
    assert float(wp.autograd.jvp(loss_of, [x], [np.ones(2)])[0]) == 70.0
    assert wp.autograd.hvp(loss_of, [x], [np.ones(2)])[0].list() == [8.0, 18.0]


def test_a_graph_that_is_replayed_on_a_tape():
    x = wp.full(1, 2.0, requires_grad=True)
    with wp.ScopedCapture() as capture:
        loss = on_arrays(x)
    with wp.Tape() as tape:
        wp.capture_launch(capture.graph)
    tape.backward(loss)
    assert x.grad.list() == [16.0]


def test_in_python_it_gives_a_copy():
    x = wp.ones(1, requires_grad=True)
    constant = wp.stop_gradient(x)
    x.zero_()
    assert (constant.list(), constant.requires_grad) == ([1.0], False)
    assert wp.stop_gradient(wp.vec2(1.0, 2.0)) == [1.0, 2.0]


def test_an_array_is_refused_in_a_kernel():
    @wp.kernel
    def whole(x: wp.array[float]):
        x[0] = wp.stop_gradient(x)[1]

    with pytest.raises(wp.CompileError, match="elements that you read"):
        wp.launch(whole, 1, [wp.ones(2)])


def test_taichi():
    ti.init(arch=ti.cpu)
    x, loss = (ti.field(float, (), needs_grad=True) for _ in range(2))

    @ti.kernel
    def cube():
        constant = ti.stop_gradient(ti.Struct(v=ti.Vector([x[None], 1.0]), n=2))
        loss[None] = x[None] * constant.v.x * ti.stop_gradient(x[None]) * constant.n

    x[None] = 3.0
    with ti.ad.Tape(loss):
        cube()
    assert (loss[None], x.grad[None]) == (54.0, 18.0)
