"""Pinned memory, to or from which a GPU may still be copying when Python has gone on. The host then waits to use it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.memory.regions import Allocation, Region

in_flight: dict[Pinned, Any] = {}
"""For memory that is being copied, the event after its last copy. Native code reads the length."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=in_flight.clear)


class Pinned(Allocation):
    __slots__ = ("_host",)

    @property
    def host(self) -> NDArray[np.uint8]:
        self.await_copies()
        return self._host

    @host.setter
    def host(self, content: NDArray[np.uint8]) -> None:
        self._host = content

    def await_copies(self) -> None:
        if (event := in_flight.get(self)) is not None:
            event.synchronize()
            _forget(self, event)


def await_copies(regions: Iterable[Region] | None = None) -> None:
    """Wait until the CPU may use some regions, or any."""
    for memory in list(in_flight) if regions is None else [region._memory for region in regions]:
        memory.await_copies()


def forget_finished_copies() -> None:
    """Until then, their memory stays alive."""
    for memory, event in list(in_flight.items()):
        if event.is_complete:
            _forget(memory, event)


def _forget(memory: Pinned, event: object) -> None:
    if in_flight.get(memory) is event:
        in_flight.pop(memory, None)
