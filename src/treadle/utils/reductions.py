"""Sums and inner products, over a whole array or along one axis."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from treadle.ir import ops
from treadle.library.definitions import helper
from treadle.library.intrinsics import components, primitive, tid
from treadle.runtime.api.array import array
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.memory.layout import layout_of
from treadle.runtime.memory.regions import overlap
from treadle.runtime.transforms.host_reads import read_from
from treadle.types.composites import scalar_of
from treadle.types.datatypes import NumericType
from treadle.types.scalars import int32
from treadle.utils.common import (
    as_row,
    check_arrays,
    check_dtype,
    check_numeric,
    checked_count,
    own_kernel,
    refuse_in_capture,
)

WARP, FEWEST_TERMS, MOST_THREADS = 32, 16, 1 << 17
"""A GPU divides a long sum among threads, each of which adds up some terms before it adds to the result."""


@helper
def _inner(a: Any, b: Any) -> Any:
    return sum(components(primitive(ops.MUL, a, b)))


@own_kernel
def sum_all(values: Any, out: Any) -> None:
    """Add one element to `out[0]`."""
    out[0] += values[tid()]


@own_kernel
def inner_all(a: Any, b: Any, out: Any) -> None:
    """Add the dot product of one pair of elements to `out[0]`."""
    i = tid()
    out[0] += _inner(a[i], b[i])


@own_kernel
def sum_along(values: Any, out: Any) -> None:
    """Sum along the first of four axes."""
    i, j, k = tid()
    total = out.dtype(0)
    for n in range(values.shape[0]):
        total += values[n, i, j, k]
    out[0, i, j, k] = total


@own_kernel
def inner_along(a: Any, b: Any, out: Any) -> None:
    """Sum dot products along the first of four axes."""
    i, j, k = tid()
    total = out.dtype(0)
    for n in range(a.shape[0]):
        total += _inner(a[n, i, j, k], b[n, i, j, k])
    out[0, i, j, k] = total


@own_kernel
def sum_in_parts(values: Any, parts: int32, out: Any) -> None:
    """Add one part of a sum along the first of four axes."""
    i, j, k, part = tid()
    total = out.dtype(0)
    for n in range(part, values.shape[0], parts):
        total += values[n, i, j, k]
    out[0, i, j, k] += total


@own_kernel
def inner_in_parts(a: Any, b: Any, parts: int32, out: Any) -> None:
    """Add one part of a sum of dot products along the first of four axes."""
    i, j, k, part = tid()
    total = out.dtype(0)
    for n in range(part, a.shape[0], parts):
        total += _inner(a[n, i, j, k], b[n, i, j, k])
    out[0, i, j, k] += total


class _Kernels(NamedTuple):
    of_all: Kernel
    along: Kernel
    in_parts: Kernel


_SUM, _INNER = _Kernels(sum_all, sum_along, sum_in_parts), _Kernels(inner_all, inner_along, inner_in_parts)


def array_sum(
    values: array[Any], out: array[Any] | None = None, value_count: int | None = None, axis: int | None = None
) -> Any:
    """Add up the first `value_count` elements, or all: of the whole array, or along an `axis`, which keeps size 1.

    The result is an array, `out` if that is given, but a NumPy value if there is neither `out` nor `axis`.
    """
    check_arrays(values=values)
    check_numeric("values", values)
    return _reduce("array_sum", _SUM, [values], values.dtype, out, value_count, axis)


def array_inner(
    a: array[Any], b: array[Any], out: array[Any] | None = None, count: int | None = None, axis: int | None = None
) -> Any:
    """Add up the products of the components of two arrays. The other arguments and the result are as in `array_sum`."""
    check_arrays(a=a, b=b)
    if a.shape != b.shape:
        raise ValueError(f"`a` and `b` must have one shape, but have {a.shape} and {b.shape}")
    check_numeric("a", a)
    check_dtype("b", b, a.dtype)
    return _reduce("array_inner", _INNER, [a, b], scalar_of(a.dtype), out, count, axis)


def _reduce(
    name: str,
    kernels: _Kernels,
    inputs: list[array[Any]],
    dtype: NumericType,
    out: array[Any] | None,
    count: int | None,
    axis: int | None,
) -> Any:
    first = inputs[0]
    if axis is not None and not -first.ndim <= axis < first.ndim:
        raise IndexError(f"{name}() axis {axis} is out of bounds for an array of {first.ndim} dimension(s)")
    count = checked_count(count, first.size if axis is None else first.shape[axis])
    shape = (1,) if axis is None else tuple(1 if k == axis % first.ndim else n for k, n in enumerate(first.shape))
    if out is None:
        requires_grad = first.grad is not None or inputs[-1].grad is not None
        result = array._blank(layout_of(dtype, shape), first._memory.device, requires_grad)
    else:
        check_arrays(out=out)
        check_dtype("out", out, dtype)
        if out.shape != shape:
            raise RuntimeError(f"`out` must have the shape {shape}, not {out.shape}")
        result = out
        inputs = [clone(operand) if overlap(operand, out) else operand for operand in inputs]
    parts = _parts(count, math.prod(shape)) if first.device.is_cuda else 0
    if out is not None and (parts or axis is None):
        out.zero_()
    if axis is None:
        if out is None and count:
            refuse_in_capture(name, "out")
        inputs = list(map(as_row, inputs))
    if axis is None and not parts:
        launch(kernels.of_all, count, inputs, [result])
    else:
        views = [_with_axis_first(operand, axis or 0)[:count] for operand in inputs]
        extents, sums = views[0].shape[1:], _with_axis_first(result, axis or 0)
        if parts:
            launch(kernels.in_parts, (*extents, parts), [*views, parts], [sums])
        else:
            launch(kernels.along, extents, views, [sums])
    return read_from(result, result._values()[0]) if out is None and axis is None else result


def _parts(count: int, sums: int) -> int:
    """Whole warps for each sum, or none if the sums are short or many."""
    return min(count // FEWEST_TERMS, MOST_THREADS // max(sums, 1)) // WARP * WARP


def _with_axis_first(values: array[Any], axis: int) -> array[Any]:
    """A view of four dimensions, so that one kernel serves every array."""
    shape = list(values.shape)
    strides = list(values.strides)
    padding = 4 - values.ndim
    return values._view([shape.pop(axis), *[1] * padding, *shape], [strides.pop(axis), *[0] * padding, *strides])
