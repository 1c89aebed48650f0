"""The end of a program, whose last kernels may yet print or fail."""

from __future__ import annotations

import ctypes
import sys

from treadle.runtime.devices.cuda.driver import CudaError, raised_codes
from treadle.runtime.devices.device import Device


def finish(device: Device) -> None:
    """Ctrl-C must end a program whose kernel does not end."""
    if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        return
    known = set(raised_codes)
    try:
        device.synchronize()
    except Exception as error:
        if not (isinstance(error, CudaError) and error.code in known):
            sys.excepthook(type(error), error.with_traceback(None), None)
            _fail_after_cleanup()


def _fail_after_cleanup() -> None:
    """Python has chosen its exit status by now, and `os._exit` would skip other handlers and leave files unflushed."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
