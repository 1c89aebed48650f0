"""Operations that go through an array from its first element to its last."""

from __future__ import annotations

from typing import Any

from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone
from treadle.runtime.memory.regions import overlap
from treadle.types.scalars import int32, is_scalar
from treadle.utils.common import (
    as_row,
    check_arrays,
    check_dtype,
    check_numeric,
    checked_count,
    own_kernel,
    refuse_in_capture,
)


@own_kernel
def running_sums(values: Any, inclusive: bool, sums: Any) -> None:
    """Compute a prefix sum, in one thread."""
    total = values.dtype(0)
    for i in range(values.shape[0]):
        before = total
        total = total + values[i]
        sums[i] = total if inclusive else before


@own_kernel
def find_runs(values: Any, run_values: Any, run_lengths: Any, run_count: Any) -> None:
    """Run-length encode, in one thread."""
    runs, start = 0, 0
    for i in range(values.shape[0]):
        if i + 1 == values.shape[0] or values[i + 1] != values[i]:
            run_values[runs] = values[i]
            run_lengths[runs] = i + 1 - start
            runs, start = runs + 1, i + 1
    run_count[0] = runs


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
    launch(running_sums, 1, [source, inclusive], [target])


def runlength_encode(
    values: array[Any],
    run_values: array[Any],
    run_lengths: array[Any],
    run_count: array[Any] | None = None,
    value_count: int | None = None,
) -> Any:
    """Find the value and the length of each run of equal neighbours among the first `value_count` integers, or all.

    The number of runs is returned, or else is stored in `run_count`, which is returned.
    """
    counter = empty(1, int32, getattr(values, "device", None)) if run_count is None else run_count
    check_arrays(values=values, run_values=run_values, run_lengths=run_lengths, run_count=counter)
    if not is_scalar(values.dtype) or values.dtype.kind not in "iu":
        raise RuntimeError(f"`values` must hold integers, but is {values!r}")
    check_dtype("run_values", run_values, values.dtype)
    check_dtype("run_lengths", run_lengths, int32)
    check_dtype("run_count", counter, int32)
    count = checked_count(value_count, values.size)
    if min(run_values.size, run_lengths.size) < count:
        raise RuntimeError(f"`run_values` and `run_lengths` must each have room for {count} runs")
    if run_count is None and count:
        refuse_in_capture("runlength_encode", "run_count")
    outputs = [as_row(output, is_output=True) for output in (run_values, run_lengths, counter)]
    launch(find_runs, 1, [as_row(values)[:count]], outputs)
    return counter.list()[0] if run_count is None else run_count
