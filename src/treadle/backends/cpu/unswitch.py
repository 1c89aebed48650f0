"""Loop unswitching: copy a short `foreach`, without masks, for the blocks whose tiles lie within their arrays."""

import math
from functools import partial, reduce

from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import TRUE, Inst, Program
from treadle.ir.rewriter import Rewriter
from treadle.passes.flow import describes_blocks

MIN_ITERATIONS = 128
MAX_SIZE = 200
"""Instructions. In a longer body the masks cost little, and a copy costs much compile time."""


def unswitch(program: Program) -> Program:
    return _Unswitcher().run(program) if describes_blocks(program.block) else program


class _Unswitcher(Rewriter):
    def rewrite(self, inst: Inst, operands: Values) -> Values:
        general = partial(super().rewrite, inst, operands)
        if inst.op is not ops.FOREACH or math.prod(inst.space.shape) < MIN_ITERATIONS:
            return general()
        insts = list(inst.blocks[0].walk())
        outside = set(inst.blocks[0].free_values())
        # A slot of the scratch frames is saved in one form, which the two copies might not agree on.
        if len(insts) > MAX_SIZE or any(
            inner.op is ops.SAVE and inner.slot.table.root is ops.SCRATCH_ROOT for inner in insts
        ):
            return general()
        shortcuts = [inner.operands[0] for inner in insts if inner.op is ops.OR and inner.operands[0].type is TRUE.type]
        if not (conditions := [value for value in dict.fromkeys(shortcuts) if value in outside]):
            return general()

        def special() -> Values:
            return Rewriter(self.builder, self.copies | dict.fromkeys(conditions, TRUE)).rewrite(inst, operands)

        return self.builder.branch(
            reduce(partial(self.builder.apply, ops.AND), self.current(conditions)), special, general
        )
