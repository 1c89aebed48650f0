"""Recorded launches whose threads may meet at an element. The device finds out, and the host does not wait."""

import gc

import numpy as np
import pytest
from on_both import assert_as_on_the_cpu, gradient, waits_of

import treadle as wp
from treadle.backends.cuda.conflicts import Verdict
from treadle.runtime.devices.cuda.races import RaceDetection
from treadle.runtime.devices.cuda.snapshots import Snapshot


@pytest.fixture
def findings(gpu, monkeypatch):
    """Returns, for each launch since it was last called, how its races were looked for, and the verdict."""
    launches = []

    def enqueue(self, stream, scratch, *rest, original=RaceDetection.enqueue):
        setup = original(self, stream, scratch, *rest)
        launches.append((self.snapshot, words := np.zeros(4, np.uint32)))
        gpu.driver.call("cuMemcpyDtoHAsync", words.ctypes.data, scratch, words.nbytes, stream)
        return setup

    def taken():
        gpu.synchronize()
        found = [
            ("speculated" if saved else "inspected" if words[2] else "known", words[3]) for saved, words in launches
        ]
        launches.clear()
        return found

    monkeypatch.setattr(RaceDetection, "enqueue", enqueue)
    return taken


@wp.kernel
def scatter(x: wp.array[wp.float64], places: wp.array[int], y: wp.array[wp.float64]):
    i = wp.tid()
    y[places[i]] = x[i] * x[i]


@wp.kernel
def chain(x: wp.array[wp.float64], places: wp.array[int], y: wp.array[wp.float64]):
    i = wp.tid()
    y[i] = wp.sin(y[places[i]]) + x[i]


@wp.kernel
def least(x: wp.array[wp.float64], places: wp.array[int], y: wp.array[wp.float64]):
    i = wp.tid()
    wp.atomic_min(y, places[i], -x[i] * x[i])


@wp.kernel
def tickets(x: wp.array[wp.float64], places: wp.array[int], y: wp.array[wp.float64]):
    i = wp.tid()
    y[100 + i] = wp.atomic_add(y, places[i], x[i]) * x[i]


@wp.kernel
def if_small(x: wp.array[wp.float64], places: wp.array[int], y: wp.array[wp.float64]):
    i = wp.tid()
    y[100 + i] += x[i]
    if y[places[i]] < 0.5:
        y[places[i]] = wp.sin(y[places[i]]) + x[i]


@wp.kernel
def relayed(x: wp.array[wp.float64], places: wp.array[int], y: wp.array[wp.float64]):
    i = wp.tid()
    places[i] += 1
    y[places[i]] = x[i] * x[i]
    places[i] -= 1


@wp.kernel
def in_a_loop(x: wp.array[wp.float64], places: wp.array[int], y: wp.array[wp.float64]):
    i = wp.tid()
    v = x[i]
    for k in range(1 + places[i] % 2):
        v *= wp.cos(v)
        y[places[i] + 100 * k] = v


@wp.kernel
def with_a_stride(x: wp.array[wp.float64], places: wp.array[int], y: wp.array[wp.float64]):
    i = wp.tid()
    at = places[i]
    while at < 200:
        y[at] = y[at] * x[i] + x[i]
        at += 100


KERNELS = [scatter, chain, least, tickets, if_small, relayed, in_a_loop, with_a_stride]
RNG = np.random.default_rng(0)
PLACES = [RNG.integers(20, size=100), RNG.permutation(100), np.arange(100), np.r_[1:100, 99]]


@pytest.mark.parametrize("kernel", KERNELS)
def test_threads_that_meet_give_the_result_of_their_order(gpu, kernel):
    for places in PLACES * 2:
        assert_as_on_the_cpu(kernel, gpu, 100, RNG.normal(size=100), wp.array(places, int), outputs=200)


@pytest.mark.parametrize("kernel", KERNELS)
def test_one_graph_serves_any_indices_with_no_wait(gpu, driver, kernel):
    values = RNG.normal(size=100)
    x = wp.array(values, device=gpu, requires_grad=True)
    y = wp.zeros(200, wp.float64, gpu, True)
    places = wp.zeros(100, int, gpu)
    seed = wp.array(np.arange(1.0, 201), device=gpu)
    with wp.ScopedCapture(gpu) as capture:
        y.zero_()
        x.grad.zero_()
        with wp.Tape() as tape:
            wp.launch(kernel, 100, [x, places, y])
        tape.backward(grads={y: seed})
    for replay, indices in enumerate(PLACES * 2):
        places.assign(indices)
        before = waits_of(driver), driver.calls["cuGraphLaunch"] + 1
        wp.capture_launch(capture.graph)
        assert replay < 2 or (waits_of(driver), driver.calls["cuGraphLaunch"]) == before
        expected = gradient(kernel, "cpu", 100, values, wp.array(indices, int), outputs=200)
        np.testing.assert_allclose(y.numpy(), expected[0], rtol=1e-11)
        np.testing.assert_allclose(x.grad.numpy(), expected[1], rtol=1e-11)


def test_indices_that_keep_threads_apart_are_inspected_once(gpu, findings):
    order = RNG.permutation(3000)
    for how in ("inspected", "known"):
        gradient(scatter, gpu, 3000, np.ones(3000), wp.array(order, int))
        assert findings() == [(how, 0), ("known", 0)]
    order[[5, 77]] = order[[77, 5]]
    gradient(scatter, gpu, 3000, np.ones(3000), wp.array(order, int))
    assert findings()[0] == ("inspected", 0)
    order[5] = order[2999]
    assert_as_on_the_cpu(scatter, gpu, 3000, np.arange(3000.0), wp.array(order, int))
    assert findings() == [("inspected", Verdict.CONTESTED)] * 2


def test_integers_that_prove_nothing_share_a_plan(gpu):
    @wp.kernel
    def spread(x: wp.array[float], places: wp.array[int], step: int, y: wp.array[float]):
        i = wp.tid()
        y[places[i] + step * i] = x[i] * x[i]

    plans, places = set(), wp.array([2, 3, 4], int, device=gpu)
    for step, expected in ((0, [2, 4, 6]), (1, [2, 4, 6]), (-1, [0, 0, 6]), (0, [2, 4, 6])):
        x, y = wp.array([1, 2, 3], float, device=gpu, requires_grad=True), wp.zeros(7, device=gpu, requires_grad=True)
        with wp.Tape() as tape:
            wp.launch(spread, 3, [x, places, step, y])
        tape.backward(grads={y: wp.ones_like(y)})
        assert x.grad.list() == expected
        plans.add(tape.launches[0].plan)
    assert len(plans) == 1


@pytest.mark.parametrize(("kernel", "how"), [(scatter, "inspected"), (least, "inspected"), (relayed, "speculated")])
def test_threads_that_only_store_or_take_a_minimum_run_at_once(gpu, findings, kernel, how):
    assert_as_on_the_cpu(kernel, gpu, 1000, RNG.normal(size=1000), wp.array(RNG.integers(40, size=1000), int))
    forward, adjoint = findings()
    assert forward[0] == how and not (forward[1] | adjoint[1]) & Verdict.RACED


@pytest.mark.parametrize("whole", [False, True])
def test_threads_that_store_different_parts_of_an_element_do_not_meet(gpu, findings, whole):
    @wp.kernel
    def parts(x: wp.array[float], places: wp.array[int], y: wp.array[wp.vec3]):
        i = wp.tid()
        if wp.static(whole):
            y[places[i]] = wp.vec3(x[i], 2.0 * x[i], 3.0 * x[i])
        else:
            y[places[i]][i % 3] = float(i % 3 + 1) * x[i]

    x = wp.array(np.arange(90.0), float, device=gpu, requires_grad=True)
    y = wp.zeros(60, wp.vec3, gpu, True)
    with wp.Tape() as tape:
        wp.launch(parts, 90, [x, wp.array(np.arange(90) // 3, int, device=gpu), view := y[::-2]])
    tape.backward(grads={view: wp.ones_like(view)})
    stored = np.arange(90).reshape(30, 3)
    np.testing.assert_array_equal(view.numpy(), (stored[:, 2:] if whole else stored) * [1, 2, 3])
    assert x.grad.list() == ([0, 0, 6] if whole else [1, 2, 3]) * 30
    assert [verdict for _, verdict in findings()] == [Verdict.CONTESTED * whole] * 2


@pytest.mark.parametrize("kernel", [scatter, relayed, if_small])
@pytest.mark.parametrize("others", [np.arange(50), np.zeros(50)])
def test_an_index_out_of_bounds_is_reported_once(gpu, kernel, others):
    with pytest.raises(IndexError, match=r"index 90\d .* thread 50"):
        gradient(kernel, gpu, 51, np.ones(51), wp.array(np.r_[others, 900], int), outputs=200)
    gpu.synchronize()


def test_threads_that_tie_for_a_minimum_share_one_gradient(gpu):
    x = np.array([1, 3, np.nan, -3, 2, 3] * 20, float)
    values, grad = gradient(least, gpu, 120, x, wp.zeros(120, int))
    [winner] = np.flatnonzero(np.nan_to_num(grad))
    assert values[0] == -9 and abs(x[winner]) == 3 and grad[winner] == -2 * x[winner]


def test_a_large_launch_in_order_warns_once(gpu):
    with pytest.warns(RuntimeWarning, match=r"`chain` runs one thread at a time(.|\n)*y\[i\] = wp.sin") as caught:
        assert_as_on_the_cpu(chain, gpu, 1024, np.ones(1024), wp.array(np.arange(1024) - 1, int))
    assert len(caught) == 1


def test_a_rollback_undoes_what_was_added(gpu):
    @wp.kernel
    def counted(x: wp.array[wp.float64], count: wp.array[int], y: wp.array[wp.float64]):
        count[0] += 1
        y[0] = x[wp.tid()]

    gradient(counted, gpu, 50, np.ones(50), count := wp.zeros(1, int, gpu))
    assert count.list() == [50]


def test_a_speculative_launch_keeps_the_unused_meshes_that_it_saves(gpu, monkeypatch):
    @wp.struct
    class Cell:
        values: wp.array[wp.float64]

    @wp.kernel
    def scatter(x: wp.array[wp.float64], index: wp.array[int], cells: wp.array[Cell]):
        cells[0].values[wp.atomic_add(index, 0, 0)] = x[wp.tid()]

    def collect_and_save(*args, save=Snapshot.save):
        gc.collect()
        save(*args)

    cell, x = Cell(), wp.array([3, 5], wp.float64, device=gpu, requires_grad=True)
    cell.values = wp.zeros(1, wp.float64, gpu, True)
    arguments = [x, wp.zeros(2, int, gpu), wp.array([cell], Cell, device=gpu)]
    monkeypatch.setattr(Snapshot, "save", collect_and_save)
    gc.disable()
    try:
        cycle = [wp.Mesh(wp.array(np.eye(3), wp.vec3, device=gpu), wp.array([0, 1, 2], int, device=gpu))]
        cycle.append(cycle)
        del cycle
        with wp.Tape() as tape:
            wp.launch(scatter, 2, arguments)
    finally:
        gc.enable()
    tape.backward(cell.values)
    assert x.grad.list() == [0, 1]
