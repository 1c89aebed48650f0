"""Solvers see every vector as one row of numbers."""

from __future__ import annotations

import math
from typing import Any

from treadle.runtime.api.array import array
from treadle.runtime.api.creation import zeros
from treadle.runtime.api.launching import launch
from treadle.solvers import kernels
from treadle.sparse.matrix import shown
from treadle.types.composites import scalar_of
from treadle.types.scalars import bfloat16, float16, float32, float64, is_scalar

Array = array[Any]

EPSILON = {bfloat16: 2.0**-7, float16: 2.0**-10, float32: 2.0**-23, float64: 2.0**-52}


def flat(values: Array) -> Array:
    """A view of a contiguous array."""
    if values.ndim == 1 and is_scalar(values.dtype):
        return values
    return values._view([count_of(values)], None, dtype=scalar_of(values.dtype))


def shaped_like(numbers: Array, example: Array) -> Array:
    return numbers._view(example.shape, None, dtype=example.dtype)


def count_of(values: Array) -> int:
    return values.size * len(values.dtype._leaves_)


def norm(numbers: Array) -> float:
    total = zeros(1, float64, numbers.device)
    launch(kernels.inner, len(numbers), [0, numbers, numbers, total])
    return math.sqrt(total._values()[0])


def check_floats(name: str, values: object) -> None:
    if not isinstance(values, array) or scalar_of(values.dtype) not in EPSILON:
        raise TypeError(f"`{name}` must be an array of floats, or of vectors of floats, not {shown(values)}")
