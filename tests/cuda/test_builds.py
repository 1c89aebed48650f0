"""Sorts, scans and builds on a GPU stay there."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import treadle as wp

COUNT = 1100


@pytest.mark.parametrize("count", [1, 33, 513, 4096, 9000])
@pytest.mark.parametrize("dtype", [wp.int32, wp.float32, wp.vec3l])
def test_a_scan_goes_by_tiles(gpu, dtype, count):
    host = np.random.default_rng(0).integers(-9, 9, (2 * count, *getattr(dtype, "_shape_", ())))
    values, sums = wp.array(host, dtype, device=gpu), wp.zeros(count, dtype, gpu)
    wp.utils.array_scan(values[::-2], sums)
    assert_array_equal(sums.numpy(), host[::-2].cumsum(0))
    wp.utils.array_scan(values[1::2], values[1::2], inclusive=False)
    host[1::2] = host[1::2].cumsum(0) - host[1::2]
    assert_array_equal(values.numpy(), host)


def test_an_exclusive_scan_does_not_subtract(gpu):
    values = wp.array([1.0, 1e30, np.inf, 1.0], float, device=gpu)
    wp.utils.array_scan(values, values, inclusive=False)
    assert_array_equal(values.numpy(), np.float32([0, 1, 1e30, np.inf]))


def test_scans_and_sorts_are_steps_of_tapes_graphs_and_jit(gpu):
    @wp.kernel
    def weigh(x: wp.array[float], sums: wp.array[int], loss: wp.array[float]):
        loss[0] += x[wp.tid()] * float(sums[wp.tid()])

    def loss_of(x, counts):
        keys, sums, loss = wp.clone(counts), wp.empty_like(counts), wp.zeros(1, device=gpu, requires_grad=True)
        wp.utils.radix_sort_pairs(keys, sums, len(keys), end_bit=8)
        wp.utils.array_scan(counts, sums)
        wp.launch(weigh, len(x), [x, sums, loss])
        wp.utils.array_scan(keys, sums)
        wp.launch(weigh, len(x), [x, sums, loss])
        return loss

    x, counts = wp.ones(700, device=gpu, requires_grad=True), wp.zeros(700, int, gpu)
    with wp.ScopedCapture(gpu) as capture:
        with wp.Tape() as tape:
            loss = loss_of(x, counts)
        tape.backward(loss)
    compiled = wp.jit(wp.value_and_grad(loss_of))
    for seed in range(3):
        counts.assign(host := np.random.default_rng(seed).integers(9, size=700))
        expected = host.cumsum() + np.sort(host).cumsum()
        tape.zero()
        wp.capture_launch(capture.graph)
        assert_array_equal(x.grad.numpy(), expected)
        assert_array_equal(compiled(x, counts)[1].numpy(), expected)


def test_a_sort_of_many_tiles_compares_the_bits_that_it_is_told_to(gpu):
    host = np.random.default_rng(0).integers(2**32, size=17 * 4096 + 5, dtype=np.uint32)
    keys, values = wp.array(host, device=gpu), wp.array(np.arange(len(host)), dtype=int, device=gpu)
    wp.utils.radix_sort_pairs(keys, values, len(host), begin_bit=3, end_bit=14)
    assert_array_equal(values.numpy(), np.argsort(host % 2**14 >> 3, kind="stable"))


@pytest.mark.parametrize("count", [601, 4096, 4099])
def test_a_sort_is_stable(gpu, count):
    host = np.random.default_rng(0).integers(-(2**40), 2**40, count) >> 36 << 30
    keys, values = wp.array(host, device=gpu), wp.array(np.arange(count), dtype=int, device=gpu)
    wp.utils.radix_sort_pairs(keys, values, count)
    assert_array_equal(values.numpy(), np.argsort(host, kind="stable"))
    assert_array_equal(keys.numpy(), np.sort(host))


def test_the_host_waits_for_none_of_them(gpu, driver):
    points = wp.array(np.random.default_rng(0).random((3 * COUNT, 3)), dtype=wp.vec3, device=gpu)
    faces = wp.array(np.arange(3 * COUNT), dtype=int, device=gpu)
    keys, values, lengths = (wp.ones(COUNT, int, gpu) for _ in range(3))
    grid = wp.HashGrid(8, 8, 8, gpu)
    for _ in range(2):
        waits = driver.calls["cuStreamSynchronize"] + driver.calls["cuCtxSynchronize"]
        wp.utils.array_scan(keys, keys)
        wp.utils.radix_sort_pairs(keys, values, COUNT)
        wp.utils.runlength_encode(keys, values, lengths, wp.zeros(1, int, gpu))
        wp.Mesh(points, faces).refit()
        wp.Bvh(points, points).refit()
        grid.build(points, 0.1)
    assert driver.calls["cuStreamSynchronize"] + driver.calls["cuCtxSynchronize"] == waits


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_a_long_sum_is_divided_among_threads(gpu, axis):
    host = np.random.default_rng(0).integers(9, size=(COUNT, 3))
    host = host.T if axis == -1 else host
    x, sums = wp.array(host, float, device=gpu, requires_grad=True), host.sum(axis, keepdims=axis is not None)
    plain, squares = (wp.ones(np.shape(sums) or 1, device=gpu, requires_grad=True) for _ in range(2))
    with wp.Tape() as tape:
        wp.utils.array_sum(x, plain, axis=axis)
        wp.utils.array_inner(x, x, squares, axis=axis)
    tape.backward(grads={plain: wp.ones_like(plain), squares: wp.ones_like(squares)})
    assert_array_equal(plain.numpy(), sums)
    assert_array_equal(squares.numpy().ravel(), (host**2).sum(axis))
    assert_array_equal(x.grad.numpy(), 1 + 2 * host)
    assert all(launch.dim[-1] >= 64 for launch in tape.launches)
