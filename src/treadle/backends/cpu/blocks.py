"""Programs of blocks. One worker runs a whole block: its own code as scalars, and each `foreach` as vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial as bind
from typing import TYPE_CHECKING

from treadle.backends.cpu.lookahead import Lookahead, Stream
from treadle.backends.cpu.sums import lane_sum
from treadle.backends.cpu.variance import analyse_foreach
from treadle.backends.llvm.text import Reg, element_type, i64, integers, literal
from treadle.errors import CompileError
from treadle.ir import ops
from treadle.ir.core import Block, Inst, Value
from treadle.passes.storage import place_storage

if TYPE_CHECKING:
    from treadle.backends.cpu.emitter import Emitter

MAX_BLOCK_MEMORY = 2 << 20
"""Bytes. It lies on the worker's stack."""
MIN_WIDTH = 4
MAX_UNROLLED = 96
"""Instructions in a row that is written out, rather than looped over."""
WORK_WORTH_COUNTING = 10_000


def prepare_blocks(emitter: Emitter, name: str, block: Block) -> None:
    emitter.lookahead = Lookahead(emitter.lanes, block)
    offsets, size = place_storage(block, alignment=64)
    if size > MAX_BLOCK_MEMORY:
        fact = f"the tiles of `{name}` need {size:,} bytes at once, but a block may have {MAX_BLOCK_MEMORY:,}"
        raise CompileError(fact, "Use smaller tiles.")
    if offsets:
        out = emitter.out
        stack_slot = emitter.out.alloca(f"[{size} x i8]")
        emitter.lanes.define(
            [*offsets], [out.convert("ptrtoint", out.offset(stack_slot, at), "i64") for at in offsets.values()]
        )


class Foreach:
    """Nested loops, the innermost of which steps through one axis a vector at a time."""

    def __init__(self, emitter: Emitter, inst: Inst) -> None:
        self.emitter = emitter
        self.out = emitter.out
        self.lanes = emitter.lanes
        self.inst = inst
        self.body = inst.blocks[0]
        shape = inst.space.shape
        self.axis = len(shape) - 1 if shape[-1] >= MIN_WIDTH else shape.index(max(shape))
        self.extent = shape[self.axis]
        fitting = max(MIN_WIDTH, 1 << (self.extent - 1).bit_length())
        self.width = 1 if inst.space.serial or self.extent == 1 else min(self.lanes.target.width, fitting)
        self.levels = [(axis, extent) for axis, extent in enumerate(shape) if axis != self.axis]
        self.levels.append((self.axis, -(-self.extent // self.width)))
        """The axis and the trips of each loop, from the outside in."""
        self.rounds = math.prod(trips for _, trips in self.levels)
        self.size = sum(1 for _ in self.body.walk()) + 1

    def emit(self) -> list[Reg]:
        lanes = self.lanes
        memory = self.emitter.memory
        if self.width > 1:
            analyse_foreach(self.body, self.body.params[1 + self.axis], lanes.variance)
        vector_lanes = self.width if self.width > 1 else 0
        zeros = [literal(element_type(term.type), vector_lanes, 0) for term in self.body.yields]
        with lanes.widened(self.width), memory.within_foreach(self.inst.space.descending):
            sums = self.loop(0, i64(0), zeros)
            totals = [lane_sum(self.out, terms) if terms.lanes else terms for terms in sums]
        for stream in self.streams():
            stream.predict(last_vector=(self.levels[-1][1] - 1) * self.width * stream.row_size // self.extent)
        if (work := self.size * self.rounds) > WORK_WORTH_COUNTING:
            self.emitter.spend_fuel(work)
        return totals

    def streams(self) -> list[Stream]:
        variance = self.lanes.variance
        found = self.emitter.lookahead.moved[self.inst]
        return [stream for stream in found if variance[stream.access.operands[2]] is not None]

    def loop(self, level: int, outer_round: Reg, sums: Sequence[Reg]) -> list[Reg]:
        out = self.out
        axis, trips = self.levels[level]
        descending = self.inst.space.descending
        is_innermost = axis == self.axis

        def visit(counter: Reg, sums: Sequence[Reg]) -> list[Reg]:
            round_ = out.binary("add", out.binary("mul", outer_round, trips), counter)
            index = out.binary("mul", counter, self.width) if is_innermost else counter
            self.lanes.define([self.body.params[1 + axis]], [index])
            return self.vector(round_, index, sums) if is_innermost else self.loop(level + 1, round_, sums)

        def step(counter: Reg, *sums: Reg) -> list[Reg]:
            following = visit(counter, sums)
            counter = out.binary("add", counter, -1 if descending else 1)
            return [out.binary("icmp ne", counter, -1 if descending else trips), counter, *following]

        if trips > 1 and not (is_innermost and trips * self.size <= MAX_UNROLLED):
            return out.repeat([i64(trips - 1 if descending else 0), *sums], step)[1:]
        for counter in range(trips)[:: -1 if descending else 1]:
            with self.lanes.temporary_definitions():
                sums = visit(i64(counter), sums)
        return list(sums)

    def vector(self, round_: Reg, first: Reg, sums: Sequence[Reg]) -> list[Reg]:
        lanes = self.lanes
        out = self.out
        mask = self.lanes.all_lanes
        lanes.define(self.body.params[:1], [round_])
        if self.extent % self.width:
            left = out.splat(out.convert("trunc", out.binary("sub", i64(self.extent), first), "i32"), self.width)
            mask = out.binary("icmp slt", integers("i32", range(self.width)), left)
        for stream in self.emitter.lookahead.fetched[self.inst]:
            stream.fetch(round_, self.rounds)
        lanes.masked(mask, bind(self.emitter.block, self.body))
        for stream in self.streams():
            stream.note(self.emitter.base_of(stream.access))

        def add(total: Reg, term: Value) -> Reg:
            more = lanes.arithmetic.apply(ops.ADD, term.type, [total, lanes.get(term, self.width > 1)])
            return more if mask is lanes.all_lanes else out.select(mask, more, total)

        return list(map(add, sums, self.body.yields))
