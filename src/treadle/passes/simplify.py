"""Unroll short loops, and take out of the others the carried values that never change. The builder folds the rest."""

from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import TRUE, Block, Inst, Program, Value, const
from treadle.ir.rewriter import Rewriter
from treadle.types.scalars import int64

MAX_TRIPS = 16
MAX_LOOP_SIZE = 700
"""Instructions in an unrolled loop. Past this, compile time grows and run time hardly falls."""
LOCAL_ACCESS_SIZE = 40
"""An access to a buffer is a gather or a scatter, whatever its index."""
MAX_PROGRAM_SIZE = 20_000


def simplify(program: Program) -> Program:
    return _Simplifier().run(program)


class _Simplifier(Rewriter):
    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is ops.BUFFER:  # Each copy of an inlined function needs its own.
            return (self.builder.apply(ops.BUFFER, attr=ops.Buffer(inst.buffer.size)),)
        if inst.op is not ops.LOOP:
            return super().rewrite(inst, operands)
        [block] = inst.blocks
        limit, *carried = operands
        if self.builder.count < MAX_PROGRAM_SIZE and _unrolls(inst, limit, _size(block)):
            iterations = range(limit.constant - 1, -1, -1) if inst.descending else range(limit.constant)
            for iteration in iterations:
                _, *carried = self.inline(block, [const(int64, iteration), *carried])
            return [const(int64, len(iterations)), *carried]

        changing = [k for k in range(1, len(operands)) if block.yields[k] not in (block.params[k], inst.operands[k])]

        def merged(values: Values) -> list[Value]:
            new = dict(zip([0, *changing], values))
            return [new.get(k, operand) for k, operand in enumerate(operands)]

        def body(*params: Value) -> Values:
            yields = self.inline(block, merged(params))
            return [yields[k] for k in (0, *changing)]

        return merged(self.builder.loop(limit, [operands[k] for k in changing], body, inst.descending))


def _unrolls(loop: Inst, limit: Value, size: int) -> bool:
    trips = limit.constant
    if trips is None or loop.blocks[0].yields[0] is not TRUE:
        return False
    return bool(trips <= 1 or (trips <= MAX_TRIPS and trips * size <= MAX_LOOP_SIZE))


def _size(block: Block) -> int:
    """The number of instructions once inner loops are unrolled, without the indexing that would then fold away."""
    total = 0
    for inst in block.body:
        inner = sum(map(_size, inst.blocks))
        if inst.op is ops.LOOP and _unrolls(inst, inst.operands[0], inner):
            inner *= max(inst.operands[0].constant, 0)
        elif inst.op is ops.CALL or inst.op is ops.FOREACH:
            inner += MAX_LOOP_SIZE
        elif inst.op is ops.BUFFER:
            inner += inst.buffer.size  # Each copy would take more of the stack.
        elif inst.op in ops.MEMORY and inst.operands[0].made_by(ops.BUFFER):
            inner += LOCAL_ACCESS_SIZE
        total += inner
        if inst.op not in (ops.EQ, ops.AND, ops.SELECT, ops.CHECK):
            total += 1
    return total
