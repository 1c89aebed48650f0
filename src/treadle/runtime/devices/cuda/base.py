"""What all the parts of a GPU's runtime need of it: its attributes, context, current stream, status and functions."""

from __future__ import annotations

import atexit
import os
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from types import MappingProxyType

from treadle import config
from treadle.backends.cuda.target import OLDEST, Gpu, gpu_for_device
from treadle.runtime.devices.cuda.captures import CaptureError
from treadle.runtime.devices.cuda.driver import Context, CudaError, Function, bindings, call, text_of
from treadle.runtime.devices.cuda.ending import finish
from treadle.runtime.devices.cuda.late_reads import LateReads
from treadle.runtime.devices.cuda.loans import Loans
from treadle.runtime.devices.cuda.status import Reporters, Status
from treadle.runtime.devices.device import Device, DeviceError
from treadle.runtime.memory.pinned import forget_finished_copies
from treadle.runtime.memory.regions import Region

SHARE_KEPT_BY_THE_POOL = 1 / 16
"""By default the pool returns all that is free at each synchronisation, and a program's next step takes it again."""

starting = threading.RLock()


class CudaBase(Device):
    """Listing devices and asking about them makes no context. The first array or launch does."""

    is_cuda = has_stream = is_primary = is_uva = True
    stops_at_failure = False

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.alias = f"cuda:{ordinal}"
        self.handle = call("cuDeviceGet", ordinal)
        self.arch = 10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.sm_count = self.attribute("MULTIPROCESSOR_COUNT")
        self.resident_threads = self.sm_count * self.attribute("MAX_THREADS_PER_MULTIPROCESSOR")
        self.max_shared_memory_per_block = self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.is_mempool_supported = self.is_mempool_enabled = bool(self.attribute("MEMORY_POOLS_SUPPORTED"))
        self.uuid = f"GPU-{uuid.UUID(bytes=call('cuDeviceGetUuid', self.handle).bytes)}"
        self.pci_bus_id = text_of(call("cuDeviceGetPCIBusId", 32, self.handle))
        self._size = int(call("cuDeviceTotalMem", self.handle))
        self._functions: dict[str, Function] = {}
        self._process = os.getpid()
        self.spare_streams: defaultdict[int, list[int]] = defaultdict(list)
        """By priority. No stream is destroyed, since another library may still have its handle."""
        self._last_handle = 0
        self.stream_changes = 0
        """How often work has gone to another stream than the work before it."""

    def attribute(self, name: str) -> int:
        number = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", number, self.handle))

    @property
    def name(self) -> str:
        return text_of(call("cuDeviceGetName", 256, self.handle))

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

    @property
    def stream_handle(self) -> int:
        """That of the current stream, for work that is about to go there."""
        handle = int(self.stream.cuda_stream)
        if handle != self._last_handle:
            self._last_handle = handle
            self.stream_changes += 1
        return handle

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
        atexit.register(finish, self)
        if self.is_mempool_supported:
            threshold = bindings().CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            pool = context.call("cuDeviceGetMemPool", self.handle)
            if int(context.call("cuMemPoolGetAttribute", pool, threshold)) == 0:
                kept = bindings().cuuint64_t(int(self._size * SHARE_KEPT_BY_THE_POOL))
                context.call("cuMemPoolSetAttribute", pool, threshold, kept)
        return context

    @cached_property
    def status(self) -> Status:
        self.driver.captures.refuse("start to use a GPU", "run the work once before the capture")
        with starting:
            status: Status = vars(self).get("status") or vars(self).setdefault("status", Status(self.driver))
            return status

    def function(self, text: str, entry: str, shared_size: int = 0) -> Function:
        if text not in self._functions:
            try:
                self._functions[text] = Function(self.driver, self.target, text, entry, shared_size)
            except CudaError as error:
                raise CudaError(f"cannot load `{entry}` on {self!r}: {error}", error.code) from None
        return self._functions[text]

    def synchronize(self) -> None:
        if self.has_context and self._process == os.getpid():  # A forked child has none of its parent's work.
            self.loans.return_idle(self.stream)
            self.driver.synchronize()
            self.report()
            forget_finished_copies()

    @cached_property
    def late_reads(self) -> LateReads:
        return LateReads(self.driver)

    @cached_property
    def loans(self) -> Loans:
        with starting:
            return vars(self).setdefault("loans", Loans(self.driver))  # type: ignore[no-any-return]

    def report(self) -> None:
        """After a wait, raise or warn of what the GPU has found."""
        self.loans.return_idle(self.stream)
        self.status.check()
        self.late_reads.finish_arrived()

    @property
    def is_in_foreign_graph(self) -> bool:  # type: ignore[override]
        return self.stream.foreign_graph() is not None

    def keep_for_replays(self, regions: Iterable[Region], *others: object) -> None:
        """If another library is capturing the work on some arrays, keep those of Treadle's memory for its graph."""
        if graph := self.stream.foreign_graph():
            both = [part for region in regions for part in (region, getattr(region, "_grad", None)) if part is not None]
            graph.keep(*[part._memory for part in both if not part._memory.owners], *others)

    def wait_for_stream(self) -> None:
        if self.is_in_foreign_graph:
            raise CaptureError("wait for the GPU")
        self.driver.call("cuStreamSynchronize", self.stream_handle)

    @property
    def verifies(self) -> bool:
        """Whether `config` asks that each launch be waited for."""
        return bool(config.verify_cuda or config.verify_fp or config.mode == "debug") and not self.is_in_foreign_graph

    def verify(self, latest: Reporters = MappingProxyType({})) -> None:
        if self.verifies:
            self.wait_for_stream()
            self.status.check(latest)
