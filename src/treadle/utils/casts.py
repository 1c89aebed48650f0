"""Converting the elements of an array to another type."""

from __future__ import annotations

from typing import Any

from treadle.library.intrinsics import thread_indices
from treadle.runtime.api.array import array
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import copy
from treadle.types.composites import scalar_of
from treadle.utils.common import as_row, check_arrays, checked_count, own_kernel


@own_kernel
def cast_elements(source: Any, target: Any) -> None:
    """Convert one element."""
    index = thread_indices(source)
    target[index] = target.dtype(source[index])


def array_cast(in_array: array[Any], out_array: array[Any], count: int | None = None) -> None:
    """Convert the first `count` elements of `in_array`, or all, to the type of `out_array`.

    Arrays that differ in their number of dimensions, or in the shape of an element, are taken as rows of scalars.
    """
    check_arrays(in_array=in_array, out_array=out_array)
    source = in_array
    target = out_array
    count = checked_count(count, in_array.size)
    element_shapes = {getattr(side.dtype, "_shape_", ()) for side in (source, target)}
    if source.ndim != target.ndim or len(element_shapes) > 1:
        count *= len(source.dtype._leaves_)
        source = as_row(as_row(source).view(scalar_of(source.dtype)))
        target = as_row(as_row(target, is_output=True).view(scalar_of(target.dtype)), is_output=True)
    if source.ndim == 1:
        source = source[:count]
        target = target[: checked_count(count, target.size)]
    elif source.shape != target.shape or count != source.size:
        raise RuntimeError(
            f"arrays of several dimensions are cast whole and to one shape: not {source!r} to {target!r}"
        )
    if source.dtype is target.dtype:
        copy(target, source)
    else:
        launch(cast_elements, source.shape, [source], [target])
