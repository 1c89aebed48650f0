"""Data flow: how values pass through regions, their uses, and reachability in a graph."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from treadle.ir import ops
from treadle.ir.core import Block, Inst, Value

Node = TypeVar("Node", bound=Hashable)
Carrier = Value | ops.Slot
"""What a number passes through on its way from one instruction to another."""


def links(inst: Inst) -> Iterator[tuple[Value, Value]]:
    """Each `(source, target)` for which a region may hand `source` on as `target`."""
    if inst.op is ops.LOOP:
        [block] = inst.blocks
        for initial, param, carried, result in list(zip(inst.operands, block.params, block.yields, inst.results))[1:]:
            yield from ((initial, param), (carried, param), (initial, result), (carried, result))
    else:
        yielding = inst.blocks if inst.op is ops.IF else inst.blocks[:1]
        for block in yielding:
            yield from zip(block.yields, inst.results)


def storage_of(inst: Inst) -> Value | None:
    """The allocation in a block's memory that an instruction reads or writes, if any."""
    return inst.operands[0] if inst.op in ops.MEMORY and inst.operands[0].made_by(ops.SHARED) else None


def count_uses(block: Block) -> Counter[Value]:
    """How often each value is an operand or a yield, in a block and in those nested in it."""
    uses = Counter(block.yields)
    for inst in block.walk():
        uses.update(inst.operands)
        for inner in inst.blocks:
            uses.update(inner.yields)
    return uses


def describes_blocks(block: Block) -> bool:
    return any(inst.op is ops.FOREACH or inst.op is ops.SHARED for inst in block.walk())


def reachable(starts: Iterable[Node], edges: Mapping[Node, Iterable[Node]]) -> set[Node]:
    seen = set(starts)
    pending = list(seen)
    while pending:
        for node in edges.get(pending.pop(), ()):
            if node not in seen:
                seen.add(node)
                pending.append(node)
    return seen


def executed(block: Block) -> Iterator[Inst]:
    """The instructions that a forward pass may run: all but those of custom derivative rules."""
    pending = block.body[::-1]
    while pending:
        inst = pending.pop()
        yield inst
        for inner in reversed(inst.blocks[:1] if inst.op is ops.CUSTOM else inst.blocks):
            pending += inner.body[::-1]
