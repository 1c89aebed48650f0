"""An array as a flat vector of its floats: element by element, and within each, component by component."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.api.array import array
from treadle.runtime.api.host_data import as_elements
from treadle.runtime.commands.command import Move
from treadle.runtime.commands.handlers import submit
from treadle.runtime.memory.buffers import Buffer, float_views
from treadle.runtime.memory.regions import contents
from treadle.types.scalars import bfloat16

Numbers = NDArray[np.float64]


def count(buffer: Buffer) -> int:
    """The number of floats in a buffer."""
    return buffer.size * len(float_views(buffer))


def read(buffer: Buffer) -> Numbers:
    """Return a copy of a buffer's floats, as float64."""
    return np.stack(list(map(_floats, float_views(buffer))), -1, dtype=np.float64).ravel()


def _floats(view: Buffer) -> NDArray[Any]:
    bits = contents(view)
    return (bits.astype(np.uint32) << 16).view(np.float32) if view.dtype is bfloat16 else bits.view(view.dtype.storage)


def write(buffer: Buffer, numbers: Numbers) -> None:
    """Set a buffer's floats, rounding each to its type."""
    views = float_views(buffer)
    for view, column in zip(views, numbers.reshape(-1, len(views)).T):
        values = as_elements(column.reshape(buffer.shape), view.dtype)
        submit(Move(view, array(values, view.dtype, device="cpu")))


def as_matrix(block: array[Any]) -> Numbers:
    """A Jacobian with one column for each float of its input."""
    return read(block).reshape(block.shape[0], block.shape[1] * len(float_views(block)))


def as_block(matrix: Numbers, of_input: array[Any]) -> array[Any]:
    """A Jacobian with one column for each element of its input."""
    block: array[Any] = array(dtype=of_input.dtype, shape=(len(matrix), of_input.size), device=of_input.device)
    write(block, matrix)
    return block
