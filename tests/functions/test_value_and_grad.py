"""`value_and_grad`, alone and under `jit`, against closed forms."""

import collections
import dataclasses
import types

import numpy as np
import pytest
from functions.programs import TRANSFORMS, Doubles, add_to, close, decay, doubles, square_in_place

import treadle as wp
import treadle.taichi as ti

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=TRANSFORMS)
def differentiate(request):
    return TRANSFORMS[request.param]


@wp.struct
class Body:
    x: Doubles
    order: wp.array[int]
    mass: wp.float64


@wp.kernel
def weigh(body: Body, total: Doubles):
    i = wp.tid()
    total[0] += body.mass * body.x[body.order[i]] * body.x[i]


@wp.kernel
def weigh_all(bodies: wp.array[Body], total: Doubles):
    body = bodies[wp.tid()]
    total[0] += body.mass * body.x[0] * body.x[1]


@pytest.mark.parametrize("snapshots", [None, 1, 3, 40])
def test_a_simulation_by_its_start_and_its_rate(differentiate, snapshots):
    def simulate(start, rate):
        x = wp.clone(start)
        step = lambda t: wp.launch(decay, len(x), [x, rate, x])  # noqa: E731
        if snapshots is None:
            for t in range(12):
                step(t)
        else:
            wp.autograd.checkpoint(step, 12, snapshots)
        return (x * x).sum()

    function = differentiate(simulate, (0, 1))
    for start, rate in [([1.0, 2.0], 0.1), ([3.0, -1.0], 0.2), ([0.5, 0.5, 2.0], 0.2)]:
        arrays = doubles(start, requires_grad=True), doubles([rate])
        loss, (by_start, by_rate) = function(*arrays)
        squares = np.dot(start, start)
        close(loss.item(), squares * (1 - rate) ** 24)
        close(by_start.numpy(), 2 * np.array(start) * (1 - rate) ** 24)
        close(by_rate.numpy(), [-24 * squares * (1 - rate) ** 23])
        assert not arrays[0].grad.numpy().any() and arrays[1].grad is None


def test_trees(differentiate):
    Pair = collections.namedtuple("Pair", "first second")

    @dataclasses.dataclass(frozen=True)
    class Model:
        pair: Pair
        body: Body
        name: str

    def loss(parameters):
        model = parameters["model"]
        total = (model.pair.first * model.pair.second[0]).sum()
        wp.launch(weigh, 2, [model.body, total])
        return total

    body = Body(doubles([2.0, 5.0]), wp.array([1, 0], dtype=int), 3.0)
    value, found = differentiate(loss)({"model": Model(Pair(doubles([2.0]), [doubles([7.0])]), body, "m"), "steps": 3})
    model = found["model"]
    assert (value.item(), found["steps"], model.name) == (74.0, None, None)
    assert (model.pair.first.list(), model.pair.second[0].list()) == ([7.0], [2.0])
    assert model.body.x.list() == [30.0, 12.0] and model.body.order is None and np.isnan(float(model.body.mass))


def test_an_array_is_constant_where_it_is_closed_over_or_passed_again(differentiate):
    x = doubles([2.0, 3.0])
    assert differentiate(lambda y: (y * x * x).sum())(x)[1].list() == [4.0, 9.0]
    by_first, by_second = differentiate(lambda a, b: (a * b * b).sum(), (0, 1))(x, x)[1]
    assert (by_first.list(), by_second.list()) == ([4.0, 9.0], [8.0, 18.0])


def test_views_as_arguments(differentiate):
    x = doubles([[1.0, 2.0], [3.0, 4.0]])
    by_column, by_row = differentiate(lambda a, b: (a * b[::-1]).sum(), (0, 1))(x[:, 0], x[1])[1]
    assert (by_column.list(), by_row.list()) == ([4.0, 3.0], [3.0, 1.0])


def test_a_function_that_overwrites_its_argument(differentiate):
    def pinned(x):
        x[0:1].fill_(5.0)
        wp.launch(square_in_place, 2, [x])
        return x.sum()

    x = doubles([2.0, 3.0])
    assert differentiate(pinned)(x)[1].list() == [0.0, 6.0]
    assert x.list() == [25.0, 9.0]


def test_a_function_that_swaps_the_arrays_in_its_argument():
    def step(state):
        wp.launch(decay, 1, [state["x"], -1.0, state["y"]])
        state["x"], state["y"] = state["y"], state["x"]
        return state["x"].sum()

    state = {"x": (first := doubles([1.0])), "y": doubles([0.0])}
    for _ in range(4):
        assert wp.value_and_grad(step)(state)[1]["x"].item() == 2.0
    assert state["x"] is first and first.item() == 16.0


def test_floats_that_can_have_no_gradient_are_refused():
    holder = types.SimpleNamespace(x=doubles([1.0]))
    stored = wp.array([Body(holder.x, None, 1.0)], dtype=Body)
    for other in (holder, stored):
        with pytest.raises(TypeError, match="arrays of floats"):
            wp.value_and_grad(lambda parts: parts[0].sum())([doubles([1.0]), other])


def test_a_loss_that_the_function_keeps(differentiate):
    total = doubles([0.0])

    def loss(x):
        total.zero_()
        wp.launch(add_to, 2, [x * x, total])
        return total

    function = differentiate(loss)
    results = [function(doubles([k, 1.0])) for k in (1.0, 2.0, 3.0)]
    assert [(value.item(), grad.list()[0]) for value, grad in results] == [(2.0, 2.0), (5.0, 4.0), (10.0, 6.0)]


def test_a_second_result_cannot_spoil_the_gradient(differentiate):
    (value, roots), grad = differentiate(lambda x: ((x * x).sum(), wp.sqrt(x)), has_aux=True)(doubles([0.0, 4.0]))
    assert (value.item(), roots.list(), grad.list()) == (16.0, [0.0, 2.0], [0.0, 8.0])


def test_an_unused_argument_has_zeros(differentiate):
    function = differentiate(lambda x, y: y.sum())
    for _ in range(2):
        grad = function(doubles([1.0]), doubles([2.0]))[1]
        assert grad.list() == [0.0]
        grad.fill_(3.0)


def test_arrays_in_an_array_of_structs(differentiate):
    other = doubles([4.0, 6.0], requires_grad=True)

    def loss(x):
        bodies = wp.array([Body(x * x, None, 2.0), Body(other, None, 1.0), Body(x, None, 1.0)], dtype=Body)
        total = doubles([0.0])
        wp.launch(weigh_all, 3, [bodies, total])
        return total

    function = differentiate(loss)
    for a, b in [(1.0, 3.0), (2.0, 5.0)]:
        value, grad = function(doubles([a, b]))
        assert (value.item(), grad.list()) == (2 * (a * b) ** 2 + 24 + a * b, [4 * a * b * b + b, 4 * a * a * b + a])
    assert other.grad.list() == [0.0, 0.0]


@wp.kernel
def height_of(mesh: wp.uint64, height: wp.array[float]):
    height[0] = wp.mesh_eval_position(mesh, 0, 0.5, 0.25).z


def test_the_points_of_a_mesh(differentiate):
    corners = [[0.0, 0.0, 1.0], [1.0, 0.0, 2.0], [0.0, 1.0, 4.0]]
    mesh = wp.Mesh(wp.array(corners, dtype=wp.vec3), wp.array([0, 1, 2], dtype=int))

    def height(_):
        found = wp.zeros(1)
        wp.launch(height_of, 1, [mesh.id, found])
        return found

    def moved(points):
        wp.copy(mesh.points, 2.0 * points)
        mesh.refit()
        return height(None)

    by_own, by_other = differentiate(height), differentiate(moved)
    for _ in range(2):
        assert by_own(mesh.points)[1].numpy()[:, 2].tolist() == [0.5, 0.25, 0.25]
        value, grad = by_other(wp.array(corners, dtype=wp.vec3))
        assert (value.item(), grad.numpy()[:, 2].tolist()) == (4.0, [1.0, 0.5, 0.5])
        mesh.points = wp.array(corners, dtype=wp.vec3)


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_taichi_kernels_with_a_bound_in_memory(differentiate, has_checkpoint):
    ti.init(arch=ti.cpu if wp.get_device().is_cpu else ti.cuda, default_fp=ti.f64)
    state, count, loss = ti.field(float, 3), ti.field(int, ()), ti.field(float, ())

    @ti.kernel
    def begin(x: ti.types.ndarray()):
        loss[None] = 0.0
        for i in state:
            state[i] = x[i]

    @ti.kernel
    def square():
        for i in range(count[None]):
            state[i] *= state[i]

    @ti.kernel
    def add_up():
        for i in state:
            loss[None] += state[i]

    def run(x):
        begin(x)
        if has_checkpoint:
            wp.autograd.checkpoint(lambda t: square(), 2)
        else:
            square()
            square()
        add_up()
        return loss

    function = differentiate(run)
    for count[None], expected in [(3, [4, 32, 108]), (1, [4, 1, 1]), (2, [4, 32, 1])]:
        assert function(doubles([1.0, 2.0, 3.0]))[1].list() == expected
    ti.reset()


def test_a_loop_whose_length_is_data(differentiate):
    @wp.kernel
    def count_down(left: wp.array[int]):
        left[0] -= 1

    def power(x, count):
        left = wp.clone(count)

        def body():
            wp.launch(square_in_place, 1, [x])
            wp.launch(count_down, 1, [left])

        wp.capture_while(left, body)
        return x.sum()

    function = differentiate(power)
    assert [function(doubles([2.0]), wp.array([n], dtype=int))[1].item() for n in (2, 0, 3)] == [32.0, 1.0, 1024.0]


def test_in_a_graph():
    x = doubles([0.0, 0.0])
    with wp.ScopedCapture() as capture:
        value, grad = wp.value_and_grad(lambda y: (y * y * y).sum())(x)
    for values in ([1.0, 2.0], [3.0, 1.0]):
        x.assign(values)
        wp.capture_launch(capture.graph)
        assert grad.list() == [3 * v * v for v in values] and value.item() == sum(v**3 for v in values)


def test_a_checkpoint_whose_step_makes_a_result_is_refused(differentiate):
    def loss(x):
        made = {}
        wp.autograd.checkpoint(lambda t: made.setdefault(t, x * x), 2)
        return made[0].sum()

    with pytest.raises(RuntimeError, match="had a new array"):
        differentiate(loss)(doubles([3.0]))


def test_a_broken_path_is_reported(differentiate):
    @wp.kernel(enable_backward=False)
    def frozen(x: Doubles, y: Doubles):
        y[0] = x[0]

    def loss(x):
        y = doubles([0.0])
        wp.launch(frozen, 1, [x, y])
        return y

    with pytest.warns(wp.GradientWarning, match="`enable_backward` is false"):
        differentiate(loss)(doubles([1.0]))


def test_an_argument_that_is_only_closed_over_is_reported():
    x = doubles([1.0])
    with pytest.warns(wp.GradientWarning, match="only in another way"):
        wp.value_and_grad(lambda _: (x * x).sum())(x)


@pytest.mark.parametrize(
    "function, options, argument, error, message",
    [
        (lambda x: x, {}, 0.5, TypeError, "float 0.5"),
        (lambda x: x, {}, np.ones(1), TypeError, "ndarray"),
        (lambda x: x, {}, "mixed", TypeError, "float 2.0"),
        (lambda x: x, {}, "integers", TypeError, "int32"),
        (lambda x: x, {}, None, TypeError, "a single float"),
        (lambda x: 1.0, {}, None, TypeError, "a single float"),
        (lambda x: (x.sum(), x), {}, None, TypeError, "has_aux=True"),
        (lambda x: x.sum(), {"has_aux": True}, None, TypeError, "a pair"),
        (lambda x: x.sum(), {"argnums": 1}, None, TypeError, "1 positional"),
        (lambda x: x.sum(), {"argnums": (0, -1)}, None, ValueError, "twice"),
        (lambda x: x.sum(), {"argnums": "x"}, None, TypeError, "must be an integer"),
        (None, {}, None, TypeError, "takes a function"),
    ],
)
def test_bad_input(function, options, argument, error, message):
    x = doubles([1.0, 2.0])
    named = {"mixed": [x, 2.0], "integers": wp.array([1], dtype=int)}
    with pytest.raises(error, match=message):
        wp.value_and_grad(function, **options)(
            named[argument] if isinstance(argument, str) else x if argument is None else argument
        )


def test_a_written_argument_with_an_alias_is_refused():
    x = doubles([1.0, 2.0])

    def loss(y):
        y *= 2.0
        return (x * y).sum()

    with pytest.raises(RuntimeError, match="pass a clone"):
        wp.value_and_grad(loss)(x)
    assert x.list() == [1.0, 2.0]
