"""Loop-invariant code motion."""

from collections.abc import Collection

from treadle.ir import ops
from treadle.ir.builder import zero
from treadle.ir.core import Block, Effect, Inst, Program, Value
from treadle.types import scalars


def hoist(program: Program, invariant: Collection[Value] = (), deferrable: Collection[Value] = ()) -> Program:
    """Change `program` in place. No write changes what is loaded from the `invariant` roots.

    Nothing but adds touches the `deferrable` roots.
    """
    _hoist_within(program.block, invariant, deferrable)
    return program


def _hoist_within(block: Block, invariant: Collection[Value], deferrable: Collection[Value]) -> None:
    body: list[Inst] = []
    for inst in block.body:
        for inner in inst.blocks:
            _hoist_within(inner, invariant, deferrable)
        if inst.op is ops.LOOP or inst.op is ops.FOREACH:
            _extract(inst.blocks[0], set(), body)
        body += _with_accesses_outside(inst, invariant, deferrable) if inst.op is ops.LOOP else [inst]
    block.body = body


def _is_pure(inst: Inst) -> bool:
    return not inst.blocks and (inst.op.effect is Effect.NONE or (inst.op is ops.INDEX and inst.fault is ops.PROVED))


def _extract(block: Block, variant: set[Value], before_loop: list[Inst]) -> None:
    variant.update(block.params)
    kept = []
    for inst in block.body:
        if _is_pure(inst) and variant.isdisjoint(inst.operands):
            before_loop.append(inst)
            continue
        if inst.op is ops.IF:
            for arm in inst.blocks:
                _extract(arm, variant, before_loop)
        variant.update(inst.results)
        kept.append(inst)
    block.body = kept


def _with_accesses_outside(loop: Inst, invariant: Collection[Value], deferrable: Collection[Value]) -> list[Inst]:
    """Checks and loads go before the loop, and adds to one element after it. They happen only if it runs at all."""
    [block] = loop.blocks
    limit = loop.operands[0]
    variant = set(block.params)
    before = list[Inst]()
    kept = list[Inst]()
    after = list[Inst]()
    for inst in block.body:
        op = inst.op
        operands = inst.operands
        may_move = _is_pure(inst) or op is ops.INDEX or (op is ops.LOAD and operands[0] in invariant)
        if may_move and variant.isdisjoint(operands):
            before.append(inst)
        elif op is ops.ACCUMULATE and operands[0] in deferrable and operands[2] not in variant and _is_wide(inst):
            after.append(inst)
        else:
            variant.update(inst.results)
            kept.append(inst)
    block.body = kept
    results = loop.results
    initial = [zero(scalars.int64), *loop.operands[1:]]
    for add in after:
        add.operands = [*add.operands[:3], *(_sum_in(loop, term) for term in add.operands[3:])]
    if not (before or after) or (limit.constant or 0) > 0:
        return [*before, loop, *after]
    own = [Value(result.type, non_negative=result.non_negative) for result in results]
    runs = Value(scalars.bool)
    loop = Inst(ops.LOOP, loop.operands, [*own, *loop.results[len(own) :]], loop.descending, loop.blocks, loop.where)
    arms = Block((), [*before, loop, *after], own), Block((), [], initial)
    return [Inst(ops.LT, (initial[0], limit), (runs,)), Inst(ops.IF, (runs,), results, None, arms, loop.where)]


def _is_wide(add: Inst) -> bool:
    return all(term.type.bits >= 32 for term in add.operands[3:])


def _sum_in(loop: Inst, term: Value) -> Value:
    """Have a loop carry the sum of a value over its iterations, and return that."""
    [block] = loop.blocks
    so_far, following, total = (Value(term.type) for _ in range(3))
    block.body.append(Inst(ops.ADD, (so_far, term), (following,)))
    block.params = [*block.params, so_far]
    block.yields = [*block.yields, following]
    loop.operands = [*loop.operands, zero(term.type)]
    loop.results = [*loop.results, total]
    total.inst = loop
    return total
