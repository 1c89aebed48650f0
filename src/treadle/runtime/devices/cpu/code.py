"""One variant of a program as machine code in this process, and the logs that it leaves."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu.background import Pending
from treadle.backends.cpu.emitter import Site
from treadle.backends.cpu.frames import LOG_HEADER_SIZE
from treadle.backends.cpu.kernel import emit_kernel, frame_layout
from treadle.backends.cpu.lowering import Variant
from treadle.backends.cpu.pool import EntryPoint, stack_allocated_by
from treadle.backends.cpu.target import host, link
from treadle.ir import ops
from treadle.ir.core import Program, Value
from treadle.runtime.devices.cpu.blocks import new_block
from treadle.runtime.devices.cpu.profiling import name_code
from treadle.runtime.kernels import cache
from treadle.runtime.kernels.cache import thread_pool
from treadle.runtime.kernels.compiling import compiling


class CpuCode:
    """LLVM compiles it on another thread, and `address` waits for that."""

    def __init__(
        self, program: Program, variant: Variant, offsets: Mapping[Value, int], log: Sequence[ops.Slot] = ()
    ) -> None:
        self.variant = variant
        self.log_size = frame_layout(log, variant, host()).sizes[ops.LOG_ROOT]
        """The bytes of log that each vector of threads needs."""
        self.log_has_tables = any(slot.table is not ops.LOG_ROOT for slot in log)
        self._name = program.name
        self._address: EntryPoint | None = None
        self._code, self.sites, self._allocated = _compile(program, variant, offsets, log)

    @property
    def is_ready(self) -> bool:
        return self._code.is_ready

    @property
    def address(self) -> EntryPoint:
        with compiling():
            self._address = self._address or self._load()
        return self._address

    def _load(self) -> EntryPoint:
        code = self._code.result()
        self.library = link(code, ["kernel"], thread_pool().support)
        address = EntryPoint.of(self.library["kernel"], self._allocated, code)
        name_code(address, code, self._name, self.variant.is_adjoint)
        return address


def _compile(
    program: Program, variant: Variant, offsets: Mapping[Value, int], log: Sequence[ops.Slot]
) -> tuple[Pending, Sequence[Site], int]:
    """Return the object code, its checks, and the bytes that it allocates on the stack."""
    entry = cache.Entry("emitter", program, log, variant, offsets, cache.describe_target(host()))
    if stored := entry.load():
        code_key, sites, allocated = stored
        if code := cache.read(code_key):
            return Pending(code), sites, allocated
    emitted = emit_kernel(program, variant, host(), offsets, log)
    pending, allocated = cache.pending_code(emitted.text), stack_allocated_by(emitted.text)
    entry.store((cache.key_of_code(emitted.text, host()), tuple(emitted.sites), allocated))
    return pending, emitted.sites, allocated


class CpuLog:
    def __init__(self, code: CpuCode, units: int) -> None:
        self.memory, address = new_block(LOG_HEADER_SIZE + units * code.log_size, True)
        self.address = address.to_bytes(8, "little")
        if code.log_has_tables:
            weakref.finalize(self, _free_tables, self.memory).atexit = False


def _free_tables(memory: NDArray[np.uint8]) -> None:
    thread_pool().free_blocks(memory.ctypes.data)
