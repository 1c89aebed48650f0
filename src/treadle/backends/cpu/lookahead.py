"""Software prefetching of the tiles that a loop will load next, while it computes with the present ones.

The rows of a tile are too short and too far apart for the processor's own prefetching. The guess is that a tile moves
through its array by the same step each time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import cycle

from treadle.backends.cpu.lanes import Lanes
from treadle.backends.cpu.memory import CACHE_LINE
from treadle.backends.llvm.text import Reg, i64, literal
from treadle.ir import ops
from treadle.ir.core import Block, Inst, Value

MIN_ROWS = 8
MAX_LINES_AT_ONCE = 16


class Stream:
    """An access, in a `foreach` of two dimensions, to the rows of an array."""

    def __init__(
        self, lanes: Lanes, access: Inst, space: ops.IterationSpace, row_stride: Value, element_size: int
    ) -> None:
        self.lanes = lanes
        self.out = lanes.out
        self.access = access
        self.row_stride = row_stride
        self.rows = space.shape[0]
        self.row_size = space.shape[1] * element_size
        self.descending = space.descending
        self.latest, self.corner, self.next_corner = (lanes.spill(i64(0)) for _ in range(3))

    def note(self, base: Reg) -> None:
        """Emit this after the access."""
        self.out.store(self.out.binary("add", base, self.lanes.scalar(self.access.operands[2])), self.latest)

    def predict(self, last_vector: int) -> None:
        """Emit this after the `foreach`, whose last vector starts so many bytes into a row."""
        out = self.out
        corner = self.out.load("i64", 0, self.latest)
        if not self.descending:
            above = out.binary("mul", self.lanes.scalar(self.row_stride), self.rows - 1)
            corner = out.binary("sub", out.binary("sub", corner, above), last_vector)
        out.store(
            out.binary("sub", out.binary("add", corner, corner), out.load("i64", 0, self.corner)), self.next_corner
        )
        out.store(corner, self.corner)

    def fetch(self, round_: Reg, rounds: int) -> None:
        """Emit the share of one round of a `foreach` that computes."""
        out = self.out
        rows = -(-self.rows // rounds)
        lines = range(0, self.row_size, CACHE_LINE)
        if rows * len(lines) > MAX_LINES_AT_ONCE:
            return
        stride = self.lanes.scalar(self.row_stride)
        first = out.binary("udiv", out.binary("mul", round_, self.rows), rounds)
        start = out.binary("add", out.load("i64", 0, self.next_corner), out.binary("mul", first, stride))
        for row in range(rows):
            pointer = out.convert("inttoptr", out.binary("add", start, out.binary("mul", stride, row)), "ptr")
            for at in lines:
                out.call(
                    "void", 0, "llvm.prefetch.p0", out.offset(pointer, at), *(literal("i32", 0, k) for k in (0, 2, 1))
                )


class Lookahead:
    def __init__(self, lanes: Lanes, block: Block) -> None:
        self.moved: dict[Inst, list[Stream]] = defaultdict(list)
        """The streams that each `foreach` reads or writes."""
        self.fetched: dict[Inst, list[Stream]] = defaultdict(list)
        """The streams for which each `foreach` fetches ahead."""
        for loop in (inst for inst in block.walk() if inst.op is ops.LOOP):
            inner = list(_foreaches(loop.blocks[0]))
            computing = cycle(foreach for foreach in inner if _has_inner_loop(foreach))
            streams = ((foreach, stream) for foreach in inner for stream in _streams(lanes, foreach, block))
            for worker, (mover, stream) in zip(computing, streams):
                self.moved[mover].append(stream)
                self.fetched[worker].append(stream)


def _has_inner_loop(foreach: Inst) -> bool:
    return any(inst.op is ops.LOOP for inst in foreach.blocks[0].body)


def _foreaches(block: Block) -> Iterator[Inst]:
    for inst in block.body:
        if inst.op is ops.FOREACH:
            yield inst
        elif inst.op is ops.IF:
            for arm in inst.blocks:
                yield from _foreaches(arm)


def _streams(lanes: Lanes, foreach: Inst, program: Block) -> Iterator[Stream]:
    shape = foreach.space.shape
    [body] = foreach.blocks
    if len(shape) != 2 or min(shape) < MIN_ROWS:
        return
    for inst in body.body:
        column = inst.op in ops.MEMORY and inst.operands[0] in program.params and inst.operands[2].made_by(ops.INDEX)
        if column and (size := column.operands[3].constant) and (row := column.operands[0].made_by(ops.INDEX)):
            if row.operands[3] in program.params or row.operands[3].constant:
                yield Stream(lanes, inst, foreach.space, row.operands[3], size)
