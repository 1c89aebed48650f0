"""The kernel that passes a number in memory to a conditional node of its graph. One thread runs it."""

from __future__ import annotations

import struct

from treadle.backends.cuda.interface import Outcome
from treadle.backends.cuda.text import GpuWriter
from treadle.types.scalars import ScalarType

setter_arguments = struct.Struct("4Q").pack
"""The node's handle, the number's address, whether to negate it, and the address of `Setup.status`."""


def setter_text(dtype: ScalarType, is_loop: bool) -> str:
    """A GPU goes on after a failed check, and the condition might then never change. So a failure ends all loops."""
    out = GpuWriter()
    handle, address, is_negated, status = out.words(4)
    number = out.read(f"i{8 * dtype._size_}", out.pointer(address))
    magnitude = out.binary("shl", number, 1) if dtype.kind == "f" else number
    holds = out.binary("xor", out.binary("icmp ne", magnitude, 0), out.binary("icmp ne", is_negated, 0))
    if is_loop:
        failure = out.binary("and", out.read("i32", out.pointer(status)), 1 << Outcome.STOPPED)
        holds = out.binary("and", holds, out.binary("icmp eq", failure, 0))
    out.call("void", 0, "cudaGraphSetConditional", handle, out.convert("zext", holds, "i32"))  # The driver has it.
    return out.kernel("set_condition", 4)
