"""Backward passes in several threads. Each takes memory back in time, so those that share any must take turns."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from treadle.runtime.memory.regions import Allocation


class Claim(Protocol):
    @property
    def used(self) -> Collection[Allocation]: ...

    @property
    def rewound(self) -> set[Allocation]: ...

    @property
    def changed(self) -> set[Allocation]: ...


_running: dict[Claim, int] = {}
_suspended: set[Claim] = set()
_claims_changed = threading.Condition()


def _forget_other_threads() -> None:
    _running.clear()
    _claims_changed._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


def is_in_backward_pass() -> bool:
    return threading.get_ident() in tuple(_running.values())


def _is_free(own: Claim) -> bool:
    """Whether no pass of another thread changes memory which this one uses, or uses what it changes."""
    for other, thread in _running.items():
        if thread != threading.get_ident():
            changed = other.rewound if other in _suspended else other.changed
            if not (changed.isdisjoint(own.changed) and changed.isdisjoint(own.used)):
                return False
            if not own.changed.isdisjoint(other.used):
                return False
    return True


class Exclusive(AbstractContextManager[None]):
    def __init__(self, own: Claim) -> None:
        self._own = own

    def __enter__(self) -> None:
        with _claims_changed:
            while not _is_free(self._own):
                _claims_changed.wait()
            _running[self._own] = threading.get_ident()

    def __exit__(self, *exception: object) -> None:
        with _claims_changed:
            _running.pop(self._own, None)
            _claims_changed.notify_all()


@contextmanager
def suspended() -> Iterator[None]:
    """A user's function may wait for another thread's pass. Meanwhile that can add to the same gradients."""
    with _claims_changed:
        own = {claim for claim, thread in _running.items() if thread == threading.get_ident()} - _suspended
        _suspended.update(own)
        _claims_changed.notify_all()
    try:
        yield
    finally:
        with _claims_changed:
            _claims_changed.wait_for(lambda: all(map(_is_free, own)))
            _suspended.difference_update(own)
