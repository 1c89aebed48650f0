"""Whether the iterations of one `foreach` may conflict at an element. `dependences` only speaks of different blocks.

The shape is fixed, so the elements that the iterations touch can be listed. What is not known of an index is a multiple
of some number, and elements are compared modulo that.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.ir import ops
from treadle.ir.core import Inst, Value
from treadle.passes.accesses import LOCAL

MAX_ELEMENTS = 1 << 18
Axis = tuple[int, Value] | None
"""The position and the stride of an array's axis, or None for the rest of an offset."""
Sum = dict[Value | None, int]
"""The factor of each value. That of None is the constant term."""


def conflicting_groups(
    foreach: Inst, roots: Mapping[Inst, Collection[Value]], aliased: Collection[Value]
) -> Iterator[list[Inst]]:
    """The memory ops on one tile or array, not all loads, for each where a conflict cannot be ruled out."""
    groups = defaultdict(list)
    elements = _Elements(foreach)
    for inst in foreach.blocks[0].walk():
        if inst.op in ops.MEMORY:
            for root in set(roots.get(inst) or inst.operands[:1]) - {LOCAL}:
                groups[None if root in aliased else root].append(inst)
    for group in groups.values():
        if (
            math.prod(foreach.space.shape) > 1
            and any(inst.op is not ops.LOAD for inst in group)
            and elements.may_conflict(group)
        ):
            yield group


class _Elements:
    def __init__(self, foreach: Inst) -> None:
        [body] = foreach.blocks
        self.indices = body.params[1:]
        self.shape = foreach.space.shape
        self.inner = {*body.params, *(value for inst in body.walk() for value in inst.results)}
        self.inner |= {param for inst in body.walk() for block in inst.blocks for param in block.params}
        loops = (inst for inst in body.walk() if inst.op is ops.LOOP)
        self.trips = {loop.blocks[0].params[0]: loop.operands[0].constant for loop in loops}

    def may_conflict(self, group: Sequence[Inst]) -> bool:
        bases = {inst.operands[0] for inst in group}
        axes = [self.axes(inst.operands[2]) for inst in group]
        if len(bases) > 1 or bases & self.inner or len({tuple(own) for own in axes}) > 1:
            return True
        iterations = np.indices(self.shape).reshape(len(self.shape), -1, 1)
        rows = []
        budget = MAX_ELEMENTS // (len(group) * iterations.shape[1])
        unknown = [self.unknown([own[stride] for own in axes], budget) for stride in axes[0]]
        for inst, own in zip(group, axes):
            loops = [v for v in self.trips if any(v in s and v not in u for s, (u, _) in zip(own.values(), unknown))]
            counts = [*(self.trips[loop] for loop in loops), len(inst.field_offsets)]
            if math.prod(counts) > 16 * budget:
                return True
            *turns, fields = np.indices(counts).reshape(len(counts), 1, -1)
            known: dict[Value | None, NDArray[np.int64]] = {
                None: np.ones((), np.int64),
                **dict(zip(self.indices, iterations)),
                **dict(zip(loops, turns)),
            }
            columns = [
                np.asarray(sum(factor * known[v] for v, factor in terms.items() if v in known))
                for terms in own.values()
            ]
            columns[-1] = columns[-1] + np.array(inst.field_offsets)[fields]
            columns = [column % modulus if modulus else column for column, (_, modulus) in zip(columns, unknown)]
            owners = np.arange(iterations.shape[1])[:, np.newaxis]
            rows.append(
                np.stack(np.broadcast_arrays(*columns, owners, inst.op is not ops.LOAD), -1).reshape(-1, len(own) + 2)
            )
        return _has_conflict(np.concatenate(rows))

    def unknown(self, sums: Sequence[Sum], budget: int) -> tuple[set[Value], int]:
        """The values along one axis that can be neither listed nor left out, and the number that divides their part."""
        found = set[Value]()
        modulus = 0
        for value in {value for terms in sums for value in terms if value and value not in self.indices}:
            factors = [terms.get(value, 0) for terms in sums]
            is_common = value not in self.inner and len(set(factors)) == 1
            if not is_common and not 0 < (self.trips.get(value) or 0) <= budget:
                found.add(value)
                modulus = math.gcd(modulus, *factors)
        return found, modulus

    def axes(self, offset: Value) -> dict[Axis, Sum]:
        """The index along each axis of an array, by its position and stride, and last the rest, in bytes."""
        found: dict[Axis, Sum] = {}
        while (step := offset.made_by(ops.INDEX)) and step.operands[3] not in self.inner:
            if step.operands[3].constant != 0:
                found[len(found), step.operands[3]] = self.as_sum(step.operands[1])
            offset = step.operands[0]
        return found | {None: self.as_sum(offset)}

    def as_sum(self, value: Value) -> Sum:
        total: Sum = defaultdict(int)
        pending = [(value, 1)]
        while pending:
            value, factor = pending.pop()
            op, operands = (value.inst.op, value.inst.operands) if value.inst else (None, ())
            if value.constant is not None:
                total[None] += factor * value.constant
            elif op in (ops.ADD, ops.SUB):
                pending += (operands[0], factor), (operands[1], factor if op is ops.ADD else -factor)
            elif op is ops.MUL and operands[1].constant is not None:
                pending.append((operands[0], factor * operands[1].constant))
            elif op is ops.CHECK or (op is ops.CAST and value.type.bits >= 32 and operands[0].type.kind in "iu"):
                pending.append((operands[-1], factor))
            else:
                total[value] += factor
        return total


def _has_conflict(rows: NDArray[np.int64]) -> bool:
    """Each row is an element, an iteration, and whether that writes."""
    rows = rows[np.lexsort(rows.T[::-1])]
    starts = np.flatnonzero(np.r_[True, (rows[1:, :-2] != rows[:-1, :-2]).any(1)])
    is_shared = np.maximum.reduceat(rows[:, -2], starts) != rows[starts, -2]
    return bool((is_shared & (np.maximum.reduceat(rows[:, -1], starts) > 0)).any())
