"""Deferred adds, which accumulate in registers while a row of the launch runs. No other access overlaps them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Protocol

from treadle.backends.cpu.memory import AccessPattern, Memory
from treadle.backends.cpu.rows import rows_of
from treadle.backends.llvm.text import Reg, element_type, literal
from treadle.ir import ops
from treadle.ir.core import Inst, Value
from treadle.types.scalars import HALVES


class Deferred(Protocol):
    insts: list[Inst]
    pattern: AccessPattern

    def add(self, inst: Inst) -> None:
        """Emit what stands for one of the adds, in each vector of the row."""

    def flush(self) -> None:
        """Emit what is left to do after the row."""


class Total:
    """An add to one address for the whole row. Each lane keeps its own sum."""

    pattern = AccessPattern.TOTAL

    def __init__(self, memory: Memory, base: Reg, inst: Inst) -> None:
        self.memory = memory
        self.base = base
        self.insts = [inst]
        self.zeros = [literal(element_type(value.type), memory.lanes.width, 0) for value in inst.operands[3:]]
        self.stack_slots = list(map(memory.lanes.spill, self.zeros))

    def add(self, inst: Inst) -> None:
        lanes = self.memory.lanes
        out = self.memory.out
        for value, stack_slot, old in zip(inst.operands[3:], self.stack_slots, self._sums()):
            out.store(
                out.select(lanes.mask, lanes.arithmetic.apply(ops.ADD, value.type, [old, lanes.vector(value)]), old),
                stack_slot,
            )

    def flush(self) -> None:
        [inst] = self.insts
        self.memory.add_across_lanes([(inst, self.memory.address(self.base, inst.operands[2], False), self._sums())])

    def _sums(self) -> list[Reg]:
        return [
            self.memory.out.load(zero.element, zero.lanes, stack_slot)
            for zero, stack_slot in zip(self.zeros, self.stack_slots)
        ]


class Window:
    """Adds to the elements beside a thread's own, as in the adjoint of a stencil.

    One after another, each would have to wait for the overlapping store before it. So they are shifted into line and
    added at once, at the end of the window where the row started. What falls beyond waits for the next vector.
    """

    pattern = AccessPattern.WINDOW

    def __init__(self, memory: Memory, base: Reg, shifts: dict[Inst, int]) -> None:
        self.memory = memory
        self.base = base
        self.insts = list(shifts)
        self.direction = -1 if memory.is_adjoint else 1
        self.leader = min(shifts, key=lambda inst: self.direction * shifts[inst])
        self.lags = {inst: abs(shift - shifts[self.leader]) for inst, shift in shifts.items()}
        lanes = memory.lanes
        self.type = self.leader.operands[3].type
        self.zero = literal(element_type(self.type), lanes.width, 0)
        self.no_lanes = literal("i1", lanes.width, 0)
        self.state = [self.zero, self.no_lanes, literal("i64", 0, 0)]
        """What waits, the lanes in which anything does, and the address of the last add."""
        self.stack_slots = list(map(lanes.spill, self.state))

    def add(self, inst: Inst) -> None:
        if inst is not self.insts[-1]:
            return
        memory = self.memory
        lanes = self.memory.lanes
        out = self.memory.out
        total, mask, _ = self._state()
        waiting = self.zero
        waiting_mask = self.no_lanes
        for add, lag in self.lags.items():
            now, later = self._split(out.select(lanes.mask, lanes.vector(add.operands[3]), self.zero), lag)
            total, waiting = (
                lanes.arithmetic.apply(ops.ADD, self.type, pair) for pair in ((total, now), (waiting, later))
            )
            now, later = self._split(lanes.mask, lag)
            mask = out.binary("or", mask, now)
            waiting_mask = out.binary("or", waiting_mask, later)
        if lanes.mask is lanes.all_lanes:
            mask = lanes.all_lanes
        address = memory.address(self.base, self.leader.operands[2], False)
        self._add_at(address, total, mask)
        for value, stack_slot in zip((waiting, waiting_mask, address), self.stack_slots):
            out.store(value, stack_slot)

    def flush(self) -> None:
        waiting, mask, address = self._state()
        self._add_at(
            self.memory.out.binary("add", address, self.direction * waiting.lanes * self.type._size_), waiting, mask
        )

    def _state(self) -> list[Reg]:
        return [
            self.memory.out.load(like.element, like.lanes, stack_slot)
            for like, stack_slot in zip(self.state, self.stack_slots)
        ]

    def _split(self, vector: Reg, lag: int) -> list[Reg]:
        """The part of a vector that falls within the window, and the part that falls within the next."""
        out = self.memory.out
        width = vector.lanes
        starts = (-self.direction * lag, self.direction * (width - lag))
        return [
            out.shuffle(vector, vector.like(0), (k if 0 <= k < width else width for k in range(s, s + width)))
            for s in starts
        ]

    def _add_at(self, address: Reg, values: Reg, mask: Reg) -> None:
        memory = self.memory
        [row] = rows_of(self.leader, 1)
        memory.lanes.masked(mask, lambda: memory.contiguous(self.leader, row, address, [values]))


def defer_adds(
    memory: Memory, adds: Sequence[Inst], bases: dict[Value, Reg], invariant: Collection[Value], is_sliding: bool
) -> dict[Inst, Deferred]:
    """Choose among the adds that every thread makes. The values in `invariant` do not change along a row.

    A row `is_sliding` if each of its vectors has the threads that follow those of the one before.
    """
    lanes = memory.lanes
    found = list[Deferred]()
    neighbours: dict[tuple[object, ...], dict[Inst, int]] = defaultdict(dict)
    for inst in adds:
        root, _, offset, *values = inst.operands
        if any(value.type in HALVES for value in values):
            continue
        if offset in invariant or offset.constant is not None:
            if lanes.variance.uniform(offset):
                found.append(Total(memory, bases[root], inst))
        elif (
            is_sliding
            and (step := offset.made_by(ops.INDEX))
            and len(values) == 1
            and lanes.variance[offset] == values[0].type._size_
        ):
            row, index = step.operands[:2]
            sum_ = index.made_by(ops.ADD)
            origin, shift = sum_.operands if sum_ and sum_.operands[1].constant is not None else (index, None)
            if (index.non_negative or step.fault is ops.PROVED) and (row in invariant or row.constant is not None):
                neighbours[root, row, origin, inst.field_offsets][inst] = shift.constant if shift else 0
    for shifts in neighbours.values():
        if 0 < max(shifts.values()) - min(shifts.values()) < lanes.width:
            found.append(Window(memory, bases[next(iter(shifts)).operands[0]], shifts))
    return {inst: deferred for deferred in found for inst in deferred.insts}
