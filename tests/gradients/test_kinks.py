"""The gradient where a function has none, as docs/gradients.md lists it."""

import math

import numpy as np
import pytest
from gradients.support import Reals, backward_from, blank, variable

import treadle as wp

KINKS = {
    "abs at 0": ((0, 0), (1, 0)),
    "min of a tie": ((1, 1), (0, 1)),
    "max of a tie": ((1, 1), (0, 1)),
    "clamp at its lower bound": ((1, 1), (1, 0)),
    "clamp at its upper bound": ((1, 1), (1, 0)),
    "steps": ((1, 0), (0, 0)),
    "remainder at a jump": ((4, 2), (1, -2)),
    "length at 0": ((0, 0), (0, 0)),
    "normalize at 0": ((0, 0), (0, 0)),
    "acos and asin at the ends": ((1, -1), (0, 0)),
    "atan2 at the origin": ((0, 0), (0, 0)),
    "sqrt at 0": ((0, 0), (math.inf, 0)),
    "the square of sqrt at 0": ((0, 0), (0, 0)),
    "pow at 0": ((0, 2), (0, 0)),
}


@wp.kernel
def kinked(which: int, x: Reals, out: Reals):
    a, b, one = x[0], x[1], wp.float64(1.0)
    if which == 0:
        out[0] = wp.abs(a)
    elif which == 1:
        out[0] = wp.min(a, b)
    elif which == 2:
        out[0] = wp.max(a, b)
    elif which == 3:
        out[0] = wp.clamp(a, b, b + one)
    elif which == 4:
        out[0] = wp.clamp(a, b - one, b)
    elif which == 5:
        out[0] = wp.floor(a) + wp.ceil(a) + wp.round(a) + wp.sign(b) + wp.step(b) + wp.float64(int(a))
    elif which == 6:
        out[0] = a % b
    elif which == 7:
        out[0] = wp.length(wp.vec2d(a, b))
    elif which == 8:
        out[0] = wp.normalize(wp.vec2d(a, b))[0]
    elif which == 9:
        out[0] = wp.acos(a) + wp.asin(b)
    elif which == 10:
        out[0] = wp.atan2(a, b)
    elif which == 11:
        out[0] = wp.sqrt(a)
    elif which == 12:
        out[0] = wp.sqrt(a * a + b * b) ** wp.float64(2.0)
    else:
        out[0] = wp.pow(a, b)


@pytest.mark.parametrize("name", KINKS)
def test_the_gradient_at_a_kink(name):
    point, expected = KINKS[name]
    x, out = variable(point), blank(1)
    with wp.Tape() as tape:
        wp.launch(kinked, 1, [list(KINKS).index(name), x, out])
    tape.backward(out)
    assert tuple(x.grad.numpy()) == expected


def test_an_adjoint_takes_the_branch_and_the_cell_that_its_launch_took():
    @wp.kernel
    def on_the_edge(x: wp.array[float], scale: wp.array[float], cells: Reals, sides: Reals, out: Reals):
        i = wp.tid()
        residue = x[i] * scale[i] - 1.0  # Zero or not, by whether the product is rounded.
        out[i] = cells[2 * i + int(wp.floor(residue)) + 1]
        if residue > 0.0:
            out[i] += sides[i]

    n = 200
    scale = np.arange(3, n + 3, dtype=np.float32)
    cells, sides, out = variable(np.tile([0, 1], n)), variable(np.full(n, 2)), blank(n)
    with wp.Tape() as tape:
        wp.launch(on_the_edge, n, [wp.array(1 / scale), wp.array(scale), cells, sides, out])
    backward_from(tape, out)
    assert len(set(out.numpy())) > 1
    np.testing.assert_array_equal(cells.grad.numpy()[1::2] + 2 * sides.grad.numpy(), out.numpy())


@wp.kernel
def swap_if_equal(a: wp.array[float], compare: wp.array[float], value: wp.array[float]):
    i = wp.tid()
    wp.atomic_cas(a, i, compare[i], value[i])


def test_the_gradient_of_a_compare_and_swap_follows_the_bits_as_the_swap_does():
    a, value = wp.array([0.0, -0.0, np.nan, 1.0], dtype=float, requires_grad=True), wp.full(4, 7.0, requires_grad=True)
    with wp.Tape() as tape:
        wp.launch(swap_if_equal, 4, [a, wp.array([0.0, 0.0, np.nan, 2.0], dtype=float), value])
    tape.backward(grads={a: wp.ones(4)})
    assert a.numpy().tolist() == [7, 0, 7, 1]
    assert value.grad.numpy().tolist() == [1, 0, 1, 0] and a.grad.numpy().tolist() == [0, 1, 0, 1]
