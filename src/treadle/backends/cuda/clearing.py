"""The kernel that sets many ranges of memory to zero. A block clears one piece, and finds its range by bisection."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import accumulate

from treadle.backends.cuda.text import GpuWriter, i32
from treadle.backends.llvm.text import Reg, i64

MOST_RANGES = 128
BLOCK_SIZE = 256
WORD = 4
"""It divides each range's address and size."""
_PIECE = 16 * BLOCK_SIZE * WORD
_STARTS, _ENDS, _FIRST_BLOCKS = range(3)
"""The lists that make up the arguments."""


def clear_arguments(ranges: Sequence[range]) -> tuple[int, bytes]:
    """Return the number of blocks too."""
    *firsts, blocks = accumulate((-(-len(each) // _PIECE) for each in ranges), initial=0)
    lists = [each.start for each in ranges], [each.stop for each in ranges], firsts
    padding = [blocks] * (MOST_RANGES - len(ranges))
    return blocks, b"".join(struct.pack(f"{MOST_RANGES}Q", *numbers, *padding) for numbers in lists)


def clear_text() -> str:
    out = GpuWriter()
    block = out.special("ctaid.x")

    def entry(which: int, number: Reg) -> Reg:
        pointer = out.offset(Reg("ptr", 0, "%args"), out.binary("add", number, which * MOST_RANGES), "i64")
        return out.read("i64", pointer)

    number = i64(0)
    for bit in reversed(range(MOST_RANGES.bit_length() - 1)):
        later = out.binary("or", number, 1 << bit)
        number = out.select(out.binary("icmp ule", entry(_FIRST_BLOCKS, later), block), later, number)
    start = out.element_at(entry(_STARTS, number), _PIECE, out.binary("sub", block, entry(_FIRST_BLOCKS, number)))
    end = out.intrinsic("umin", entry(_ENDS, number), out.binary("add", start, _PIECE))
    first = out.element_at(start, WORD, out.special("tid.x"))
    out.count(first, end, BLOCK_SIZE * WORD, lambda address: out.write(i32(0), out.pointer(address)))
    return out.kernel("clear", 3 * MOST_RANGES)
