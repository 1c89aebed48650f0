"""The kernel that copies and fills strided memory, whatever it holds."""

from __future__ import annotations

import enum
import struct
from collections.abc import Sequence

from treadle.backends.cuda.text import GpuWriter, i32
from treadle.backends.llvm.text import Reg

AXES = 7
"""An array's four, two for a matrix, and the words of one scalar."""
_ARGUMENTS = struct.Struct(f"4Q{3 * AXES}q")


class Move(enum.Enum):
    COPY = "copy"
    FILL = "fill"
    """The source is not an address, but the word to store."""


def move_arguments(target: int, source: int, count: int, axes: Sequence[tuple[int, int, int]], guard: int = 0) -> bytes:
    """Each axis is its extent, and its strides in the target and in the source.

    If there is a `guard`, the move happens only if the 32 bits at that address are not zero.
    """
    padded = [*axes, *[(0, 0, 0)] * (AXES - len(axes))]
    return _ARGUMENTS.pack(target, source, count, guard, *(number for axis in padded for number in axis))


def move_text(move: Move, word_size: int, ndim: int) -> str:
    out = GpuWriter()
    word = f"i{8 * word_size}"
    target, source, count, guard, *axes = out.words(4 + 3 * ndim)
    [flag] = out.either(
        out.binary("icmp ne", guard, 0), lambda: [out.read("i32", out.pointer(guard))], lambda: [i32(1)]
    )
    count = out.select(out.binary("icmp ne", flag, 0), count, count.like(0))

    def address(start: Reg, position: Sequence[Reg], strides: Sequence[Reg]) -> Reg:
        for index, stride in zip(position, strides):
            start = out.element_at(start, stride, index)
        return out.pointer(start)

    def one_word(index: Reg) -> None:
        position = out.unravel(index, axes[0::3])
        into = address(target, position, axes[1::3])
        if move is Move.FILL:
            out.write(out.convert("trunc", source, word), into)
        else:
            out.write(out.read(word, address(source, position, axes[2::3])), into)

    first = out.binary("add", out.binary("mul", out.special("ctaid.x"), out.special("ntid.x")), out.special("tid.x"))
    out.count(first, count, out.binary("mul", out.special("nctaid.x"), out.special("ntid.x")), one_word)
    return out.kernel(move.value, _ARGUMENTS.size // 8)
