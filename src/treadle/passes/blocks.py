"""From the program of one thread that uses tiles to the program of a whole block.

This comes before everything else, autodiff included. Start at `block_program`.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from treadle.ir import ops
from treadle.ir.builder import Builder, Values, zero
from treadle.ir.calls import inline_all_calls
from treadle.ir.core import Inst, Program, Value
from treadle.ir.expr import Expr
from treadle.ir.rewriter import Rewriter
from treadle.passes.collapse import collapse_foreach
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.fission import split_threads
from treadle.passes.lockstep import split_branches
from treadle.passes.loop_fusion import fuse_foreach
from treadle.passes.planes import split_into_planes
from treadle.passes.sink import sink
from treadle.passes.tile_pointers import resolve_tile_pointers
from treadle.types.layout import round_up
from treadle.types.scalars import ScalarType, int32, int64


class Cut(enum.Enum):
    """A block is a run of threads, counted row by row. This is how such runs lie in the grid of a launch."""

    ROWS = enum.auto()
    """Each is a row, so the grid of blocks lacks the last axis."""
    WITHIN_ROWS = enum.auto()
    ACROSS_ROWS = enum.auto()
    """The grid of blocks has one axis, and the program needs the extents of the launch."""


class Blocks(NamedTuple):
    block_dim: int
    ndim: int
    cut: Cut
    is_ragged: bool = False
    """Whether the last block lacks some threads."""


def block_program(program: Program, blocks: Blocks, extents: Sequence[Value]) -> Program:
    program = resolve_tile_pointers(inline_all_calls(program))
    mapper = _ThreadMapper(program, blocks, extents)
    # What only one side of a `where` needs must sink into it before it can count as work for the whole block.
    program = sink(remove_dead_code(mapper.run(program)))
    program, private = split_branches(program, mapper.private)
    program = split_threads(program, blocks.block_dim, private, mapper.absent)
    return split_into_planes(fuse_foreach(collapse_foreach(remove_dead_code(program))))


class _ThreadMapper(Rewriter):
    """Derives each thread's index from its block's and its lane, and promotes local arrays to the block's memory."""

    def __init__(self, program: Program, blocks: Blocks, extents: Sequence[Value]) -> None:
        super().__init__()
        self.blocks = blocks
        self.extents = extents
        self.lane = Expr(self.builder, self.builder.apply(ops.LANE))
        self.indices = [index.cast(int32).value for index in self.thread_indices()]
        local_arrays = self.local_arrays(program)
        self.promoted = {pointer: self.builder.shared(storage) for pointer, storage in local_arrays.items()}
        self.private = {data for data, _ in self.promoted.values()}

    def block_index(self, axis: int) -> Expr:
        return Expr(self.builder, self.builder.apply(ops.TID, attr=axis))

    def thread_indices(self) -> list[Expr]:
        size = self.blocks.block_dim
        last = self.blocks.ndim - 1
        cut = self.blocks.cut
        leading = [self.block_index(axis) for axis in range(last)]
        if cut is Cut.ROWS:
            return [*leading, self.lane]
        if cut is Cut.WITHIN_ROWS or last == 0:
            return [*leading, self.block_index(last) * size + self.lane.cast(int32)]
        indices = []
        rest = self.block_index(0).cast(int64) * size + self.lane
        for extent in (self.builder.cast(extent, int64) for extent in reversed(self.extents[1:])):
            indices.append(rest.apply(ops.REM, extent))
            rest = rest / extent
        return [rest, *reversed(indices)]

    def absent(self, builder: Builder) -> Value:
        """How many threads the block lacks."""
        if not self.blocks.is_ragged:
            return zero(int64)
        total = reduce(Expr.__mul__, (Expr(builder, extent).cast(int64) for extent in self.extents))
        end = (Expr(builder, builder.apply(ops.TID, attr=0)).cast(int64) + 1) * self.blocks.block_dim
        return (end - total).apply(ops.MAX, 0).value

    def local_arrays(self, program: Program) -> dict[Value, ops.Storage]:
        """A local array must outlast the tile operations between its uses, so it moves to the block's memory."""
        fields: dict[Value, set[tuple[int, ScalarType]]] = defaultdict(set)
        escaped = set(program.block.yields)
        for inst in program.block.walk():
            for inner in inst.blocks:
                escaped.update(inner.yields)
            if inst.op not in ops.MEMORY:
                escaped.update(inst.operands)
                continue
            data, grad, *others = inst.operands
            escaped.update(others)
            if data.made_by(ops.BUFFER) and grad.made_by(ops.BUFFER):
                scalars = inst.results or inst.operands[3:]
                fields[data].update((at, value.type) for at, value in zip(inst.field_offsets, scalars))
            else:
                escaped.update((data, grad))
        found = {}
        for pointer in filter(lambda pointer: pointer not in escaped, fields):
            layout = tuple(sorted(fields[pointer], key=lambda field: field[0]))
            last_offset, last_type = layout[-1]
            pitch = round_up(last_offset + last_type._size_, max(dtype._size_ for _, dtype in layout))
            elements_per_thread = -(-_size_of(pointer) // pitch)
            found[pointer] = ops.Storage(self.blocks.block_dim * elements_per_thread, pitch, layout)
        return found

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        op = inst.op
        size = self.blocks.block_dim
        if op is ops.TID:
            return [self.indices[inst.axis] if inst.axis < len(self.indices) else zero(int32)]
        if op is ops.ABSENT:
            return [self.absent(self.builder)]
        if op in ops.MEMORY and inst.operands[0] in self.promoted:
            offset = self.lane * _size_of(inst.operands[0]) + operands[2]
            operands = [*self.promoted[inst.operands[0]], offset.value, *operands[3:]]
        # `tid() // block_dim()` is a common way to find the block, and should be seen to be the same for its threads.
        if op is ops.DIV and operands[0] is self.indices[-1] and operands[1].constant == size:
            if self.blocks.cut is Cut.WITHIN_ROWS or self.blocks.ndim == 1:
                return [self.block_index(self.blocks.ndim - 1).value]
        return super().rewrite(inst, operands)


def _size_of(pointer: Value) -> int:
    assert pointer.inst is not None
    return pointer.inst.buffer.size
