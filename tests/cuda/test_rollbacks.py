"""A speculative launch whose threads conflict is rolled back, with the arrays that it finds in structs and meshes."""

import numpy as np
import pytest
from on_both import replay_as_one_graph

import treadle as wp
from treadle.runtime.devices.cuda.snapshots import Snapshot

Doubles = wp.array[wp.float64]
X = np.linspace(0.5, 1.5, 6)
ORDERS = [np.arange(6), np.array([0, 0, 1, 1, 0, 5]), np.array([5, 4, 3, 2, 1, 0]), np.zeros(6, int)]


@wp.struct
class Cell:
    values: Doubles


@wp.struct
class Group:
    cells: wp.array[Cell]


@wp.kernel
def compound(x: Doubles, places: wp.array[int], groups: wp.array[Group]):
    i = wp.tid()
    values = groups[0].cells[0].values
    values[places[i]] = values[places[i]] * x[i] + x[i]


def compounded(x, places, steps=1):
    y = np.ones(6, x.dtype)
    for i in list(range(6)) * steps:
        y[places[i]] = y[places[i]] * x[i] + x[i]
    return y


def slopes(places, steps=1):
    return [compounded(X + 1e-30j * way, places, steps).sum().imag * 1e30 for way in np.eye(6)]


def grouped(values):
    return wp.array([Group(wp.array([Cell(values)], Cell))], Group)


@pytest.mark.parametrize("how", ["tape", "checkpoint", "value_and_grad"])
def test_writes_to_stored_arrays_are_nodes_of_one_graph(gpu, driver, how):
    def loss(x):
        y.fill_(1.0)
        if how == "checkpoint":
            wp.autograd.checkpoint(lambda t: wp.launch(compound, 6, [x, places, groups]), 2)
        else:
            wp.launch(compound, 6, [x, places, groups]), wp.launch(compound, 6, [x, places, groups])
        return y.sum()

    def run():
        if how == "value_and_grad":
            return wp.value_and_grad(loss)(x)[1]
        x.grad.zero_(), y.grad.zero_()
        with wp.Tape() as tape:
            total = loss(x)
        tape.backward(total)
        return x.grad

    with wp.ScopedDevice(gpu):
        x, y = (wp.array(X, requires_grad=how != "value_and_grad") for _ in range(2))
        places, groups = wp.array(ORDERS[1], int), grouped(y)
        np.testing.assert_allclose(run().numpy(), slopes(ORDERS[1], 2))
        with wp.ScopedCapture() as capture:
            gradient = run()
        wp.capture_launch(capture.graph), wp.capture_launch(capture.graph)
        for order in ORDERS:
            places.assign(order)
            replay_as_one_graph(driver, capture.graph)
            np.testing.assert_allclose(y.numpy(), compounded(X, order, 2))
            np.testing.assert_allclose(gradient.numpy(), slopes(order, 2))


def test_a_compiled_function_that_writes_to_stored_arrays(gpu):
    def loss(x, places):
        wp.launch(compound, 6, [x, places, grouped(y := wp.ones(6, wp.float64))])
        return y.sum()

    step = wp.jit(wp.value_and_grad(loss))
    with wp.ScopedDevice(gpu):
        for order in ORDERS:
            np.testing.assert_allclose(step(wp.array(X), wp.array(order, int))[1].numpy(), slopes(order))


@pytest.mark.parametrize("is_copied_in_the_graph", [False, True])
def test_a_replay_rolls_back_the_arrays_that_are_stored_by_then(gpu, is_copied_in_the_graph):
    with wp.ScopedDevice(gpu):
        x, places = wp.array(X, requires_grad=True), wp.array(ORDERS[1], int)
        groups, source = (grouped(wp.ones(6, wp.float64)) for _ in range(2))
        with wp.ScopedCapture() as capture:
            if is_copied_in_the_graph:
                wp.copy(groups, source)
            with wp.Tape():
                wp.launch(compound, 6, [x, places, groups])
        for _ in range(3):
            wp.copy(source if is_copied_in_the_graph else groups, grouped(y := wp.ones(6, wp.float64)))
            wp.capture_launch(capture.graph)
            np.testing.assert_allclose(y.numpy(), compounded(X, ORDERS[1]))


@wp.kernel
def bend(mesh: wp.uint64, places: wp.array[int], y: wp.array[float]):
    i = wp.tid()
    y[places[i]] = y[places[i]] * wp.mesh_get_point(mesh, i)[0] + wp.mesh_get_point(mesh, i)[0]


def test_a_rollback_covers_the_gradient_of_a_mesh_and_no_other_mesh(gpu, driver):
    def triangles():
        return wp.Mesh(wp.array(np.c_[X, X**2, X**3], wp.vec3), wp.array(np.arange(6), int))

    def loss(points):
        wp.launch(bend, 6, [mesh.id, places, y := wp.ones(6)])
        return y.sum()

    with wp.ScopedDevice(gpu):
        mesh, places, others = triangles(), wp.zeros(6, int), []
        with wp.ScopedCapture() as capture:
            _, gradient = wp.value_and_grad(loss)(mesh.points)
        wp.capture_launch(capture.graph)
        for order in ORDERS[:2]:
            places.assign(order), others.append(triangles())
            replay_as_one_graph(driver, capture.graph)
            np.testing.assert_allclose(gradient.numpy()[:, 0], slopes(order), rtol=1e-5)


@wp.kernel
def compound_and_count(x: Doubles, places: wp.array[int], y: Doubles):
    i = wp.tid()
    k = wp.atomic_add(places, i, 0)
    y[k] = y[k] * x[i] + x[i]


def test_a_rollback_leaves_what_lies_between_the_elements_of_a_view(gpu, monkeypatch):
    def write_and_restore(*args, restore=Snapshot.restore, **options):
        gpu.fill([table[:, 1]], np.float64(7).tobytes())  # As another stream might.
        restore(*args, **options)

    monkeypatch.setattr(Snapshot, "restore", write_and_restore)
    with wp.ScopedDevice(gpu), wp.Tape():
        table = wp.ones((6, 2), wp.float64, requires_grad=True)
        wp.launch(compound_and_count, 6, [wp.array(X), wp.array(ORDERS[1], int), table[::-1, 0]])
    np.testing.assert_allclose(table.numpy()[::-1], np.c_[compounded(X, ORDERS[1]), np.full(6, 7)])


@wp.kernel
def with_the_first(x: Doubles, cells: wp.array[Cell], y: Doubles):
    i = wp.tid()
    y[i] = x[i] * cells[0].values[0]


def test_an_argument_that_is_also_stored_gets_both_parts_of_its_gradient(gpu):
    def loss(x):
        wp.launch(with_the_first, 6, [x, wp.array([Cell(x)], Cell), y := wp.zeros_like(x)])
        return y.sum()

    with wp.ScopedDevice(gpu):
        np.testing.assert_allclose(wp.value_and_grad(loss)(wp.array(X))[1].numpy(), X[0] + np.eye(6)[0] * X.sum())
