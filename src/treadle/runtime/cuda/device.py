"""A GPU, as the rest of the runtime sees it."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle import config
from treadle.backends.cuda.target import OLDEST, Gpu, gpu_for_device
from treadle.runtime.cuda import moves
from treadle.runtime.cuda.driver import Context, bindings, call, start
from treadle.runtime.cuda.memory import Block, pinned_zeros
from treadle.runtime.cuda.plans import make_plan
from treadle.runtime.cuda.status import Status
from treadle.runtime.cuda.streams import CudaEvent, CudaStream, join
from treadle.runtime.cuda.work import CudaGraph, Function, Work
from treadle.runtime.devices import Accelerator, DeviceError
from treadle.runtime.memory.views import DeviceView
from treadle.runtime.recording import current

SHARE_KEPT_BY_THE_POOL = 1 / 16
"""By default the pool returns all that is free at each synchronisation, and a program's next step takes it again."""

_starting = threading.RLock()


def find_devices() -> list[Accelerator]:
    return [CudaDevice(ordinal) for ordinal in range(start())]


class CudaDevice(Accelerator):
    """Listing devices and asking about them makes no context. The first array or launch does."""

    stream_type, event_type = CudaStream, CudaEvent
    is_primary = is_uva = True

    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.alias, self.handle = ordinal, f"cuda:{ordinal}", call("cuDeviceGet", ordinal)
        self.arch = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.sm_count = self.attribute("MULTIPROCESSOR_COUNT")
        self.resident_threads = self.sm_count * self.attribute("MAX_THREADS_PER_MULTIPROCESSOR")
        self.max_shared_memory_per_block = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.is_mempool_supported = self.is_mempool_enabled = bool(self.attribute("MEMORY_POOLS_SUPPORTED"))
        self.uuid = f"GPU-{uuid.UUID(bytes=call('cuDeviceGetUuid', self.handle).bytes)}"
        self.pci_bus_id = _text(call("cuDeviceGetPCIBusId", 32, self.handle))
        self._size = int(call("cuDeviceTotalMem", self.handle))
        self._functions: dict[str, Function] = {}

    def attribute(self, name: str) -> int:
        number = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", number, self.handle))

    @property
    def name(self) -> str:
        return _text(call("cuDeviceGetName", 256, self.handle))

    @property
    def total_memory(self) -> int:
        return self._size

    @property
    def free_memory(self) -> int:
        return int(self.driver.call("cuMemGetInfo")[0])

    @property
    def has_context(self) -> bool:
        return "driver" in vars(self)

    @property
    def context(self) -> int:
        return self.driver.handle

    def get_cuda_compile_arch(self) -> int:
        return int(self.target.cpu.removeprefix("sm_"))

    def check_age(self) -> None:
        if self.arch < OLDEST:
            raise DeviceError(f"{self!r} ({self.name}) is sm_{self.arch}, but Treadle needs sm_{OLDEST} or later")

    @cached_property
    def target(self) -> Gpu:
        self.check_age()
        return gpu_for_device(self.arch)

    @cached_property
    def driver(self) -> Context:
        self.check_age()
        context = Context(self.handle)
        if self.is_mempool_supported:
            threshold = bindings().CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            pool, kept = context.call("cuDeviceGetMemPool", self.handle), int(self._size * SHARE_KEPT_BY_THE_POOL)
            if int(context.call("cuMemPoolGetAttribute", pool, threshold)) == 0:
                context.call("cuMemPoolSetAttribute", pool, threshold, bindings().cuuint64_t(kept))
        return context

    @cached_property
    def default_stream(self) -> CudaStream:
        with _starting:
            return vars(self).setdefault("default_stream", CudaStream(self))  # type: ignore[no-any-return]

    @cached_property
    def null_stream(self) -> CudaStream:
        return CudaStream(self, cuda_stream=None)

    @cached_property
    def status(self) -> Status:
        with _starting:
            return vars(self).get("status") or vars(self).setdefault("status", Status(self))  # type: ignore[no-any-return]

    def function(self, text: str, entry: str, shared_size: int) -> Function:
        if text not in self._functions:
            self._functions[text] = Function(self, text, entry, shared_size)
        return self._functions[text]

    def run(self, work: Work) -> None:
        stream = self.stream.cuda_stream
        scratch = Block(self, work.scratch) if work.scratch else None
        work.enqueue(stream, scratch.address if scratch else 0)
        if scratch:
            scratch.free_in(stream)

    def submit(self, work: Work, *alive: Any) -> None:
        self.run(work) if current.graph is None else current.graph.add_work(self, work, *alive)

    # What the runtime asks of any accelerator

    def synchronize(self) -> None:
        if self.has_context:
            self.driver.synchronize()
            self.status.check()

    def verify(self, launch: int = 0) -> Any:
        if not (config.verify_cuda or config.verify_fp or config.mode == "debug"):
            return None
        self.driver.call("cuStreamSynchronize", self.stream.cuda_stream)
        return self.status.check(launch)

    def order(self, waiting: int, working: int) -> None:
        if waiting != working:
            join(self.driver, waiting, working)

    def reserve(self, size: int) -> Block:
        return Block(self, size)

    def zeros(self, size: int) -> DeviceView:
        view = DeviceView.empty(self, [size], np.uint8)
        if size:
            self.driver.call("cuMemsetD8Async", view.address, 0, size, self.stream.cuda_stream)
        return view

    def ordinal_at(self, address: int) -> int:
        ordinal = bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(self.driver.call("cuPointerGetAttribute", ordinal, address))

    def pin(self, size: int) -> NDArray[np.uint8]:
        return pinned_zeros(self, size)

    def copy(self, target: Any, source: Any) -> None:
        if not isinstance(target, DeviceView):
            moves.download(self, target, source)
            self.status.check()
        elif isinstance(source, DeviceView) and source.device is self:
            self.run(moves.copying(self, target, source))
        else:
            moves.upload(self, target, np.asarray(source))

    def capture_copy(self, target: DeviceView, source: DeviceView) -> None:
        self.submit(moves.copying(self, target, source), target, source)

    def swap(self, first: DeviceView, second: DeviceView) -> None:
        self.submit(moves.swapping(self, first, second), first, second)

    def fill(self, target: DeviceView, element: bytes) -> None:
        self.submit(moves.filling(self, target, element), target)

    def plan(self, *launch: Any) -> Any:
        return make_plan(self, *launch)

    def graph(self, works: Sequence[Work]) -> Callable[[], None]:
        return CudaGraph(self, works)


def _text(terminated: bytes) -> str:
    return terminated.partition(b"\0")[0].decode(errors="replace")
