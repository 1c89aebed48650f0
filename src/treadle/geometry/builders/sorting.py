"""Prefix sums and a stable radix sort."""

from __future__ import annotations

from typing import Any

from treadle.geometry.kernels.sorting import (
    SORTED_RUN,
    SUMMED_RUN,
    add_up_runs,
    count_digits,
    move_by_digit,
    move_by_rank,
    sum_within_runs,
    take_keys,
)
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty, empty_like, zeros
from treadle.runtime.api.launching import launch
from treadle.types.scalars import int32

MAX_DIGIT_BITS = 8
MAX_RANKED = 1000
"""Up to this many keys, comparing each with all the others is quicker than the launches of a radix sort."""


def sums_before(values: array[Any]) -> array[Any]:
    """For each element of a contiguous array of integers, the sum of those before it."""
    flat = values.flatten()
    sums = empty_like(values)
    runs = -(-values.size // SUMMED_RUN)
    starts = zeros(runs, int32, values.device)
    if runs > 1:
        launch(add_up_runs, runs, [flat], [starts])
        starts = sums_before(starts)
    launch(sum_within_runs, runs, [flat, starts], [sums.flatten()])
    return sums


def sorted_by_key(pairs: array[Any], bits: int = 32) -> array[Any]:
    """Sort each row by the lowest `bits` of its keys, which are all that are set. `pairs` is overwritten."""
    moved = empty_like(pairs)
    if pairs.shape[1] <= MAX_RANKED:
        launch(move_by_rank, pairs.shape, [pairs], [moved])
        return moved
    passes = -(-bits // MAX_DIGIT_BITS)
    digit_bits = -(-bits // max(passes, 1))
    rows = pairs.shape[0]
    runs = -(-pairs.shape[1] // SORTED_RUN)
    counts = empty((rows, 1 << digit_bits, runs), int32, pairs.device)
    for shift in (digit_bits * k for k in range(passes)):
        counts.zero_()
        launch(count_digits, (rows, runs), [pairs, shift], [counts])
        launch(move_by_digit, (rows, runs), [pairs, shift], [sums_before(counts), moved])
        pairs, moved = moved, pairs
    return pairs


def sorted_by_group(pairs: array[Any], groups: array[Any]) -> array[Any]:
    """Sort each row by the groups of its items."""
    launch(take_keys, pairs.shape, [groups], [pairs])
    return sorted_by_key(pairs)
