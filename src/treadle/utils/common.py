"""What the operations on whole arrays share."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from treadle.runtime.api.array import array
from treadle.runtime.commands.handlers import stack
from treadle.runtime.kernels.kernel import Kernel
from treadle.types.composites import scalar_of
from treadle.types.datatypes import ElementType
from treadle.types.generics import type_name
from treadle.types.scalars import is_scalar
from treadle.types.values import describe


def own_kernel(python: Callable[..., None]) -> Kernel:
    """A kernel that propagates gradients, whatever a program sets for its own."""
    return Kernel(python, enable_backward=True)


def check_arrays(**named: object) -> None:
    """Raise unless each named argument is an array."""
    for name, value in named.items():
        if not isinstance(value, array):
            raise TypeError(f"`{name}` must be an array, not {describe(value)}")


def check_dtype(name: str, values: array[Any], wanted: ElementType) -> None:
    """Raise unless the argument `name` has the dtype `wanted`."""
    if values.dtype is not wanted:
        raise RuntimeError(f"`{name}` must be an array of {type_name(wanted)}, not of {type_name(values.dtype)}")


def check_numeric(name: str, values: array[Any]) -> None:
    """Raise unless the argument `name` holds numbers, vectors or matrices."""
    scalar = scalar_of(values.dtype)
    if not is_scalar(scalar) or scalar.kind == "b":
        raise RuntimeError(f"`{name}` must hold numbers, vectors or matrices, not {type_name(values.dtype)}")


def checked_count(count: int | None, available: int) -> int:
    """How many elements to take, by default all."""
    count = available if count is None else operator.index(count)
    if not 0 <= count <= available:
        raise RuntimeError(f"the count must be between 0 and the {available} elements that there are, not {count}")
    return count


def as_row(values: array[Any], is_output: bool = False) -> array[Any]:
    """All elements in one dimension. That is a copy if it must be, so an output must not need one."""
    if is_output and values.ndim > 1 and not values.is_contiguous:
        raise RuntimeError(f"an output of several dimensions must be contiguous, and {values!r} is not")
    return values if values.ndim == 1 else values.contiguous().flatten()


def refuse_in_capture(operation: str, argument: str) -> None:
    """Raise during a capture, where `operation` has no number to return to Python."""
    if stack.top.is_deferred:
        raise NotImplementedError(
            f"in a graph or under `jit`, `{operation}` cannot return a number: give it `{argument}`"
        )
