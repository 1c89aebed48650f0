"""Sorts, scans and builds on a GPU stay there."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import treadle as wp
from treadle.geometry.builders import trees
from treadle.runtime.devices.cuda import routines
from treadle.utils.kernels.sorting import sort_by_insertion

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


def test_a_scan_of_very_many_tiles_scans_their_totals(gpu, monkeypatch):
    monkeypatch.setattr(routines, "WIDEST_WINDOW", 2)
    values = wp.array(host := np.random.default_rng(0).integers(9, size=(13_000, 2)), wp.vec2i, device=gpu)
    wp.utils.array_scan(values, values)
    assert_array_equal(values.numpy(), host.cumsum(0))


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


@pytest.mark.parametrize(("count", "begin", "end"), [(90, 0, 32), (4096, 20, 32), (4100, 24, 32), (4100, 9, 32)])
@pytest.mark.parametrize(("dtype", "flips"), [(np.int32, (1 << 31, 1 << 31)), (np.float32, (1 << 31, 2**32 - 1))])
def test_a_sort_in_place_does_what_its_program_says(gpu, dtype, flips, count, begin, end):
    bits = np.random.default_rng(0).integers(2**32, size=count, dtype=np.uint32)
    bits[-6:] = 0, 1 << 31, 2**31 - 1, 2**32 - 1, 0x7F800000, 2**31 - 1
    expected = [wp.array(host, device="cpu") for host in (bits, np.arange(count, dtype=np.uint32))]
    keys, values = wp.array(bits.view(dtype), device=gpu), expected[1].to(gpu)
    wp.launch(sort_by_insertion, 1, [(1 << end) - (1 << begin), *flips], expected)
    wp.utils.radix_sort_pairs(keys, values, count, begin, end)
    assert_array_equal(values.numpy(), expected[1].numpy())
    assert_array_equal(keys.numpy().view(np.uint32), bits[values.numpy()])
    if not begin:
        ordered = keys.numpy()[~np.isnan(keys.numpy())]
        assert_array_equal(ordered, np.sort(ordered))


@pytest.mark.parametrize("count", [1, 3, 6, 4500])
def test_a_quick_tree_holds_each_item_and_separates_small_clusters(gpu, count, monkeypatch):
    monkeypatch.setattr(trees, "TOP_ON_GPU", (9, 3))
    centres = np.random.default_rng(0).random((count, 3), np.float32) * [1.0, 4.0, 0.25]
    centres[1::3] += 300.0
    centres[2::9], centres[0] = 0.125, -1e30
    tree = wp.Bvh(*[wp.array(centres, wp.vec3, device=gpu)] * 2)._tree
    assert_array_equal(np.sort(tree.items.numpy()), np.arange(count))
    nodes = tree.boxes.numpy()
    parents, left, right = nodes[1:count], nodes[2::2], nodes[3::2]
    assert_array_equal(parents["lower"], np.minimum(left["lower"], right["lower"]))
    assert_array_equal(parents["upper"], np.maximum(left["upper"], right["upper"]))
    overlaps = (left["upper"] - right["lower"]).min(1) > 0.1 * (parents["upper"] - parents["lower"]).max(1)
    assert overlaps.sum() <= count // 100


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
