"""Memory that is borrowed from another library, whose allocator knows nothing of Treadle's streams.

Its owner is kept until the GPU has done the work that was queued while any array was on that memory.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from treadle.runtime.devices.cuda.driver import WITHOUT_TIMING, Context
from treadle.runtime.devices.device import LEGACY_STREAM, Stream


class Loan:
    """Arrays hold it in place of the owner. A `weakref.finalize` would keep for good an owner that holds its array."""

    def __init__(self, owner: object, is_ordered: Callable[[], bool], ended: list[object]) -> None:
        self._owner = owner
        self._is_ordered = is_ordered
        self._ended = ended

    def __del__(self) -> None:
        if not self._is_ordered():
            self._ended.append(self._owner)


class Loans:
    def __init__(self, driver: Context) -> None:
        self._driver = driver
        self._ended: list[object] = []
        """A finaliser may add to it at any time."""
        self._in_use: deque[tuple[int, list[object]]] = deque()
        """Owners, with an event after the last work on their memory."""
        self._lock = threading.RLock()

    def take(self, owner: object, is_ordered: Callable[[], bool]) -> Loan:
        """`is_ordered` tells at its end whether the owner's stream follows all that work, and may have it at once."""
        return Loan(owner, is_ordered, self._ended)

    def return_idle(self, current: Stream) -> None:
        """Let go of the owners whose memory the GPU has finished with. It does not wait."""
        driver = self._driver
        if not (self._ended or self._in_use) or driver.captures.is_under_way():
            return
        with self._lock:
            while self._in_use and driver.is_ready("cuEventQuery", self._in_use[0][0]):
                driver.call("cuEventDestroy", self._in_use.popleft()[0])
            if count := len(self._ended):
                current.leave()
                event = int(driver.call("cuEventCreate", WITHOUT_TIMING))
                driver.call("cuEventRecord", event, LEGACY_STREAM)
                self._in_use.append((event, self._ended[:count]))
                del self._ended[:count]
