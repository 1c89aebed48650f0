"""NVIDIA's driver, through `cuda-bindings`. Each call either succeeds or raises an error that says what to do."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, SupportsInt

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cuda.target import OLDEST_DRIVER, Gpu
from treadle.runtime.devices.cuda.captures import CaptureError, Captures, ForeignGraph
from treadle.runtime.devices.device import LEGACY_STREAM, DeviceError
from treadle.runtime.kernels.cache import machine_code

BLOCKING, NON_BLOCKING = 0, 1
OUT_OF_MEMORY, NOT_READY = 2, 600
WITHOUT_TIMING = 2
_PORTABLE, _MAPPED = 1, 2
_SHARED_WITHOUT_ASKING = 48 << 10
_JIT_LOG_SIZE = 4096
_LOADS_IN_CAPTURE = 12_030
"""The first driver that can load a module while a stream is being captured."""
CONDITIONAL_NODES = 12_040
"""The first driver whose conditional nodes can hold copies, fills and each other."""
_FOR_CONDITIONAL_NODES = {
    *("cuGraphConditionalHandleCreate", "cuGraphAddNode"),
    *("cuStreamBeginCaptureToGraph", "cuStreamUpdateCaptureDependencies"),
}
"""These take the C arguments of that version, since `cuda-bindings` 12 and 13 give some of them different ones."""
_UNSAFE_IN_CAPTURE = {
    *("cuMemAlloc", "cuMemAllocAsync", "cuMemHostAlloc", "cuMemFree", "cuMemFreeAsync", "cuMemFreeHost"),
    *("cuStreamSynchronize", "cuStreamQuery", "cuEventSynchronize", "cuEventQuery"),
    *("cuModuleLoadDataEx", "cuGraphInstantiate", "cuGraphExecDestroy"),
}
"""By default these spoil a capture on any stream and in any thread, though they have nothing to do with it."""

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


raised_codes: set[int] = set()
"""Those of the errors that have reached the program. After a crash, every call fails with the same one."""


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
        status, *results = _entry(name)(*args)
    except RuntimeError as error:  # The bindings are for a later CUDA than the driver, and do not find the function.
        raise CudaError(f"cannot call `{name}`: {error}. {_UPDATE} Or install an earlier `cuda-bindings`.") from error
    if code := int(status):
        raised_codes.add(code)
        raise CudaError(f"`{name}` failed with {status.name} ({code}). {_ADVICE.get(code, '')}".rstrip(), code)
    return results[0] if len(results) == 1 else results


@cache
def _entry(name: str) -> Callable[..., Any]:
    if name in _FOR_CONDITIONAL_NODES:
        return lambda *args: [_of_version(CONDITIONAL_NODES, name.encode(), *args)]
    own: dict[str, Callable[..., Any]] = {"cuEventElapsedTime": _elapsed_time, "cuStreamGetCaptureInfo": _capture_info}
    function = own.get(name) or getattr(bindings(), name)
    if name not in _UNSAFE_IN_CAPTURE:
        return function
    exchange = bindings().cuThreadExchangeStreamCaptureMode
    relaxed = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    def allowed(*args: Any) -> Any:
        status, mode = exchange(relaxed)
        try:
            return function(*args)
        finally:
            if not int(status):
                exchange(mode)

    return allowed


def _of_version(version: int, name: bytes, *args: Any) -> Any:
    """Recent bindings ask for versions of some calls that older drivers lack."""
    address = call("cuGetProcAddress", name, version, 0)[0]
    return bindings().CUresult(ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(args))(int(address))(*args))


def _elapsed_time(start: int, end: int) -> tuple[Any, float]:
    milliseconds = ctypes.c_float()
    return _of_version(OLDEST_DRIVER, b"cuEventElapsedTime", ctypes.byref(milliseconds), start, end), milliseconds.value


def _capture_info(stream: int, nodes: object = None, count: object = None) -> tuple[Any, ...]:
    """The capture's status, its number and its graph. Pointers receive the nodes on which the next will depend."""
    results = ctypes.c_int(), ctypes.c_uint64(), ctypes.c_uint64()
    status = _of_version(OLDEST_DRIVER, b"cuStreamGetCaptureInfo", stream, *map(ctypes.byref, results), nodes, count)
    return status, *(result.value for result in results)


def text_of(terminated: bytes | bytearray) -> str:
    return terminated.partition(b"\0")[0].decode(errors="replace")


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

    def __init__(self, device: SupportsInt) -> None:
        self.handle = int(call("cuDevicePrimaryCtxRetain", device))
        self._is_first = int(device) == 0
        self._capture_lock = threading.RLock()
        self.captures = Captures(self.call)
        self._returned: list[tuple[int, bool]] = []
        self.returned_size = 0
        """The bytes that `free_when_idle` has not freed yet."""

    def synchronize(self) -> None:
        self.captures.refuse("wait for the GPU")
        self.captures.release_ended()
        with self._capture_lock:
            count = len(self._returned)  # A finaliser may add to it at any time.
            self.call("cuCtxSynchronize")
            if count:
                self.returned_size = 0
                idle = self._returned[:count]
                del self._returned[:count]
                for address, is_pooled in idle:
                    if is_pooled:
                        self.call("cuMemFreeAsync", address, LEGACY_STREAM)
                    else:
                        self.call("cuMemFree", address)
                self.call("cuStreamSynchronize", LEGACY_STREAM)

    def free_when_idle(self, address: int, size: int, is_pooled: bool) -> None:
        """Free memory after the next wait for all streams."""
        self._returned.append((address, is_pooled))
        self.returned_size += size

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
        """Another library takes its device from the thread's context, or else the first. That stays as it is."""
        present = int(call("cuCtxGetCurrent"))
        if not present and self._is_first:
            call("cuCtxSetCurrent", present := self.handle)
        if present == self.handle:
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

    def join(self, waiting: int, working: int) -> None:
        """Have the later work of one stream wait for the present work of another."""
        if graph := self.graph_of(working):
            check_same_graph(self.graph_of(waiting), graph)
        elif self.graph_of(waiting):  # Whoever replays a graph orders it after earlier work.
            return
        event = self.call("cuEventCreate", WITHOUT_TIMING)
        try:
            self.call("cuEventRecord", event, working)
            self.call("cuStreamWaitEvent", waiting, event, 0)
        finally:
            self.call("cuEventDestroy", event)

    def graph_of(self, stream: int) -> ForeignGraph | None:
        return None if stream == LEGACY_STREAM else self.captures.graph_of(stream)

    def pinned_zeros(self, size: int) -> NDArray[np.uint8]:
        try:
            address = int(self.call("cuMemHostAlloc", max(size, 1), _PORTABLE | _MAPPED))
        except CudaError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            raise MemoryError(f"cannot allocate {size:,} bytes of pinned memory: try without `pinned`") from None
        ctypes.memset(address, 0, size)
        memory: Any = (ctypes.c_uint8 * size).from_address(address)
        self.destroy_with(memory, "cuMemFreeHost", address)
        return np.frombuffer(memory, np.uint8)

    def destroy_with(self, owner: object, name: str, handle: int) -> None:
        when_dropped(owner, self.call, name, handle)


def check_same_graph(waiting: ForeignGraph | None, working: ForeignGraph | None) -> None:
    if waiting is not working:
        raise CaptureError("order a stream that is captured with one that is not", "keep to the captured stream")


def ptx_for(text: str, target: Gpu) -> bytes:
    return machine_code(text, target, assembly=True)


class Function:
    """A kernel that the driver has compiled from PTX. Its module stays loaded, since work may be queued."""

    def __init__(self, driver: Context, target: Gpu, text: str, entry: str, shared_size: int) -> None:
        self.driver = driver
        self.shared_size = shared_size
        if call("cuDriverGetVersion") < _LOADS_IN_CAPTURE:
            driver.captures.refuse("load a kernel", f"run the work once before the capture. Or: {_UPDATE}")
        options = bindings().CUjit_option
        names = [options.CU_JIT_ERROR_LOG_BUFFER, options.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        log = bytearray(_JIT_LOG_SIZE)
        try:
            module = driver.call("cuModuleLoadDataEx", ptx_for(text, target) + b"\0", 2, names, [log, len(log)])
        except CudaError as error:
            raise CudaError(f"{error}\n{text_of(log)}".rstrip(), error.code) from None
        self.handle = driver.call("cuModuleGetFunction", module, entry.encode())
        attributes = bindings().CUfunction_attribute
        most_threads = attributes.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        self.largest_block = int(driver.call("cuFuncGetAttribute", most_threads, self.handle))
        if shared_size > _SHARED_WITHOUT_ASKING:
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.call("cuFuncSetAttribute", self.handle, limit, shared_size)

    def launch(self, stream: int, blocks: int, block_size: int, *arguments: bytes) -> None:
        """The driver copies the arguments before it returns."""
        pointers = (ctypes.c_char_p * len(arguments))(*arguments)
        shape = blocks, 1, 1, block_size, 1, 1
        self.driver.call("cuLaunchKernel", self.handle, *shape, self.shared_size, stream, ctypes.addressof(pointers), 0)


def when_dropped(owner: object, release: Callable[..., object], *args: object) -> weakref.finalize[[], object]:
    """After a crash or a fork the driver refuses even to release, and at exit it does so by itself."""

    def quietly() -> None:
        known = set(raised_codes)
        try:
            release(*args)
        except CudaError:
            raised_codes.intersection_update(known)

    finalizer = weakref.finalize(owner, quietly)
    finalizer.atexit = False
    return finalizer
