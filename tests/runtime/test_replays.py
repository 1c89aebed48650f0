"""Each replay of a graph does what its commands would do at that moment, whatever has changed since the capture."""

import gc
import weakref

import numpy as np
import pytest
from gradients.support import Reals, add_products, assert_grad, blank, multiply, square, variable

import treadle as wp

pytestmark = pytest.mark.filterwarnings("error::treadle.GradientWarning")


@wp.struct
class Cell:
    values: Reals


def cell_of(values):
    cell = Cell()
    cell.values = values
    return cell


@wp.kernel
def add_squares_in_cell(cells: wp.array[Cell], total: Reals):
    total[0] += cells[0].values[wp.tid()] * cells[0].values[wp.tid()]


def test_a_branch_does_not_see_the_tangent_that_its_input_gets_later():
    x, y, z, condition, direction = variable([3]), blank(1), blank(1), wp.ones(1, dtype=int), variable([1])

    def run():
        wp.capture_if(condition, lambda: wp.launch(square, 1, [z, y]))
        wp.launch(square, 1, [x, z])
        return y, z

    with wp.ScopedCapture() as capture:
        tangents = wp.autograd.jvp(run, [x], [direction])
    for _ in range(3):
        wp.capture_launch(capture.graph)
        assert [tangent.list() for tangent in tangents] == [[0], [6]]


def test_a_graph_keeps_the_gradient_that_it_writes():
    x, y = variable([3]), blank(1)
    y.grad.fill_(1.0)
    memory = weakref.ref(x.grad._memory)
    with wp.ScopedCapture() as capture:
        wp.launch(square, 1, [x, y], adjoint=True)
        x.grad = wp.zeros_like(x, requires_grad=False)
    gc.collect()
    assert memory() is not None
    wp.capture_launch(capture.graph)
    assert_grad(x, [0])


def test_a_graph_frees_its_arrays_without_the_collector():
    def capture_and_drop():
        x, y = variable([3]), blank(1)
        with wp.ScopedCapture() as capture:
            wp.launch(square, 1, [x, y])
        wp.capture_launch(capture.graph)
        wp.synchronize()
        return weakref.ref(y)

    capture_and_drop()
    gc.disable()
    try:
        assert capture_and_drop()() is None
    finally:
        gc.enable()


@pytest.mark.cpu_only("it borrows NumPy's memory")
def test_a_replay_saves_values_in_memory_that_has_merged_since():
    data = np.array([3.0, 5.0])
    first, second = (wp.array(ptr=data[k:].ctypes.data, dtype=wp.float64, shape=1) for k in range(2))
    with wp.ScopedCapture() as capture:
        first.fill_(10.0)
    whole, x = wp.array(ptr=data.ctypes.data, dtype=wp.float64, shape=2), variable([1])
    with wp.Tape() as tape:
        wp.launch(multiply, 1, [x, first])
    wp.capture_launch(capture.graph)
    tape.backward(x)
    assert_grad(x, [3])
    assert whole.list() == [10, *second.list()]


@pytest.mark.parametrize("is_zero_captured", [False, True])
def test_zero_clears_an_array_that_was_stored_after_the_capture_or_the_replay_refuses(is_zero_captured):
    cells, later, loss = wp.array([cell_of(variable([1, 1]))], dtype=Cell), variable([1, 2]), blank(1)
    with wp.ScopedCapture() as capture:
        with wp.Tape() as tape:
            wp.launch(add_squares_in_cell, 2, [cells, loss])
        tape.backward(loss)
        if is_zero_captured:
            tape.zero()
    cells.fill_(cell_of(later))
    if is_zero_captured:
        with pytest.raises(RuntimeError, match="capture it again"):
            wp.capture_launch(capture.graph)
        return
    for _ in range(2):
        tape.zero()
        wp.capture_launch(capture.graph)
    assert_grad(later, [2, 4])


def test_replays_add_to_the_gradients_of_parameters():
    x, y, loss = variable([1, 2]), blank(2), blank(1)
    with wp.ScopedCapture() as capture:
        with wp.Tape() as tape:
            wp.launch(square, 2, [x, y])
            wp.launch(add_products, 2, [x, y, loss])
        tape.backward(loss)
    for _ in range(3):
        wp.capture_launch(capture.graph)
    assert_grad(x, [3 * 3, 3 * 12])


@pytest.mark.cpu_only("a function that Python calls runs on the CPU")
def test_a_call_from_python_cannot_overtake_captured_writes():
    @wp.func
    def put(y: Reals):
        y[0] = wp.float64(5.0)

    y = blank(1)
    with pytest.raises(RuntimeError, match="would run before the captured work"), wp.ScopedCapture():
        y.zero_()
        put(y)
