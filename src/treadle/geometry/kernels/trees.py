"""Arranging items in a tree, and fitting its boxes.

The shape of a tree is fixed, so each node only chooses which of its items go left: those that come first along the
axis on which they spread most. The items are sorted once along each axis. Splitting the three lists without changing
their order, level by level, keeps each node's part of them sorted.

A position counts leaves from left to right. A slot counts the places of the last level, were that full.
"""

from treadle.geometry.kernels.common import BATCHES, build_kernel, run_kernel
from treadle.geometry.kernels.sorting import (
    Pairs,
    key_of_float,
)
from treadle.geometry.queries.access import first_from
from treadle.geometry.queries.boxes import centre_of, union
from treadle.geometry.queries.intrinsics import either, peek
from treadle.geometry.queries.traversal import Children
from treadle.geometry.records import SPAN_DEPTH, Box
from treadle.library.definitions import helper
from treadle.library.intrinsics import require, tid
from treadle.library.scalar_math import isnan
from treadle.library.searching import argmax
from treadle.runtime.api.array import array, array2d
from treadle.types.named import vec2i, vec2ui, vec3
from treadle.types.scalars import int32, int64, uint8, uint32


@helper
def position_of(slot: int32, count: int32, depth: int32) -> int32:
    """The position of the leaf that covers a slot."""
    return min(slot, (slot >> 1) + count - ((1 << depth) >> 1))


@helper
def slot_of(position: int32, count: int32, depth: int32) -> int32:
    """The first slot that the leaf at a position covers."""
    return max(position, 2 * (position - count) + (1 << depth))


@build_kernel
def list_coordinates(centres: array[vec3], pairs: Pairs):
    """Pair each item with the key of its centre, for each axis."""
    item = tid()
    for axis in (0, 1, 2):
        pairs[axis, item] = vec2ui(key_of_float(centres[item][axis]), uint32(item))


@build_kernel
def list_items(pairs: Pairs, lists: array2d[int32]):
    """Drop the keys of sorted pairs."""
    axis, position = tid()
    lists[axis, position] = int32(pairs[axis, position][1])


@build_kernel
def choose_axes(centres: array[vec3], lists: array2d[int32], depth: int32, height: int32, axes: array[int32]):
    """For each node of a level, choose the axis on which its items spread most."""
    node, count = tid(), len(centres)
    if node >= 1 << (depth - height):
        return
    first, last = position_of(node << height, count, depth), position_of((node + 1) << height, count, depth) - 1
    spread = vec3([centres[lists[axis, last]][axis] - centres[lists[axis, first]][axis] for axis in (0, 1, 2)])
    axes[node] = int32(argmax(spread))


@build_kernel
def choose_sides(lists: array2d[int32], axes: array[int32], depth: int32, height: int32, goes_right: array[uint8]):
    """Mark the items that go to the right child of their node."""
    position = tid()
    child = slot_of(position, len(goes_right), depth) >> (height - 1)
    goes_right[uint32(lists[uint32(peek(axes, child >> 1)), position])] = uint8(child & 1)


@run_kernel
def count_rights(
    lists: array2d[int32], goes_right: array[uint8], depth: int32, run_height: int32, counts: array2d[int32]
):
    """Count the items in each run that go right."""
    axis, run = tid()
    first, end = [position_of(k << run_height, len(goes_right), depth) for k in (run, run + 1)]
    total = 0
    for k in range(end - first):
        total += int32(peek(goes_right, peek(lists[axis], first + k)))
    counts[axis, run] = total


@helper
def with_sides(items: tuple, goes_right: array[uint8]) -> tuple:
    """Pair each item with 1 if it goes right, and otherwise 0."""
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
    """Partition each node's part of the three lists, keeping their order."""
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
    """Store the items, given from left to right, in the order of the heap."""
    position = tid()
    leaf = position + (1 << depth) - len(items)
    items[leaf if leaf < len(items) else leaf - len(items)] = order[position]


@build_kernel
def find_spans(group_ids: array[int32], depth: int32, spans: array[vec2i]):
    """For each leaf, find the first and the last descendant of its group at `SPAN_DEPTH`."""
    position, count = tid(), len(group_ids)
    ends = [first_from(group_ids, 0, count, int64(group_ids[position]) + int64(k)) for k in (0, 1)]
    first, end = [((1 << depth) + slot_of(k, count, depth)) << (SPAN_DEPTH - depth) for k in ends]
    spans[position] = vec2i(first, end - 1)


@build_kernel
def fit_level(children: array[Box], parents: array[Box]):
    """Make each parent in a level the union of its children."""
    both = peek(children, tid(), Children)
    parents[tid()] = union(both.left, both.right)


@build_kernel
def fit_top(count: int32, boxes: array[Box]):
    """Fit the first `count` nodes, in one thread."""
    for node in range(count - 1, 0, -1):
        boxes[node] = union(boxes[2 * node], boxes[2 * node + 1])


@helper
def checked_box(lowers: array[vec3], uppers: array[vec3], item: int32) -> Box:
    """The box of an item, which must hold no NaN."""
    box = Box(lowers[item], uppers[item])
    require(not (isnan(box.lower) | isnan(box.upper)), item, ValueError, "the box of item {value} of a Bvh holds a NaN")
    return box


@build_kernel
def find_centres(lowers: array[vec3], uppers: array[vec3], centres: array[vec3]):
    """Find the centre of each box, with infinite bounds clamped."""
    box = checked_box(lowers, uppers, tid())
    bounded = [min(max(corner, vec3(-1e37)), vec3(1e37)) for corner in (box.lower, box.upper)]
    centres[tid()] = centre_of(Box(*bounded))


@build_kernel
def fit_leaves(lowers: array[vec3], uppers: array[vec3], items: array[int32], leaves: array[Box]):
    """Give each leaf the box of its item."""
    leaves[tid()] = checked_box(lowers, uppers, items[tid()])
