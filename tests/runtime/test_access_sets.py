"""Sets of regions against sets of element numbers."""

import numpy as np
import pytest

import treadle as wp
from treadle.runtime.memory import access_sets
from treadle.runtime.memory.access_sets import AccessSet, Coverage

SHAPE = 7, 6, 5
NUMBERS = np.arange(np.prod(SHAPE)).reshape(SHAPE)


def draw_index(random):
    starts = random.integers(SHAPE)
    slices = zip(starts, starts + random.integers(1, 4, 3), random.integers(1, 3, 3))
    return tuple(slice(None) if random.random() < 0.2 else slice(*map(int, bounds)) for bounds in slices)


def numbers_in(region, whole):
    layout = region._layout
    return set(np.ndarray(layout.shape, np.int64, NUMBERS, region._address - whole._address, layout.strides).flat)


@pytest.mark.parametrize("seed", range(10))
def test_overlap_is_exact_at_each_time(seed):
    random, whole, accesses, added = np.random.default_rng(seed), wp.zeros(SHAPE, dtype=wp.int64), AccessSet(), []
    for time in range(12):
        index = draw_index(random)
        accesses.add(whole[index], time)
        added.append(set(NUMBERS[index].flat))
    for _ in range(60):
        index, before = draw_index(random), random.integers(13)
        assert accesses.overlaps(whole[index], before) == bool(set().union(*added[:before]) & set(NUMBERS[index].flat))


@pytest.mark.parametrize("seed", range(10))
def test_coverage_returns_each_element_the_first_time_and_none_from_outside(seed):
    random, whole, coverage, covered = np.random.default_rng(seed), wp.zeros(SHAPE, dtype=wp.int64), Coverage(), set()
    flat = whole.flatten()
    for _ in range(30):
        start = int(random.integers(flat.size))
        view = flat[start : start + int(random.integers(1, 30))]
        spans = [(part._address - whole._address, part._layout.high) for part in coverage.add(view)]
        found = {byte // 8 for offset, size in spans for byte in range(offset, offset + size)}
        assert found == numbers_in(view, whole) - covered
        covered |= found


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_and_columns_are_told_apart_without_comparing_all_pairs(axis, monkeypatch):
    comparisons, compare = [], access_sets.layouts_overlap
    monkeypatch.setattr(access_sets, "layouts_overlap", lambda *views: comparisons.append(views) or compare(*views))
    history, accesses = wp.zeros((300, 300)), AccessSet()
    for t in range(300):
        line = history[:, t] if axis else history[t]
        assert not accesses.overlaps(line)
        accesses.add(line)
    assert len(comparisons) < 10 * 300
