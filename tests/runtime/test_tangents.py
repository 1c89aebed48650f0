"""Forward mode through launches, against finite differences and against reverse mode."""

import numpy as np
import pytest

import treadle as wp
from treadle.runtime.commands.handlers import Pause, paused
from treadle.runtime.transforms.tangents import Tangents

N = 37
f64 = wp.float64
Doubles = wp.array[f64]


@wp.kernel
def wander(x: Doubles, y: Doubles):
    i = wp.tid()
    a, steps = x[i], 0
    while a < f64(3.0) and steps < 9:
        if steps % 2 == 0:
            a = a * a + wp.sqrt(x[i])
        else:
            a += wp.sin(a) / x[(i + 1) % N]
        steps += 1
    y[i] = a


@wp.kernel
def in_place(x: Doubles, y: Doubles):
    i = wp.tid()
    x[i] *= x[i] + y[i]
    y[i] += wp.exp(-x[i])


@wp.kernel
def recurrence(x: Doubles, y: Doubles):
    i = wp.tid()
    if i > 0:
        y[i] = wp.tanh(y[i - 1]) * x[i]


@wp.kernel
def scatter(x: Doubles, y: Doubles):
    i = wp.tid()
    wp.atomic_add(y, i % 3, x[i] * x[i])
    y[3 + i % 4] = wp.log(x[i])


@wp.kernel
def atomics(x: Doubles, y: Doubles):
    i = wp.tid()
    low, high = wp.atomic_min(y, 0, x[i] - f64(0.5)), wp.atomic_max(y, 1, x[i] * x[i])
    before, swapped = wp.atomic_add(y, 2, x[i]), wp.atomic_exch(y, 3, x[i])
    x[i] = low * high + before * swapped + wp.atomic_cas(y, 4, y[4], x[i])


@wp.kernel
def chosen_array(x: Doubles, y: Doubles):
    i = wp.tid()
    source = x
    if i % 3 == 0:
        source = y
    y[i] = source[i] * source[i]


@wp.struct
class Pair:
    first: Doubles
    second: Doubles


@wp.kernel
def geometry(pair: Pair):
    i = wp.tid()
    v = wp.vec3d(pair.first[i], pair.second[i], f64(1.0))
    v[i % 3] *= v[0]
    pair.second[i] = wp.length(wp.cross(wp.normalize(v), wp.vec3d(f64(1.0), f64(2.0), v[1])))


def launching(kernel):
    return lambda x, y: wp.launch(kernel, N, [x, y])


def through_a_struct(x, y):
    pair = Pair()
    pair.first, pair.second = x, y
    wp.launch(geometry, N, [pair])


@wp.kernel
def through_pairs(pairs: wp.array[Pair], y: Doubles):
    i = wp.tid()
    source = pairs[i % 2].first
    if i % 3 == 0:
        source = y
    pairs[i % 2].second[i] *= wp.sin(source[i])


def through_an_array_of_structs(x, y):
    ones = wp.ones(N, f64, requires_grad=True)
    wp.launch(through_pairs, N, [wp.array([Pair(first=x, second=ones), Pair(first=y, second=x)], Pair), y])
    wp.launch(in_place, N, [ones, y])


def one_array_twice(x, y):
    wp.launch(in_place, N, [x, x])
    wp.launch(in_place, N, [y, x])


def with_copies_and_fills(x, y):
    scratch = wp.zeros_like(x)
    wp.launch(wander, N, [x, scratch])
    scratch[:5].zero_()
    scratch[5:10].fill_(2.0)
    scratch[10:12].assign([1.0, 2.0])
    wp.copy(y[::-1], scratch)
    wp.launch(in_place, 18, [wp.clone(y)[1::2], x[:18]])


PROGRAMS = {kernel.key: launching(kernel) for kernel in (wander, in_place, recurrence, scatter, atomics, chosen_array)}
PROGRAMS |= {
    program.__name__: program
    for program in (through_a_struct, through_an_array_of_structs, one_array_twice, with_copies_and_fills)
}


def arrays(values, **options):
    return [wp.array(row, f64, **options) for row in values]


def stacked(given):
    return np.stack([each.numpy() for each in given])


def push_forward(program, values, direction):
    primals, tangents = arrays(values), arrays(direction)
    with Tangents(dict(zip(primals, tangents))) as followed:
        program(*primals)
    return stacked(primals), stacked(followed[primal] for primal in primals)


@pytest.mark.parametrize("name", PROGRAMS)
def test_tangents_match_differences_and_adjoints(name):
    program = PROGRAMS[name]
    values, direction, weights = np.random.default_rng(1).uniform(0.6, 1.4, (3, 2, N))

    def run(given):
        program(*(primals := arrays(given)))
        return stacked(primals)

    results, tangents = push_forward(program, values, direction)
    np.testing.assert_allclose(results, run(values), rtol=1e-13)
    differences = (run(values + 1e-7 * direction) - run(values - 1e-7 * direction)) / 2e-7
    np.testing.assert_allclose(tangents, differences, rtol=1e-5, atol=1e-6)

    primals = arrays(values, requires_grad=True)
    with wp.Tape() as tape:
        program(*primals)
    tape.backward(grads=dict(zip(primals, arrays(weights))))
    assert np.vdot(weights, tangents) == pytest.approx(np.vdot(stacked(p.grad for p in primals), direction), 1e-11)


@wp.kernel
def measure(x: Doubles, y: Doubles, loss: Doubles):
    loss[0] += wp.sin(x[wp.tid()]) * y[wp.tid()] + wp.sin(y[wp.tid()])


@pytest.mark.parametrize("name", PROGRAMS)
def test_second_derivatives_match_differences_of_gradients(name):
    values, direction = np.random.default_rng(1).uniform(0.6, 1.4, (2, 2, N))

    def run(x, y):
        PROGRAMS[name](x, y)
        wp.launch(measure, N, [x, y, loss := wp.zeros(1, f64, requires_grad=True)])
        return loss

    def gradient(given):
        primals = arrays(given, requires_grad=True)
        with wp.Tape() as tape:
            loss = run(*primals)
        tape.backward(loss)
        return stacked(primal.grad for primal in primals)

    expected = (gradient(values + 1e-7 * direction) - gradient(values - 1e-7 * direction)) / 2e-7
    found = stacked(wp.autograd.hvp(run, arrays(values), arrays(direction)))
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6 * abs(expected).max())


@wp.func
def swirl(a: f64, b: f64):
    return a + b, a - b


@wp.func_grad(swirl)
def swirl_gradient(a: f64, b: f64, first: f64, second: f64):
    wp.adjoint[a] += f64(2.0) * first + b * second
    wp.adjoint[b] += f64(5.0) * second


def test_custom_gradient_gives_the_tangents():
    @wp.kernel
    def run(x: Doubles, y: Doubles):
        first, second = swirl(x[0], y[0])
        x[0], y[0] = first, second

    results, tangents = push_forward(lambda x, y: wp.launch(run, 1, [x, y]), [[1.0], [3.0]], [[10.0], [100.0]])
    assert results.tolist() == [[4.0], [-2.0]]
    assert tangents.tolist() == [[20.0], [530.0]]


def test_custom_gradient_on_arrays_is_refused():
    @wp.func
    def pick(x: Doubles, i: int):
        return x[i]

    @wp.func_grad(pick)
    def pick_gradient(x: Doubles, i: int, adjoint: f64):
        wp.adjoint[x][i] += adjoint

    @wp.kernel
    def run(x: Doubles, y: Doubles):
        y[0] = pick(x, 0)

    with pytest.raises(wp.CompileError, match=r"(?s)custom gradient and uses arrays.*pick\(x, 0\)"):
        push_forward(launching(run), np.ones((2, N)), np.ones((2, N)))


def test_too_many_stored_arrays_are_refused():
    def program(x, y):
        pairs = wp.array([Pair(first=x[k:], second=y) for k in range(16)], Pair)
        wp.launch(through_pairs, 1, [pairs, y])

    with pytest.raises(RuntimeError, match=r"into 17 arrays .* the limit is 16"):
        push_forward(program, np.ones((2, N)), np.ones((2, N)))


@wp.kernel
def triple(x: Doubles, y: Doubles):
    y[wp.tid()] = f64(3.0) * x[wp.tid()]


def test_what_is_stopped_is_constant():
    x, y, z, seed = arrays(np.ones((4, 2)))
    frozen = wp.Kernel(triple.func, enable_backward=False)
    with Tangents({x: seed}) as tangents:
        for target in (y, z):
            wp.launch(triple, 2, [x, target])
        with paused(Pause.TANGENTS):
            wp.launch(triple, 1, [x, y])
        with pytest.warns(wp.GradientWarning, match="enable_backward"):
            wp.launch(frozen, 1, [x, z])
    assert tangents[y].numpy().tolist() == tangents[z].numpy().tolist() == [0.0, 3.0]


def test_tangent_outlives_the_arrays_that_borrow_memory():
    host, (x, y, seed) = np.zeros(4), arrays(np.ones((3, 2)))
    with Tangents({x: seed}) as tangents:
        wp.launch(triple, 2, [x, host[2:]])
        wp.launch(triple, 2, [host[::2], y])
    assert tangents[y].numpy().tolist() == [0.0, 9.0]


def test_mistakes_are_reported():
    x, y = arrays(np.ones((2, 2)))
    with pytest.raises(ValueError, match="dtype and the shape"):
        Tangents({x: y[:1]})
    with Tangents({x: y}), pytest.raises(RuntimeError, match="inside forward mode"):
        wp.launch(triple, 2, [x, y], adjoint=True)
