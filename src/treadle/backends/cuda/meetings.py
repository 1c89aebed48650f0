"""Whether the iterations of one `foreach` may meet at an element. `sharing` only speaks of different blocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from treadle.ir import ops
from treadle.ir.core import Inst, Value
from treadle.passes.accesses import LOCAL


def groups_that_meet(
    foreach: Inst, roots: Mapping[Inst, Collection[Value]], aliased: Collection[Value]
) -> Iterator[list[Inst]]:
    """The memory ops on one tile or array, not all loads, for each where that cannot be ruled out."""
    [body], groups = foreach.blocks, defaultdict(list)
    for inst in body.walk():
        if inst.op in ops.MEMORY:
            for root in set(roots.get(inst) or inst.operands[:1]) - {LOCAL}:
                groups[None if root in aliased else root].append(inst)
    outer = set(body.free_values())
    moving = {index for index, extent in zip(body.params[1:], foreach.attr.shape) if extent > 1}
    for group in groups.values():
        if any(inst.op is not ops.LOAD for inst in group):
            common = set.intersection(*(set(_steps(inst, outer)) for inst in group))
            if not moving <= {_source(index, outer) for _, _, index in common}:
                yield group


def _steps(inst: Inst, outer: Collection[Value]) -> Iterator[tuple[Value, Value, Value]]:
    """The base, the stride and the index of each axis along which an op is indexed."""
    base, _, offset = inst.operands[:3]
    while (base in outer or base.inst is None) and offset not in outer and (step := offset.made_by(ops.INDEX)):
        if step.operands[3] in outer or step.operands[3].constant:
            yield base, step.operands[3], step.operands[1]
        offset = step.operands[0]


def _source(index: Value, outer: Collection[Value]) -> Value:
    """The value of which an index is a one-to-one function."""
    while inst := index.inst:
        moving = [operand for operand in inst.operands if operand.constant is None and operand not in outer]
        if inst.op is ops.CHECK:
            moving = list(inst.operands[1:])
        elif not (
            inst.op in (ops.ADD, ops.SUB, ops.NEG)
            or (
                inst.op is ops.CAST
                and inst.attr.bits >= 32
                and inst.operands[0].type.kind in "iu"
                and inst.attr.kind in "iu"
            )
            or (inst.op is ops.MUL and any(operand.constant for operand in inst.operands))
        ):
            break
        if len(moving) != 1:
            break
        [index] = moving
    return index
