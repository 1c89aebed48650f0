"""What the operations on whole arrays share."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any

from treadle.runtime.api.array import array
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import Pause, paused, stack
from treadle.runtime.devices.device import Device
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.memory.layout import layout_of
from treadle.types.composites import scalar_of
from treadle.types.datatypes import ElementType
from treadle.types.generics import type_name
from treadle.types.layout import round_up
from treadle.types.scalars import is_scalar, uint8
from treadle.types.values import describe

ALIGNMENT = 64


def own_kernel(python: Callable[..., None]) -> Kernel:
    """A kernel that propagates gradients, whatever a program sets for its own."""
    return Kernel(python, enable_backward=True)


class _Unvectorised(Kernel):
    def compiled(self, *args: Any) -> Compiled:
        compiled = super().compiled(*args)
        compiled.plain.is_serial = True
        return compiled


def build_kernel(python: Callable[..., None], kind: type[Kernel] = Kernel) -> Kernel:
    """A kernel of a sort or a build: never in debug mode, and with no adjoint."""
    return kind(python, options={"mode": "release"}, enable_backward=False)


def run_kernel(python: Callable[..., None]) -> Kernel:
    """A kernel whose threads each move a long run of elements, one by one, for which SIMD lanes are no help."""
    return build_kernel(python, _Unvectorised)


def building() -> AbstractContextManager[None]:
    """A build has no derivative. Tapes only save what it overwrites, and graphs capture it."""
    return nullcontext() if stack.top is EXECUTOR else paused(Pause.TAPES | Pause.TANGENTS)


def scratch(shape: tuple[int, ...], dtype: Any, device: Device) -> array[Any]:
    """An array, each element of which is stored before it is loaded. Only a handler might look at it sooner."""
    return array._blank(layout_of(dtype, shape), device, requires_grad=False, is_filled=stack.top is EXECUTOR)


def scratches(device: Device, *parts: tuple[tuple[int, ...], ElementType]) -> list[array[Any]]:
    """Such arrays of some shapes and types, in one block.

    The C library keeps one large block for the next call. Several it would give back, and each page then costs a fault.
    """
    layouts = [layout_of(dtype, shape) for shape, dtype in parts]
    *starts, size = accumulate([round_up(layout.high, ALIGNMENT) for layout in layouts], initial=0)
    memory = scratch((size // ALIGNMENT, ALIGNMENT), uint8, device)._memory
    return [array._on(layout, memory, memory.address + start) for layout, start in zip(layouts, starts)]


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


def first_of(row: array[Any], count: int) -> array[Any]:
    """As `row[:count]`, but quicker."""
    return row if count == len(row) else row._view((count,), row.strides)


def refuse_in_capture(operation: str, argument: str) -> None:
    """Raise during a capture, where `operation` has no number to return to Python."""
    if stack.top.is_deferred:
        raise NotImplementedError(
            f"in a graph or under `jit`, `{operation}` cannot return a number: give it `{argument}`"
        )
