"""Work for a GPU, which can go into a stream at once or into a CUDA graph."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.backends.cuda.target import Gpu
from treadle.runtime.cuda.driver import CudaError, bindings
from treadle.runtime.cuda.memory import Block
from treadle.runtime.cuda.streams import NON_BLOCKING
from treadle.runtime.kernels.cache import machine_code

if TYPE_CHECKING:
    from treadle.runtime.cuda.device import CudaDevice

_SHARED_WITHOUT_ASKING = 48 << 10
_JIT_LOG_SIZE = 4096


class Work(NamedTuple):
    """`enqueue(stream, scratch)` may neither allocate nor wait. It gets the address of `scratch` bytes for its use."""

    enqueue: Callable[[int, int], object]
    scratch: int = 0
    plan: Any = None
    """The plan of a launch, which is needed to describe a failure."""


def ptx_for(text: str, target: Gpu) -> bytes:
    return machine_code(text, target, assembly=True)


class Function:
    """A kernel that the driver has compiled from PTX. Its module stays loaded, since work may be queued."""

    def __init__(self, device: CudaDevice, text: str, entry: str, shared_size: int = 0) -> None:
        self.driver, self.shared_size = device.driver, shared_size
        options, attributes, log = bindings().CUjit_option, bindings().CUfunction_attribute, bytearray(_JIT_LOG_SIZE)
        names = [options.CU_JIT_ERROR_LOG_BUFFER, options.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            module = self.driver.call(
                "cuModuleLoadDataEx", ptx_for(text, device.target) + b"\0", 2, names, [log, len(log)]
            )
        except CudaError as error:
            details = log.partition(b"\0")[0].decode(errors="replace")
            raise CudaError(f"cannot load `{entry}` on {device!r}: {error}\n{details}".rstrip(), error.code) from None
        self.handle = self.driver.call("cuModuleGetFunction", module, entry.encode())
        self.largest_block = int(
            self.driver.call("cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, self.handle)
        )
        if shared_size > _SHARED_WITHOUT_ASKING:
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.driver.call("cuFuncSetAttribute", self.handle, limit, shared_size)

    def launch(self, stream: int, blocks: int, block_size: int, *arguments: bytes) -> None:
        """The driver copies the arguments before it returns."""
        pointers = (ctypes.c_char_p * len(arguments))(*arguments)
        shape = blocks, 1, 1, block_size, 1, 1
        self.driver.call("cuLaunchKernel", self.handle, *shape, self.shared_size, stream, ctypes.addressof(pointers), 0)


class CudaGraph:
    """Work in a fixed order. All that Python decides has been decided, so the capture is brief and private."""

    def __init__(self, device: CudaDevice, works: Sequence[Work]) -> None:
        self.device, self.works, driver = device, list(works), device.driver
        self.plans = [work.plan for work in works if work.plan is not None]
        self.scratch = Block(device, max(work.scratch for work in works))
        device.driver.call("cuStreamSynchronize", device.stream.cuda_stream)  # Any stream may use the scratch now.
        with driver.undisturbed():
            graph = self._capture()
        try:
            self.handle = int(driver.call("cuGraphInstantiate", graph, 0))
        finally:
            driver.call("cuGraphDestroy", graph)
        driver.destroy_with(self, "cuGraphExecDestroy", self.handle)

    def _capture(self) -> Any:
        """Other threads go on using the default stream meanwhile: hence this stream's flag and the capture's mode."""
        driver = self.device.driver
        stream = int(driver.call("cuStreamCreateWithPriority", NON_BLOCKING, 0))
        try:
            driver.call("cuStreamBeginCapture", stream, bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                for work in self.works:
                    work.enqueue(stream, self.scratch.address)
            finally:
                graph = driver.call("cuStreamEndCapture", stream)
        finally:
            driver.call("cuStreamDestroy", stream)
        return graph

    def __call__(self) -> None:
        self.device.status.expect(self.plans)
        self.device.driver.call("cuGraphLaunch", self.handle, self.device.stream.cuda_stream)
