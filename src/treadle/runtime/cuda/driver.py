"""NVIDIA's driver, through `cuda-bindings`. Each call either succeeds or raises an error that says what to do."""

from __future__ import annotations

import contextlib
import gc
import importlib
import threading
import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

from treadle.backends.cuda.target import OLDEST_DRIVER
from treadle.runtime.devices import DeviceError

LEGACY_STREAM = 1
"""CUDA's default stream. It waits for the streams that Treadle makes, and they wait for it."""
OUT_OF_MEMORY, NOT_READY = 2, 600

_SPOILED = (
    "A kernel has crashed, and this process cannot use the device again. "
    "Set `config.verify_cuda = True` to find the launch."
)
_UPDATE = "Update the NVIDIA driver."
_ADVICE = {
    OUT_OF_MEMORY: "Drop the arrays, tapes and graphs that are no longer needed.",
    3: "CUDA cannot be used in a process that was forked after it started: use the `spawn` method.",
    34: "The `libcuda` that was found is the toolkit's stub, not the driver.",
    35: _UPDATE,
    100: "Check that the machine has an NVIDIA GPU, and that `CUDA_VISIBLE_DEVICES` does not hide it.",
    222: _UPDATE,
    702: "The system stops long kernels on a GPU that drives a display: launch fewer threads at a time.",
    803: "The driver's parts have different versions, which a restart of the machine usually mends.",
    **dict.fromkeys((700, 714, 715, 716, 717, 718, 719), _SPOILED),
}


class CudaError(RuntimeError):
    """The driver has refused a call. `code` is its `CUresult`."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


@cache
def bindings() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise DeviceError('CUDA needs the package `cuda-bindings`: run `pip install "treadle[cuda]"`') from None


def call(name: str, *args: Any) -> Any:
    """Return the call's one result, or a list of several."""
    try:
        status, *results = getattr(bindings(), name)(*args)
    except RuntimeError as error:  # The bindings are for a later CUDA than the driver, and do not find the function.
        raise CudaError(f"cannot call `{name}`: {error}. {_UPDATE} Or install an earlier `cuda-bindings`.") from error
    if code := int(status):
        raise CudaError(f"`{name}` failed with {status.name} ({code}). {_ADVICE.get(code, '')}".rstrip(), code)
    return results[0] if len(results) == 1 else results


def start() -> int:
    """Return the number of GPUs."""
    driver = bindings()
    try:
        version = int(driver.cuDriverGetVersion()[1])
    except (RuntimeError, OSError):
        raise DeviceError("no NVIDIA driver was found: install one. The CUDA toolkit is not needed") from None
    if version < OLDEST_DRIVER:
        have, need = (f"{number // 1000}.{number % 1000 // 10}" for number in (version, OLDEST_DRIVER))
        raise DeviceError(f"the NVIDIA driver supports CUDA {have}, but Treadle needs {need}. {_UPDATE}")
    try:
        call("cuInit", 0)
        return int(call("cuDeviceGetCount"))
    except CudaError as error:
        raise DeviceError(f"CUDA did not start: {error}") from None


class Context:
    """A device's primary context, which PyTorch, JAX and CuPy use too."""

    def __init__(self, device: Any) -> None:
        self.handle = int(call("cuDevicePrimaryCtxRetain", device))
        self._capture_lock = threading.RLock()

    def synchronize(self) -> None:
        with self._capture_lock:
            self.call("cuCtxSynchronize")

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Waiting for the context spoils a capture, so neither another thread nor a finaliser may do so meanwhile."""
        with self._capture_lock:
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                yield
            finally:
                if was_collecting:
                    gc.enable()

    def call(self, name: str, *args: Any) -> Any:
        """Another library takes its device from the thread's context, so one that is current stays so."""
        present = int(call("cuCtxGetCurrent"))
        if not present:
            call("cuCtxSetCurrent", self.handle)
        if present in (0, self.handle):
            return call(name, *args)
        call("cuCtxPushCurrent", self.handle)
        try:
            return call(name, *args)
        finally:
            call("cuCtxPopCurrent")

    def is_ready(self, query: str, handle: int) -> bool:
        try:
            self.call(query, handle)
        except CudaError as error:
            if error.code != NOT_READY:
                raise
            return False
        return True

    def destroy_with(self, owner: object, name: str, handle: int) -> None:
        when_dropped(owner, self.call, name, handle)


def when_dropped(owner: object, release: Any, *args: Any) -> Any:
    """After a crash or a fork the driver refuses even to release, and at exit it does so by itself."""

    def quietly() -> None:
        with contextlib.suppress(CudaError):
            release(*args)

    finalizer = weakref.finalize(owner, quietly)
    finalizer.atexit = False
    return finalizer
