"""A gradient that stops on its way is reported, whichever commands lie between the loss and the break."""

import pytest
from gradients.support import Reals, add_products, assert_grad, blank, square, variable

import treadle as wp

pytestmark = pytest.mark.filterwarnings("error::treadle.GradientWarning")


@wp.struct
class Cell:
    values: Reals


def cells_of(values):
    cell = Cell()
    cell.values = values
    return wp.array([cell], dtype=Cell)


@wp.kernel
def double_into_cell(x: Reals, cells: wp.array[Cell]):
    cells[0].values[wp.tid()] = x[wp.tid()] + x[wp.tid()]


@wp.kernel
def take_old_values(y: Reals, total: Reals):
    total[0] += wp.atomic_max(y, wp.tid(), wp.float64(0.0))


def in_checkpoint(body):
    wp.autograd.checkpoint(lambda t: body(), 2)


def in_graph(body):
    with wp.ScopedCapture() as capture:
        body()
    wp.capture_launch(capture.graph)


def in_captured_branch(body):
    condition = wp.ones(1, dtype=int)
    in_graph(lambda: wp.capture_if(condition, body))


def by_argument(x, y, loss):
    return lambda: (wp.launch(square, 2, [x, y]), wp.launch(add_products, 2, [y, y, loss]))


def by_stored_array(x, y, loss):
    cells = cells_of(y)
    return lambda: (wp.launch(double_into_cell, 2, [x, cells]), wp.launch(add_products, 2, [y, y, loss]))


def by_atomic(x, y, loss):
    return lambda: (wp.launch(square, 2, [x, y]), wp.launch(take_old_values, 2, [y, loss]))


@pytest.mark.parametrize("block", [lambda body: body(), in_checkpoint, in_graph, in_captured_branch])
@pytest.mark.parametrize("path", [by_argument, by_stored_array, by_atomic])
def test_an_intermediate_without_a_gradient_is_reported(path, block):
    x, y, loss = variable([1, 2]), wp.zeros(2, dtype=wp.float64), blank(1)
    body = path(x, y, loss)
    with wp.Tape() as tape:
        block(body)
    with pytest.warns(wp.GradientWarning, match="has no `requires_grad`"):
        tape.backward(loss)


def test_only_the_loss_that_depends_on_the_break_warns():
    x, y, whole, broken = variable([1, 2]), wp.zeros(2, dtype=wp.float64), blank(1), blank(1)
    with wp.Tape() as tape:
        by_argument(x, y, broken)()
        wp.launch(add_products, 2, [x, x, whole])
    tape.backward(whole)
    assert_grad(x, [2, 4])
    with pytest.warns(wp.GradientWarning, match="kernel `square`"):
        tape.backward(broken)


def test_an_array_made_from_an_array_passes_the_gradient():
    x, loss = variable([1, 2]), blank(1)
    with wp.Tape() as tape:
        wp.launch(add_products, 2, [wp.array(x, requires_grad=True), x, loss])
    tape.backward(loss)
    assert_grad(x, [2, 4])


@pytest.mark.parametrize("block", [lambda body: body(), in_checkpoint])
def test_a_loss_that_depends_on_an_inner_backward_pass_is_reported(block):
    x, loss = variable([1, 2]), blank(1)

    def body():
        probe, energy = wp.clone(x), blank(1)
        with wp.Tape() as inner:
            wp.launch(add_products, 2, [probe, probe, energy])
        inner.backward(energy)
        wp.launch(add_products, 2, [wp.clone(probe.grad), x, loss])

    with wp.Tape() as tape:
        block(body)
    with pytest.warns(wp.GradientWarning, match="stops at a backward pass"):
        tape.backward(loss)


def test_a_write_through_an_array_without_the_gradient_is_reported():
    x, y, loss = variable([1, 2]), blank(2), blank(1)

    def run():
        wp.launch(square, 2, [x, y])
        y.view(wp.int64).zero_()
        wp.launch(add_products, 2, [x, y, loss])
        return [loss]

    with wp.Tape() as tape:
        run()
    with pytest.warns(wp.GradientWarning, match="another array on the same memory"):
        tape.backward(loss)
    with pytest.warns(wp.GradientWarning, match="through an array of integers"):
        wp.autograd.jvp(run, [x], [wp.ones_like(x)])


def test_stacking_arrays_is_reported_and_a_copy_that_asks_for_no_gradient_is_not():
    x, loss = variable([1, 2]), blank(1)
    with wp.Tape() as tape:
        wp.launch(add_products, 2, [x, wp.array(x, requires_grad=False), loss])
        with pytest.warns(wp.GradientWarning, match="stacks arrays"):
            wp.array([x, x], dtype=wp.float64)
    tape.backward(loss)
    assert_grad(x, [1, 2])


def test_one_warning_lists_several_breaks():
    x, loss = variable([1, 2]), blank(1)
    bodies = [path(x, wp.zeros(2, dtype=wp.float64), loss) for path in (by_argument, by_stored_array)]
    with wp.Tape() as tape:
        for body in bodies:
            body()
    with pytest.warns(wp.GradientWarning, match=r"(?s)`square`.*Also, .*`double_into_cell`"):
        tape.backward(loss)
