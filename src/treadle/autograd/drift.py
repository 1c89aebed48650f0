"""Whether steps that were run again have ended where they did before.

Bits may differ, since threads add in any order, and scratch arrays may differ freely. So each difference is weighted by
the gradient there, which makes it the change that the loss would see.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from treadle.autograd import components
from treadle.autograd.scripts import ADVICE
from treadle.autograd.snapshots import LazySnapshot
from treadle.runtime.arrays.array import array
from treadle.runtime.memory.float_fields import float_fields
from treadle.runtime.memory.spans import span

ALLOWED = {2: 5e-2, 4: 1e-3, 8: 1e-7}
"""The relative drift, by the bytes in the least precise float."""


def check_drift(arrays: Iterable[array[Any]], before: LazySnapshot, steps: range) -> None:
    changed = before.changed()
    wholes = {given if given._base is None else given._base for given in arrays if given._memory in changed}
    state = [_rows(given, *changed[given._memory]) for given in wholes if given.requires_grad and float_fields(given)]
    if not state:
        return
    found = list(map(components.read, state))
    before.swap()
    expected = list(map(components.read, state))
    before.swap()
    weights = [components.read(given.grad) for given in state]
    allowed = max(ALLOWED[field.dtype._size_] for given in state for field in float_fields(given))
    with np.errstate(all="ignore"):
        drift = sum(np.nansum(abs(weight * (new - old))) for weight, new, old in zip(weights, found, expected))
        scale = sum(np.nansum(abs(weight * old)) for weight, old in zip(weights, expected))
    if drift > allowed * scale:
        raise RuntimeError(
            f"steps {steps[0]} to {steps[-1]} of a checkpoint did something else when they were run again: they left "
            f"other values\n{ADVICE} If the order of threads matters, set `config.serial`."
        )


def _rows(given: array[Any], low: int, high: int) -> Any:
    """The part of an array that meets a range of addresses, or more. Of a long history that is a few rows."""
    (start, end), stride = span(given), given.strides[0]
    if stride <= 0:
        return given
    return given[
        max(len(given) - (end - low + stride - 1) // stride, 0) : max((high - start + stride - 1) // stride, 0)
    ]
