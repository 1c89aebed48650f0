"""Scans, sums, sorts and casts, against NumPy."""

import numpy as np
import pytest
from differences import check_gradient
from numpy.testing import assert_allclose, assert_array_equal

import treadle as wp


def floats(*shape):
    return wp.array(np.random.default_rng(0).normal(size=shape), dtype=float, requires_grad=True)


@pytest.mark.parametrize("inclusive", [True, False])
def test_a_scan_in_place_has_a_gradient(inclusive):
    def program(a):
        wp.utils.array_scan(a, a, inclusive)
        return a

    check_gradient(program, lambda a: np.cumsum(a) - a * (not inclusive), floats(9))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_sums_along_an_axis_have_gradients(axis):
    def program(a, b):
        return wp.utils.array_sum(a, axis=axis), wp.utils.array_inner(a, b, axis=axis)

    def twin(a, b):
        return a.sum(axis, keepdims=True), (a * b).sum(axis, keepdims=True)

    check_gradient(program, twin, floats(2, 3, 4), floats(2, 3, 4))


def test_whole_sums_come_back_as_numbers():
    host = np.arange(30).reshape(10, 3)
    a = wp.array(host, dtype=wp.vec3)
    assert_array_equal(wp.utils.array_sum(a[::2], value_count=4), host[:8:2].sum(0))
    assert wp.utils.array_inner(a, a) == (host * host).sum()
    assert wp.utils.array_sum(wp.zeros(0)) == 0.0


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_sorting_is_stable_and_keeps_to_its_count(dtype):
    host = np.random.default_rng(1).integers(-5, 5, 60).astype(dtype)
    keys, values = wp.array(host), wp.array(np.arange(60), dtype=int)
    wp.utils.radix_sort_pairs(keys, values, 50)
    order = [*np.argsort(host[:50], kind="stable"), *range(50, 60)]
    assert_array_equal(values.numpy(), order)
    assert_array_equal(keys.numpy(), host[order])


def test_gradients_follow_a_sort():
    def program(keys, values):
        wp.utils.radix_sort_pairs(keys, values, 7)
        return keys, values

    check_gradient(program, lambda keys, values: (np.sort(keys), values[np.argsort(keys)]), floats(7), floats(7))


def test_a_captured_sort_sorts_what_each_replay_finds():
    keys, values, starts = wp.zeros(6, int), wp.zeros(6, int), wp.array([0, 2, 2, 5], dtype=int)
    with wp.ScopedCapture() as capture:
        wp.utils.segmented_sort_pairs(keys, values, 6, starts)
    keys.assign([4, 3, 9, 7, 8, 0])
    values.assign(range(6))
    wp.capture_launch(capture.graph)
    assert (keys.list(), values.list()) == ([3, 4, 7, 8, 9, 0], [1, 0, 3, 4, 2, 5])


def test_runs():
    values, found, lengths = wp.array([3, 3, 1, 3, 3, 3], dtype=int), wp.zeros(6, int), wp.zeros(6, int)
    assert wp.utils.runlength_encode(values, found, lengths, value_count=5) == 3
    assert (found.list()[:3], lengths.list()[:3]) == ([3, 1, 3], [2, 1, 2])


def test_casts_between_scalars_and_vectors():
    source, target = floats(6), wp.zeros(2, wp.vec3d)
    wp.utils.array_cast(source, target)
    assert_allclose(target.numpy().ravel(), source.numpy())


@pytest.mark.parametrize(
    "call, reason",
    [
        (lambda a: wp.utils.array_scan(a, wp.zeros(3, int)), "4 elements, but `out_array` has 3"),
        (lambda a: wp.utils.array_scan(a, wp.zeros(4)), "array of int32"),
        (lambda a: wp.utils.array_sum(a, axis=1), "axis 1 is out of bounds"),
        (lambda a: wp.utils.array_sum([1]), "must be an array"),
        (lambda a: wp.utils.radix_sort_pairs(a, a, 5), "between 0 and the 4"),
        (lambda a: wp.utils.segmented_sort_pairs(a, a, 4, wp.array([0, 5], dtype=int)), "not a range of 4 keys"),
        (lambda a: wp.utils.runlength_encode(a, a[:2], a), "room for 4 runs"),
    ],
)
def test_mistakes_are_named(call, reason):
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError), match=reason):
        call(wp.zeros(4, int))


def test_a_sum_may_be_stored_over_its_own_terms():
    values = wp.array([1.0, 2.0, 3.0], dtype=float)
    wp.utils.array_sum(values, out=values[0:1])
    assert values.numpy().tolist() == [6, 2, 3]


def test_a_scan_reads_its_input_as_it_was_where_the_output_overlaps_it():
    values = wp.array([1, 2, 3, 4], dtype=int)
    wp.utils.array_scan(values[:3], values[1:])
    assert values.list() == [1, 1, 3, 6]
