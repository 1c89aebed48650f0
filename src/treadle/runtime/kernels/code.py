"""One variant of a program as machine code in this process, and the errors that it reports."""

from __future__ import annotations

import struct
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from treadle import config
from treadle.backends.cpu.frames import LOG_HEADER_SIZE
from treadle.backends.cpu.kernel import Variant, emit_kernel, frame_layout
from treadle.backends.cpu.pool import EntryPoint, Failure
from treadle.backends.cpu.target import host, link
from treadle.ir import ops
from treadle.ir.core import Program, Value
from treadle.runtime.kernels.cache import machine_code, thread_pool
from treadle.runtime.profiling import name_code


class Code:
    """For a variant of another back end, this makes an instance of the subclass that has named its type."""

    _subclasses: ClassVar[dict[type, Any]] = {}

    def __init_subclass__(cls, variant: type) -> None:
        cls._subclasses[variant] = cls

    def __new__(cls, program: Program, variant: Any, *rest: Any) -> Any:
        return super().__new__(cls._subclasses.get(type(variant), cls))

    def __init__(
        self, program: Program, variant: Variant, offsets: Mapping[Value, int], log: Sequence[ops.Slot] = ()
    ) -> None:
        self.program, self.variant = program, variant
        self.text, self.sites, _ = emit_kernel(program, variant, host(), offsets, log)
        self.library = link(code := machine_code(self.text), ["kernel"], thread_pool().support)
        self.address: int = EntryPoint.of(self.library["kernel"], self.text, code)
        name_code(self.address, code, program.name, variant.is_adjoint)
        self.log_size = frame_layout(log, variant, host()).sizes[ops.LOG_ROOT]
        """The bytes of log that each vector of threads needs."""
        self.log_has_tables = any(slot.table is not ops.LOG_ROOT for slot in log)

    def report(self, failure: Failure, culprit: str, advice: str = "") -> None:
        """Raise the error that a check stands for. Debug mode only warns of what does not end a launch."""
        fault, where = self.sites[failure.site]
        fact = fault.format(failure.value, failure.size)
        message = "\n".join(filter(None, [f"{fact} ({culprit})", where and str(where), advice]))
        if fault.stops or config.verify_fp:
            raise fault.error(message)
        warnings.warn(message, RuntimeWarning, stacklevel=4)


def read_failure(report: bytes) -> Failure:
    return Failure.read(report)


class LaunchLog:
    """The memory in which a recorded launch leaves values for its adjoint."""

    def __init__(self, code: Code, units: int) -> None:
        self.memory = np.zeros(LOG_HEADER_SIZE + units * code.log_size, np.uint8)
        self.address = struct.pack("Q", self.memory.ctypes.data)
        if code.log_has_tables:
            weakref.finalize(self, _free_tables, self.memory).atexit = False


def _free_tables(memory: NDArray[np.uint8]) -> None:
    thread_pool().free_blocks(memory.ctypes.data)
