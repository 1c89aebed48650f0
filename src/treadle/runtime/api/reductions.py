"""Sums and means of arrays. Each thread adds its own element to a total, in float64 where rounding would add up."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from treadle.frontend.objects import scalar
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.library.definitions import private_intrinsic
from treadle.library.intrinsics import primitive, thread_indices
from treadle.runtime.api.launchers import launch_checked
from treadle.runtime.api.transfers import data_of
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.memory.layout import MAX_EXTENT, Layout, holds_floats, layout_of
from treadle.types.composites import is_composite, scalar_of, with_scalar
from treadle.types.generics import type_name
from treadle.types.scalars import ScalarType, float32, float64, int32, is_scalar, uint32

Axes = int | Sequence[int] | None

MAX_TERMS_IN_FLOAT32 = 256
"""So few lose next to nothing to rounding, and are spared a second launch."""


def reduce(values: Any, axis: Axes, keepdims: bool, is_mean: bool) -> Any:
    data = data_of(values)
    if axis is None and not keepdims and data is values and _has_many_short_rows(values._layout):
        values = data = values.flatten()
    layout = data._layout if data is values else layout_of(values.dtype, values.shape)
    summed = None if axis is None else _checked_axes(axis, values.ndim)
    kernel, total_layout, result_layout, divisor = _reduction(layout, summed, keepdims, is_mean)
    device = data._memory.device
    requires_grad = data.grad is not None and holds_floats(layout.type.dtype)
    total = data._blank(total_layout, device, requires_grad)
    total._clear_at_each_replay()
    launch_checked(kernel, layout.shape, (values, total), 1)
    if result_layout is None:
        return total
    result = data._blank(result_layout, device, requires_grad, is_filled=True)
    launch_checked(_round_total, result_layout.shape, (total, divisor, result), 2)
    return result


def _has_many_short_rows(layout: Layout) -> bool:
    """The CPU adds up its lanes at the end of each row, which for these would take most of the time."""
    return layout.is_contiguous and layout.shape[-1] < 64 and 4096 < layout.size <= MAX_EXTENT


class _Reduction(NamedTuple):
    kernel: Kernel
    total: Layout
    result: Layout | None
    """None if the total is the result."""
    divisor: float


@lru_cache(maxsize=512)
def _reduction(values: Layout, summed: frozenset[int] | None, keepdims: bool, is_mean: bool) -> _Reduction:
    dtype = values.type.dtype
    if not (is_scalar(dtype) or is_composite(dtype)):
        raise TypeError(f"only numbers, vectors and matrices can be added up, not {type_name(dtype)}")
    axes = range(len(values.shape))
    summed = frozenset(axes) if summed is None else summed
    kept = tuple(None if k in summed else k for k in axes if keepdims or k not in summed) or (None,)
    shape = [1 if k is None else values.shape[k] for k in kept]
    count = math.prod(values.shape[k] for k in summed)
    scalar = _result_scalar(scalar_of(dtype), is_mean)
    result = layout_of(with_scalar(dtype, scalar), shape)
    is_accurate = scalar.kind != "f" or scalar is float64 or (scalar is float32 and count <= MAX_TERMS_IN_FLOAT32)
    if is_accurate and not is_mean:
        return _Reduction(_summing_kernel(kept), result, None, 1.0)
    total = layout_of(with_scalar(dtype, float64), shape)
    return _Reduction(_summing_kernel(kept), total, result, float(count) if is_mean else 1.0)


def _checked_axes(axis: int | Sequence[int], ndim: int) -> frozenset[int]:
    try:
        axes = list(map(operator.index, axis if isinstance(axis, Sequence) else [axis]))
    except TypeError:
        raise TypeError(f"`axis` must be an integer, a sequence of integers or None, not {axis!r}") from None
    if not all(-ndim <= k < ndim for k in axes):
        raise IndexError(f"axis {axis} is out of bounds for an array of {ndim} dimension(s)")
    if len(distinct := frozenset(k % ndim for k in axes)) < len(axes):
        raise ValueError(f"the axes {axis} name one axis twice")
    return distinct


def _result_scalar(own: ScalarType, is_mean: bool) -> ScalarType:
    """As in JAX."""
    if own.kind == "f":
        return own
    if is_mean:
        return float64 if own.bits == 64 else float32
    return own if own.bits >= 32 else uint32 if own.kind == "u" else int32


@private_intrinsic
def _indices_along(scope: Scope, axes: Sequence[int | None]) -> Any:
    """This thread's index along each of some axes, and 0 for None."""
    return tuple(0 if axis is None else scalar(scope.builder.apply(ops.TID, attr=axis)) for axis in axes)


@cache
def _summing_kernel(kept: tuple[int | None, ...]) -> Kernel:
    """`kept` gives the axis of the values that each axis of the total follows."""

    def sum_elements(values: Any, total: Any) -> None:
        total[_indices_along(kept)] += total.dtype(values[thread_indices(values)])

    return Kernel(sum_elements, "sum_elements", enable_backward=True)


def round_total(total: Any, divisor: float64, result: Any) -> None:
    index = thread_indices(total)
    result[index] = result.dtype(primitive(ops.DIV, total[index], divisor))


_round_total = Kernel(round_total, enable_backward=True)
