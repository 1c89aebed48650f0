"""Settings that a program may change at any time."""

import sys
import types
from collections.abc import Callable
from typing import Any

mode: str = "release"
"""``"debug"`` adds checks and changes no result."""

verify_fp: bool = False
"""Raise `FloatingPointError` after a launch, forward or backward, in which a NaN or an infinity arose."""

serial: bool = False
"""Run the threads of every launch one at a time and in order."""

enable_backward: bool = True
"""Whether kernels pass gradients on, unless they or their module say otherwise."""

kernel_cache_dir: str | None = None
"""Where machine code is kept between runs. The variable ``TREADLE_CACHE_PATH`` does the same."""

_listeners: list[Callable[[], None]] = []


class _Settings(types.ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mode" and value not in ("release", "debug"):
            raise ValueError(f'the mode is "release" or "debug", not {value!r}')
        changes_code = name in ("mode", "verify_fp", "serial", "enable_backward") and value != getattr(self, name)
        super().__setattr__(name, value)
        if changes_code:
            for listener in _listeners:
                listener()


sys.modules[__name__].__class__ = _Settings
