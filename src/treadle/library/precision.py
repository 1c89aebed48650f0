"""Changing the scalar type of a value. Long computations on 16-bit floats are carried out in float32."""

from typing import Any

from treadle.library.annotations import Numbers
from treadle.library.definitions import helper
from treadle.library.intrinsics import static
from treadle.types.composites import with_scalar
from treadle.types.generics import Static
from treadle.types.scalars import float32


@helper
def converted(value: Numbers, dtype: Static) -> Any:
    """Return ``value`` with scalars of ``dtype``."""
    own = type(value)
    return static(with_scalar(own, dtype))(value)


@helper
def widened(value: Numbers) -> Any:
    """Return ``value`` in floats of at least 32 bits."""
    return converted(value, float32) if value.dtype.bits < 32 else value


@helper
def rounded(value: Numbers) -> Any:
    """Return ``value`` with no more digits than its type holds. Within a builtin, 16-bit floats have more."""
    return converted(widened(value), value.dtype)
