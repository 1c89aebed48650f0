"""What is different about launches on a GPU: late errors, threads that meet, and room for loops."""

import gc
import sys

import numpy as np
import pytest

import treadle as wp


def gradient(kernel, device, dim, x, *others, outputs=None):
    """The output and the gradient of its weighted sum."""
    x, y = (
        wp.array(x, wp.float64, device=device, requires_grad=True),
        wp.zeros(outputs or dim, wp.float64, device, True),
    )
    with wp.Tape() as tape:
        wp.launch(kernel, dim, [x, *(each.to(device) if hasattr(each, "to") else each for each in others), y])
    values = y.numpy().copy()
    tape.backward(grads={y: wp.array(np.arange(1.0, y.size + 1), device=device)})
    return values, x.grad.numpy()


def assert_as_on_the_cpu(kernel, gpu, *args, **options):
    for got, expected in zip(gradient(kernel, gpu, *args, **options), gradient(kernel, "cpu", *args, **options)):
        np.testing.assert_allclose(got, expected, rtol=1e-11)


def shapes_of(driver, name):
    return [launch[1:3] for launch in driver.launches if launch[0] == f"treadle_{name}"]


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


@pytest.mark.parametrize("kernel", [scatter, chain, least, tickets])
def test_threads_that_meet_give_the_result_of_their_order(gpu, kernel):
    rng = np.random.default_rng(0)
    for places in (rng.integers(20, size=100), rng.permutation(100), np.arange(100), np.r_[1:100, 99]):
        assert_as_on_the_cpu(kernel, gpu, 100, rng.normal(size=100), wp.array(places, int), outputs=200)


def test_threads_that_keep_apart_run_at_once(gpu, driver):
    driver.launches.clear()
    gradient(scatter, gpu, 3000, np.ones(3000), wp.array(np.random.default_rng(0).permutation(3000), int))
    assert shapes_of(driver, "scatter") == shapes_of(driver, "scatter_adj") == [(12, 256)]


@pytest.mark.parametrize(("kernel", "runs"), [(scatter, (2, 2)), (least, (2, 1))])
def test_threads_that_only_store_or_take_a_minimum_run_at_once_too(gpu, driver, kernel, runs):
    rng = np.random.default_rng(0)
    driver.launches.clear()
    assert_as_on_the_cpu(kernel, gpu, 3000, rng.normal(size=3000), wp.array(rng.integers(40, size=3000), int))
    for name, count in zip((kernel.key, f"{kernel.key}_adj"), runs):
        assert shapes_of(driver, name) == [(12, 256)] * count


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


@pytest.mark.parametrize("kernel", [nested, in_place])
def test_loops_get_the_room_that_they_turn_out_to_need(gpu, kernel):
    for trips in ([3, 0, 5], [1, 300, 70], [2, 2, 2]):
        assert_as_on_the_cpu(kernel, gpu, 3, [0.3, 0.5, 0.7], wp.array(trips, int))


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


@pytest.mark.parametrize("dtype", [wp.int8, wp.uint16, wp.int32, wp.int64, wp.float16, wp.float32, wp.float64])
def test_atomics_of_each_size(gpu, dtype):
    @wp.kernel
    def combine(x: wp.array[dtype], out: wp.array[dtype]):
        i = wp.tid()
        wp.atomic_add(out, 0, dtype(1))
        wp.atomic_add(out, 1 + i % 2, dtype(1))
        wp.atomic_max(out, 3, x[i])
        wp.atomic_min(out, 4, x[i])

    out = wp.array([0, 0, 0, 0, 99], dtype, device=gpu)
    wp.launch(combine, 101, [wp.array(np.arange(101) * 7 % 101 + 2, dtype, device=gpu), out])
    assert out.list() == [101, 51, 50, 102, 2]


def test_a_warp_adds_once_only_if_it_is_whole_and_agrees(gpu):
    @wp.kernel
    def row_sums(x: wp.array2d[wp.vec2d], out: wp.array[wp.vec2d]):
        i, j = wp.tid()
        if i != 2 or j % 3 == 0:
            out[i] += x[i, j]

    x, out = np.arange(800.0).reshape(4, 100, 2), wp.zeros(4, wp.vec2d, gpu)
    wp.launch(row_sums, (4, 100), [wp.array(x, wp.vec2d, device=gpu), out])
    np.testing.assert_array_equal(out.numpy(), [x[i, :: 3 if i == 2 else 1].sum(0) for i in range(4)])
    assert "summed over the warp" in wp.explain(row_sums, arch="sm_90")


@wp.kernel
def locked(lock: wp.array[int], total: wp.array[int], last: int):
    while wp.atomic_cas(lock, 0, 0, 1) == 1:
        pass
    total[wp.where(wp.tid() == last, 5, 0)] = total[0] + 1
    wp.atomic_exch(lock, 0, 0)


def test_a_lock_works_and_a_failure_within_it_does_not_hang(gpu):
    wp.launch(locked, 70, [wp.zeros(1, int, gpu), total := wp.zeros(1, int, gpu), -1])
    assert total.list() == [70]
    wp.launch(locked, 70, [wp.zeros(1, int, gpu), total, 40])
    with pytest.raises(IndexError, match="thread 40"):
        wp.synchronize()


@wp.kernel
def shifted(x: wp.array2d[float], shift: int, y: wp.array2d[float]):
    i, j = wp.tid()
    y[i, j] = x[i, j + shift * i] * x[i, j]


def test_an_error_is_raised_before_any_result_is_read_and_only_once(gpu):
    x, y = (wp.ones((2, 3), device=gpu, requires_grad=True) for _ in range(2))
    with wp.Tape() as tape:
        wp.launch(shifted, (2, 3), [x, 1, y])
    with pytest.raises(
        IndexError, match=r"index 3 .* size is 3 \(kernel `shifted`, thread \(1, 2\)\)\n.*test_launches"
    ):
        y.numpy()
    assert y.numpy()[0, 0] == 1
    with pytest.raises(RuntimeError, match="`shifted` did not finish"):
        tape.backward(grads={y: x})


def test_verify_cuda_raises_at_the_launch(gpu, monkeypatch):
    monkeypatch.setattr(wp.config, "verify_cuda", True)
    with pytest.raises(IndexError):
        wp.launch(shifted, (2, 3), [wp.ones((2, 3), device=gpu), 1, wp.ones((2, 3), device=gpu)])


def test_serial_runs_threads_in_order(gpu, monkeypatch):
    monkeypatch.setattr(wp.config, "serial", True)
    x, y = wp.ones(70, wp.float64, gpu), wp.zeros(70, wp.float64, gpu)
    wp.launch(chain, 70, [x, wp.array(np.arange(70) - 1, int, device=gpu), y])
    assert y.numpy()[-1] == pytest.approx(1.934563, abs=1e-6)


def test_a_kernel_without_arrays_runs_on_the_current_device(gpu, driver, capfd):
    @wp.kernel
    def show(big: wp.types.vector(40, float), letter: int):
        wp.printf("%c %d%% %.1f\n", letter, 5, big[1])
        print(big)

    driver.launches.clear()
    for device in ("cpu", gpu, "cpu"):
        with wp.ScopedDevice(device):
            wp.launch(show, 1, [wp.types.vector(40, float)(*range(40)), 65])
            wp.synchronize()
        assert capfd.readouterr().out == f"A 5% 1.0\n{' '.join(map(str, range(40)))} \n"
    assert len(driver.launches) == 1


def test_arguments_beyond_the_limit_are_refused(gpu):
    @wp.struct
    class Large:
        numbers: wp.types.vector(4100, wp.float64)

    @wp.kernel
    def last(large: Large, out: wp.array[wp.float64]):
        out[0] = large.numbers[4099]

    with pytest.raises(RuntimeError, match="a GPU takes at most 32,764"):
        wp.launch(last, 1, [Large(), wp.zeros(1, wp.float64, gpu)])


def test_the_driver_gets_real_ptx_for_its_gpu(driver, monkeypatch):
    """Other tests skip the making of PTX, which the emulation does not run."""

    @wp.kernel
    def mark(out: wp.array[int]):
        out[0] = 86

    monkeypatch.setattr(driver, "makes_ptx", True)
    wp.launch(mark, 1, [out := wp.zeros(1, int, "cuda:0")])
    assert out.list() == [86] == [out.device.get_cuda_compile_arch()]
    assert any(b".target sm_86" in image and b".entry treadle_mark(" in image for image in driver.sources)


def test_a_speculative_launch_keeps_the_unused_meshes_that_it_saves(gpu, monkeypatch):
    @wp.struct
    class Cell:
        values: wp.array[wp.float64]

    @wp.kernel
    def scatter(x: wp.array[wp.float64], index: wp.array[int], cells: wp.array[Cell]):
        cells[0].values[index[wp.tid()]] = x[wp.tid()]

    def allocate_and_collect(*args, allocate=gpu.allocate):
        if sys._getframe(1).f_globals["__name__"].endswith("speculation"):
            gc.collect()
        return allocate(*args)

    cell, x = Cell(), wp.array([3, 5], wp.float64, device=gpu, requires_grad=True)
    cell.values = wp.zeros(1, wp.float64, gpu, True)
    arguments = [x, wp.zeros(2, int, gpu), wp.array([cell], Cell, device=gpu)]
    monkeypatch.setattr(gpu, "allocate", allocate_and_collect)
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
