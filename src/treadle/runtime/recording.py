"""Which tape records the launches of the current Python thread, and which graph captures them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _Current(threading.local):
    tape: Any = None
    tangents: Any = None
    graph: Any = None


current = _Current()


def refuse_in_forward_mode(what: str) -> None:
    if current.tangents is not None:
        raise RuntimeError(f"{what} cannot be used inside forward mode, which would not follow it")


@contextmanager
def paused() -> Iterator[None]:
    tape, current.tape = current.tape, None
    try:
        yield
    finally:
        current.tape = tape
