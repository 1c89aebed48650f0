"""Running sums and a stable radix sort. Each thread goes through one run of consecutive elements."""

from treadle.geometry.kernels.common import BATCHES, build_kernel, run_kernel
from treadle.geometry.queries.intrinsics import peek
from treadle.ir import ops
from treadle.library.definitions import helper
from treadle.library.intrinsics import cast, primitive, tid
from treadle.runtime.arrays.array import array, array2d, array3d
from treadle.runtime.arrays.creation import empty, empty_like, zeros
from treadle.runtime.launches.launching import launch
from treadle.types.named import vec2ui
from treadle.types.scalars import float32, int32, uint32

# Neither is a power of two, or the runs of neighbouring threads would compete for the same lines of the cache.
SUMMED_RUN, SORTED_RUN = 240, 1000
MAX_DIGIT_BITS = 8
MAX_RANKED = 1000
"""Up to this many keys, comparing each with all the others is quicker than the launches of a radix sort."""

Pairs = array2d[vec2ui]
"""Rows of keys, each with an item."""


@helper
def key_of_int(x: int32) -> uint32:
    return uint32(x) ^ uint32(1 << 31)


@helper
def key_of_float(x: float32) -> uint32:
    bits = cast(x, int32)
    return key_of_int(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@run_kernel
def add_up_runs(values: array[int32], totals: array[int32]):
    run, total = tid(), 0
    for k in range(SUMMED_RUN):
        if run * SUMMED_RUN + k >= len(values):
            break
        total += values[run * SUMMED_RUN + k]
    totals[run] = total


@run_kernel
def sum_within_runs(values: array[int32], starts: array[int32], sums: array[int32]):
    run = tid()
    total = starts[run]
    for k in range(SUMMED_RUN):
        if run * SUMMED_RUN + k >= len(values):
            break
        sums[run * SUMMED_RUN + k] = total
        total += values[run * SUMMED_RUN + k]


def sums_before(values: array) -> array:
    """For each element of a contiguous array of integers, the sum of those before it."""
    flat, sums, runs = values.flatten(), empty_like(values), -(-values.size // SUMMED_RUN)
    starts = zeros(runs, int32, values.device)
    if runs > 1:
        launch(add_up_runs, runs, [flat], [starts])
        starts = sums_before(starts)
    launch(sum_within_runs, runs, [flat, starts], [sums.flatten()])
    return sums


@helper
def digit_of(pair: vec2ui, shift: uint32, table: array3d[int32]) -> uint32:
    return primitive(ops.SHR, pair[0], shift) & uint32(table.shape[1] - 1)


@run_kernel
def count_digits(pairs: Pairs, shift: uint32, counts: array3d[int32]):
    row, run = tid()
    first, end = run * SORTED_RUN, min((run + 1) * SORTED_RUN, pairs.shape[1])
    for batch in BATCHES:
        while first + len(batch) <= end:
            for digit in [digit_of(peek(pairs[row], first + k), shift, counts) for k in batch]:
                counts[row, digit, run] += 1
            first += len(batch)


@helper
def with_place(pair: vec2ui, shift: uint32, places: array3d[int32], row: int32, run: int32) -> tuple[vec2ui, int32]:
    place = places[row, digit_of(pair, shift, places), run]
    places[row, digit_of(pair, shift, places), run] = place + 1
    return pair, place


@run_kernel
def move_by_digit(pairs: Pairs, shift: uint32, places: array3d[int32], moved: Pairs):
    row, run = tid()
    first, end = run * SORTED_RUN, min((run + 1) * SORTED_RUN, pairs.shape[1])
    for batch in BATCHES:
        while first + len(batch) <= end:
            for pair, place in [with_place(peek(pairs[row], first + k), shift, places, row, run) for k in batch]:
                moved[row, uint32(place - row * pairs.shape[1])] = pair
            first += len(batch)


@build_kernel
def move_by_rank(pairs: Pairs, moved: Pairs):
    row, position = tid()
    pair, rank = pairs[row, position], 0
    for k in range(pairs.shape[1]):
        other = peek(pairs[row], k)[0]
        rank += int32((other < pair[0]) | ((other == pair[0]) & (k < position)))
    moved[row, rank] = pair


def sorted_by_key(pairs: array, bits: int = 32) -> array:
    """Sort each row by the lowest `bits` of its keys, which are all that are set. `pairs` is overwritten."""
    moved = empty_like(pairs)
    if pairs.shape[1] <= MAX_RANKED:
        launch(move_by_rank, pairs.shape, [pairs], [moved])
        return moved
    passes = -(-bits // MAX_DIGIT_BITS)
    digit_bits, rows, runs = -(-bits // max(passes, 1)), pairs.shape[0], -(-pairs.shape[1] // SORTED_RUN)
    counts = empty((rows, 1 << digit_bits, runs), int32, pairs.device)
    for shift in (digit_bits * k for k in range(passes)):
        counts.zero_()
        launch(count_digits, (rows, runs), [pairs, shift], [counts])
        launch(move_by_digit, (rows, runs), [pairs, shift], [sums_before(counts), moved])
        pairs, moved = moved, pairs
    return pairs


@build_kernel
def take_keys(keys: array[int32], pairs: Pairs):
    row, k = tid()
    pairs[row, k][0] = key_of_int(keys[pairs[row, k][1]])


def sorted_by_group(pairs: array, groups: array) -> array:
    """Sort each row by the groups of its items."""
    launch(take_keys, pairs.shape, [groups], [pairs])
    return sorted_by_key(pairs)


@build_kernel
def gather_groups(order: array[int32], groups: array[int32], gathered: array[int32]):
    gathered[tid()] = groups[order[tid()]]
