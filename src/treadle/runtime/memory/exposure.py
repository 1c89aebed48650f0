"""Which of the host's memory Python can write behind the runtime's back. Only that is compared with copies."""

from __future__ import annotations

import weakref
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.memory.regions import Allocation

EXPOSED: weakref.WeakKeyDictionary[Allocation, set[weakref.ref[Any]]] = weakref.WeakKeyDictionary()
"""With the reasons, such as views."""


class _Reason(weakref.ref[Any]):
    __slots__ = ("memory",)
    __hash__ = object.__hash__
    __eq__ = object.__eq__
    memory: weakref.ref[Allocation]


def expose(memory: Allocation, reason: object) -> None:
    """Memory `is_exposed` for as long as any of its reasons lives."""
    own = _Reason(reason, _withdraw)
    own.memory = weakref.ref(memory)
    EXPOSED.setdefault(memory, set()).add(own)
    memory.is_exposed = True


def _withdraw(reason: Any) -> None:
    if (memory := reason.memory()) is not None and (reasons := EXPOSED.get(memory)) is not None:
        reasons.discard(reason)
        if not reasons:
            memory.is_exposed = False
            del EXPOSED[memory]


def lent_bytes(memory: Allocation) -> NDArray[np.uint8]:
    """All of an allocation, as an array that every view of it keeps alive."""
    lent: NDArray[np.uint8] = np.frombuffer(memoryview(cast(Any, memory.host)), np.uint8)
    expose(memory, lent)
    return lent
