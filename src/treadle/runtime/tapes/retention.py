"""`retain_grad`: keeping a gradient readable, although the stores to its array take it.

During a backward pass the stores leave a copy of what they take, which is added back at the end. It is set aside again
when the next pass starts, or it would flow a second time. Only what the user had put there as a seed stays.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from treadle.runtime.arrays.array import array
from treadle.runtime.memory.float_fields import Bytes, float_fields


class _Left(NamedTuple):
    """How a backward pass left a gradient's memory."""

    visible: Bytes
    restart: Bytes
    set_aside: Bytes


class Retention:
    """The retained gradients in one allocation, during one backward pass. Make it before the seeds are set."""

    def __init__(self, *grads: array[Any]) -> None:
        self.grads, self.memory = grads, grads[0]._memory
        self.taken = np.zeros_like(self.memory.bytes)
        left = self.memory.retained
        if left is not None and np.array_equal(left.visible, self.memory.bytes):
            self.memory.bytes[...], self.taken = left.restart, left.set_aside

    def begin(self) -> int:
        """Note the seed, and return the distance from the gradient to the copy."""
        self.seed = self.memory.bytes.copy()
        return self.taken.ctypes.data - self.memory.address

    def clear(self, grad: Any) -> None:
        """Take the gradient of some elements, as a store does. `grad` may be an indexed array."""
        fields = float_fields(grad if isinstance(grad, array) else grad.data)
        before = [field.read(self.memory.bytes) for field in fields]
        grad.zero_()
        for field, old in zip(fields, before):
            field.write(self.taken, field.read(self.taken) + np.where(field.read(self.memory.bytes) == 0, old, 0))

    def finish(self) -> None:
        remains = self.memory.bytes.copy()
        restart, set_aside = remains.copy(), self.taken.copy()
        for field in (field for grad in self.grads for field in float_fields(grad)):
            left, taken = field.read(remains), field.read(self.taken)
            seed_taken = np.where(taken != 0, field.read(self.seed), 0)
            field.write(self.memory.bytes, left + taken)
            field.write(set_aside, taken - seed_taken)
            field.write(restart, left + seed_taken)
        self.memory.retained = _Left(self.memory.bytes.copy(), restart, set_aside)


def retentions_for(arrays: Iterable[array[Any]]) -> dict[Any, Retention]:
    """By the allocation of each gradient that some of these arrays, or the arrays that they are views of, retain."""
    grads: dict[Any, dict[array[Any], None]] = {}
    for given in arrays:
        if given._retain_grad and (grad := (given if given._base is None else given._base).grad) is not None:
            grads.setdefault(grad._memory, {})[grad] = None
    return {memory: Retention(*found) for memory, found in grads.items()}
