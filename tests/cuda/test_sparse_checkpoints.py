"""Threads that activate blocks come in another order each time that a checkpoint runs its steps."""

from contextlib import nullcontext

import numpy as np
import pytest

import treadle as wp
import treadle.taichi as ti
from treadle.runtime.devices.cuda.plans import GpuPlan

pytestmark = pytest.mark.filterwarnings("error::treadle.GradientWarning")
COUNT, STEPS = 64, 4


@pytest.fixture(autouse=True)
def changing_orders(gpu, monkeypatch):
    """The emulation takes threads in an order that follows from the size of their blocks."""
    sizes = np.random.default_rng(0)

    def shape(self, *args, original=GpuPlan._shape):
        blocks, size = original(self, *args)
        return (blocks * size, 1) if sizes.integers(2) else (blocks, size)

    def run(self, *args, original=GpuPlan.run):
        self._plain = None
        original(self, *args)

    monkeypatch.setattr(GpuPlan, "_shape", shape)
    monkeypatch.setattr(GpuPlan, "run", run)
    ti.init(arch=ti.cuda)
    yield
    ti.reset()


@pytest.mark.parametrize("how", ["tape", "few snapshots", "graph"])
@pytest.mark.parametrize("kind", ["pointer", "dynamic"])
def test_a_gradient_stays_with_its_cell(kind, how):
    x, loss, cells = ti.field(float, COUNT, needs_grad=True), ti.field(float, (), needs_grad=True), ti.field(float)
    rows = ti.root.pointer(ti.i, COUNT * STEPS)
    (rows.dynamic(ti.j, 2, chunk_size=1) if kind == "dynamic" else rows.pointer(ti.j, 2)).place(cells)
    rows.lazy_grad()

    @ti.kernel
    def write(t: int):
        for i in x:
            if not ti.is_active(rows, t * COUNT + i):  # So each thread has to activate its own block.
                cells[t * COUNT + i, 0] = x[i] * x[i]

    @ti.kernel
    def weigh():
        for i, j in cells:
            loss[None] += i * cells[i, j]

    def run():
        wp.autograd.checkpoint(write, STEPS, snapshots=1 if how == "few snapshots" else STEPS)
        weigh()

    x.fill(1.0)  # No cell can be told from another by its value.
    if how == "graph":
        with wp.ScopedCapture("cuda:0") as capture:
            run()
    for _ in range(2):
        rows.deactivate_all()
        with ti.ad.Tape(loss):
            wp.capture_launch(capture.graph) if how == "graph" else run()
        assert x.grad.to_numpy().tolist() == [2 * sum(range(i, COUNT * STEPS, COUNT)) for i in range(COUNT)]


def test_lists_that_are_filled_in_another_order_are_refused(driver):
    """A real GPU may well keep to one order."""
    x, loss, items = ti.field(float, COUNT, needs_grad=True), ti.field(float, (), needs_grad=True), ti.field(float)
    ti.root.dynamic(ti.i, COUNT * STEPS).place(items, items.grad)

    @ti.kernel
    def push():
        for i in x:
            ti.append(items.parent(), [], x[i])

    @ti.kernel
    def total():
        for k in items:
            loss[None] += items[k] ** 2

    x.from_numpy(np.arange(COUNT, dtype=np.float32))
    with pytest.raises(RuntimeError, match="left other values"):
        with ti.ad.Tape(loss):
            wp.autograd.checkpoint(lambda t: push(), STEPS, snapshots=STEPS)
            total()
        ti.sync()


@wp.kernel
def enlist(x: wp.array[float], count: wp.array[int], values: wp.array[float], ids: wp.array[int]):
    place = wp.atomic_add(count, 0, 1)
    values[place] = x[wp.tid()]
    ids[place] = wp.tid()


@wp.kernel
def add_by_id(values: wp.array[float], ids: wp.array[int], loss: wp.array[float]):
    loss[0] += float(ids[wp.tid()]) * values[wp.tid()]


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize("is_carried", [False, True])
def test_equal_values_that_change_places_are_warned_of_if_a_later_step_reads_them(gpu, is_carried, is_jitted):
    with wp.ScopedDevice(gpu):
        count, values, ids = wp.zeros(1, int), wp.zeros(COUNT), wp.zeros(COUNT, int)

        def loss(x):
            total = wp.zeros(1)

            def step(t):
                is_carried and wp.launch(add_by_id, COUNT, [values, ids, total])
                count.zero_()
                wp.launch(enlist, COUNT, [x, count, values, ids])
                is_carried or wp.launch(add_by_id, COUNT, [values, ids, total])

            wp.autograd.checkpoint(step, 8, snapshots=8)
            return total

        function = wp.jit(wp.value_and_grad(loss)) if is_jitted else wp.value_and_grad(loss)
        with pytest.warns(wp.GradientWarning, match="left other integers") if is_carried else nullcontext():
            gradient = function(wp.ones(COUNT))[1].list()
        assert is_carried or gradient == [8 * i for i in range(COUNT)]


@wp.kernel
def list_threads(count: wp.array[int], ids: wp.array[int]):
    ids[wp.atomic_add(count, 0, 1)] = wp.tid()


@wp.kernel
def add_listed(x: wp.array[float], ids: wp.array[int], loss: wp.array[float]):
    loss[0] += x[ids[wp.tid()]]


@pytest.mark.parametrize("kind", ["not recorded", "a step after", "two in a row", "nested"])
def test_a_list_that_is_filled_again_before_it_is_read_may_differ(gpu, kind):
    with wp.ScopedDevice(gpu):
        x, total = wp.ones(COUNT, requires_grad=True), wp.zeros(1, requires_grad=True)
        count, ids = wp.zeros(1, int), wp.zeros(COUNT, int)

        def step(t):
            count.zero_()
            wp.launch(list_threads, COUNT, [count, ids], record_tape=kind != "not recorded")
            wp.launch(add_listed, COUNT, [x, ids, total])

        def one_step(t):
            wp.autograd.checkpoint(step, 1)

        with wp.Tape() as tape:
            for _ in range(4):
                if kind == "a step after":
                    wp.autograd.checkpoint(step, 2)
                    step(2)
                else:
                    wp.autograd.checkpoint(one_step if kind == "nested" else step, 3)
        tape.backward(total)
        assert x.grad.list() == [12] * COUNT
