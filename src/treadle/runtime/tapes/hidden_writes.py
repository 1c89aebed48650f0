"""Writes in the middle of a backward pass, which are undone again before it goes on."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

from treadle.runtime.memory.allocation import Allocation
from treadle.runtime.tapes.journal import Journal, Need


@contextmanager
def unwatched(memories: Iterable[Allocation]) -> Iterator[None]:
    """Hide writes from the journals that watch some memory. Halfway back, it is not as any of them last saw it."""
    hidden = {memory: dict(memory.watchers) for memory in memories if memory.watchers}
    for memory in hidden:
        memory.watchers.clear()
    try:
        yield
    finally:
        for memory, watchers in hidden.items():
            memory.watchers.update({journal: need for journal, need in watchers.items() if memory in journal.watched})


@contextmanager
def as_scratch(memories: Collection[Allocation]) -> Iterator[Journal]:
    """Yield a journal that saves what each write to some memory replaces, for `undo_writes`."""
    journal = Journal()
    journal.is_open, journal.watched = True, set(memories)
    with unwatched(memories):
        for memory in memories:
            need = memory.watchers[journal] = Need()
            need.low, need.high = -math.inf, math.inf
        try:
            yield journal
        finally:
            undo_writes(journal)
            journal.release()


def undo_writes(journal: Journal) -> None:
    while journal.steps:
        journal.steps.pop().swap()
