"""Arrays that a kernel chooses, slices or loads from memory."""

import numpy as np
import pytest
from gradients.support import (
    Ints,
    Reals,
    Reals2d,
    assert_grad,
    backward_from,
    blank,
    check_program,
    drawn,
    integers,
    variable,
)

import treadle as wp


@wp.kernel
def choose(a: Reals, b: Reals, out: Reals):
    i = wp.tid()
    source = a
    if i % 2 == 1:
        source = b
    out[i] = source[i] * source[i]


def test_an_array_that_a_branch_chooses_and_that_is_overwritten():
    def program(a, b):
        wp.launch(choose, 9, [a, b, a])
        wp.launch(choose, 9, [b, a, b])
        return b

    check_program(program, drawn(9), drawn(9, seed=1))


def test_a_branch_between_an_array_with_a_gradient_and_one_without():
    a, out = variable([1, 2, 3]), blank(3)
    with wp.Tape() as tape:
        wp.launch(choose, 3, [a, wp.ones(3, dtype=wp.float64), out])
    backward_from(tape, out)
    assert_grad(a, [2, 0, 6])


def test_none_for_an_array_that_is_not_used():
    a, out = variable([3]), blank(1)
    with wp.Tape() as tape:
        wp.launch(choose, 1, [a, None, out])
    tape.backward(out)
    assert_grad(a, [6])


@wp.kernel
def trade_in_a_loop(a: Reals, b: Reals, steps: int):
    i = wp.tid()
    source, target = a, b
    for _ in range(steps):
        target[i] = wp.sin(source[i]) * target[i]
        source, target = target, source


def test_arrays_that_trade_places_within_a_kernel():
    def program(a, b):
        wp.launch(trade_in_a_loop, 9, [a, b, 5])
        return b

    check_program(program, drawn(9), drawn(9, seed=1))


@wp.func
def running_product(row: Reals):
    for k in range(1, row.shape[0]):
        row[k] = row[k] * row[k - 1]


@wp.kernel
def running_products(x: Reals2d):
    running_product(x[wp.tid()])


def test_a_row_that_a_function_updates_in_place():
    def program(x):
        wp.launch(running_products, 5, [x])
        wp.launch(running_products, 4, [x.transpose()])
        return x

    check_program(program, 0.8 + 0.2 * drawn(5, 4))


@wp.struct
class Body:
    points: Reals
    scale: wp.float64


def bodies_of(*arrays):
    return wp.array([Body(points, 2.0) for points in arrays], dtype=Body)


@wp.kernel
def measure(bodies: wp.array[Body], which: Ints, out: Reals):
    i = wp.tid()
    body = bodies[which[i]]
    out[i] += body.scale * body.points[i] * body.points[i]


@wp.kernel
def grow(bodies: wp.array[Body]):
    b, i = wp.tid()
    bodies[b].points[i] = wp.sin(bodies[b].points[i])


def test_arrays_in_an_array_of_structs():
    def program(a, b):
        bodies, which, out = bodies_of(a, b), integers([0, 1, 1]), blank(3)
        wp.launch(measure, 3, [bodies, which, out])
        wp.launch(grow, (2, 3), [bodies])
        wp.launch(measure, 3, [bodies, which, out])
        wp.launch(measure, 3, [bodies, which, a])
        wp.launch(measure, 3, [bodies, which, out])
        bodies.assign(bodies_of(b, a))
        wp.launch(measure, 3, [bodies, which, out])
        b.zero_()
        return out

    check_program(program, drawn(3), drawn(3, seed=1))


@wp.kernel
def measure_one(body: Body, out: Reals):
    out[wp.tid()] += body.scale * body.points[wp.tid()]


def test_a_struct_argument_is_recorded_by_value():
    a, b, out = variable([1]), variable([1]), blank(1)
    body = Body(a, 2.0)
    with wp.Tape() as tape:
        wp.launch(measure_one, 1, [body, out])
        body.points, body.scale = b, 5.0
        wp.launch(measure_one, 1, [body, out])
        body.points, body.scale = None, 0.0
    tape.backward(out)
    assert_grad(a, [2])
    assert_grad(b, [5])


@wp.kernel
def lengths(v: wp.array[wp.vec3d], out: Reals):
    out[wp.tid()] = wp.length(v[wp.tid()])
    v[wp.tid()].y *= out[wp.tid()]


def test_scalars_seen_as_vectors():
    def program(x):
        wp.launch(lengths, 4, [x.view(wp.vec3d), x[:, 0]])
        return x

    check_program(program, drawn(4, 3))


@wp.kernel
def weigh(x: Reals, out: Reals):
    out[wp.tid()] = x[wp.tid()] * x[wp.tid()]


def test_an_array_with_a_stride_of_zero():
    x, out = variable([3]), blank(40)
    repeated = [wp.array(ptr=each.ptr, dtype=wp.float64, shape=40, strides=(0,)) for each in (x, x.grad)]
    repeated[0].grad = repeated[1]
    with wp.Tape() as tape:
        wp.launch(weigh, 40, [repeated[0], out])
        x.zero_()
    backward_from(tape, out)
    assert_grad(x, np.array([240]))


def test_an_array_that_is_made_of_another_on_a_tape_passes_its_gradient_back():
    a = wp.array([1.0, 2.0], dtype=float, requires_grad=True)
    with wp.Tape() as tape:
        b = wp.array(a, requires_grad=True)
        with pytest.warns(wp.GradientWarning, match="changes the dtype"):
            wp.array(a, dtype=wp.float64, requires_grad=True)
    tape.backward(grads={b: wp.array([3.0, 4.0], dtype=float)})
    assert a.grad.numpy().tolist() == [3, 4]
