"""Queries of a `Bvh` against brute force."""

import numpy as np
import pytest
from geometry.brute_force import ints, vec3s

import treadle as wp
from treadle.geometry.builders import trees

rng = np.random.default_rng(0)
# On a lattice, so that many boxes and rays only touch, and the arithmetic is exact.
STARTS, DIRECTIONS = rng.integers(-8, 9, (37, 3)) / 4, rng.choice([0.0, -0.0, 1.0, -1.0, 2.0, -4.0], (37, 3))


def boxes(count, seed=0):
    rng = np.random.default_rng(seed)
    lowers = rng.integers(-8, 8, (count, 3)) / 4
    return lowers, lowers + rng.integers(0, 4, (count, 3)) / 4


def expected_marks(lowers, uppers, radius=0.5, length=1.0):
    below, above = lowers - STARTS[:, None], uppers - STARTS[:, None]

    def beam(margin):
        with np.errstate(all="ignore"):
            ends = np.stack([below - margin, above + margin]) / DIRECTIONS[:, None]
        is_parallel, is_between = DIRECTIONS[:, None] == 0, (below <= margin) & (above >= -margin)
        enters = np.where(is_parallel, np.where(is_between, 0, np.inf), ends.min(axis=0)).max(axis=-1)
        return np.maximum(enters, 0) <= np.minimum(np.where(is_parallel, np.inf, ends.max(axis=0)).min(axis=-1), length)

    gaps = np.maximum(np.maximum(below, -above), 0)
    return np.stack([gaps.max(axis=-1) <= radius, (gaps**2).sum(axis=-1) <= radius**2, beam(0.0), beam(radius)])


@wp.kernel
def mark_items(bvh: wp.uint64, starts: wp.array[wp.vec3], dirs: wp.array[wp.vec3], group: int, marks: wp.array3d[int]):
    kind, i = wp.tid()
    root, item = wp.bvh_get_group_root(bvh, group), -1
    if kind == 0:
        query = wp.bvh_query_aabb(bvh, starts[i] - wp.vec3(0.5), starts[i] + wp.vec3(0.5), root)
    elif kind == 1:
        query = wp.bvh_query_sphere(bvh, starts[i], 0.5, root)
    elif kind == 2:
        query = wp.bvh_query_ray(bvh, starts[i], dirs[i], root)
    else:
        query = wp.bvh_query_capsule(bvh, starts[i], dirs[i], 0.5, root)
    while wp.bvh_query_next(query, item, 1.0):
        marks[kind, i, item] += 1


def marked(bvh, group=-1):
    marks = wp.zeros((4, len(STARTS), len(bvh.lowers)), dtype=int)
    wp.launch(mark_items, marks.shape[:2], [bvh.id, vec3s(STARTS), vec3s(DIRECTIONS), group], [marks])
    return marks.numpy()


@pytest.mark.parametrize("count", [0, 1, 2, 3, 5, 8, 255, 256, 257, 700, 3001])
def test_each_item_is_found_once_after_a_build_a_refit_and_a_rebuild(count):
    bvh = wp.Bvh(*map(vec3s, boxes(count)))
    for seed, update in enumerate([lambda: None, bvh.refit, bvh.rebuild]):
        lowers, uppers = boxes(count, seed)
        bvh.lowers.assign(lowers), bvh.uppers.assign(uppers), update()
        np.testing.assert_array_equal(marked(bvh), expected_marks(lowers, uppers))


@pytest.mark.parametrize("count", [1, 2, 7, 600])
def test_a_group_root_confines_a_query(count):
    ids = np.array([-(2**31), -5, 0, 3, 4, 2**31 - 1])
    groups = np.random.default_rng(count).choice(ids, count, p=[0.02, 0.5, 0.08, 0.2, 0.1, 0.1])
    bvh, expected = wp.Bvh(*map(vec3s, boxes(count)), groups=ints(groups)), expected_marks(*boxes(count))
    for group in [*ids.tolist(), 1]:
        np.testing.assert_array_equal(marked(bvh, group), expected & ((groups == group) | (group not in groups)))


def test_boxes_may_be_endless_or_inside_out():
    lowers, uppers = boxes(20)
    expected = expected_marks(lowers, uppers)
    lowers[3], uppers[3], expected[..., 3] = -np.inf, np.inf, True
    lowers[4], uppers[4], expected[..., 4] = np.inf, -np.inf, False
    np.testing.assert_array_equal(marked(wp.Bvh(vec3s(lowers), vec3s(uppers))), expected)


def test_a_tree_separates_what_is_far_apart():
    """The answers would be right with any arrangement. Only this notices one that makes queries slow."""
    centres = np.random.default_rng(1).random((5000, 3)) * [1.0, 4.0, 0.25]
    nodes = wp.Bvh(vec3s(centres), vec3s(centres), "median")._tree.boxes.numpy()
    left, right = nodes[2::2], nodes[3::2]
    assert (left["upper"] <= right["lower"]).any(axis=1)[:2048].all()
    assert (nodes["upper"] - nodes["lower"])[512:1024].max() < 0.4


@wp.kernel
def nearest_along_x(bvh: wp.uint64, lowers: wp.array[wp.vec3], out: wp.array[float]):
    query, item, reach = wp.bvh_query_ray(bvh, wp.vec3(-3.0, 0.0, 0.0), wp.vec3(1.0, 0.0, 0.0)), -1, float(wp.inf)
    while wp.bvh_query_next(query, item, reach):
        out[1] += float(lowers[item][0] + 3.0 > reach)
        reach = lowers[item][0] + 3.0
    out[0], out[2] = reach, lowers[item][0] + 3.0


def test_a_ray_may_be_shortened_as_it_goes():
    lowers, uppers = boxes(900)
    bvh, out = wp.Bvh(vec3s(lowers), vec3s(uppers)), wp.zeros(3)
    wp.launch(nearest_along_x, 1, [bvh.id, bvh.lowers], [out])
    nearest = lowers[((lowers <= 0) & (uppers >= 0))[:, 1:].all(axis=1), 0].min() + 3
    assert out.numpy().tolist() == [nearest, 0, nearest]


@wp.kernel
def mark_together(bvh: wp.uint64, starts: wp.array[wp.vec3], marks: wp.array2d[int]):
    i, _ = wp.tid()
    query = wp.tile_bvh_query_aabb(bvh, starts[i] - wp.vec3(0.5), starts[i] + wp.vec3(0.5))
    while wp.tile_query_valid(query):
        item = wp.untile(wp.tile_bvh_query_next(query))
        if item >= 0:
            marks[i, item] += 1


def test_a_block_deals_out_each_item_once():
    bvh, marks = wp.Bvh(*map(vec3s, boxes(2000))), wp.zeros((len(STARTS), 2000), dtype=int)
    wp.launch_tiled(mark_together, len(STARTS), [bvh.id, vec3s(STARTS)], [marks], block_dim=32)
    assert marks.numpy().sum(axis=1).max() > 64
    np.testing.assert_array_equal(marks.numpy(), expected_marks(*boxes(2000))[0])


@pytest.mark.parametrize("count", [2, 9, 64, 700, 1025])
def test_a_tree_is_the_same_however_its_build_is_divided(count, monkeypatch):
    lowers, uppers = map(vec3s, boxes(count))
    groups = ints(np.arange(count) % 3)
    expected = [wp.Bvh(lowers, uppers, groups=own)._tree.items.list() for own in (None, groups)]
    monkeypatch.setattr(trees, "CACHED_HEIGHT", 2)
    for most in (trees.MAX_PACKED, 0):
        monkeypatch.setattr(trees, "MAX_PACKED", most)
        assert [wp.Bvh(lowers, uppers, groups=own)._tree.items.list() for own in (None, groups)] == expected
