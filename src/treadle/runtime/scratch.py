"""Letting a function from `record_func` use as scratch the arrays that the rest of a backward pass still needs."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from treadle.runtime.arrays import array
from treadle.runtime.journal import Journal, Need


class ScratchGuard:
    """Stands in for a tape's journal during a backward pass, and undoes each write to the memory that it watched.

    The journal itself must not see such writes: halfway back, memory is not as the end of its steps left it.
    """

    def __init__(self, journal: Journal, gradients: Iterable[array[Any]]) -> None:
        self.journal, self.stand_in = journal, Journal()
        self.stand_in.is_open = True
        values = journal.watched - {grad._memory for grad in gradients}
        self.needs = {memory: memory.watchers.pop(journal, None) for memory in values}
        for memory in values:
            need = memory.watchers[self.stand_in] = Need()
            need.low, need.high = -math.inf, math.inf

    def undo_writes(self) -> None:
        while self.stand_in.steps:
            self.stand_in.steps.pop().swap()

    def release(self) -> None:
        self.undo_writes()
        for memory, need in self.needs.items():
            del memory.watchers[self.stand_in]
            if need is not None:
                memory.watchers[self.journal] = need
