"""What the operations on whole arrays share."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from treadle.runtime.arrays.array import array
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.recording import current
from treadle.types.composites import is_composite, scalar_of
from treadle.types.generics import type_name
from treadle.types.scalars import is_scalar
from treadle.types.values import describe


def own_kernel(python: Callable[..., None]) -> Kernel:
    """A kernel that passes gradients on, whatever a program sets for its own."""
    return Kernel(python, enable_backward=True)


def check_arrays(**named: Any) -> None:
    for name, given in named.items():
        if not isinstance(given, array):
            raise TypeError(f"`{name}` must be an array, not {describe(given)}")


def check_dtype(name: str, given: array[Any], wanted: Any) -> None:
    if given.dtype is not wanted:
        raise RuntimeError(f"`{name}` must be an array of {type_name(wanted)}, not of {type_name(given.dtype)}")


def check_numeric(name: str, given: array[Any]) -> None:
    if not (is_scalar(given.dtype) or is_composite(given.dtype)) or scalar_of(given.dtype).kind == "b":
        raise RuntimeError(f"`{name}` must hold numbers, vectors or matrices, not {type_name(given.dtype)}")


def checked_count(count: int | None, available: int) -> int:
    """How many elements to take, by default all."""
    count = available if count is None else operator.index(count)
    if not 0 <= count <= available:
        raise RuntimeError(f"the count must be between 0 and the {available} elements that there are, not {count}")
    return count


def as_row(given: array[Any], is_output: bool = False) -> array[Any]:
    """All elements in one dimension. That is a copy if it must be, so an output must not need one."""
    if is_output and given.ndim > 1 and not given.is_contiguous:
        raise RuntimeError(f"an output of several dimensions must be contiguous, and {given!r} is not")
    return given if given.ndim == 1 else given.contiguous().flatten()


def refuse_in_capture(operation: str, argument: str) -> None:
    if current.graph is not None:
        raise NotImplementedError(f"in a graph, `{operation}` cannot return a number: give it `{argument}`")
