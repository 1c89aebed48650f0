"""Remove what has no effect and no use: instructions, carried values, loaded scalars, saved values and tiles."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress

from treadle.ir import ops
from treadle.ir.core import Block, Effect, Inst, Program, Value
from treadle.passes.flow import links, reachable, storage_of

_Node = Inst | Value | ops.Slot | None
"""What can be live. None stands for the program, which encloses its top-level instructions."""


def remove_dead_code(program: Program, keep_checks: bool = True) -> Program:
    """Change `program` in place. An adjoint has no need of checks that its forward pass has passed."""
    needs: dict[_Node, list[_Node]] = defaultdict(list)
    roots: list[_Node] = list(program.block.yields)

    def scan(block: Block, region: Inst | None) -> None:
        for inst in block.body:
            op = inst.op
            for result in inst.results:
                needs[result] = [inst]
            needs[inst] = [region, *_own_needs(inst)]
            if op is ops.SAVE and inst.slot.table.root is ops.SCRATCH_ROOT:
                needs[inst.slot].append(inst)
            elif storage := storage_of(inst):
                # A write to a block's memory matters only if something that matters reads that memory.
                if op is not ops.LOAD:
                    needs[storage].append(inst)
            elif op.effect is Effect.WRITES or (_may_fail(inst) and (keep_checks or not inst.fault.stops)):
                roots.append(inst)
            if inst.blocks:
                for source, target in links(inst):
                    needs[target].append(source)
                if op is ops.CUSTOM:
                    roots.extend(_tiles_given_gradients(inst))
                for inner in inst.blocks:
                    scan(inner, inst)

    scan(program.block, None)
    _sweep(program.block, reachable(roots, needs))
    return program


def _tiles_given_gradients(custom: Inst) -> Iterator[Value]:
    """What a custom gradient adds to a tile's `grad` goes back through the writes to its `data`, read or not."""
    for inst in custom.blocks[2].walk():
        allocation = storage_of(inst)
        if inst.op is not ops.LOAD and allocation and allocation.inst:
            data, grad = allocation.inst.results
            if allocation is grad:
                yield from (data, grad)


def _may_fail(inst: Inst) -> bool:
    return inst.op.effect is Effect.FAILS and inst.fault is not ops.PROVED


def _own_needs(inst: Inst) -> Sequence[_Node]:
    if not inst.blocks:
        return (inst.slot, *inst.operands) if inst.op is ops.RESTORE else inst.operands
    if inst.op is ops.IF or inst.op is ops.FOREACH:
        return inst.operands
    if inst.op is ops.LOOP:
        return inst.operands[0], inst.blocks[0].yields[0]
    return [*inst.operands, *(value for block in inst.blocks for value in block.yields)]


def _sweep(block: Block, live: set[_Node]) -> None:
    block.body = [inst for inst in block.body if inst in live]
    for inst in block.body:
        if inst.op is ops.LOOP:
            [body] = inst.blocks
            kept = [
                True,
                *(param in live or result in live for param, result in zip(body.params[1:], inst.results[1:])),
            ]
            inst.operands = _only(kept, inst.operands)
            inst.results = _only(kept, inst.results)
            body.params = _only(kept, body.params)
            body.yields = _only(kept, body.yields)
        elif inst.op in (ops.IF, ops.FOREACH, ops.LOAD):
            kept = [result in live for result in inst.results]
            inst.results = _only(kept, inst.results)
            if inst.op is ops.LOAD:
                inst.attr = tuple(compress(inst.field_offsets, kept))
            for arm in inst.blocks:
                arm.yields = _only(kept, arm.yields)
        elif inst.op is ops.FETCH_ADD and live.isdisjoint(inst.results):
            inst.op = ops.ACCUMULATE
            inst.results = ()
        for inner in inst.blocks:
            _sweep(inner, live)


def _only(kept: list[bool], values: Sequence[Value]) -> list[Value]:
    return list(compress(values, kept))
