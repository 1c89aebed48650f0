"""The kernels of prefix sums and radix sorts. Each thread goes through one run of consecutive elements."""

from treadle.geometry.kernels.common import BATCHES, build_kernel, run_kernel
from treadle.geometry.queries.intrinsics import peek
from treadle.ir import ops
from treadle.library.definitions import helper
from treadle.library.intrinsics import cast, primitive, tid
from treadle.runtime.api.array import array, array2d, array3d
from treadle.types.named import vec2ui
from treadle.types.scalars import float32, int32, uint32

# Neither is a power of two, or the runs of neighbouring threads would compete for the same lines of the cache.
SUMMED_RUN, SORTED_RUN = 240, 1000

Pairs = array2d[vec2ui]
"""Rows of keys, each with an item."""


@helper
def key_of_int(x: int32) -> uint32:
    """An unsigned key that sorts as the integer does."""
    return uint32(x) ^ uint32(1 << 31)


@helper
def key_of_float(x: float32) -> uint32:
    """An unsigned key that sorts as the float does."""
    bits = cast(x, int32)
    return key_of_int(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@run_kernel
def add_up_runs(values: array[int32], totals: array[int32]):
    """Sum each run."""
    run, total = tid(), 0
    for k in range(SUMMED_RUN):
        if run * SUMMED_RUN + k >= len(values):
            break
        total += values[run * SUMMED_RUN + k]
    totals[run] = total


@run_kernel
def sum_within_runs(values: array[int32], starts: array[int32], sums: array[int32]):
    """Compute the exclusive prefix sums of each run, from the sum of all before it."""
    run = tid()
    total = starts[run]
    for k in range(SUMMED_RUN):
        if run * SUMMED_RUN + k >= len(values):
            break
        sums[run * SUMMED_RUN + k] = total
        total += values[run * SUMMED_RUN + k]


@helper
def digit_of(pair: vec2ui, shift: uint32, table: array3d[int32]) -> uint32:
    """The digit of a key at `shift`, in the radix that `table` is sized for."""
    return primitive(ops.SHR, pair[0], shift) & uint32(table.shape[1] - 1)


@run_kernel
def count_digits(pairs: Pairs, shift: uint32, counts: array3d[int32]):
    """Make a histogram of the digits in each run."""
    row, run = tid()
    first, end = run * SORTED_RUN, min((run + 1) * SORTED_RUN, pairs.shape[1])
    for batch in BATCHES:
        while first + len(batch) <= end:
            for digit in [digit_of(peek(pairs[row], first + k), shift, counts) for k in batch]:
                counts[row, digit, run] += 1
            first += len(batch)


@helper
def with_place(pair: vec2ui, shift: uint32, places: array3d[int32], row: int32, run: int32) -> tuple[vec2ui, int32]:
    """Return a pair with its destination, and advance the counter of its digit."""
    place = places[row, digit_of(pair, shift, places), run]
    places[row, digit_of(pair, shift, places), run] = place + 1
    return pair, place


@run_kernel
def move_by_digit(pairs: Pairs, shift: uint32, places: array3d[int32], moved: Pairs):
    """Scatter each run's pairs to the places of their digits."""
    row, run = tid()
    first, end = run * SORTED_RUN, min((run + 1) * SORTED_RUN, pairs.shape[1])
    for batch in BATCHES:
        while first + len(batch) <= end:
            for pair, place in [with_place(peek(pairs[row], first + k), shift, places, row, run) for k in batch]:
                moved[row, uint32(place - row * pairs.shape[1])] = pair
            first += len(batch)


@build_kernel
def move_by_rank(pairs: Pairs, moved: Pairs):
    """Move each pair to its rank, found by comparing it with all the others."""
    row, position = tid()
    pair, rank = pairs[row, position], 0
    for k in range(pairs.shape[1]):
        other = peek(pairs[row], k)[0]
        rank += int32((other < pair[0]) | ((other == pair[0]) & (k < position)))
    moved[row, rank] = pair


@build_kernel
def take_keys(keys: array[int32], pairs: Pairs):
    """Give each pair the key of its item."""
    row, k = tid()
    pairs[row, k][0] = key_of_int(keys[pairs[row, k][1]])


@build_kernel
def gather_groups(order: array[int32], groups: array[int32], gathered: array[int32]):
    """Set `gathered[i]` to `groups[order[i]]`."""
    gathered[tid()] = groups[order[tid()]]
