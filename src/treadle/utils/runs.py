"""Run-length encoding. A prefix sum over the ends of the runs gives each its number."""

from __future__ import annotations

from typing import Any

from treadle.backends.cpu.pool import worker_count
from treadle.library.intrinsics import tid
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone
from treadle.runtime.memory.regions import overlap
from treadle.types.scalars import int32, is_scalar, uint32
from treadle.utils.common import (
    as_row,
    build_kernel,
    building,
    check_arrays,
    check_dtype,
    checked_count,
    first_of,
    refuse_in_capture,
    scratches,
)
from treadle.utils.scans import is_short, scan

FEWEST_CORES = 3
"""With fewer, one pass in one thread is quicker than several that are shared."""


@build_kernel
def encode_all(values: Any, run_values: Any, run_lengths: array[int32], run_count: array[int32]) -> None:
    """Encode an array in one thread. Each element updates its run, which costs less than to guess if it is the last."""
    run, length, previous = -1, 0, values.dtype(0)
    for i in range(len(values)):
        value = values[i]
        is_first = (i == 0) | (value != previous)
        run, length, previous = run + int32(is_first), (length & (int32(is_first) - 1)) + 1, value
        run_values[uint32(run)], run_lengths[uint32(run)] = value, length
    run_count[0] = run + 1


@build_kernel
def mark_ends(values: Any, marks: array[int32]) -> None:
    """Mark the last element of each run with 1."""
    i, last = tid(), len(values) - 1
    marks[i] = int32((i == last) | (values[i] != values[min(i + 1, last)]))


@build_kernel
def note_ends(values: Any, ended: array[int32], run_values: Any, ends: array[int32]) -> None:
    """Store the value and the end of each run. `ended` counts the runs that have ended, up to each element."""
    i = tid()
    run = ended[i - 1] if i > 0 else 0
    if ended[i] > run:
        run_values[uint32(run)] = values[i]
        ends[uint32(run)] = i + 1


@build_kernel
def measure_runs(ended: array[int32], ends: array[int32], run_lengths: array[int32], run_count: array[int32]) -> None:
    """Turn the ends of the runs into their lengths."""
    run, count = tid(), ended[len(ended) - 1]
    if run < count:
        run_lengths[run] = ends[run] - (ends[run - 1] if run > 0 else 0)
        if run == 0:
            run_count[0] = count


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
    values = first_of(as_row(values), count)
    if any(overlap(values, output) for output in outputs):
        values = clone(values)
    with building():
        if is_short(values) or (values.device.is_cpu and worker_count() < FEWEST_CORES):
            launch(encode_all, 1, [values], outputs)
        else:
            _encode(values, *outputs)
    return counter.list()[0] if run_count is None else run_count


def _encode(values: array[Any], run_values: array[Any], run_lengths: array[Any], run_count: array[Any]) -> None:
    ended, ends = scratches(values.device, *[(values.shape, int32)] * 2)
    launch(mark_ends, len(values), [values], [ended])
    scan(ended, ended, inclusive=True)
    launch(note_ends, len(values), [values, ended], [run_values, ends])
    launch(measure_runs, len(values), [ended, ends], [run_lengths, run_count])
