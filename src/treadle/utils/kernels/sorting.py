"""From keys and values to the pairs of a radix sort, and back."""

from typing import Any

from treadle.ir import ops
from treadle.library.definitions import helper
from treadle.library.intrinsics import reporting, require, tid
from treadle.runtime.api.array import array
from treadle.types.scalars import int32, uint32, uint64
from treadle.utils.common import build_kernel, own_kernel
from treadle.utils.kernels.radix import Pairs, item_of, paired
from treadle.utils.routines import WithRoutine


@helper
def flipped(bits: Any, if_clear: uint64, if_set: uint64) -> Any:
    """Flip some bits of an unsigned integer, which are chosen by its highest one."""
    word = type(bits)
    return bits ^ (word(if_set) if bits > ~word(0) >> 1 else word(if_clear))


@build_kernel
def pair_up(keys: Any, if_clear: uint64, if_set: uint64, items: array[uint32], pairs: Pairs) -> None:
    """Pair the low word of each key with its item or, without items, with its position."""
    i = tid()
    pairs[0, i] = paired(uint32(flipped(keys[i], if_clear, if_set)), items[i] if len(items) > 0 else uint32(i))


@build_kernel
def unpair(pairs: Pairs, if_clear: uint64, if_set: uint64, keys: Any, items: array[uint32]) -> None:
    """Undo `pair_up`."""
    i = tid()
    keys[i] = flipped(keys.dtype(pairs[0, i]), if_clear, if_set)
    items[i] = item_of(pairs[0, i])


@build_kernel
def sort_by_insertion(
    mask: uint32, if_clear: uint64, if_set: uint64, keys: array[uint32], items: array[uint32]
) -> None:
    """Sort keys and their items where they are, in one thread."""
    for last in range(len(keys)):
        for k in range(last, 0, -1):
            before, after = [flipped(keys[at], if_clear, if_set) & mask for at in (k - 1, k)]
            if before > after:
                keys[k - 1], keys[k] = keys[k], keys[k - 1]
                items[k - 1], items[k] = items[k], items[k - 1]


sort_by_routine = WithRoutine(sort_by_insertion, "SortInPlace")


@build_kernel
def take_high_words(keys: array[uint64], if_clear: uint64, if_set: uint64, pairs: Pairs) -> None:
    """Give each pair the high word of its item's key."""
    item = item_of(pairs[0, tid()])
    pairs[0, tid()] = paired(uint32(flipped(keys[item], if_clear, if_set) >> 32), item)


require_range = reporting(ops.Fault(ValueError, "segment {value} is not a range of {size} keys"))


@build_kernel
def mark_segments(starts: array[int32], ends: array[int32], marks: array[int32]) -> None:
    """Mark the bounds of the segments. Prefix sums of that give odd numbers to those, and even ones to the gaps."""
    start, end, count = starts[tid()], ends[tid()], len(marks) - 1
    require_range((start >= 0) & (start <= end) & (end <= count), tid(), count)
    if start < end:
        marks[start] += 1
        marks[end] += 1


@build_kernel
def check_segments(starts: array[int32], ends: array[int32], numbers: array[int32]) -> None:
    """No bound lies within a segment, and at its start only the end of another."""
    start, end = starts[tid()], ends[tid()]
    if start < end:
        number, before = numbers[start], numbers[start - 1] if start > 0 else 0
        is_alone = (number == numbers[end - 1]) & (number == (before + 1) | 1)
        require(is_alone, tid(), ValueError, "the segments of a sort must not overlap, as segment {value} does")


@build_kernel
def take_numbers(numbers: array[int32], pairs: Pairs) -> None:
    """Give each pair the number of its segment as a key."""
    item = item_of(pairs[0, tid()])
    pairs[0, tid()] = paired(uint32(numbers[item]), item)


@build_kernel
def restore_gaps(pairs: Pairs) -> None:
    """Put back the items that are in no segment."""
    if pairs[0, tid()] & uint64(1) == 0:
        pairs[0, tid()] = paired(uint32(0), tid())


@own_kernel
def gather(source: Any, pairs: Pairs, target: Any) -> None:
    """Put elements in the order of the pairs' items."""
    i = tid()
    target[i] = source[item_of(pairs[0, i])]
