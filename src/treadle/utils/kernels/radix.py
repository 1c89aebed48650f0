"""A stable radix sort of pairs, from the lowest digit up. A pair is one word: a key in its low half, and an item.

Each thread takes one run of a row. It counts the digits there, a prefix sum over all the counts says where its pairs
with each digit go, and it moves them. A GPU does the same with blocks: see `backends/cuda/radix.py`.
"""

from typing import Any

from treadle.ir import ops
from treadle.library.definitions import helper
from treadle.library.intrinsics import primitive, tid
from treadle.runtime.api.array import array, array2d, array3d
from treadle.types.composites import vector
from treadle.types.scalars import int32, uint32, uint64
from treadle.utils.common import build_kernel, run_kernel
from treadle.utils.routines import WithRoutine

BATCH = 4
"""So many pairs are loaded at once, since some processors let no load pass a store whose address is not yet known."""

Batch = vector(BATCH, uint64)
Pairs, Batches = array2d[uint64], array2d[Batch]


@helper
def paired(key: uint32, item: Any) -> uint64:
    """A key with an item of 32 bits."""
    return uint64(key) | (uint64(uint32(item)) << 32)


@helper
def item_of(pair: uint64) -> uint32:
    """The item of a pair."""
    return uint32(pair >> 32)


@helper
def digit_of(pair: uint64, shift: uint64, counters: array3d[uint32]) -> uint32:
    """The digit of a key at `shift`, in the radix that there are counters for."""
    return uint32(primitive(ops.SHR, pair, shift)) & uint32(counters.shape[2] - 1)


@helper
def batches_of(run: int32, runs: int32, count: int32) -> Any:
    """The range of batches in a run. The last run also takes the pairs that follow the last batch."""
    length = count // BATCH // runs + 1
    return range(uint32(run * length), uint32(min((run + 1) * length, count // BATCH)))


@helper
def rest_of(run: int32, runs: int32, count: int32) -> Any:
    """The range of the pairs that a run takes beyond its batches."""
    return range(count & -BATCH, count if run == runs - 1 else 0)


@run_kernel
def count_digits(
    pairs: Pairs, batches: Batches, count: int32, shift: uint64, counters: array3d[uint32], counts: array[uint32]
):
    """Make a histogram of the digits in each run, and list those by row, then by digit, and then by run."""
    row, run = tid()
    runs, radix = counters.shape[1], counters.shape[2]
    for digit in range(radix):
        counters[row, run, digit] = uint32(0)
    for batch in batches_of(run, runs, count):
        for pair in batches[row, batch]:
            counters[row, run, digit_of(pair, shift, counters)] += uint32(1)
    for k in rest_of(run, runs, count):
        counters[row, run, digit_of(pairs[row, k], shift, counters)] += uint32(1)
    for digit in range(radix):
        counts[uint32((row * radix + digit) * runs + run)] = counters[row, run, digit]


@helper
def next_place(places: array[uint32], digit: uint32) -> uint32:
    """Return the place of the next pair with a digit, and advance it."""
    place = places[digit]
    places[digit] = place + uint32(1)
    return place


@run_kernel
def move_by_digit(
    pairs: Pairs,
    batches: Batches,
    count: int32,
    shift: uint64,
    places: array[uint32],
    counters: array3d[uint32],
    moved: Pairs,
):
    """Scatter each run's pairs to the places of their digits."""
    row, run = tid()
    runs, radix = counters.shape[1], counters.shape[2]
    for digit in range(radix):
        counters[row, run, digit] = places[uint32((row * radix + digit) * runs + run)] - uint32(row * count)
    for k in batches_of(run, runs, count):
        batch = batches[row, k]
        for pair, place in [(pair, next_place(counters[row, run], digit_of(pair, shift, counters))) for pair in batch]:
            moved[row, place] = pair
    for i in rest_of(run, runs, count):
        moved[row, next_place(counters[row, run], digit_of(pairs[row, i], shift, counters))] = pairs[row, i]


@build_kernel
def move_by_rank(pairs: Pairs, count: int32, mask: uint32, moved: Pairs):
    """Move each pair to its rank, found by comparing it with all the others."""
    row, position = tid()
    if position >= count:
        return
    pair, rank = pairs[row, position], 0
    key = uint32(pair) & mask
    for k in range(count):
        other = uint32(pairs[row, k]) & mask
        rank += int32((other < key) | ((other == key) & (k < position)))
    moved[row, rank] = pair


move_by_routine = WithRoutine(move_by_rank, "SortOfPairs")
