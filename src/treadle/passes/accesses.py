"""List a program's accesses to memory: through which array, and at which indices."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treadle.ir import ops
from treadle.ir.core import NULL, Block, Effect, Inst, Program, Value
from treadle.passes.flow import executed, links, reachable, storage_of
from treadle.types.scalars import pointer

INDIRECT = Value(pointer, "indirect")
"""The root of every array that a kernel loads from memory."""

LOCAL = Value(pointer, "local")
"""The root of every buffer."""

Guard = tuple[Value, bool]


class Access(NamedTuple):
    inst: Inst
    root: Value
    """The pointer parameter that it goes through. An instruction with several possible roots has an access for each."""
    indices: tuple[Value, ...] | None
    """One for each axis of the root's array, or None if it could be anywhere in that array."""
    guards: tuple[Guard, ...]
    """Conditions, the same for all threads, and the truth that each must have for the access to happen."""
    in_loop: bool

    @property
    def scalars(self) -> Sequence[Value]:
        return self.inst.results or self.inst.operands[3:]


def find_accesses(program: Program, strides: Mapping[Value, Sequence[Value]]) -> list[Access]:
    """`strides` gives the stride parameters that belong to each pointer parameter."""
    roots_of = _roots(program)
    uniform = set(program.block.params)
    found: list[Access] = []

    def scan(block: Block, guards: tuple[Guard, ...], in_loop: bool) -> None:
        for inst in block.body:
            if storage_of(inst):
                continue
            if inst.op in ops.MEMORY:
                base, _, offset = inst.operands[:3]
                indices = _indices(offset, strides[base]) if base in strides else None
                roots = [base] if base in strides else roots_of.get(base, ())
                found.extend(Access(inst, root, indices, guards, in_loop) for root in roots)
            elif inst.op is ops.IF:
                for arm, truth in zip(inst.blocks, (True, False)):
                    condition = inst.operands[0]
                    scan(arm, (*guards, (condition, truth)) if condition in uniform else guards, in_loop)
            elif inst.blocks:
                scan(inst.blocks[0], guards, in_loop or inst.op is ops.LOOP)
            elif inst.op.effect is not Effect.READS and inst.operands:
                if all(operand in uniform or operand.constant is not None for operand in inst.operands):
                    uniform.update(inst.results)

    scan(program.block, (), False)
    return found


def stored_roots(program: Program) -> set[Value]:
    """The roots of the arrays whose descriptors the program may store to memory."""
    stores = [inst for inst in executed(program.block) if inst.op is ops.STORE]
    pointers = [value for inst in stores for value in inst.operands[3:] if value.type is pointer]
    roots_of = _roots(program) if pointers else {}
    return {root for value in pointers for root in roots_of.get(value, ())} - {LOCAL}


def _roots(program: Program) -> dict[Value, list[Value]]:
    """For each pointer, the parameters that it may be a copy of."""
    targets: dict[Value, list[Value]] = defaultdict(list)
    for inst in executed(program.block):
        if inst.blocks:
            pairs = list(links(inst))
        elif inst.op in (ops.SELECT, ops.CHECK, ops.CALL):
            pairs = [
                (operand, result) for operand in inst.operands if operand.type is pointer for result in inst.results
            ]
        elif inst.op.fold and inst.results[0].type is not pointer:
            continue
        else:
            pairs = [(LOCAL if inst.op in (ops.BUFFER, ops.SHARED) else INDIRECT, result) for result in inst.results]
        for source, target in pairs:
            if target.type is pointer and source is not NULL:
                targets[source].append(target)
    roots: dict[Value, list[Value]] = defaultdict(list)
    for root in (*program.block.params, INDIRECT, LOCAL):
        if root.type is pointer:
            for value in reachable([root], targets):
                roots[value].append(root)
    return roots


def _indices(offset: Value, strides: Sequence[Value]) -> tuple[Value, ...] | None:
    indices = []
    for stride in reversed(strides):
        step = offset.made_by(ops.INDEX)
        if step is None or step.operands[3] is not stride:
            return None
        offset = step.operands[0]
        indices.append(step.operands[1])
    return tuple(reversed(indices)) if offset.constant == 0 else None
