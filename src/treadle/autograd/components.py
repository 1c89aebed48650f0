"""An array as a flat vector of its floats: element by element, and within each, component by component."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.arrays.array import array
from treadle.runtime.memory.float_fields import float_fields
from treadle.runtime.memory.spans import raw_elements
from treadle.runtime.tapes.journal import preserve

Numbers = NDArray[np.float64]


def count(given: array[Any]) -> int:
    return given.size * len(float_fields(given))


def read(given: array[Any]) -> Numbers:
    return np.stack([field.read(given._memory.bytes) for field in float_fields(given)], -1, dtype=np.float64).ravel()


def write(given: array[Any], numbers: Numbers) -> None:
    fields = float_fields(given)
    preserve(given)
    for field, column in zip(fields, numbers.reshape(-1, len(fields)).T):
        field.write(given._memory.bytes, column.reshape(given.shape))


def as_matrix(block: array[Any]) -> Numbers:
    """A Jacobian with one column for each float of its input."""
    return read(block).reshape(block.shape[0], block.shape[1] * len(float_fields(block)))


def as_block(matrix: Numbers, of_input: array[Any]) -> array[Any]:
    """A Jacobian with one column for each element of its input."""
    block: array[Any] = array(dtype=of_input.dtype, shape=(len(matrix), of_input.size), device=of_input.device)
    write(block, matrix)
    return block


class Snapshot:
    """What some arrays hold now."""

    def __init__(self, arrays: Iterable[array[Any]]) -> None:
        self.contents = {given: raw_elements(given).copy() for given in arrays if given._layout.is_writable}

    def restore(self) -> None:
        for given, content in self.contents.items():
            preserve(given)
            raw_elements(given)[...] = content
