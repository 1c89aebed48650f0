"""Arranging items in a tree, and fitting its boxes.

The shape of a tree is fixed, so each node only chooses which of its items go left: those that come first along the
axis on which they spread most. The items are sorted once along each axis. Splitting the three lists without changing
their order, level by level, keeps each node's part of them sorted. An entry of a list is an item's three ranks in those
first orders, so it tells by itself which side it goes to.

A position counts leaves from left to right. A slot counts the places of the last level, were that full. A node's
entries start at its first slot.
"""

from typing import Any

from treadle.geometry.kernels.sorting import float_of_key, key_of_float
from treadle.geometry.queries.access import first_from, highest_bit
from treadle.geometry.queries.boxes import centre_of, union
from treadle.geometry.queries.intrinsics import either, peek
from treadle.geometry.records import SPAN_DEPTH, Box, Children
from treadle.ir import ops
from treadle.library.definitions import helper
from treadle.library.intrinsics import primitive, require, static, tid
from treadle.library.scalar_math import isnan
from treadle.runtime.api.array import array, array2d, array4d
from treadle.types.named import vec2i, vec3, vec3i, vec3ui
from treadle.types.scalars import float32, int32, int64, uint32, uint64
from treadle.types.structs import struct
from treadle.utils.common import build_kernel, run_kernel
from treadle.utils.kernels.radix import Pairs, item_of, paired

RANK_BITS = 21
"""An entry is one `uint64` if its ranks have no more, and otherwise a `vec3ui`."""


@helper
def position_of(slot: int32, count: int32, slots: int32) -> int32:
    """The position of the leaf that covers a slot."""
    return min(slot, (slot >> 1) + count - (slots >> 1))


@helper
def slot_of(position: int32, count: int32, slots: int32) -> int32:
    """The first slot that the leaf at a position covers."""
    return max(position, 2 * (position - count) + slots)


@helper
def leaf_of(position: int32, count: int32, slots: int32) -> uint32:
    """The number of the leaf at a position, in the order of the heap."""
    leaf = position + slots - count
    return uint32(leaf if leaf < count else leaf - count)


@helper
def longest_axis(extents: vec3) -> int32:
    """The first of them, if several are."""
    x, y, z = extents
    return either((z > x) & (z > y), int32(2), int32(y > x))


@helper
def rank_of(entry: Any, axis: int32) -> uint32:
    """The rank of an entry along an axis."""
    if static(type(entry) is uint64):
        return uint32(primitive(ops.SHR, entry, uint64(axis * RANK_BITS))) & uint32((1 << RANK_BITS) - 1)
    else:
        return either(axis == 0, entry[0], either(axis == 1, entry[1], entry[2]))


@build_kernel
def list_coordinates(centres: array[vec3], pairs: Pairs):
    """Pair each item with the key of its centre, for each axis."""
    item = tid()
    for axis in (0, 1, 2):
        pairs[axis, item] = paired(key_of_float(centres[item][axis]), item)


@build_kernel
def take_coordinates(centres: array[vec3], pairs: Pairs):
    """Give each pair that key again."""
    axis, k = tid()
    item = item_of(pairs[axis, k])
    pairs[axis, k] = paired(key_of_float(centres[item][axis]), item)


@build_kernel
def find_ranks(pairs: Pairs, ranks: array2d[uint32], coordinates: array2d[float32]):
    """Note the rank of each item, and the coordinate that goes with each rank."""
    axis, rank = tid()
    ranks[axis, item_of(pairs[axis, rank])] = uint32(rank)
    coordinates[axis, rank] = float_of_key(uint32(pairs[axis, rank]))


@build_kernel
def make_entries(ranks: array2d[uint32], entries: array[Any]):
    """Join the ranks of each item."""
    own = [ranks[axis, tid()] for axis in (0, 1, 2)]
    if static(entries.dtype is uint64):
        entries[tid()] = sum([uint64(rank) << uint64(axis * RANK_BITS) for axis, rank in enumerate(own)])
    else:
        entries[tid()] = vec3ui(*own)


@build_kernel
def list_entries(pairs: Pairs, entries: array[Any], lists: array2d[Any]):
    """Put the entries in the order of each axis."""
    axis, rank = tid()
    lists[axis, rank] = entries[item_of(pairs[axis, rank])]


@struct
class Split:
    """How the `size` entries of a node are split: those go left whose rank along `axis` is below `pivot`."""

    size: int32
    axis: int32
    pivot: uint32


@helper
def split_of(slot: int32, width: int32, count: int32, coordinates: Any, lists: array2d[Any], first: int32) -> Split:
    """For the node that covers `width` slots from `slot`, and whose entries start at `first` in `lists`."""
    slots = 1 << highest_bit(2 * count - 1)
    start, middle, end = [position_of(k, count, slots) for k in (slot, slot + (width >> 1), slot + width)]
    extents = [
        coordinates[axis, rank_of(lists[axis, uint32(first + end - start - 1)], axis)]
        - coordinates[axis, rank_of(lists[axis, uint32(first)], axis)]
        for axis in (0, 1, 2)
    ]
    axis = longest_axis(vec3(extents))
    return Split(end - start, axis, rank_of(lists[uint32(axis), uint32(first + middle - start)], axis))


@helper
def partition(source: Any, first: int32, end: int32, split: Split, lefts: vec3i, rights: vec3i, target: Any):
    """Append some entries of each list to the parts of `target` that end at `lefts` and at `rights`."""
    both = lefts + rights - vec3i(first)
    for k in range(first, end):
        # All loads come first, since some processors let no load pass a store whose address is not yet known.
        for row, entry in enumerate([source[row, uint32(k)] for row in (0, 1, 2)]):
            is_left = rank_of(entry, split.axis) < split.pivot
            target[row, uint32(either(is_left, lefts[row], both[row] + k - lefts[row]))] = entry
            lefts[row] += int32(is_left)


@helper
def run_of(run: int32, length: int32, width: int32, count: int32, coordinates: Any, lists: array2d[Any]) -> Any:
    """The first slot of a run's node, where the entries of the run start and end, and how they are split."""
    first = run * length
    slot = first & -width
    split = split_of(slot, width, count, coordinates, lists, slot)
    return slot, first, min(first + length, slot + split.size), split


@run_kernel
def count_rights(
    coordinates: array2d[float32], lists: array2d[Any], count: int32, width: int32, length: int32, counts: array[vec3i]
):
    """Count the entries of each list that go right, in each run of `length` slots."""
    _, first, end, split = run_of(tid(), length, width, count, coordinates, lists)
    total = vec3i()
    for k in range(first, end):
        total += vec3i([int32(rank_of(lists[row, uint32(k)], split.axis) >= split.pivot) for row in (0, 1, 2)])
    counts[tid()] = total


@run_kernel
def split_runs(
    coordinates: array2d[float32],
    lists: array2d[Any],
    count: int32,
    width: int32,
    length: int32,
    rights_before: array[vec3i],
    target: array2d[Any],
):
    """Split the nodes of one level, with a thread for each run of `length` slots."""
    slot, first, end, split = run_of(tid(), length, width, count, coordinates, lists)
    rights = rights_before[tid()] - rights_before[slot // length]
    partition(lists, first, end, split, vec3i(first) - rights, vec3i(slot + (width >> 1)) + rights, target)


@run_kernel
def split_subtrees(coordinates: array2d[float32], count: int32, side: int32, lists: array4d[Any]):
    """Split all levels of each subtree. Its lists go back and forth between two sides, and start on `side`."""
    subtree, length = tid(), lists.shape[3]
    width = length
    while width > 2:
        source, target = lists[subtree, uint32(side)], lists[subtree, uint32(1 - side)]
        for first in range(0, length, width):
            split = split_of(subtree * length + first, width, count, coordinates, source, first)
            partition(source, first, first + split.size, split, vec3i(first), vec3i(first + (width >> 1)), target)
        width, side = width >> 1, 1 - side


@build_kernel
def fill_leaves(
    pairs: Pairs, lists: array2d[Any], slots: int32, groups: array[int32], items: array[int32], group_ids: array[int32]
):
    """Store the items in the order of the heap, and their groups, if there are any, from left to right."""
    position, count = tid(), len(items)
    item = item_of(pairs[0, rank_of(lists[0, uint32(slot_of(position, count, slots))], 0)])
    items[leaf_of(position, count, slots)] = int32(item)
    if len(groups) > 0:
        group_ids[position] = groups[item]


@build_kernel
def find_spans(group_ids: array[int32], depth: int32, spans: array[vec2i]):
    """For each leaf, find the first and the last descendant of its group at `SPAN_DEPTH`."""
    position, count = tid(), len(group_ids)
    ends = [first_from(group_ids, 0, count, int64(group_ids[position]) + int64(k)) for k in (0, 1)]
    first, end = [((1 << depth) + slot_of(k, count, 1 << depth)) << (SPAN_DEPTH - depth) for k in ends]
    spans[position] = vec2i(first, end - 1)


@build_kernel
def fit_level(children: array[Box], parents: array[Box]):
    """Make each parent in a level the union of its children."""
    both = peek(children, tid(), Children)
    parents[tid()] = union(both.left, both.right)


@helper
def descendants(node: int32, levels: int32, count: int32) -> Any:
    """The range of those that are some levels down, and among the first `count` nodes."""
    return range(node << levels, min((node + 1) << levels, count))


@build_kernel
def fit_subtrees(first: int32, height: int32, count: int32, boxes: array[Box]):
    """Fit some levels, with a thread for each node of the highest, which starts at `first`."""
    for level in range(height - 1, -1, -1):
        for node in descendants(first + tid(), level, count):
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
