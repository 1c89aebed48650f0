"""Move out of each loop the work that is the same in every iteration."""

from treadle.ir import ops
from treadle.ir.core import Block, Effect, Inst, Program, Value


def hoist(program: Program) -> Program:
    """Change `program` in place."""
    _hoist_within(program.block)
    return program


def _hoist_within(block: Block) -> None:
    body: list[Inst] = []
    for inst in block.body:
        for inner in inst.blocks:
            _hoist_within(inner)
        if inst.op is ops.LOOP or inst.op is ops.FOREACH:
            _extract(inst.blocks[0], set(), body)
        body.append(inst)
    block.body = body


def _extract(block: Block, changing: set[Value], before_loop: list[Inst]) -> None:
    changing.update(block.params)
    kept = []
    for inst in block.body:
        if not inst.blocks and inst.op.effect is Effect.NONE and changing.isdisjoint(inst.operands):
            before_loop.append(inst)
            continue
        if inst.op is ops.IF:
            for arm in inst.blocks:
                _extract(arm, changing, before_loop)
        changing.update(inst.results)
        kept.append(inst)
    block.body = kept
