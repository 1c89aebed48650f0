"""Fuse multiply-adds.

This happens once, before autodiff, and no later stage may do it to a primal value: a recomputed one must have the bits
that it had in the forward pass, or a branch could go the other way.
"""

from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import Inst, Program
from treadle.ir.rewriter import Rewriter
from treadle.passes.flow import count_uses
from treadle.types.scalars import float32, float64

FUSABLE = (float32, float64)


def fuse_multiply_adds(program: Program) -> Program:
    return _Fuser(program).run(program)


class _Fuser(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.uses = count_uses(program.block)
        for inst in program.block.walk():
            if inst.op is ops.BREAKPOINT:  # Looking at a product must not change how its sum is rounded.
                self.uses.subtract(inst.operands)

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op not in (ops.ADD, ops.SUB) or operands[0].type not in FUSABLE:
            return super().rewrite(inst, operands)
        products = [operand.made_by(ops.MUL) for operand in inst.operands]
        # A difference of equal products, as in `cross(v, v)`, is zero only if both are rounded.
        if inst.op is ops.ADD or None in products:
            for side in (1, 0):
                if (product := products[side]) and self.uses[inst.operands[side]] == 1:
                    terms = [*self.current(product.operands), operands[1 - side]]
                    if inst.op is ops.SUB:
                        negated = 1 if side else 2
                        terms[negated] = self.builder.apply(ops.NEG, terms[negated])
                    return (self.builder.apply(ops.FMA, *terms),)
        return super().rewrite(inst, operands)
