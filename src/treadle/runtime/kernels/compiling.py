"""The lock under which everything is compiled, once."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from treadle.errors import CompileError

_compiler_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    _reset = _compiler_lock._at_fork_reinit  # type: ignore[attr-defined]
    os.register_at_fork(before=_compiler_lock.acquire, after_in_parent=_compiler_lock.release, after_in_child=_reset)

Result = TypeVar("Result")


@contextmanager
def compiling() -> Iterator[None]:
    """One thread compiles at a time, with room on the stack for deeply nested code."""
    with _compiler_lock:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, 4000))
        was_collecting = gc.isenabled()
        gc.disable()  # It would scan the growing IR again and again, and find nothing.
        try:
            yield
        except RecursionError:
            raise CompileError("this kernel nests branches, loops and calls too deeply") from None
        finally:
            sys.setrecursionlimit(limit)
            if was_collecting:
                gc.enable()


def remembered(table: dict[Any, Result], key: Any, make: Callable[[], Result]) -> Result:
    if key not in table:
        with compiling():
            if key not in table:
                table[key] = make()
    return table[key]
