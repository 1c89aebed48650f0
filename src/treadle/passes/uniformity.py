"""Which values differ between the threads of a block, and so who runs each instruction: the block, or every thread."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterator

from treadle.ir import ops
from treadle.ir.core import Block, Effect, Inst, Value
from treadle.passes.flow import links, storage_of

COLLECTIVE = (ops.FOREACH, ops.SHARED, ops.SAME, ops.BARRIER)
"""All the threads of a block must reach these together."""
_PER_THREAD = {ops.LANE, ops.BUFFER, ops.PRODUCT, ops.FACTORS, ops.CUSTOM, *ops.OUTPUT, ops.ACCUMULATE, *ops.ATOMICS}
"""These count once for each thread, whatever their operands. A store of one value to one address does not."""


class Runner(enum.Enum):
    BLOCK = enum.auto()
    THREADS = enum.auto()
    TOGETHER = enum.auto()
    """A region that the block goes through as one, with instructions of any kind inside."""


class Uniformity:
    def __init__(self, block: Block, private: Collection[Value]) -> None:
        self.private = private
        """The allocations in which each thread keeps to a part of its own."""
        self.varying: set[Value] = set()
        self.runners: dict[Inst, Runner] = {}
        self.per_thread = _PER_THREAD | (ops.MEMORY if may_spin(block) else set())
        """Under a lock, each thread must see what the one before it has left."""
        self._visit(block)

    def tile_writes(self, inst: Inst) -> Iterator[Inst]:
        """The writes to tiles, in an instruction or nested in it. Each ends with a barrier."""
        return (inner for inner in within(inst) if inner.op is not ops.LOAD and self.tile_of(inner))

    def tile_of(self, inst: Inst) -> Value | None:
        return tile if (tile := storage_of(inst)) not in self.private else None

    def _visit(self, block: Block) -> None:
        for inst in block.body:
            runner = self.runners[inst] = self._runner(inst)
            if runner is Runner.THREADS or inst.op is ops.CUSTOM:
                self.varying.update(inst.results)

    def _runner(self, inst: Inst) -> Runner:
        if inst.op in COLLECTIVE:
            return Runner.BLOCK
        is_collective = any(inner.op in COLLECTIVE for inner in within(inst))
        if is_collective or (inst.op in (ops.IF, ops.LOOP) and any(self.tile_writes(inst))):
            self._visit_region(inst)
            controls = [*inst.operands[:1], *(inst.blocks[0].yields[:1] if inst.op is ops.LOOP else ())]
            return Runner.TOGETHER if is_collective or self.varying.isdisjoint(controls) else Runner.THREADS
        used = Block((), [inst]).free_values() if inst.blocks else inst.operands
        is_uniform = self.varying.isdisjoint(used) and not any(inner.op in self.per_thread for inner in within(inst))
        return Runner.BLOCK if is_uniform else Runner.THREADS

    def _visit_region(self, inst: Inst) -> None:
        if inst.op is ops.CUSTOM:
            self.varying.update(inst.blocks[2].params)

        def newly_varying() -> set[Value]:
            return {target for source, target in links(inst) if source in self.varying} - self.varying

        self.varying |= newly_varying()
        while True:
            for inner in inst.blocks:
                self._visit(inner)
            self.varying |= (found := newly_varying())
            if not any(found.intersection(inner.params) for inner in inst.blocks):
                break


def is_index_arithmetic(inst: Inst) -> bool:
    is_repeatable = inst.op.effect is Effect.NONE or inst.op in (ops.INDEX, ops.CHECK)
    return is_repeatable and not inst.blocks and inst.results[0].type.kind != "f"


def may_spin(block: Block) -> bool:
    """Whether a thread may wait in a loop for another to release a lock."""
    loops = (inst for inst in block.walk() if inst.op is ops.LOOP)
    return any(inner.op in (ops.EXCHANGE, ops.COMPARE_EXCHANGE) for loop in loops for inner in within(loop))


def within(inst: Inst) -> Iterator[Inst]:
    return Block((), [inst]).walk()


def memory_of(inst: Inst) -> dict[Value | None, bool]:
    """Whether an instruction writes, for each allocation that it touches. None stands for all else."""
    accesses = [inner for inner in within(inst) if inner.op in ops.MEMORY or inner.op in ops.OUTPUT]
    reads = dict.fromkeys(map(storage_of, accesses), False)
    return reads | {storage_of(inner): True for inner in accesses if inner.op is not ops.LOAD}
