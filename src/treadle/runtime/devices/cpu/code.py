"""One variant of a program as machine code in this process, and the logs that it leaves."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu.frames import LOG_HEADER_SIZE
from treadle.backends.cpu.kernel import Variant, emit_kernel, frame_layout
from treadle.backends.cpu.pool import EntryPoint
from treadle.backends.cpu.target import host, link
from treadle.ir import ops
from treadle.ir.core import Program, Value
from treadle.runtime.devices.cpu.blocks import new_block
from treadle.runtime.devices.cpu.profiling import name_code
from treadle.runtime.kernels.cache import machine_code, thread_pool


class CpuCode:
    def __init__(
        self, program: Program, variant: Variant, offsets: Mapping[Value, int], log: Sequence[ops.Slot] = ()
    ) -> None:
        self.variant = variant
        text, self.sites, _ = emit_kernel(program, variant, host(), offsets, log)
        code = machine_code(text)
        self.library = link(code, ["kernel"], thread_pool().support)
        self.address = EntryPoint.of(self.library["kernel"], text, code)
        name_code(self.address, code, program.name, variant.is_adjoint)
        self.log_size = frame_layout(log, variant, host()).sizes[ops.LOG_ROOT]
        """The bytes of log that each vector of threads needs."""
        self.log_has_tables = any(slot.table is not ops.LOG_ROOT for slot in log)


class CpuLog:
    def __init__(self, code: CpuCode, units: int) -> None:
        self.memory, address = new_block(LOG_HEADER_SIZE + units * code.log_size, True)
        self.address = address.to_bytes(8, "little")
        if code.log_has_tables:
            weakref.finalize(self, _free_tables, self.memory).atexit = False


def _free_tables(memory: NDArray[np.uint8]) -> None:
    thread_pool().free_blocks(memory.ctypes.data)
