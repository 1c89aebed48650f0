"""Stable sorts of keys with their values. A radix sort finds the order, and launches apply it, so gradients follow."""

from __future__ import annotations

import operator
from typing import Any

from treadle.runtime.api.array import array
from treadle.runtime.api.creation import zeros
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import stack
from treadle.runtime.memory.layout import holds_floats, layout_of
from treadle.runtime.memory.regions import overlap
from treadle.types.scalars import int32, is_scalar, uint8, uint16, uint32, uint64
from treadle.utils.common import (
    as_row,
    building,
    check_arrays,
    check_dtype,
    checked_count,
    first_of,
)
from treadle.utils.kernels.sorting import (
    check_segments,
    gather,
    mark_segments,
    pair_up,
    restore_gaps,
    sort_by_routine,
    take_high_words,
    take_numbers,
    unpair,
)
from treadle.utils.radix import Sorter
from treadle.utils.scans import scan

WORTH_A_LOOK = 2000
"""With more keys, it pays to find out whether they all have the same high bits."""
_UNSIGNED = {dtype._size_: dtype for dtype in (uint8, uint16, uint32, uint64)}


def radix_sort_pairs(
    keys: array[Any], values: array[Any], count: int, begin_bit: int = 0, end_bit: int | None = None
) -> None:
    """Sort the first `count` keys in place, and their values with them. Equal keys keep their order.

    Only the bits of a key from `begin_bit` up to `end_bit` are compared.
    """
    keys, values = _pairs(keys, values, count)
    width = 8 * keys.dtype._size_
    end = width if end_bit is None else end_bit
    if not 0 <= begin_bit <= end <= width:
        raise RuntimeError(f"the bits from {begin_bit} up to {end} are not among those of a {width}-bit key")
    if _can_carry(keys, values):
        with building():
            _sort_with_items(keys, _as_unsigned(values), begin_bit, end)
    else:
        with building():
            pairs = _sorted(keys, None, begin_bit, end).pairs
        _reorder(keys, values, pairs)


def segmented_sort_pairs(
    keys: array[Any],
    values: array[Any],
    count: int,
    segment_start_indices: array[Any],
    segment_end_indices: array[Any] | None = None,
) -> None:
    """Sort keys and values in place within each of some ranges of the first `count`. Equal keys keep their order.

    Without `segment_end_indices`, each start but the first ends the segment before it, and the last begins none.
    """
    keys, values = _pairs(keys, values, count)
    starts = _bounds("segment_start_indices", segment_start_indices)
    if segment_end_indices is None:
        starts, ends = starts[:-1], starts[1:]
    else:
        ends = _bounds("segment_end_indices", segment_end_indices)
    if len(starts) != len(ends):
        raise RuntimeError(f"there are {len(starts)} starts of segments, but {len(ends)} ends")
    with building():
        bounds = [starts.to(keys.device), ends.to(keys.device)]
        numbers = zeros(len(keys) + 1, int32, keys.device)
        launch(mark_segments, len(starts), bounds, [numbers])
        scan(numbers, numbers, inclusive=True)
        launch(check_segments, len(starts), [*bounds, numbers])
        sorter = _sorted(keys, None, 0, 8 * keys.dtype._size_)
        launch(take_numbers, len(keys), [numbers], [sorter.pairs])
        sorter.sort(0, (2 * len(starts)).bit_length())
        launch(restore_gaps, len(keys), [sorter.pairs])
    _reorder(keys, values, sorter.pairs)


def _pairs(keys: array[Any], values: array[Any], count: int) -> tuple[array[Any], array[Any]]:
    check_arrays(keys=keys, values=values)
    if not is_scalar(keys.dtype):
        raise RuntimeError(f"`keys` must hold numbers, but is {keys!r}")
    count = checked_count(operator.index(count), min(keys.size, values.size))
    return first_of(as_row(keys, is_output=True), count), first_of(as_row(values, is_output=True), count)


def _bounds(name: str, indices: array[Any]) -> array[Any]:
    check_arrays(**{name: indices})
    check_dtype(name, indices, int32)
    if indices.ndim != 1:
        raise RuntimeError(f"`{name}` must have one dimension, not {indices.ndim}")
    return indices


def _can_carry(keys: array[Any], values: array[Any]) -> bool:
    """Whether each key and its value fit in a pair, as bits that no derivative has to follow."""
    fit = keys.dtype._size_ <= 4 and values.dtype._size_ == 4
    has_no_derivative = stack.top is EXECUTOR or not (holds_floats(keys.dtype) or holds_floats(values.dtype))
    return fit and has_no_derivative and not overlap(keys, values)


def _sort_with_items(keys: array[Any], items: array[Any], begin: int, end: int) -> None:
    bits = _as_unsigned(keys)
    if_clear, if_set = _flips(keys)
    are_words = bits.dtype is uint32 and bits.is_contiguous and items.is_contiguous
    if keys.device.is_cuda and are_words and len(keys) and begin < end:
        launch(sort_by_routine, 1, [(1 << end) - (1 << begin), if_clear, if_set], [bits, items])
    else:
        launch(unpair, len(keys), [_sorted(keys, items, begin, end).pairs, if_set, if_clear], [bits, items])


def _as_unsigned(numbers: array[Any]) -> array[Any]:
    dtype = _UNSIGNED[numbers.dtype._size_]
    layout = layout_of(dtype, numbers.shape, numbers.strides, numbers._layout.is_writable)
    return array._on(layout, numbers._memory, numbers._address)


def _flips(keys: array[Any]) -> tuple[int, int]:
    """What `flipped` takes to make keys sort as unsigned integers. In the other order, it undoes that."""
    sign = 1 << 8 * keys.dtype._size_ - 1
    return {"i": (sign, sign), "f": (sign, 2 * sign - 1)}.get(keys.dtype.kind, (0, 0))


def _sorted(keys: array[Any], items: array[Any] | None, begin: int, end: int) -> Sorter:
    """Pair keys with items, or else with their positions, and sort those by one word of the keys after the other."""
    bits, flips = _as_unsigned(keys), _flips(keys)
    if len(keys) > WORTH_A_LOOK and keys.device.is_cpu and stack.top is EXECUTOR:
        numbers = bits._values()
        end = min(end, int(numbers.min() ^ numbers.max()).bit_length())  # The higher bits are the same in all keys.
    sorter = Sorter.of_one_row(len(keys), keys.device)
    launch(pair_up, len(keys), [bits, *flips, items], [sorter.pairs])
    sorter.sort(begin, min(end, 32))
    if end > 32:
        launch(take_high_words, len(keys), [bits, *flips], [sorter.pairs])
        sorter.sort(max(begin - 32, 0), end - 32)
    return sorter


def _reorder(keys: array[Any], values: array[Any], pairs: array[Any]) -> None:
    for target, source in [(keys, clone(keys)), (values, clone(values))]:
        launch(gather, len(keys), [source, pairs], [target])
