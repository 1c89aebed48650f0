"""Arranging items in a tree, and fitting its boxes. `geometry.kernels.trees` describes the method."""

from __future__ import annotations

from typing import Any

from treadle.backends.cpu.pool import worker_count
from treadle.geometry.kernels.sorting import take_groups
from treadle.geometry.kernels.trees import (
    RANK_BITS,
    count_rights,
    fill_leaves,
    find_ranks,
    find_spans,
    fit_level,
    fit_top,
    list_coordinates,
    list_entries,
    make_entries,
    split_runs,
    split_subtrees,
    take_coordinates,
)
from treadle.geometry.records import TreeRecord
from treadle.runtime.api.array import array
from treadle.runtime.api.launching import launch
from treadle.runtime.devices.device import Device
from treadle.runtime.kernels.kernel import Kernel
from treadle.types.named import vec3i, vec3ui
from treadle.types.scalars import float32, uint32, uint64
from treadle.utils.common import scratch, scratches
from treadle.utils.radix import Sorter, room_for
from treadle.utils.scans import scan

MAX_PACKED = 1 << RANK_BITS
HEIGHT_ON_GPU, LEAST_HEIGHT, CACHED_HEIGHT = 3, 10, 14
"""Of the subtree that one thread splits. On a CPU it is low enough to occupy all cores, and to stay in the cache."""
PADDING = 40
"""Entries after each list, so that the lists do not compete for the same lines of the cache."""
TOP_NODES_ON_CPU, TOP_NODES_ON_GPU = 64, 8
"""One thread fits this many nodes at the top, where a launch for each level would cost more."""

Step = tuple[Kernel, int, list[Any]]
"""A launch that each refit repeats. To make the views among its arguments takes longer than most of these run."""


def arrange(tree: TreeRecord, centres: array[Any], groups: array[Any] | None) -> None:
    """Decide which item each leaf holds."""
    count = len(centres)
    device = centres.device
    depth = (count - 1).bit_length()
    slots, room = 1 << depth, room_for(count)
    entry = uint64 if count <= MAX_PACKED else vec3ui
    pairs, spare, ranks, coordinates, entries, lists = scratches(
        device,
        *[((3, room), dtype) for dtype in (uint64, uint64, uint32, float32)],
        ((room,), entry),
        ((2, 3, slots + PADDING), entry),
    )
    sorter = Sorter(count, pairs, spare)
    launch(list_coordinates, count, [centres], [pairs])
    sorter.sort()
    if groups is not None:
        launch(take_groups, (3, count), [groups], [sorter.pairs])
        sorter.sort()
        launch(take_coordinates, (3, count), [centres], [sorter.pairs])
    launch(find_ranks, (3, count), [sorter.pairs], [ranks, coordinates])
    launch(make_entries, count, [ranks], [entries])
    sides = [lists._view(lists.shape[1:], None, side * lists.strides[0]) for side in (0, 1)]
    launch(list_entries, (3, count), [sorter.pairs, entries], [sides[0]])
    _split(coordinates, lists, sides, count)
    last = sides[max(depth - 1, 0) % 2]
    launch(fill_leaves, count, [sorter.pairs, last, slots, groups], [tree.items, tree.group_ids])
    if groups is not None:
        launch(find_spans, count, [tree.group_ids, depth], [tree.group_spans])


def _split(coordinates: array[Any], lists: array[Any], sides: list[array[Any]], count: int) -> None:
    """Split the lists from the root down. Each level moves them to the other side."""
    depth = (count - 1).bit_length()
    low = _subtree_height(depth, lists.device)
    slots, length, runs = 1 << depth, 1 << low, 1 << depth - low
    rights = scratch((runs,), vec3i, lists.device)
    for level in range(depth - low):
        args = [coordinates, sides[level % 2], count, slots >> level, length]
        launch(count_rights, runs, args, [rights])
        scan(rights, rights, inclusive=False)
        launch(split_runs, runs, [*args, rights], [sides[1 - level % 2]])
    subtrees = lists._view((runs, 2, 3, length), (length * lists.strides[2], *lists.strides))
    launch(split_subtrees, runs, [coordinates, count, (depth - low) % 2], [subtrees])


def _subtree_height(depth: int, device: Device) -> int:
    for_all_cores = depth - (4 * (worker_count() - 1)).bit_length()
    return min(depth, min(max(for_all_cores, LEAST_HEIGHT), CACHED_HEIGHT) if device.is_cpu else HEIGHT_ON_GPU)


def top_nodes(boxes: array[Any]) -> int:
    """How many nodes one thread fits."""
    return TOP_NODES_ON_CPU if boxes.device.is_cpu else TOP_NODES_ON_GPU


def levels(count: int, top: int) -> list[tuple[slice, slice]]:
    """The children and the parents in each level of a tree below its top, from the bottom up."""
    firsts = [1 << level for level in range(top.bit_length() - 1, max(count - 1, 0).bit_length())]
    return [(slice(2 * a, 2 * min(2 * a, count)), slice(a, min(2 * a, count))) for a in reversed(firsts)]


def fitting_parents(boxes: array[Any], count: int) -> list[Step]:
    """The steps that make each of the first `count` boxes the union of its children's."""
    top = top_nodes(boxes)
    steps: list[Step] = [
        (fit_level, ups.stop - ups.start, [boxes[lows], boxes[ups]]) for lows, ups in levels(count, top)
    ]
    return [*steps, (fit_top, 1, [min(count, top), boxes])]


def run(steps: list[Step]) -> None:
    """Launch each in turn."""
    for kernel, size, args in steps:
        launch(kernel, size, args)
