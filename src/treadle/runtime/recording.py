"""Which tape records the launches of the current Python thread, which graph captures them, and who else follows."""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.errors import GradientWarning


class Observer(Protocol):
    """Is told of each write to an array before it happens."""

    name: str

    def takes(self, kernel: Any, compiled: Any, plan: Any, arrays: Any, packed: bytes, is_recorded: bool) -> bool:
        """Note a launch. Return true for one that the observer has run itself."""

    def will_write(self, target: Any, element: bytes = b"") -> None:
        """Note a write from Python. A fill gives the bytes of its `element`."""


class _Current(threading.local):
    tape: Any = None
    tangents: Any = None
    graph: Any = None
    observer: Any = None
    """An `Observer`: forward mode, or a checkpoint that is running its steps."""


current = _Current()


def refuse_in_forward_mode(what: str) -> None:
    if current.observer is not None:
        raise RuntimeError(f"{what} cannot be used inside {current.observer.name}, which would not follow it")


def warn_if_unrecorded(what: str, arrays: Iterable[Any]) -> None:
    """For work that the open tape passes by, although its author may think otherwise."""
    if any(given.requires_grad for given in arrays):
        fact = f"the open tape does not record the launches of {what}, so no gradient passes through them"
        warnings.warn(fact, GradientWarning, stacklevel=3)


def transfer(target: NDArray[Any], source: NDArray[Any]) -> None:
    """Copy between NumPy arrays of one dtype: now, or at each replay of the graph that is being captured."""
    if current.graph is None:
        np.copyto(target, source)
    elif target.size:
        current.graph.add_copy(target, np.broadcast_to(source, target.shape))


def now_or_at_replay(function: Callable[[], None]) -> None:
    if current.graph is None:
        function()
    else:
        current.graph.add_call(function)


@contextmanager
def paused() -> Iterator[None]:
    tape, current.tape = current.tape, None
    try:
        yield
    finally:
        current.tape = tape
