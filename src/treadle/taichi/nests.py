"""Make the inner loop of a parallel loop another axis of its launch, where the order of iterations cannot matter.

`for i: for j:` over a grid then runs along `j`, where memory is contiguous. Only the order of writes is examined here:
if threads may load what others write, the CPU's planner runs them in order, which is the order of the loops. A GPU
makes no such promise, so there an iteration must load, of what the loop writes, only its own elements.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.frontend.objects import Tree
from treadle.ir import ops
from treadle.ir.builder import Builder, Values
from treadle.ir.core import TRUE, Block, Effect, Inst, Op, Value
from treadle.ir.rewriter import Rewriter
from treadle.taichi.settings import cfg
from treadle.types.arrays import MAX_DIMENSIONS
from treadle.types.scalars import int32, int64

PARALLEL = Op("parallel", effect=Effect.WRITES)
"""`(*extents)`: a launch of the block. It exists only until a kernel is split into its stages."""

MIN_TRIPS = 8
"""A shorter loop is better unrolled."""


def memory_of(access: Inst, parameters: Mapping[str, Tree]) -> Any:
    """Accesses that may overlap have the same. Fields are distinct, but any two arguments may share memory."""
    root = access.operands[0]
    return "arguments" if any(root in tree.leaves for tree in parameters.values()) else root


def widened(
    builder: Builder, extents: Sequence[Value], block: Block, parameters: Mapping[str, Tree]
) -> tuple[Sequence[Value], Block]:
    """Return the extents and the body of a launch that does what this one does. Its extents are emitted here."""
    while len(extents) < MAX_DIMENSIONS and block.body and (loop := block.body[-1]).op is ops.LOOP:
        prologue = Block(body=block.body[:-1])
        limit = loop.operands[0]
        per_thread = _dependents(prologue, set())
        is_plain = len(loop.operands) == 1 and loop.blocks[0].yields[0] is TRUE and limit not in per_thread
        if not is_plain or (limit.constant is not None and limit.constant < MIN_TRIPS):
            break
        if not _may_reorder(prologue, loop, per_thread, parameters, is_threaded=bool(extents)):
            break
        rewriter = _AsAxis(builder, loop, len(extents))
        rewriter.inline(Block(body=[inst for inst in prologue.body if _is_pure(inst, per_thread)]))
        extents = [*extents, *rewriter.current([limit])]
        builder.forget_memory()
        with builder.nested() as wider:
            rewriter.inline(block)
        block = wider
    return extents, block


class _AsAxis(Rewriter):
    def __init__(self, builder: Builder, loop: Inst, axis: int) -> None:
        super().__init__(builder)
        self.loop, self.axis = loop, axis

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst is self.loop:
            thread = self.builder.apply(ops.TID, attr=self.axis)
            self.inline(inst.blocks[0], [self.builder.cast(thread, int64)])
            return operands
        if inst.op is ops.CAST and inst.attr is int32 and inst.operands[0] is self.loop.blocks[0].params[0]:
            return [self.builder.apply(ops.TID, attr=self.axis)]
        return super().rewrite(inst, operands)


def _is_pure(inst: Inst, varying: set[Value]) -> bool:
    return inst.op.fold is not None and varying.isdisjoint(inst.operands)


def _dependents(block: Block, varying: set[Value]) -> set[Value]:
    """These values, and all in the block that are not pure functions of others."""
    for inst in block.walk():
        if not _is_pure(inst, varying) and not (inst.op is ops.INDEX and varying.isdisjoint(inst.operands)):
            varying.update(inst.results, *(inner.params for inner in inst.blocks))
    return varying


def _may_reorder(
    prologue: Block, loop: Inst, per_thread: set[Value], parameters: Mapping[str, Tree], is_threaded: bool
) -> bool:
    [body] = loop.blocks
    effects = {inst.op for inst in body.walk() if inst.op.effect is Effect.WRITES}
    if not effects <= {ops.STORE, ops.ACCUMULATE} or any(inst.effect is Effect.WRITES for inst in prologue.body):
        return False
    varying = _dependents(body, set(body.params))
    accesses = defaultdict(list)
    for inst in body.walk():
        if inst.op in ops.MEMORY:
            accesses[memory_of(inst, parameters)].append(inst)
    read_before = {memory_of(inst, parameters) for inst in prologue.walk() if inst.op is ops.LOAD}
    for memory, group in accesses.items():
        writes = [inst for inst in group if inst.op is not ops.LOAD]
        if not writes:
            continue
        if memory in read_before:
            return False
        if is_threaded and all(inst.op is ops.ACCUMULATE for inst in group):
            # A thread's own sum is cheapest where it is.
            if any(i.operands[2] not in varying and i.operands[2] in _dependents(body, set(per_thread)) for i in group):
                return False
        elif not _are_independent(writes, group, body.params[0], varying):
            return False
    return True


def _are_independent(writes: list[Inst], group: list[Inst], counter: Value, varying: set[Value]) -> bool:
    """Whether each iteration writes elements of its own, and is no step of a scan along the loop."""
    first = _indices(writes[0])
    axis = next((k for k, index in enumerate(first) if _follows(index, counter, varying)), None)
    if axis is None or any(_indices(write)[axis : axis + 1] != [first[axis]] for write in writes):
        return False
    if not cfg.device.is_cpu:
        return all(inst.operands[0] is writes[0].operands[0] and _indices(inst)[axis] is first[axis] for inst in group)
    for indices in (_indices(inst) for inst in group if inst.operands[0] is writes[0].operands[0]):
        if [k for k, (a, b) in enumerate(zip(indices, first)) if a is not b] == [axis]:
            return False
    return True


def _indices(access: Inst) -> list[Value]:
    offset = access.operands[2]
    found: list[Value] = []
    while step := offset.made_by(ops.INDEX):
        offset = step.operands[0]
        found.insert(0, step.operands[1])
    return found


def _follows(index: Value, counter: Value, varying: set[Value]) -> bool:
    """Whether an index is the loop's counter plus something that the loop does not change."""
    if index is counter:
        return True
    inst = index.made_by(ops.ADD) or (index.made_by(ops.CAST) if index.type in (int32, int64) else None)
    moving = [operand for operand in inst.operands if operand in varying] if inst else []
    return len(moving) == 1 and _follows(moving[0], counter, varying)
