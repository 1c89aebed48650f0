"""Join the accesses to neighbouring scalars of one element, such as `a[i, 0]` and `a[i, 1]`, into one."""

from collections.abc import Collection

from treadle.ir import ops
from treadle.ir.core import Block, Effect, Inst, Program, Value

MAX_SCALARS = 4


def coalesce(program: Program, read_write: Collection[Value], deferrable: Collection[Value]) -> Program:
    """Change `program` in place. `Dependences` defines the `read_write` and the `deferrable` roots."""
    invariant = {param for param in program.block.params if param not in read_write}
    for block in [program.block, *(block for inst in program.block.walk() for block in inst.blocks)]:
        _coalesce_within(block, invariant, deferrable)
    return program


def _coalesce_within(block: Block, invariant: set[Value], deferrable: Collection[Value]) -> None:
    partners: dict[tuple[object, ...], Inst] = {}
    last_write = None
    joined = set()
    for inst in block.body:
        op = inst.op
        if op in ops.MEMORY:
            _move_constant_offset_into_fields(inst)
            base, _, offset = inst.operands[:3]
            earlier = partners.get((op, base, offset))
            partners[op, base, offset] = inst
            if earlier is not None and _are_neighbours(earlier, inst):
                if op is ops.LOAD and base in invariant:
                    _absorb(earlier, inst)
                    partners[op, base, offset] = earlier
                    joined.add(inst)
                elif (op is ops.ACCUMULATE and base in deferrable) or (
                    op is ops.STORE and base in invariant and earlier is last_write
                ):
                    _absorb(inst, earlier)
                    joined.add(earlier)
        if inst.effect is Effect.WRITES:
            last_write = inst
    block.body = [inst for inst in block.body if inst not in joined]


def _move_constant_offset_into_fields(inst: Inst) -> None:
    data, grad, offset, *values = inst.operands
    if (addition := offset.made_by(ops.ADD)) and (distance := addition.operands[1].constant or 0) > 0:
        inst.operands = [data, grad, addition.operands[0], *values]
        inst.attr = tuple(at + distance for at in inst.field_offsets)


def _scalars(inst: Inst) -> list[tuple[int, Value]]:
    return list(zip(inst.field_offsets, inst.results or inst.operands[3:]))


def _are_neighbours(a: Inst, b: Inst) -> bool:
    scalars = _scalars(a) + _scalars(b)
    dtype = scalars[0][1].type
    offsets = sorted(at for at, _ in scalars)
    is_contiguous = offsets == list(range(offsets[0], offsets[0] + len(offsets) * dtype._size_, dtype._size_))
    return is_contiguous and len(scalars) <= MAX_SCALARS and all(value.type is dtype for _, value in scalars)


def _absorb(kept: Inst, other: Inst) -> None:
    kept.attr, values = zip(*sorted(_scalars(kept) + _scalars(other), key=lambda pair: pair[0]))
    if kept.op is ops.LOAD:
        kept.results = values
        for value in values:
            value.inst = kept
    else:
        kept.operands = [*kept.operands[:3], *values]
