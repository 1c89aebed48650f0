"""A block's memory: where each piece of it lies, and which loads see values that do not last."""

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
    """Give each piece a place in one range of bytes. Those that are not in use at the same time may share theirs."""
    offsets: dict[Value, int] = {}
    return Placement(offsets, _place(block, {}, offsets, alignment))


def _place(block: Block, taken: dict[Value, range], offsets: dict[Value, int], alignment: int) -> int:
    sizes = {result: inst.storage.size for inst in block.body if inst.op is ops.SHARED for result in inst.results}
    uses = [[piece for piece in _touched(inst) if piece in sizes] if sizes else [] for inst in block.body]
    last_uses = {piece: inst for inst, pieces in zip(block.body, uses) for piece in pieces}
    end = 0
    for inst, pieces in zip(block.body, uses):
        for piece in pieces:
            if piece not in taken:
                start, size = 0, round_up(sizes[piece], alignment)
                for other in sorted(taken.values(), key=lambda span: span.start):
                    start = other.stop if other.start < start + size else start
                offsets[piece], taken[piece], end = start, range(start, start + size), max(end, start + size)
        for inner in inst.blocks:
            end = max(end, _place(inner, taken, offsets, alignment))
        for piece in pieces:
            if last_uses[piece] is inst:
                del taken[piece]
    return end


def _touched(inst: Inst) -> list[Value]:
    return list(dict.fromkeys(filter(None, map(storage_of, Block((), [inst]).walk()))))


def clear(builder: Builder, piece: Value, storage: ops.Storage) -> None:
    """Emit a loop that sets the floats in a piece to zero."""

    def body(_: Value, position: Value) -> Values:
        offset = (Expr(builder, position) * storage.pitch).value
        return builder.effect(ops.STORE, (piece, NULL, offset, *map(zero, types)), places)

    if floats := [field for field in storage.fields if field[1].kind == "f"]:
        places, types = zip(*floats)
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
    """Go backward through a block. `written` holds the pieces that are written later, and gains those of the block."""
    for inst in reversed(block.body):
        if inst.op is ops.LOOP or inst.op is ops.FOREACH:
            written.update(each.operands[0] for each in executed(inst.blocks[0]) if _writes(each, own))
        elif _writes(inst, own):
            written.add(inst.operands[0])
        if inst.results and storage_of(inst) in written:
            yield inst
        if inst.op is ops.CUSTOM:
            yield from (each for each in inst.blocks[2].walk() if each.results and storage_of(each) in written)
        for inner in inst.blocks[:1] if inst.op is ops.CUSTOM else reversed(inst.blocks):
            yield from _reads_before_writes(inner, own, written)


def _writes(inst: Inst, own: set[Value]) -> bool:
    return inst.op is not ops.LOAD and storage_of(inst) in own
