"""A block's memory: the offset of each allocation, and which reads see values that are overwritten later."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from treadle.ir import ops
from treadle.ir.builder import Builder, Values, zero
from treadle.ir.core import NULL, Block, Inst, Value
from treadle.ir.expr import Expr
from treadle.passes.flow import executed, storage_of
from treadle.types.layout import round_up


class Placement(NamedTuple):
    offsets: dict[Value, int]
    """For each result of a `shared` that is read or written."""
    size: int


def place_storage(block: Block, alignment: int) -> Placement:
    """Give each allocation an offset, by first fit. Those whose live ranges are disjoint may share bytes."""
    offsets: dict[Value, int] = {}
    return Placement(offsets, _place(block, {}, offsets, alignment))


def _place(block: Block, taken: dict[Value, range], offsets: dict[Value, int], alignment: int) -> int:
    sizes = {result: inst.storage.size for inst in block.body if inst.op is ops.SHARED for result in inst.results}
    uses = [
        [allocation for allocation in _touched(inst) if allocation in sizes] if sizes else [] for inst in block.body
    ]
    last_uses = {allocation: inst for inst, allocations in zip(block.body, uses) for allocation in allocations}
    end = 0
    for inst, allocations in zip(block.body, uses):
        for allocation in allocations:
            if allocation not in taken:
                start = 0
                size = round_up(sizes[allocation], alignment)
                for other in sorted(taken.values(), key=lambda span: span.start):
                    start = other.stop if other.start < start + size else start
                offsets[allocation] = start
                taken[allocation] = range(start, start + size)
                end = max(end, start + size)
        for inner in inst.blocks:
            end = max(end, _place(inner, taken, offsets, alignment))
        for allocation in allocations:
            if last_uses[allocation] is inst:
                del taken[allocation]
    return end


def _touched(inst: Inst) -> list[Value]:
    return list(dict.fromkeys(filter(None, map(storage_of, Block((), [inst]).walk()))))


def clear(builder: Builder, allocation: Value, storage: ops.Storage) -> None:
    """Emit a loop that sets the floats in an allocation to zero."""

    def body(_: Value, position: Value) -> Values:
        offset = (Expr(builder, position) * storage.pitch).value
        return builder.effect(ops.STORE, (allocation, NULL, offset, *map(zero, types)), offsets)

    if floats := [field for field in storage.fields if field[1].kind == "f"]:
        offsets, types = zip(*floats)
        builder.foreach(ops.IterationSpace((storage.length,)), body)


def overwritten_reads(block: Block) -> set[Inst]:
    """The ops that read a block's memory, in the program or in its custom rules, before its last write."""
    found: set[Inst] = set()
    regions = [inst.blocks[:1] if inst.op is ops.CUSTOM else inst.blocks for inst in executed(block)]
    for inner in itertools.chain([block], *regions):
        if own := {result for inst in inner.body if inst.op is ops.SHARED for result in inst.results}:
            found.update(_reads_before_writes(inner, own, set()))
    return found


def _reads_before_writes(block: Block, own: set[Value], written: set[Value]) -> Iterator[Inst]:
    """Go backward through a block. `written` holds the allocations that are written later, and gains the block's."""
    for inst in reversed(block.body):
        if inst.op is ops.LOOP or inst.op is ops.FOREACH:
            written.update(inner.operands[0] for inner in executed(inst.blocks[0]) if _writes(inner, own))
        elif _writes(inst, own):
            written.add(inst.operands[0])
        if inst.results and storage_of(inst) in written:
            yield inst
        if inst.op is ops.CUSTOM:
            yield from (inner for inner in inst.blocks[2].walk() if inner.results and storage_of(inner) in written)
        run_forward = inst.blocks[:1] if inst.op is ops.CUSTOM else inst.blocks
        for nested in reversed(run_forward):
            yield from _reads_before_writes(nested, own, written)


def _writes(inst: Inst, own: set[Value]) -> bool:
    return inst.op is not ops.LOAD and storage_of(inst) in own
