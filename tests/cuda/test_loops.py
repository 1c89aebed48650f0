"""Room for what loops save on a GPU."""

import itertools

import numpy as np
import pytest
from on_both import assert_as_on_the_cpu, gradient, shapes_of, waits_of

import treadle as wp
from treadle.runtime.devices.cuda import room


@wp.kernel
def nested(x: wp.array[wp.float64], trips: wp.array[int], y: wp.array[wp.float64]):
    i = wp.tid()
    v = x[i]
    for j in range(trips[i]):
        k = 0
        while k < j % 40:
            v += wp.sin(v) * wp.float64(0.001)
            k += 1
        v *= wp.cos(v * wp.float64(0.01))
    y[i] = v


@wp.kernel
def in_place(x: wp.array[wp.float64], trips: wp.array[int], y: wp.array[wp.float64]):
    i = wp.tid()
    for _ in range(trips[i]):
        y[i] = wp.sin(y[i]) + x[i]


@wp.kernel
def nested_in_place(x: wp.array[wp.float64], trips: wp.array[int], y: wp.array[wp.float64]):
    i = wp.tid()
    for _ in range(x.shape[0] // 20):
        for j in range(trips[i]):
            for _ in range(j % 3):
                y[i] = wp.sin(y[i]) + x[i]


@pytest.fixture
def no_spare_room(monkeypatch):
    """Plans remember their room, so each test that uses this has launches of a size of its own."""
    monkeypatch.setattr(room, "SPARE_BYTES", 0)
    monkeypatch.setattr(room, "SPARE_FOR_A_THREAD", 0)


def uneven(count, most):
    return wp.array(np.arange(count) * 7 % count * most // count, int)


KERNELS = pytest.mark.parametrize("kernel", [nested, in_place, nested_in_place])


@KERNELS
def test_a_warm_pass_has_room_for_far_longer_loops_with_no_wait(gpu, driver, kernel):
    assert_as_on_the_cpu(kernel, gpu, 40, np.linspace(0, 1, 40), uneven(40, 3))
    x = wp.array(np.linspace(0, 1, 40), device=gpu, requires_grad=True)
    y = wp.zeros_like(x)
    trips = uneven(40, 300).to(gpu)
    seed = wp.array(np.arange(1.0, 41), device=gpu)
    before = waits_of(driver)
    with wp.Tape() as tape:
        wp.launch(kernel, 40, [x, trips, y])
    tape.backward(grads={y: seed})
    assert waits_of(driver) == before
    np.testing.assert_allclose(x.grad.numpy(), gradient(kernel, "cpu", 40, x.numpy(), trips)[1], rtol=1e-11)


@KERNELS
def test_a_first_pass_gets_the_room_that_it_needs(gpu, no_spare_room, kernel):
    assert_as_on_the_cpu(kernel, gpu, 41, np.linspace(0, 1, 41), uneven(41, 200))


@KERNELS
def test_the_room_of_a_graph_grows_ahead_of_the_need(gpu, no_spare_room, kernel):
    x = wp.array(np.linspace(0, 1, 42), device=gpu, requires_grad=True)
    y = wp.zeros_like(x)
    trips = wp.zeros(42, int, gpu)
    seed = wp.array(np.arange(1.0, 43), device=gpu)
    with wp.ScopedCapture(gpu) as forward:
        y.zero_()
        with wp.Tape() as tape:
            wp.launch(kernel, 42, [x, trips, y])
    with wp.ScopedCapture(gpu) as backward:
        x.grad.zero_()
        tape.backward(grads={y: seed})
    for most in (10, 10, 15, 22, 33, 50, 75, 110, 5):
        trips.assign(uneven(42, most))
        wp.capture_launch(forward.graph)
        wp.capture_launch(backward.graph)
        np.testing.assert_allclose(x.grad.numpy(), gradient(kernel, "cpu", 42, x.numpy(), trips)[1], rtol=1e-11)


@KERNELS
def test_a_leap_beyond_the_room_is_an_error_and_the_next_try_has_more(gpu, no_spare_room, kernel):
    values = np.linspace(0, 1, 43)
    assert_as_on_the_cpu(kernel, gpu, 43, values, uneven(43, 4))
    with pytest.raises(MemoryError, match=r"room for them ran out(.|\n)*test_loops.py"):
        gradient(kernel, gpu, 43, values, uneven(43, 70))
    assert_as_on_the_cpu(kernel, gpu, 43, values, uneven(43, 70))


def test_verify_cuda_always_finds_the_room(gpu, no_spare_room, monkeypatch):
    monkeypatch.setattr(wp.config, "verify_cuda", True)
    for most in (2, 300):
        assert_as_on_the_cpu(in_place, gpu, 44, np.linspace(0, 1, 44), uneven(44, most))


def test_a_kernel_with_tiles_pages_its_loops(gpu, no_spare_room):
    @wp.kernel
    def powers(x: wp.array2d[float], trips: wp.array[int], y: wp.array2d[float]):
        block, lane = wp.tid()
        tile = wp.tile_load(x[block], 64)
        for _ in range(trips[block]):
            tile = wp.tile_map(wp.sin, tile)
        own = tile[lane]
        for _ in range(trips[block] + lane % 3):
            own = wp.sin(own)
        y[block, lane] = own

    trips = np.array([1, 30, 9])
    x = wp.full((3, 64), 0.7, device=gpu, requires_grad=True)
    y = wp.zeros_like(x)
    with wp.Tape() as tape:
        wp.launch_tiled(powers, 3, [x, wp.array(trips, int, device=gpu), y], block_dim=64)
    tape.backward(grads={y: wp.ones_like(y)})
    slopes = np.cumprod(np.cos(list(itertools.accumulate(range(70), lambda v, _: np.sin(v), initial=0.7))))
    np.testing.assert_allclose(x.grad.numpy(), slopes[2 * trips[:, None] + np.arange(64) % 3 - 1], rtol=1e-4)


@wp.kernel
def counted_loop(x: wp.array[wp.float64], count: int, y: wp.array[wp.float64]):
    v = x[wp.tid()]
    for _ in range(count):
        v = v + wp.float64(1e-4) / v
    y[wp.tid()] = v


def test_fewer_threads_run_at_a_time_if_their_loops_need_much_room(gpu, driver, monkeypatch):
    monkeypatch.setattr("treadle.runtime.devices.cuda.plans.SHARE_FOR_SCRATCH", 100_000 / gpu.total_memory)
    driver.launches.clear()
    assert_as_on_the_cpu(counted_loop, gpu, 40, np.linspace(1, 2, 40), 1000)
    [(blocks, size)] = shapes_of(driver, "counted_loop_adj")
    assert blocks * size < 40


def test_a_loop_of_known_length_needs_no_waiting(gpu, driver):
    x, y = (wp.ones(4, wp.float64, gpu, True) for _ in range(2))
    for _ in range(2):
        waits = driver.calls["cuStreamSynchronize"] + driver.calls["cuCtxSynchronize"]
        with wp.Tape() as tape:
            wp.launch(counted_loop, 4, [x, 500, y])
        tape.backward(grads={y: x})
    assert driver.calls["cuStreamSynchronize"] + driver.calls["cuCtxSynchronize"] == waits


def test_a_long_tape_has_the_room_that_a_short_one_needed(gpu, monkeypatch):
    monkeypatch.setattr(room, "SHARE_FOR_SPARE_LOGS", (sum(room._spare_in_logs.values()) + 4e6) / gpu.total_memory)
    x, trips = wp.full(45, 0.1, wp.float64, gpu, True), wp.full(45, 100, int, gpu)
    for steps in (1, 60):
        y = wp.zeros_like(x)
        with wp.Tape() as tape:
            for _ in range(steps):
                wp.launch(in_place, 45, [x, trips, y])
        x.grad.zero_()
        tape.backward(grads={y: wp.ones_like(y)})
    np.testing.assert_allclose(x.grad.numpy(), 1 / (1 - np.cos(y.numpy())))  # That of the fixed point


def test_the_room_grows_for_a_launch_that_is_rolled_back(gpu, no_spare_room):
    @wp.kernel
    def relayed(x: wp.array[wp.float64], trips: wp.array[int], y: wp.array[wp.float64]):
        i = wp.tid()
        for _ in range(trips[i]):
            y[i] = wp.sin(y[i]) + x[i]
        if y[i] > 0.0:
            y[4] = y[i]

    for most in (8, 16, 32, 64, 128, 256):
        assert_as_on_the_cpu(relayed, gpu, 4, np.linspace(0.1, 1, 4), wp.full(4, most, int), outputs=5)


def test_one_more_try_is_enough_if_only_an_early_step_has_long_loops(gpu, no_spare_room):
    @wp.kernel
    def sines(x: wp.array[wp.float64], trips: wp.array[int], y: wp.array[wp.float64]):
        v = x[wp.tid()]
        for _ in range(trips[0]):
            v = wp.sin(v)
        y[wp.tid()] = v

    def slope():
        states = [wp.full(2, 0.7, wp.float64, gpu, True) for _ in range(4)]
        with wp.Tape() as tape:
            for k, trips in enumerate([998, 1, 1]):
                wp.launch(sines, 2, [states[k], wp.full(1, trips, int, gpu), states[k + 1]])
        tape.backward(grads={states[3]: wp.ones_like(states[3])})
        return states[0].grad.numpy()

    with pytest.raises(MemoryError, match="Run the step again"):
        slope()
    values = list(itertools.accumulate(range(999), lambda v, _: np.sin(v), initial=0.7))
    np.testing.assert_allclose(slope(), np.prod(np.cos(values)))


def test_the_logs_of_a_loop_that_ends_early_take_a_bounded_share_of_memory(gpu, driver, monkeypatch):
    @wp.kernel
    def settle(x: wp.array[wp.float64], y: wp.array[wp.float64]):
        i = wp.tid()
        for _ in range(10_000):
            if y[i] > 2.0:
                break
            y[i] = y[i] * x[i] + 1.0

    monkeypatch.setattr(room, "SHARE_FOR_SPARE_LOGS", 4e6 / gpu.total_memory)
    x, y = wp.full(64, 1.5, wp.float64, gpu, True), wp.zeros(64, wp.float64, gpu, True)
    gpu.synchronize()
    free = gpu.free_memory
    with wp.Tape() as tape:
        for _ in range(10):
            wp.launch(settle, 64, [x, y])
    assert free - gpu.free_memory < 8e6
    tape.backward(grads={y: wp.ones_like(y)})
    assert x.grad.list() == [1] * 64
