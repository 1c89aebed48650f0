"""Queries of a `HashGrid` against brute force."""

from typing import Any

import numpy as np
import pytest
from geometry.brute_force import ints, vec3s

import treadle as wp
from treadle.runtime.memory.handles import buffers_behind


@wp.kernel
def mark_neighbours(grid: wp.uint64, points: wp.array[Any], radius: Any, groups: wp.array[int], marks: wp.array3d[int]):
    i = wp.hash_grid_point_id(grid, wp.tid())
    for j in wp.hash_grid_query(grid, points[i], radius):
        marks[0, i, j] += 1
    query, k = wp.hash_grid_query(grid, points[i], radius, groups[i]), -1
    while wp.hash_grid_query_next(query, k):
        marks[1, i, k] += 1


def marked(grid, points, radius, groups):
    marks = wp.zeros((2, len(points), len(points)), dtype=int)
    wp.launch(mark_neighbours, len(points), [grid.id, points, grid.dtype(radius), groups], [marks])
    return marks.numpy()


def in_cells_near(points, width, radius, dims):
    cells, first, last = (np.floor((points + shift) / width) for shift in (0, -radius, radius))
    return ((cells - first[:, None]) % dims <= (last - first)[:, None]).all(axis=-1)


@pytest.mark.parametrize("dtype", [wp.float32, wp.float64, wp.float16])
@pytest.mark.parametrize("dims", [(1, 1, 1), (3, 5, 7), (64, 2, 40), (1000, 1000, 1000)])
def test_a_query_gives_each_point_of_its_cells_once(dims, dtype):
    rng, grid = np.random.default_rng(0), wp.HashGrid(*dims, dtype=dtype)
    for count, width, radius in [(150, 0.5, 0.5), (1100, 0.25, 0.125), (90, 0.25, 1.0), (40, 2.0, 0.0), (9, 1.0, 90.0)]:
        points, groups = rng.integers(-24, 24, (count, 3)) / 8, rng.choice([-(2**31), -1, 6, 2**31 - 1], count)
        points[: count // 5] = points[0]
        given = wp.array(points, dtype=wp.types.vector(3, dtype))
        grid.build(given, width, ints(groups))
        expected = in_cells_near(points, width, radius, dims)
        assert expected[np.linalg.norm(points[:, None] - points, axis=-1) <= radius].all()
        in_group = expected & (groups[:, None] == groups)
        np.testing.assert_array_equal(marked(grid, given, radius, ints(groups)), [expected, in_group])


@wp.func
def first_from(grid: wp.uint64, point: wp.vec3, least: int):
    for j in wp.hash_grid_query(grid, point, 1.0):
        if j >= least:
            return j
    return -1


@wp.kernel
def leave_early(grid: wp.uint64, points: wp.array[wp.vec3], out: wp.array[wp.vec3i]):
    i, count, pairs = wp.tid(), 0, 0
    for j in wp.hash_grid_query(grid, points[i], 1.0):
        if j % 3 == 0:
            continue
        for _ in wp.hash_grid_query(grid, points[j], 0.0):
            pairs += 1
        count += 1
        if count == 5:
            break
    out[i] = wp.vec3i(count, pairs, first_from(grid, points[i], i + 10))


def test_loops_over_neighbours_nest_and_end_early_and_go_in_the_order_of_the_cells():
    points = np.random.default_rng(1).uniform(1.0, 6.0, (60, 3)).astype(np.float32)
    grid, out = wp.HashGrid(8, 8, 8), wp.zeros(len(points), dtype=wp.vec3i)
    grid.build(vec3s(points), 1.0)
    wp.launch(leave_early, len(points), [grid.id, vec3s(points)], [out])
    order, dependences = np.lexsort(np.floor(points).T), in_cells_near(points, 1.0, 0.0, 8).sum(axis=1)
    for i, is_near in enumerate(in_cells_near(points, 1.0, 1.0, 8)):
        near = order[is_near[order]]
        taken = near[near % 3 != 0][:5]
        assert out.numpy()[i].tolist() == [len(taken), dependences[taken].sum(), [*near[near >= i + 10], -1][0]]


@wp.kernel
def count_near(grid: wp.uint64, radius: float, out: wp.array[int]):
    out[0] = 0
    for _ in wp.hash_grid_query(grid, wp.vec3(), radius):
        out[0] += 1
    if out[0] > 0 or radius == 0.0:
        out[1] = wp.hash_grid_point_id(grid, 0)


def test_a_graph_sees_the_builds_that_follow_its_capture():
    grid, out = wp.HashGrid(4, 4, 4), wp.zeros(2, dtype=int)
    wp.launch(count_near, 1, [grid.id, 0.0], [out])
    assert out.numpy().tolist() == [0, -1]
    with wp.ScopedCapture() as capture:
        wp.launch(count_near, 1, [grid.id, 1.0], [out])
    for count in (3, 5000, 0, 7):
        grid.build(wp.zeros(count, dtype=wp.vec3), 1.0)
        wp.capture_launch(capture.graph)
        assert out.numpy()[0] == count
    wp.launch(count_near, 1, [grid.id, -1.0], [out])
    assert out.numpy()[0] == 0


def test_a_captured_build_outlasts_a_larger_one_and_its_own_graph():
    grid, out, points = wp.HashGrid(4, 4, 4), wp.zeros(2, dtype=int), wp.zeros(6, dtype=wp.vec3)
    with wp.ScopedCapture() as capture:
        grid.build(points, 1.0)
    grid.build(wp.zeros(100, dtype=wp.vec3), 0.1)
    points[:2].fill_(2.5)
    wp.capture_launch(capture.graph)
    del capture
    wp.launch(count_near, 1, [grid.id, 0.5], [out])
    assert out.numpy().tolist() == [4, 2]


def test_a_build_that_is_captured_has_not_happened_yet():
    grid, out = wp.HashGrid(4, 4, 4), wp.zeros(2, dtype=int)
    grid.build(wp.zeros(5, dtype=wp.vec3), 1.0)
    with wp.ScopedCapture() as capture:
        grid.build(wp.zeros(50, dtype=wp.vec3), 0.1)
    for expected in (5, 50):
        wp.launch(count_near, 1, [grid.id, 0.5], [out])
        assert out.numpy()[0] == expected
        wp.capture_launch(capture.graph)


def test_a_graph_does_not_write_over_the_grid_that_follows_one_of_its_own():
    out = wp.zeros(2, dtype=int)
    with wp.ScopedCapture() as capture:
        wp.HashGrid(4, 4, 4).build(wp.zeros(5, dtype=wp.vec3), 1.0)
    grid = wp.HashGrid(4, 4, 4)
    grid.build(wp.zeros(3, dtype=wp.vec3), 1.0)
    wp.capture_launch(capture.graph)
    wp.launch(count_near, 1, [grid.id, 0.5], [out])
    assert out.numpy()[0] == 3


def test_what_a_tape_keeps_of_a_grid_does_not_grow_with_its_cells_or_its_builds():
    grid, points = wp.HashGrid(512, 512, 512), wp.zeros(10, dtype=wp.vec3)
    with wp.ScopedCapture():
        for _ in range(20):
            grid.build(points, 1.0)
    assert sum(part.capacity for part in buffers_behind(grid._handle._header)) < 20_000
