"""CUDA graphs that another library is capturing, such as PyTorch. Work for such a stream becomes part of the graph.

CUDA ends a capture with an error at any wait for it, and at any event that crosses its edge, so those are checked here.
"""

from __future__ import annotations

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

_ACTIVE = 1
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_RELEASE = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value


class CaptureError(RuntimeError):
    def __init__(self, action: str, advice: str = "do that before the capture or after it") -> None:
        super().__init__(f"cannot {action} while another library, such as PyTorch, is capturing a CUDA graph: {advice}")


class ForeignGraph:
    """It holds what Treadle's part of the graph uses, for as long as that may be replayed."""

    def __init__(self) -> None:
        self.spare: defaultdict[tuple[int, int], list[Any]] = defaultdict(list)
        """By stream and size, the blocks that later work may use again."""
        self._kept: dict[int, object] = {}
        self._lock = 0

    def keep(self, *things: object) -> None:
        self._kept.update({id(thing): thing for thing in things})

    def follow(self, call: Callable[..., Any], graph: int) -> None:
        """The driver tells of the graph's end on its own thread, perhaps after Python's. So it only opens a lock."""
        _acquire(lock := _new_lock(), 0)
        user_object = call("cuUserObjectCreate", lock, _RELEASE, 1, _NO_DESTRUCTOR_SYNC)
        call("cuGraphRetainUserObject", graph, user_object, 1, _MOVE_REFERENCE)
        self._lock = lock

    def has_ended(self) -> bool:
        return not self._lock or bool(_acquire(self._lock, 0))


class Captures:
    """Those of one context. Only a stream that another library knows can be captured."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call
        self._shared: dict[int, int] = {}
        self._last_captured: set[int] = set()
        """Handles, until each is seen to be captured no longer. The streams that stood for them may be gone."""
        self._graphs: dict[int, ForeignGraph] = {}

    def watch(self, stream: object, handle: int) -> None:
        self._shared[id(stream)] = handle
        weakref.finalize(stream, self._shared.pop, id(stream), None).atexit = False

    def graph_of(self, stream: int) -> ForeignGraph | None:
        if not int(self._call("cuStreamIsCapturing", stream)):
            return None
        self._last_captured.add(stream)
        status, number, handle = self._call("cuStreamGetCaptureInfo", stream)
        if status != _ACTIVE:  # It has failed, and will never be replayed.
            return ForeignGraph()
        if number not in self._graphs:
            self.release_ended()
            (graph := ForeignGraph()).follow(self._call, handle)
            self._graphs.setdefault(number, graph)
        return self._graphs[number]

    def is_under_way(self) -> bool:
        self._last_captured.difference_update([old for old in tuple(self._last_captured) if not self._is_captured(old)])
        return bool(self._last_captured) or any(map(self._is_captured, tuple(self._shared.values())))

    def refuse(self, *error: str) -> None:
        if self.is_under_way():
            raise CaptureError(*error)

    def release_ended(self) -> None:
        for number, graph in list(self._graphs.items()):
            if graph.has_ended():
                self._graphs.pop(number, None)

    def _is_captured(self, stream: int) -> bool:
        try:
            return bool(int(self._call("cuStreamIsCapturing", stream)))
        except RuntimeError:  # Its owner has destroyed it, or the next call will report a crash.
            return False
