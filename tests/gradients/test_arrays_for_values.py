"""An array of one element, given for a parameter that is a value."""

import numpy as np
import pytest
from differences import check_gradient

import treadle as wp
import treadle.taichi as ti

pytestmark = pytest.mark.filterwarnings("error::treadle.GradientWarning")
close = np.testing.assert_allclose


def variable(values, dtype=float):
    return wp.array(values, dtype=dtype, requires_grad=True)


@wp.kernel
def scale(x: wp.array[float], gain: float, y: wp.array[float]):
    i = wp.tid()
    y[i] = gain * gain * x[i]


def scaled(x, gain):
    y = wp.empty_like(x)
    wp.launch(scale, len(x), [x, gain], [y])
    return y


def test_values_of_every_kind_have_gradients():
    @wp.struct
    class Spring:
        rest: wp.vec2
        count: int

    @wp.kernel
    def mix(m: wp.mat22, v: wp.vec2, k: float, spring: Spring, n: int, flag: bool, y: wp.array[wp.vec2]):
        for _ in range(n * spring.count):
            if flag:
                y[wp.tid()] += k * (m @ (v - spring.rest))

    def program(m, v, k):
        y = wp.zeros(3, wp.vec2, requires_grad=True)
        others = wp.array([Spring(wp.vec2(1.0), 1)]), wp.full(1, 2), wp.full((1, 1), True)
        wp.launch(mix, 3, [m, v, k[1:], *others, y])
        return y

    inputs = variable([[1, 2, 3, 4]], wp.mat22), variable([[0.5, -1]], wp.vec2), variable([7.0, 0.3])
    check_gradient(program, lambda m, v, k: np.tile(2 * k[1] * m[0] @ (v[0] - 1), (3, 1)), *inputs)


def test_forward_mode_and_second_derivatives():
    x, gain = wp.array([1.0, 2.0], dtype=float), wp.full(1, 3.0)
    assert wp.autograd.jvp(lambda: scaled(x, gain), [gain], [[1.0]])[0].list() == [6.0, 12.0]
    products = wp.autograd.hvp(lambda: scaled(x, gain).sum(), [gain, x], [[1.0], [0.0, 0.0]])
    assert [product.list() for product in products] == [[6.0], [6.0, 6.0]]


def test_a_graph_sees_the_new_value():
    gain = wp.full(1, 2.0)
    with wp.ScopedCapture() as capture:
        y = scaled(wp.ones(1), gain)
    for value in (3.0, 4.0):
        gain.fill_(value)
        wp.capture_launch(capture.graph)
        assert float(y) == value * value


def test_all_threads_get_the_value_from_before_the_launch():
    def program(x):
        y = wp.clone(x)
        wp.launch(scale, len(y), [y, y[:1], y])
        return y

    x = variable(np.linspace(2.0, 3.0, 40))
    check_gradient(program, lambda x: x[0] ** 2 * x, x)
    with pytest.raises(TypeError, match="`gain`, which the kernel overwrites"):
        wp.launch(scale, len(x), [x, x[:1], x], adjoint=True)


def test_a_value_that_changes_between_the_steps_of_a_checkpoint():
    def program(x):
        y = wp.clone(x)
        gain = wp.zeros(1, requires_grad=True)

        def step(_):
            wp.copy(gain, y[:1])
            wp.launch(scale, 2, [y, gain, y])

        wp.autograd.checkpoint(step, 3, snapshots=2)
        return y

    check_gradient(program, lambda x: x[0] ** 26 * x, variable([1.02, 0.5]))


def test_manual_adjoints_prepared_launches_and_checks():
    x, gain, y = variable([1.0, 2.0]), variable([3.0]), variable([0.0, 0.0])
    wp.launch(scale, 2, [x, gain, y], adj_inputs=[None, 0.0, wp.ones(2)], adjoint=True)
    assert gain.grad.list() == [18.0]
    command = wp.launch(scale, 2, [x, gain, y], record_cmd=True)
    gain.fill_(2.0)
    command.launch()
    assert y.list() == [4.0, 8.0]
    with wp.Tape() as tape:
        scaled(x, gain)
    assert wp.autograd.gradcheck_tape(tape, eps=1e-2, show_summary=False)


def test_generic_kernels_and_kernels_with_tiles():
    @wp.kernel
    def tiled(x: wp.array[float], gain: wp.Float, y: wp.array[float]):
        _, lane = wp.tid()
        wp.tile_store(y, wp.tile_load(x, 4) * gain + wp.tile(gain * gain * float(lane)))

    def program(x, gain):
        y = wp.zeros_like(x)
        wp.launch_tiled(tiled, 1, [x, gain, y], block_dim=4)
        return y

    check_gradient(program, lambda x, k: x * k + k * k * np.arange(4), variable([1.0, 2, 3, 4]), variable([0.5]))


@pytest.mark.parametrize("make", [lambda: wp.zeros(2), lambda: wp.zeros(0), lambda: wp.zeros(1, wp.float64)])
def test_another_size_or_dtype_is_refused(make):
    with pytest.raises(TypeError, match=r"`gain`: expected float32, or an array of one float32, but got array\(shape"):
        scaled(wp.ones(1), make())


def test_taichi_kernels():
    ti.init(arch=ti.cpu if wp.get_device().is_cpu else ti.cuda)
    total = ti.field(float, (), needs_grad=True)

    @ti.kernel
    def add_up(count: int, gain: float):
        for i in range(count):
            total[None] += gain * gain * i

    @ti.kernel
    def push(force: ti.math.vec2):
        total[None] += force.x * force.y

    add_up(3, 1.0)
    count, gain, force = wp.full(1, 3), variable([2.0]), variable([[5.0, 7.0]], wp.vec2)
    with ti.ad.Tape(total):
        add_up(count, gain)
        push(force)
    assert (total[None], gain.grad.list(), force.grad.list()) == (47.0, [12.0], [[7.0, 5.0]])

    with wp.ScopedCapture() as capture:
        total.fill(0)
        add_up(count, gain)
    count.fill_(4)
    wp.capture_launch(capture.graph)
    assert total[None] == 24.0
    add_up(40, total)
    assert total[None] == 24.0 + 24.0**2 * 780
    with pytest.raises(TypeError, match="`count`: expected int32, or an array of one int32"):
        add_up(gain, gain)
    with pytest.raises(TypeError, match="`force`"):
        push([gain, 1.0])


def test_a_struct_that_holds_an_array():
    @wp.struct
    class Line:
        points: wp.array[float]
        slope: float

    @wp.kernel
    def evaluate(line: Line, y: wp.array[float]):
        y[wp.tid()] = line.slope * line.points[wp.tid()]

    x, y = variable([1.0, 2.0]), variable([0.0, 0.0])
    line = wp.array([Line(x, 3.0)], requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(evaluate, 2, [line, y])
    tape.backward(grads={y: wp.ones(2)})
    assert (x.grad.list(), line.grad.item().slope) == ([3.0, 3.0], 3.0)
