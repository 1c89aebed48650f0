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
TOP_ON_CPU, TOP_ON_GPU = (6, 6), (15, 3)
"""The levels at the top, where a launch for each would cost too much, and how many of those one thread fits."""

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


def fitting(at_level: Kernel, in_subtrees: Kernel, count: int, *nodes: array[Any]) -> list[Step]:
    """The steps that fill the first `count` elements of some arrays from their children, from the bottom up."""
    top, height = TOP_ON_CPU if nodes[0].device.is_cpu else TOP_ON_GPU
    depth = max(count - 1, 0).bit_length()
    steps: list[Step] = []
    for level in range(0, min(depth, top), height):
        steps.append((in_subtrees, 1 << level, [1 << level, height, count, *nodes]))
    for level in range(top, depth):
        first, size = 1 << level, min(1 << level, count - (1 << level))
        children, parents = ([nodes_from(row, scale * first, (scale * size,)) for row in nodes] for scale in (2, 1))
        steps.append((at_level, size, [*children, *parents]))
    return steps[::-1]


def nodes_from(nodes: array[Any], first: int, shape: tuple[int, ...], dtype: Any = None) -> array[Any]:
    """A view, which is quicker to make than a slice."""
    return nodes._view(shape, None, first * nodes.strides[0], dtype)


def run(steps: list[Step]) -> None:
    """Launch each in turn."""
    for kernel, size, args in steps:
        launch(kernel, size, args)
