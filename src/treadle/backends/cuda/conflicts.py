"""Race detection as a launch runs, by a conflict table, and priority writes that resolve the simple races.

Where threads only store to a float, the last of them must win, and where they only take its minimum, the one with the
least value. Each such access has a priority, and is skipped if the table holds a higher one. That is exact once the
table has every priority, so the host rolls back the speculative launch and runs it again with the table as it stands.
`conflicts.ll` has the table.
"""

from __future__ import annotations

import enum
from collections.abc import Collection
from pathlib import Path

from treadle.backends.cuda.interface import Setup
from treadle.backends.cuda.memory import GpuMemory
from treadle.backends.cuda.text import i32
from treadle.backends.llvm.text import Reg, i64
from treadle.ir import ops
from treadle.ir.core import Inst, Program, Value
from treadle.types.scalars import float64

_LOAD, _ADD, _LAST, _LEAST, _GREATEST, _OTHER = (1 << bit for bit in range(6))


class Verdict(enum.IntFlag):
    RACED = 1
    CONTESTED = 2
    """Several threads make priority writes to the element, and do nothing else with it."""
    SUPERSEDED = 4
    """The table holds a higher priority than this access has."""


class ConflictTable:
    def __init__(self, memory: GpuMemory, program: Program, watched: Collection[Value], is_adjoint: bool) -> None:
        self.memory = memory
        self.out = memory.out
        insts = list(program.block.walk())
        used = {value for inst in insts if inst.op is not ops.SAVE for value in inst.operands}
        used |= {value for inst in insts for block in inst.blocks for value in block.yields}
        self.kinds = {
            inst: _kind(inst, used, is_adjoint)
            for inst, roots in memory.roots.items()
            if _floats(inst) and not roots.isdisjoint(watched)
        }
        # The second run must have the same priorities, so no thread may see anything unwatched that depends on timing.
        seen = [inst for inst in memory.roots if any(x in used and x.type.kind != "f" for x in inst.results)]
        racing = memory.contested & memory.read_write
        if any(inst.op in ops.ATOMICS or memory.roots[inst] & racing for inst in seen):
            self.kinds = {inst: kind if kind <= _ADD else _OTHER for inst, kind in self.kinds.items()}
        self.grain = min((size for inst in self.kinds for _, _, size in _floats(inst)), default=1)

    def is_priority_write(self, inst: Inst) -> bool:
        return self.kinds[inst] in (_LAST, _LEAST, _GREATEST)

    def record(self, inst: Inst, address: Reg, unit: Reg, setup: Setup) -> dict[int, Reg]:
        """Enter an op's accesses in the table. Return a `Verdict` for each float, by its position in the op."""
        out = self.out
        kind = self.kinds[inst]
        verdicts = dict[int, Reg]()
        out.globals["record_access"] = Path(__file__).with_name("conflicts.ll").read_text()
        number = out.binary("add", unit, 1)
        thread = out.convert("trunc", number, "i32")
        for field, at, size in _floats(inst):
            priority = self.priority_of(inst.operands[3 + field], kind) if kind in (_LEAST, _GREATEST) else number
            # A NaN changes nothing, but must learn what memory held, or its adjoint would consume the gradient.
            kept_flags = out.select(out.binary("icmp eq", priority, 0), i32(~int(Verdict.SUPERSEDED)), i32(-1))
            for byte in range(at, at + size, self.grain):
                key = out.binary("udiv", out.binary("add", address, byte), self.grain)
                verdict = out.call(
                    "i32",
                    0,
                    "record_access",
                    setup.conflict_table,
                    setup.conflict_groups,
                    key,
                    thread,
                    i32(kind),
                    priority,
                )
                verdicts[field] = out.binary("or", verdicts.get(field, i32(0)), out.binary("and", verdict, kept_flags))
        return verdicts

    def priority_of(self, value: Value, kind: int) -> Reg:
        """An unsigned number that is the greater the better a float is. A NaN, which is ignored, has the least."""
        out = self.out
        lanes = self.memory.lanes
        wide = lanes.arithmetic.cast(lanes.scalar(value), value.type, float64)
        bits = out.convert("bitcast", wide, "i64")
        ordered = out.binary("xor", bits, out.binary("or", out.binary("ashr", bits, 63), -(1 << 63)))
        return out.select(out.binary("fcmp uno", wide, wide), i64(0), out.binary("xor", ordered, -(kind == _LEAST)))


def _kind(inst: Inst, used: Collection[Value], is_adjoint: bool) -> int:
    if is_adjoint:  # The adjoint of a store consumes and zeroes a gradient, so nothing is left for the others.
        if inst.op is ops.EXCHANGE and all(value.constant == 0 for value in inst.operands[3:]):
            return _LAST
    elif inst.op is ops.STORE:
        return _LAST
    elif inst.op in (ops.FETCH_MIN, ops.FETCH_MAX) and not any(result in used for result in inst.results):
        return _LEAST if inst.op is ops.FETCH_MIN else _GREATEST
    return {ops.LOAD: _LOAD, ops.ACCUMULATE: _ADD}.get(inst.op, _OTHER)


def _floats(inst: Inst) -> list[tuple[int, int, int]]:
    """The position, the offset and the size of each float that a memory op touches."""
    scalars = enumerate(zip(inst.field_offsets, inst.results or inst.operands[3:]))
    return [(field, at, value.type._size_) for field, (at, value) in scalars if value.type.kind == "f"]
