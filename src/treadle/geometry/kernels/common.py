"""How the kernels of a build are defined and run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from treadle.runtime.kernels import Kernel
from treadle.runtime.recording import current, paused


def build_kernel(python: Callable[..., None]) -> Kernel:
    return Kernel(python, options={"mode": "release"}, enable_backward=False)


@contextmanager
def building() -> Iterator[Any]:
    """A build has no derivative. Tapes only save what it overwrites, and graphs capture it."""
    with paused(), current.tangents.stopped() if current.tangents else nullcontext():
        yield
