"""Backward passes in several threads. Each takes memory back in time, so those that share any must take turns."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Protocol

from treadle.runtime.memory.regions import Allocation


class Claim(Protocol):
    @property
    def used(self) -> Collection[Allocation]: ...

    @property
    def changed(self) -> set[Allocation]: ...


_running: dict[Claim, int] = {}
_pass_ended = threading.Condition()


def _forget_other_threads() -> None:
    _running.clear()
    _pass_ended._at_fork_reinit()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)


@contextmanager
def exclusive(own: Claim) -> Iterator[None]:
    """Wait for the passes of other threads that change memory which this one uses, or use what it changes."""
    thread = threading.get_ident()

    def conflicts(a: Claim, b: Claim) -> bool:
        return not (a.changed.isdisjoint(b.changed) and a.changed.isdisjoint(b.used))

    def is_free() -> bool:
        return not any(conflicts(own, b) or conflicts(b, own) for b, owner in _running.items() if owner != thread)

    with _pass_ended:
        _pass_ended.wait_for(is_free)
        _running[own] = thread
    try:
        yield
    finally:
        with _pass_ended:
            _running.pop(own, None)
            _pass_ended.notify_all()
