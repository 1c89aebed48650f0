"""Prefix sums. Each thread adds up a short run, the totals are scanned in the same way, and each run starts from one.

A run is loaded as one vector or matrix, so the CPU transposes the runs of a vector of threads in its registers. Where
no derivative is needed, a GPU has a quicker way: see `backends/cuda/scans.py`.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from treadle.library.definitions import helper
from treadle.library.intrinsics import tid
from treadle.library.precision import converted
from treadle.runtime.api.array import array
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone, copy
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import stack
from treadle.runtime.memory.layout import layout_of
from treadle.runtime.memory.regions import overlap
from treadle.types.composites import is_composite, matrix, scalar_of, vector, with_scalar
from treadle.types.scalars import HALVES, float32, int32
from treadle.utils.common import as_row, check_arrays, check_dtype, check_numeric, own_kernel
from treadle.utils.routines import WithRoutine

RUN_SCALARS = 32
SHORTEST_RUN = 4
SERIAL_ON_CPU, SERIAL_ON_GPU = 1 << 15, 1 << 7
"""One thread scans up to this many elements, sooner than more launches would."""


@helper
def scan_from(first: int32, total: Any, values: Any, inclusive: bool, sums: Any) -> None:
    """Scan to the end, from the element `first`, before which the sum is `total`."""
    for i in range(first, len(values)):
        before = total
        total = total + converted(values[i], total.dtype)
        sums[i] = converted(total if inclusive else before, values[i].dtype)


@own_kernel
def scan_all(values: Any, inclusive: bool, sums: Any) -> None:
    """Scan an array in one thread."""
    scan_from(0, values.dtype(0), values, inclusive, sums)


scan_by_routine = WithRoutine(scan_all, "Scan")


@own_kernel
def add_up_runs(runs: Any, totals: Any) -> None:
    """Sum each run."""
    totals[tid()] = sum(converted(runs[tid()], totals.dtype(0).dtype))


@own_kernel
def scan_runs(runs: Any, starts: Any, inclusive: bool, sums: Any) -> None:
    """Scan each run, from the sum of all before it."""
    total = starts[tid()]
    run = converted(runs[tid()], total.dtype)
    for k, term in enumerate(run):
        before = total
        total = total + term
        run[k] = total if inclusive else before
    sums[tid()] = sums.dtype(run)


@own_kernel
def scan_rest(runs: Any, starts: Any, values: Any, inclusive: bool, sums: Any) -> None:
    """Scan what follows the last whole run, in one thread."""
    scan_from(len(runs) * len(runs.dtype()), starts[len(runs)], values, inclusive, sums)


def array_scan(in_array: array[Any], out_array: array[Any], inclusive: bool = True) -> None:
    """Set each element of `out_array` to the sum of `in_array` up to there: with that element, if `inclusive`."""
    check_arrays(in_array=in_array, out_array=out_array)
    check_numeric("in_array", in_array)
    check_dtype("out_array", out_array, in_array.dtype)
    if in_array.size != out_array.size:
        raise RuntimeError(f"`in_array` has {in_array.size} elements, but `out_array` has {out_array.size}")
    source = as_row(in_array)
    target = as_row(out_array, is_output=True)
    if overlap(source, target) and (source.ptr, source.strides) != (target.ptr, target.strides):
        source = clone(source)
    scan(source, target, inclusive)


def is_short(values: array[Any]) -> bool:
    """Whether one thread had best go through it all."""
    return len(values) <= _most_in_series(values)


def _most_in_series(values: array[Any]) -> int:
    return SERIAL_ON_CPU if values.device.is_cpu else SERIAL_ON_GPU


def scan(values: array[Any], sums: array[Any], inclusive: bool) -> None:
    """The arrays have one dimension, and are the same or do not overlap."""
    if values.device.is_cuda and len(values) and scalar_of(values.dtype).bits >= 32 and not _may_need_gradient(values):
        launch(scan_by_routine, 1, [values, inclusive], [sums])
    elif is_short(values):
        launch(scan_all, 1, [values, inclusive], [sums])
    elif sums.is_contiguous:
        _scan_in_runs(values.contiguous(), sums, inclusive)
    else:
        dense = clone(values, requires_grad=_may_need_gradient(values))
        _scan_in_runs(dense, dense, inclusive)
        copy(sums, dense)


def _scan_in_runs(values: array[Any], sums: array[Any], inclusive: bool) -> None:
    term, run, total = _types(values.dtype)
    if term is not values.dtype:
        values, sums = (row._view(row.shape, None, dtype=term) for row in (values, sums))
    count = len(values) // run._shape_[0]
    # A longer rest costs little, and arrays of similar lengths then share the plans of their launches.
    count -= count % max(_most_in_series(values) // (4 * run._shape_[0]), 1)
    runs, summed_runs = (row._view((count,), None, dtype=run) for row in (values, sums))
    starts = array._blank(layout_of(total, (count + 1,)), values.device, _may_need_gradient(values))
    launch(add_up_runs, count, [runs], [starts])
    scan(starts, starts, inclusive=False)
    launch(scan_runs, count, [runs, starts, inclusive], [summed_runs])
    launch(scan_rest, 1, [runs, starts, values, inclusive], [sums])


@cache
def _types(dtype: Any) -> tuple[Any, Any, Any]:
    """Those of a term, of a run of terms, and of their total."""
    scalar = scalar_of(dtype)
    size = dtype._size_ // scalar._size_
    length = max(RUN_SCALARS // size, SHORTEST_RUN)
    is_flat = not is_composite(dtype)
    term, run = (dtype, vector(length, scalar)) if is_flat else (vector(size, scalar), matrix((length, size), scalar))
    return term, run, with_scalar(term, float32) if scalar in HALVES else term


def _may_need_gradient(values: array[Any]) -> bool:
    """The user's arrays may get their gradients after the recording."""
    return scalar_of(values.dtype).kind == "f" and stack.top is not EXECUTOR
