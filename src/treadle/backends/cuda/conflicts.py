"""Finding out, as a launch runs, whether its threads meet at a float, and settling the simple meetings by bids.

Where threads only store to an element, the last of them must win, and where they only take its minimum, the one with
the least value. Each such access bids, and is skipped if it has been outbid. That is exact once all bids are in, so
the host takes such a launch back and runs it again with the table as it stands. `conflicts.ll` has the table.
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
    """Several threads bid for the element, and do nothing else with it."""
    OUTBID = 4


class ConflictTable:
    def __init__(self, memory: GpuMemory, program: Program, watched: Collection[Value], is_adjoint: bool) -> None:
        self.memory, self.out = memory, memory.out
        insts = list(program.block.walk())
        used = {value for inst in insts if inst.op is not ops.SAVE for value in inst.operands}
        used |= {value for inst in insts for block in inst.blocks for value in block.yields}
        self.kinds = {
            inst: _kind(inst, used, is_adjoint)
            for inst, roots in memory.roots.items()
            if _floats(inst) and not roots.isdisjoint(watched)
        }
        # The second run must make the same bids, so no thread may see anything unwatched that depends on timing.
        seen = [inst for inst in memory.roots if any(x in used and x.type.kind != "f" for x in inst.results)]
        racing = memory.shared & memory.read_write
        if any(inst.op in ops.ATOMICS or memory.roots[inst] & racing for inst in seen):
            self.kinds = {inst: kind if kind <= _ADD else _OTHER for inst, kind in self.kinds.items()}
        self.grain = min((size for inst in self.kinds for _, _, size in _floats(inst)), default=1)

    def bids(self, inst: Inst) -> bool:
        return self.kinds[inst] in (_LAST, _LEAST, _GREATEST)

    def claim(self, inst: Inst, address: Reg, unit: Reg, setup: Setup) -> dict[int, Reg]:
        """Return the `Verdict` for the position of each float among the scalars of an op."""
        out, kind, verdicts = self.out, self.kinds[inst], dict[int, Reg]()
        out.globals["claim"] = Path(__file__).with_name("conflicts.ll").read_text()
        number = out.binary("add", unit, 1)
        thread = out.convert("trunc", number, "i32")
        for field, at, size in _floats(inst):
            bid = self.rank(inst.operands[3 + field], kind) if kind in (_LEAST, _GREATEST) else number
            # A NaN changes nothing, but must learn what memory held, or its adjoint would take the gradient.
            heeded = out.select(out.binary("icmp eq", bid, 0), i32(~int(Verdict.OUTBID)), i32(-1))
            for piece in range(at, at + size, self.grain):
                key = out.binary("udiv", out.binary("add", address, piece), self.grain)
                verdict = out.call(
                    "i32", 0, "claim", setup.conflict_table, setup.conflict_groups, key, thread, i32(kind), bid
                )
                verdicts[field] = out.binary("or", verdicts.get(field, i32(0)), out.binary("and", verdict, heeded))
        return verdicts

    def rank(self, value: Value, kind: int) -> Reg:
        """An unsigned number that is the greater the better a float is. A NaN, which is ignored, has the least."""
        out, lanes = self.out, self.memory.lanes
        wide = lanes.arithmetic.cast(lanes.scalar(value), value.type, float64)
        bits = out.convert("bitcast", wide, "i64")
        ordered = out.binary("xor", bits, out.binary("or", out.binary("ashr", bits, 63), -(1 << 63)))
        return out.select(out.binary("fcmp uno", wide, wide), i64(0), out.binary("xor", ordered, -(kind == _LEAST)))


def _kind(inst: Inst, used: Collection[Value], is_adjoint: bool) -> int:
    if is_adjoint:  # The adjoint of a store takes a gradient and leaves zero, so nothing is left for the others.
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
