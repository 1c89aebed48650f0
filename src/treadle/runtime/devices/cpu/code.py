"""One variant of a program as machine code in this process, and the logs that it leaves."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu.emitter import Site
from treadle.backends.cpu.frames import LOG_HEADER_SIZE
from treadle.backends.cpu.kernel import Variant, emit_kernel, frame_layout
from treadle.backends.cpu.pool import EntryPoint
from treadle.backends.cpu.target import host, link
from treadle.ir import ops
from treadle.ir.core import Program, Value
from treadle.ir.encoding import Unencodable, decode, digest_of, encode
from treadle.runtime.devices.cpu.blocks import new_block
from treadle.runtime.devices.cpu.profiling import name_code
from treadle.runtime.kernels import cache
from treadle.runtime.kernels.cache import thread_pool


class CpuCode:
    def __init__(
        self, program: Program, variant: Variant, offsets: Mapping[Value, int], log: Sequence[ops.Slot] = ()
    ) -> None:
        self.variant = variant
        code, self.sites, stack_size = _compiled(program, variant, offsets, log)
        self.library = link(code, ["kernel"], thread_pool().support)
        self.address = EntryPoint(self.library["kernel"])
        self.address.stack_size = stack_size
        name_code(self.address, code, program.name, variant.is_adjoint)
        self.log_size = frame_layout(log, variant, host()).sizes[ops.LOG_ROOT]
        """The bytes of log that each vector of threads needs."""
        self.log_has_tables = any(slot.table is not ops.LOG_ROOT for slot in log)


def _compiled(
    program: Program, variant: Variant, offsets: Mapping[Value, int], log: Sequence[ops.Slot]
) -> tuple[bytes, Sequence[Site], int]:
    """Return the object code, its checks, and the bytes of stack that it needs."""
    key = None
    with suppress(Unencodable):
        key = cache.key_for("emitter", digest_of(program, log, variant, offsets, cache.describe_target(host())))
    if key and (stored := cache.read(key)):
        return decode(stored)  # type: ignore[no-any-return]
    emitted = emit_kernel(program, variant, host(), offsets, log)
    code = cache.machine_code(emitted.text)
    made = code, tuple(emitted.sites), EntryPoint.of(0, emitted.text, code).stack_size
    if key:
        with suppress(Unencodable):
            cache.write(key, encode(made))
    return made


class CpuLog:
    def __init__(self, code: CpuCode, units: int) -> None:
        self.memory, address = new_block(LOG_HEADER_SIZE + units * code.log_size, True)
        self.address = address.to_bytes(8, "little")
        if code.log_has_tables:
            weakref.finalize(self, _free_tables, self.memory).atexit = False


def _free_tables(memory: NDArray[np.uint8]) -> None:
    thread_pool().free_blocks(memory.ctypes.data)
