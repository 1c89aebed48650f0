"""Arranging items in a tree, and fitting its boxes.

The shape of a tree is fixed, so each node only chooses which of its items go left: those that come first along the
axis on which they spread most. The items are sorted once along each axis. Splitting the three lists without changing
their order, level by level, keeps each node's part of them sorted.

A position counts leaves from left to right. A slot counts the places of the last level, were that full.
"""

from treadle.backends.cpu.pool import worker_count
from treadle.geometry.kernels.common import BATCHES, build_kernel, run_kernel
from treadle.geometry.kernels.sorting import (
    Pairs,
    gather_groups,
    key_of_float,
    sorted_by_group,
    sorted_by_key,
    sums_before,
)
from treadle.geometry.queries.access import first_from
from treadle.geometry.queries.boxes import centre_of, union
from treadle.geometry.queries.intrinsics import either, peek
from treadle.geometry.queries.traversal import Children
from treadle.geometry.records import SPAN_DEPTH, Box, TreeRecord
from treadle.library.definitions import helper
from treadle.library.intrinsics import require, tid
from treadle.library.scalar_math import isnan
from treadle.library.searching import argmax
from treadle.runtime.arrays.array import array, array2d
from treadle.runtime.arrays.creation import empty, empty_like
from treadle.runtime.launches.launching import launch
from treadle.types.named import vec2i, vec2ui, vec3
from treadle.types.scalars import int32, int64, uint8, uint32

RUN_HEIGHT = 8
"""One thread splits the items of a subtree that is this high, or higher on a CPU, which needs only a few threads."""
FEWEST_THREADS = 256
"""Idle threads cost less than to plan a launch of another size for each level."""
TOP_NODES = 256
"""One thread fits this many nodes at the top, where a launch for each level would cost more."""


@helper
def position_of(slot: int32, count: int32, depth: int32) -> int32:
    return min(slot, (slot >> 1) + count - ((1 << depth) >> 1))


@helper
def slot_of(position: int32, count: int32, depth: int32) -> int32:
    return max(position, 2 * (position - count) + (1 << depth))


@build_kernel
def list_coordinates(centres: array[vec3], pairs: Pairs):
    item = tid()
    for axis in (0, 1, 2):
        pairs[axis, item] = vec2ui(key_of_float(centres[item][axis]), uint32(item))


@build_kernel
def list_items(pairs: Pairs, lists: array2d[int32]):
    axis, position = tid()
    lists[axis, position] = int32(pairs[axis, position][1])


@build_kernel
def choose_axes(centres: array[vec3], lists: array2d[int32], depth: int32, height: int32, axes: array[int32]):
    node, count = tid(), len(centres)
    if node >= 1 << (depth - height):
        return
    first, last = position_of(node << height, count, depth), position_of((node + 1) << height, count, depth) - 1
    spread = vec3([centres[lists[axis, last]][axis] - centres[lists[axis, first]][axis] for axis in (0, 1, 2)])
    axes[node] = int32(argmax(spread))


@build_kernel
def choose_sides(lists: array2d[int32], axes: array[int32], depth: int32, height: int32, goes_right: array[uint8]):
    position = tid()
    child = slot_of(position, len(goes_right), depth) >> (height - 1)
    goes_right[uint32(lists[uint32(peek(axes, child >> 1)), position])] = uint8(child & 1)


@run_kernel
def count_rights(
    lists: array2d[int32], goes_right: array[uint8], depth: int32, run_height: int32, counts: array2d[int32]
):
    axis, run = tid()
    first, end = [position_of(k << run_height, len(goes_right), depth) for k in (run, run + 1)]
    total = 0
    for k in range(end - first):
        total += int32(peek(goes_right, peek(lists[axis], first + k)))
    counts[axis, run] = total


@helper
def with_sides(items: tuple, goes_right: array[uint8]) -> tuple:
    return [(item, int32(peek(goes_right, item))) for item in items]


@run_kernel
def split_lists(
    lists: array2d[int32],
    goes_right: array[uint8],
    rights_before: array2d[int32],
    depth: int32,
    height: int32,
    run_height: int32,
    split: array2d[int32],
):
    axis, run = tid()
    count = len(goes_right)
    if run >= 1 << (depth - run_height):
        return
    first, end = [position_of(k << run_height, count, depth) for k in (run, run + 1)]
    node, rights = run >> (height - run_height), 0
    if height > run_height:
        rights = rights_before[axis, run] - rights_before[axis, node << (height - run_height)]
    middle = position_of((2 * node + 1) << (height - 1), count, depth)
    left, right = first - rights, middle + rights
    for batch in BATCHES:
        while first + len(batch) <= end:
            for item, is_right in with_sides([peek(lists[axis], first + k) for k in batch], goes_right):
                split[axis, uint32(either(is_right != 0, right, left))] = item
                left, right = left + 1 - is_right, right + is_right
            first += len(batch)


@build_kernel
def fill_leaves(order: array[int32], depth: int32, items: array[int32]):
    position = tid()
    leaf = position + (1 << depth) - len(items)
    items[leaf if leaf < len(items) else leaf - len(items)] = order[position]


@build_kernel
def find_spans(group_ids: array[int32], depth: int32, spans: array[vec2i]):
    position, count = tid(), len(group_ids)
    ends = [first_from(group_ids, 0, count, int64(group_ids[position]) + int64(k)) for k in (0, 1)]
    first, end = [((1 << depth) + slot_of(k, count, depth)) << (SPAN_DEPTH - depth) for k in ends]
    spans[position] = vec2i(first, end - 1)


def arrange(tree: TreeRecord, centres: array, groups: array | None) -> None:
    """Decide which item each leaf holds."""
    count, device = len(centres), centres.device
    depth = (count - 1).bit_length()
    pairs, lists = empty((3, count), vec2ui, device), empty((3, count), int32, device)
    launch(list_coordinates, count, [centres], [pairs])
    pairs = sorted_by_key(pairs)
    launch(list_items, lists.shape, [pairs if groups is None else sorted_by_group(pairs, groups)], [lists])

    split, axes, goes_right = empty_like(lists), empty(count, int32, device), empty(count, uint8, device)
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


@build_kernel
def fit_level(children: array[Box], parents: array[Box]):
    both = peek(children, tid(), Children)
    parents[tid()] = union(both.left, both.right)


@build_kernel
def fit_top(count: int32, boxes: array[Box]):
    for node in range(count - 1, 0, -1):
        boxes[node] = union(boxes[2 * node], boxes[2 * node + 1])


def levels(count: int) -> list[tuple[slice, slice]]:
    """The children and the parents in each level of a tree below its top, from the bottom up."""
    firsts = [1 << level for level in range(TOP_NODES.bit_length() - 1, max(count - 1, 0).bit_length())]
    return [(slice(2 * a, 2 * min(2 * a, count)), slice(a, min(2 * a, count))) for a in reversed(firsts)]


def fit_parents(boxes: array) -> None:
    """Make each box that is not a leaf's the union of its children's."""
    count = len(boxes) // 2
    for children, parents in levels(count):
        launch(fit_level, parents.stop - parents.start, [boxes[children]], [boxes[parents]])
    launch(fit_top, 1, [min(count, TOP_NODES)], [boxes])


@helper
def checked_box(lowers: array[vec3], uppers: array[vec3], item: int32) -> Box:
    box = Box(lowers[item], uppers[item])
    require(not (isnan(box.lower) | isnan(box.upper)), item, ValueError, "the box of item {value} of a Bvh holds a NaN")
    return box


@build_kernel
def find_centres(lowers: array[vec3], uppers: array[vec3], centres: array[vec3]):
    box = checked_box(lowers, uppers, tid())
    bounded = [min(max(corner, vec3(-1e37)), vec3(1e37)) for corner in (box.lower, box.upper)]
    centres[tid()] = centre_of(Box(*bounded))


@build_kernel
def fit_leaves(lowers: array[vec3], uppers: array[vec3], items: array[int32], leaves: array[Box]):
    leaves[tid()] = checked_box(lowers, uppers, items[tid()])
