"""Arranging items in a tree with one sort for several levels, which takes a GPU far fewer launches than `trees` does.

Each node of every third level sorts its items along one axis. That cuts them into slabs, one for each descendant three
levels down. A node's items start at its first slot, and padding fills the rest of its slots.
"""

from treadle.geometry.kernels.sorting import key_of_float
from treadle.geometry.kernels.trees import leaf_of, longest_axis, position_of, slot_of
from treadle.geometry.queries.access import highest_bit
from treadle.geometry.queries.boxes import union
from treadle.geometry.queries.intrinsics import either, peek
from treadle.geometry.records import Box
from treadle.library.definitions import helper
from treadle.library.intrinsics import tid
from treadle.runtime.api.array import array
from treadle.types.named import vec3
from treadle.types.scalars import int32, uint32, uint64
from treadle.utils.common import build_kernel
from treadle.utils.kernels.radix import Pairs, item_of, paired

SAMPLES = 8
SAMPLED = tuple((k + k * 0.618 % 1.0) / SAMPLES for k in range(SAMPLES))
"""Where a node looks to choose its axis, as parts of its size. Even steps could all meet one column of a grid."""
PADDING = 0xFFFFFFFF


@helper
def item_at(position: int32, slot: int32, count: int32, pairs: array[uint64], sorted_width: int32) -> int32:
    """The item at a position, in the node around a slot. `sorted_width` is 0 before the first sort."""
    first = slot & -sorted_width
    pair = peek(pairs, first + position - position_of(first, count, len(pairs)))
    return either(sorted_width == 0, position, int32(item_of(pair)))


@build_kernel
def list_offsets(centres: array[vec3], earlier: array[uint64], sorted_width: int32, width: int32, pairs: Pairs):
    """Give each node of some width its items. A key is a node's number in its row, and then an offset along its axis.

    A sort compares only the first bits. So the offset is from one of the node's items, and is a float.
    """
    row, k = tid()
    count, slot = len(centres), row * pairs.shape[1] + k
    start, end = [position_of((slot & -width) + step, count, len(earlier)) for step in (0, width)]
    positions = [start + int32(part * float(end - start)) for part in SAMPLED]
    samples = [peek(centres, item_at(at, slot, count, earlier, sorted_width)) for at in positions]
    origin = samples[SAMPLES // 2]
    box = Box(origin, origin)
    for sample in samples:
        box = union(box, Box(sample, sample))
    position = start + (slot & (width - 1))
    item = item_at(min(position, end - 1), slot, count, earlier, sorted_width)
    offset = key_of_float((peek(centres, item) - origin)[longest_axis(box.upper - box.lower)])
    long_key = paired(either(position < end, offset, uint32(PADDING)), k >> highest_bit(width))
    pairs[row, k] = paired(uint32(long_key >> uint64(highest_bit(pairs.shape[1]) - highest_bit(width))), item)


@build_kernel
def take_items(pairs: array[uint64], sorted_width: int32, items: array[int32]):
    """Store the items in the order of the heap."""
    position, count, slots = tid(), len(items), len(pairs)
    slot = slot_of(position, count, slots)
    items[leaf_of(position, count, slots)] = item_at(position, slot, count, pairs, sorted_width)
