"""Loop fusion: join each `foreach` to the one before it, unless there is a dependence between different iterations.

A chain of operations on elements then becomes one loop, without barriers, and the tiles between them disappear.
"""

from __future__ import annotations

from collections.abc import Iterable

from treadle.ir import ops
from treadle.ir.core import Block, Inst, Program, Value
from treadle.passes.flow import storage_of
from treadle.passes.uniformity import memory_of, within

MAX_FUSED = 2_000
"""Instructions."""

AffineOffset = tuple[int, ...]
"""An offset as a constant and the step along each axis of a `foreach`."""


def fuse_foreach(program: Program) -> Program:
    """Change `program` in place."""
    for block in [program.block, *(block for inst in program.block.walk() for block in inst.blocks)]:
        body: list[Inst] = []
        for inst in block.body:
            last = body[-1] if body and body[-1].op is ops.FOREACH else None
            if last is None or not {*last.results}.isdisjoint(Block((), [inst]).free_values()):
                body.append(inst)
            elif inst.op is ops.FOREACH and _can_fuse(last, inst):
                _fuse(last, inst)
            elif inst.blocks or _conflicts(last, inst):
                body.append(inst)
            else:
                body.insert(-1, inst)
        block.body = body
    return program


def _conflicts(first: Inst, second: Inst) -> list[Value | None]:
    if not (after := memory_of(second)):
        return []
    before = memory_of(first)
    return [
        allocation for allocation, writes in after.items() if allocation in before and (writes or before[allocation])
    ]


def _can_fuse(first: Inst, second: Inst) -> bool:
    are_alike = first.space == second.space._replace(threads=first.space.threads)
    if not are_alike or sum(1 for inst in (first, second) for _ in within(inst)) > MAX_FUSED:
        return False
    for allocation in _conflicts(first, second):
        if allocation is None or allocation.inst is None:
            return False
        offset, *others = {
            _affine_offset(access, loop) for loop in (first, second) for access in _accesses(loop, allocation)
        }
        if others or offset is None or not _is_one_to_one(offset, first.space.shape):
            return False
    return True


def _accesses(foreach: Inst, allocation: Value) -> Iterable[Inst]:
    return (inst for inst in within(foreach) if storage_of(inst) is allocation)


def _affine_offset(access: Inst, foreach: Inst) -> AffineOffset | None:
    """None stands for an offset of another form, and for an access that goes beyond one element."""
    indices = foreach.blocks[0].params[1:]

    def form(value: Value) -> AffineOffset | None:
        if value.constant is not None or value in indices:
            return (value.constant or 0, *(int(value is index) for index in indices))
        if value.inst is None or value.inst.op not in (ops.ADD, ops.MUL) or value.type.bits < 64:
            return None
        if None in (parts := list(map(form, value.inst.operands))):
            return None
        a, b = filter(None, parts)
        if value.inst.op is ops.ADD:
            return tuple(x + y for x, y in zip(a, b))
        return None if any(b[1:]) else tuple(x * b[0] for x in a)

    declaration = access.operands[0].inst
    return form(access.operands[2]) if declaration and max(access.field_offsets) < declaration.storage.pitch else None


def _is_one_to_one(offset: AffineOffset, shape: tuple[int, ...]) -> bool:
    reach = 0
    for step, extent in sorted((abs(step), extent) for step, extent in zip(offset[1:], shape) if extent > 1):
        if step <= reach:
            return False
        reach += step * (extent - 1)
    return True


def _fuse(first: Inst, second: Inst) -> None:
    """Loads in the second loop, from a tile that only the first writes, are forwarded from the store."""
    [earlier] = first.blocks
    [later] = second.blocks
    conflicts = set(_conflicts(first, second))
    stored: dict[Value | None, dict[int, Value]] = {}
    for inst in earlier.body:
        for allocation in (
            allocation for allocation, writes in memory_of(inst).items() if writes and allocation in conflicts
        ):
            stored[allocation] = dict(zip(inst.field_offsets, inst.operands[3:])) if inst.op is ops.STORE else {}

    renamed = dict(zip(later.params, earlier.params))
    for inst in later.body:
        for allocation in (allocation for allocation, writes in memory_of(inst).items() if writes):
            stored.pop(allocation, None)
        for inner in within(inst):
            if inner.op is ops.LOAD and (known := stored.get(storage_of(inner))):
                loaded = zip(inner.field_offsets, inner.results)
                renamed.update((result, known[at]) for at, result in loaded if at in known)
    for inst in later.walk():
        inst.operands = [renamed.get(value, value) for value in inst.operands]
        for block in inst.blocks:
            block.yields = [renamed.get(value, value) for value in block.yields]
    earlier.body += later.body
    earlier.yields = [*earlier.yields, *(renamed.get(value, value) for value in later.yields)]
    first.attr = first.space._replace(threads=first.space.threads or second.space.threads)
    first.results = [*first.results, *second.results]
    for result in second.results:
        result.inst = first
