"""Stable sorts of keys with their values. NumPy finds the order, and launches apply it, so gradients follow."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.library.public import tid
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone
from treadle.runtime.commands.command import Custom
from treadle.runtime.commands.handlers import submit
from treadle.types.scalars import int32, is_scalar
from treadle.utils.common import as_row, check_arrays, check_dtype, checked_count, own_kernel


@own_kernel
def gather(source: Any, order: Any, target: Any) -> None:
    """Set `target[i]` to `source[order[i]]`."""
    i = tid()
    target[i] = source[order[i]]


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
    _reorder(keys, values, lambda: _order_of_bits(_ordered_bits(keys), begin_bit, end))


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
    _reorder(keys, values, lambda: _order_in_segments(keys, starts._values(), ends._values()), starts, ends)


def _pairs(keys: array[Any], values: array[Any], count: int) -> tuple[array[Any], array[Any]]:
    check_arrays(keys=keys, values=values)
    if not is_scalar(keys.dtype):
        raise RuntimeError(f"`keys` must hold numbers, but is {keys!r}")
    count = checked_count(operator.index(count), min(keys.size, values.size))
    return as_row(keys, is_output=True)[:count], as_row(values, is_output=True)[:count]


def _bounds(name: str, indices: array[Any]) -> array[Any]:
    check_arrays(**{name: indices})
    check_dtype(name, indices, int32)
    if indices.ndim != 1:
        raise RuntimeError(f"`{name}` must have one dimension, not {indices.ndim}")
    return indices


def _reorder(keys: array[Any], values: array[Any], find_order: Callable[[], NDArray[Any]], *bounds: array[Any]) -> None:
    order = empty(len(keys), int32, keys.device)
    submit(Custom("a sort", lambda: order.assign(find_order().astype(np.int32)), [keys, *bounds], [order]))
    for target, source in [(keys, clone(keys)), (values, clone(values))]:
        launch(gather, len(order), [source, order], [target])


def _ordered_bits(keys: array[Any]) -> NDArray[np.uint64]:
    """Unsigned integers that are in the order of the keys."""
    size = keys.dtype._size_
    bits = keys._values().view(f"u{size}").astype(np.uint64)
    sign = np.uint64(1 << 8 * size - 1)
    everything = np.uint64((1 << 8 * size) - 1)
    if keys.dtype.kind in "if":
        bits ^= np.where(bits & sign, everything, sign) if keys.dtype.kind == "f" else sign
    return bits


def _order_of_bits(bits: NDArray[Any], begin: int, end: int) -> NDArray[Any]:
    bits = bits >> np.uint64(begin) & np.uint64((1 << end - begin) - 1)
    if end - begin > 32:
        return np.argsort(bits, kind="stable")
    # With its position in the low half each key is unique, so NumPy's fastest sort will do, which is not stable.
    return np.sort(bits << np.uint64(32) | np.arange(len(bits), dtype=np.uint64)).astype(np.uint32)


def _order_in_segments(keys: array[Any], starts: NDArray[Any], ends: NDArray[Any]) -> NDArray[Any]:
    if (wrong := np.flatnonzero((starts < 0) | (ends < starts) | (ends > len(keys)))).size:
        k = wrong[0]
        raise ValueError(f"segment {k} runs from {starts[k]} to {ends[k]}, which is not a range of {len(keys)} keys")
    by_start = np.flatnonzero(ends > starts)[np.argsort(starts[ends > starts])]
    starts, ends = starts[by_start], ends[by_start]
    if (starts[1:] < ends[:-1]).any():
        raise ValueError("the segments of a sort must not overlap")
    lengths = ends - starts
    segments = np.repeat(np.arange(len(starts)), lengths)
    covered = np.arange(len(segments)) + (ends - np.cumsum(lengths))[segments]
    order = np.arange(len(keys))
    order[covered] = covered[np.lexsort((_ordered_bits(keys)[covered], segments))]
    return order
