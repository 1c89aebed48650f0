"""Checks of the arguments that geometry is built from."""

from __future__ import annotations

from typing import Any

from treadle.runtime.arrays.array import array
from treadle.types.generics import type_name
from treadle.types.values import describe


class GeometryError(RuntimeError, TypeError, ValueError):
    """A structure cannot be built from these arguments."""


def check_array(name: str, given: Any, dtype: Any, device: Any = None, size: int | None = None) -> None:
    if not isinstance(given, array) or given.dtype is not dtype:
        got = repr(given) if isinstance(given, array) else describe(given)
        raise GeometryError(f"`{name}` must be an array of {type_name(dtype)}, not {got}")
    if device is not None and given.device != device:
        raise GeometryError(f"{name} must live on the same device as the rest, {device}, not on {given.device}")
    if size is not None and given.size != size:
        raise GeometryError(f"`{name}` must have {size} elements, not {given.size}")


def checked_row(name: str, given: Any, dtype: Any, device: Any = None, size: int | None = None) -> array[Any]:
    """A view of all the elements of an array in one dimension."""
    check_array(name, given, dtype, device, size)
    if given.ndim > 1 and not given.is_contiguous:
        raise GeometryError(f"`{name}` must have one dimension, or else be contiguous")
    return given if given.ndim == 1 else given.flatten()  # type: ignore[no-any-return]
