"""How the kernels of a build are defined and run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from treadle.runtime.commands.handlers import Pause, paused
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.kernels.kernel import Kernel

BATCHES = tuple(tuple(range(size)) for size in (8, 2, 1))
"""A run is loaded a batch at a time, since some processors let no load pass a store whose address is not yet known."""


class _Unvectorised(Kernel):
    def compiled(self, *args: Any) -> Compiled:
        compiled = super().compiled(*args)
        compiled.plain.is_serial = True
        return compiled


def build_kernel(python: Callable[..., None], kind: type[Kernel] = Kernel) -> Kernel:
    """A kernel of a build: never in debug mode, and with no adjoint."""
    return kind(python, options={"mode": "release"}, enable_backward=False)


def run_kernel(python: Callable[..., None]) -> Kernel:
    """A kernel whose threads each move a run of elements, one by one, for which SIMD lanes are no help."""
    return build_kernel(python, _Unvectorised)


def building() -> AbstractContextManager[None]:
    """A build has no derivative. Tapes only save what it overwrites, and graphs capture it."""
    return paused(Pause.TAPES | Pause.TANGENTS)
