"""Keep threads in lockstep inside a divergent branch, as they are outside it.

In `if j > 0: t[j] = t[j - 1]`, all must read before any writes. Such a branch is split, at each write to a tile, into a
series of branches on the same condition, between which there can be barriers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from treadle.ir import ops
from treadle.ir.builder import Values, zero
from treadle.ir.core import TRUE, Block, Inst, Op, Program, Value
from treadle.ir.rewriter import Rewriter
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.flow import reachable
from treadle.passes.uniformity import Runner, Uniformity, is_index_arithmetic, may_spin, within


def split_branches(program: Program, private: Collection[Value]) -> tuple[Program, set[Value]]:
    """Return the new program, and what its `private` allocations are now."""
    splitter = _BranchSplitter(Uniformity(program.block, private))
    if may_spin(program.block) or not any(map(splitter.needs_splitting, splitter.analysis.runners)):
        return program, set(private)
    program = splitter.run(program)
    return remove_dead_code(program), set(splitter.current(list(private)))


class _BranchSplitter(Rewriter):
    def __init__(self, analysis: Uniformity) -> None:
        super().__init__()
        self.analysis = analysis
        self.rematerialised: dict[Value, Inst] = {}
        """Indices, which each segment computes for itself: it could not see their form if they were handed to it."""

    def needs_splitting(self, inst: Inst) -> bool:
        if inst.op is not ops.IF or self.analysis.runners.get(inst) is not Runner.THREADS:
            return False
        uses: dict[Value, list[Op]] = defaultdict(list)
        for inner in within(inst):
            if tile := self.analysis.tile_of(inner):
                uses[tile].append(inner.op)
        return any(len(used) > 1 and set(used) not in ({ops.LOAD}, {ops.ACCUMULATE}) for used in uses.values())

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        return self.split(inst, operands[0], TRUE) if self.needs_splitting(inst) else super().rewrite(inst, operands)

    def split(self, branch: Inst, condition: Value, outer: Value) -> Values:
        builder = self.builder
        masks = [builder.apply(ops.AND, outer, side) for side in (condition, builder.apply(ops.NOT, condition))]
        then, otherwise = map(self.in_segments, branch.blocks, masks)
        return builder.branch(condition, lambda: then, lambda: otherwise)

    def in_segments(self, arm: Block, mask: Value) -> Values:
        pending: list[Inst] = []
        for inst in arm.body:
            if is_index_arithmetic(inst):
                self.rematerialised[inst.results[0]] = inst
            if not any(self.analysis.tile_writes(inst)):
                pending.append(inst)
                continue
            if inst.op is ops.IF:
                [condition] = self.segment(pending, mask, inst.operands)
                self.copies.update(zip(inst.results, self.split(inst, condition, mask)))
            else:
                self.segment(pending, mask)
                self.segment([inst], mask)
            pending = []
        return self.segment(pending, mask, arm.yields)

    def segment(self, insts: list[Inst], mask: Value, wanted: Values = ()) -> Values:
        """Emit instructions for the threads in `mask`, and return the values `wanted`."""
        live_out = [result for inst in insts for result in inst.results if result not in self.rematerialised]
        block = Block((), insts, [*wanted, *live_out])
        needed = reachable(block.free_values(), {value: inst.operands for value, inst in self.rematerialised.items()})
        block.body = [*(inst for value, inst in self.rematerialised.items() if value in needed), *insts]
        copier = Rewriter(self.builder, self.copies)
        found = self.builder.branch(mask, lambda: copier.inline(block), lambda: [zero(x.type) for x in block.yields])
        self.copies.update(zip(live_out, found[len(wanted) :]))
        return found[: len(wanted)]
