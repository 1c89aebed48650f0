"""Arranging items in a tree, and fitting its boxes. `geometry.kernels.trees` describes the method."""

from __future__ import annotations

from typing import Any

from treadle.backends.cpu.pool import worker_count
from treadle.geometry.builders.sorting import sorted_by_group, sorted_by_key, sums_before
from treadle.geometry.kernels.sorting import gather_groups
from treadle.geometry.kernels.trees import (
    choose_axes,
    choose_sides,
    count_rights,
    fill_leaves,
    find_spans,
    fit_level,
    fit_top,
    list_coordinates,
    list_items,
    split_lists,
)
from treadle.geometry.records import TreeRecord
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty, empty_like
from treadle.runtime.api.launching import launch
from treadle.types.named import vec2ui
from treadle.types.scalars import int32, uint8

RUN_HEIGHT = 8
"""One thread splits the items of a subtree that is this high, or higher on a CPU, which needs only a few threads."""
FEWEST_THREADS = 256
"""Idle threads cost less than to plan a launch of another size for each level."""
TOP_NODES = 256
"""One thread fits this many nodes at the top, where a launch for each level would cost more."""


def arrange(tree: TreeRecord, centres: array[Any], groups: array[Any] | None) -> None:
    """Decide which item each leaf holds."""
    count = len(centres)
    device = centres.device
    depth = (count - 1).bit_length()
    pairs = empty((3, count), vec2ui, device)
    lists = empty((3, count), int32, device)
    launch(list_coordinates, count, [centres], [pairs])
    pairs = sorted_by_key(pairs)
    launch(list_items, lists.shape, [pairs if groups is None else sorted_by_group(pairs, groups)], [lists])

    split = empty_like(lists)
    axes = empty(count, int32, device)
    goes_right = empty(count, uint8, device)
    tallest_run = max(RUN_HEIGHT, depth - worker_count().bit_length()) if device.is_cpu else RUN_HEIGHT
    rights_before = counts = empty((3, 1 << max(depth - tallest_run, 0)), int32, device)
    for height in range(depth, 1, -1):
        run_height = min(height, tallest_run)
        launch(choose_axes, max(1 << depth - height, FEWEST_THREADS), [centres, lists, depth, height], [axes])
        launch(choose_sides, count, [lists, axes, depth, height], [goes_right])
        if height > run_height:
            launch(count_rights, counts.shape, [lists, goes_right, depth, run_height], [counts])
            rights_before = sums_before(counts)
        runs = max(1 << depth - run_height, FEWEST_THREADS if depth <= RUN_HEIGHT + 2 else 1)
        launch(split_lists, (3, runs), [lists, goes_right, rights_before, depth, height, run_height], [split])
        lists, split = split, lists

    launch(fill_leaves, count, [lists[0], depth], [tree.items])
    if groups is not None:
        launch(gather_groups, count, [lists[0], groups], [tree.group_ids])
        launch(find_spans, count, [tree.group_ids, depth], [tree.group_spans])


def levels(count: int) -> list[tuple[slice, slice]]:
    """The children and the parents in each level of a tree below its top, from the bottom up."""
    firsts = [1 << level for level in range(TOP_NODES.bit_length() - 1, max(count - 1, 0).bit_length())]
    return [(slice(2 * a, 2 * min(2 * a, count)), slice(a, min(2 * a, count))) for a in reversed(firsts)]


def fit_parents(boxes: array[Any]) -> None:
    """Make each box that is not a leaf's the union of its children's."""
    count = len(boxes) // 2
    for children, parents in levels(count):
        launch(fit_level, parents.stop - parents.start, [boxes[children]], [boxes[parents]])
    launch(fit_top, 1, [min(count, TOP_NODES)], [boxes])
