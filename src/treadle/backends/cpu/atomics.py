"""Atomic ops whose results a forward pass uses. The lanes take their turns in order."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.backends.cpu.lanes import Lanes
from treadle.backends.cpu.pool import WORKER, WORKER_IS_ALONE
from treadle.backends.cpu.rows import Row, rows_of
from treadle.backends.cpu.sums import running_sums
from treadle.backends.llvm.text import Reg
from treadle.ir import ops
from treadle.ir.core import Inst

_SETTLING = (ops.FETCH_MIN, ops.FETCH_MAX, ops.FETCH_AND, ops.FETCH_OR)
"""Most of these leave an element as it is, once a few threads have run."""


class Atomics:
    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes
        self.out = lanes.out

    def emit(self, inst: Inst, address: Reg, values: Sequence[Reg]) -> list[Reg]:
        """`address` is a scalar if all the lanes have the same."""
        lanes = self.lanes
        out = self.out
        rows = rows_of(inst, 1)
        if lanes.width == 1:
            return self.scalars(inst, address, *values)

        def in_turn() -> list[Reg]:
            addresses = address if address.lanes else out.splat(address, lanes.width)
            elements = [row.element for row in rows]
            return lanes.map_lanes([addresses, *values], elements, lambda *own: self.scalars(inst, *own))

        if address.lanes or len(rows) > 1:
            return in_turn()
        [row] = rows
        if inst.op is ops.FETCH_ADD and row.type.kind != "f":
            terms = out.select(lanes.mask, values[0], values[0].like(0))
            sums = running_sums(out, terms)
            total = out.let(row.element, 0, f"extractelement {sums}, i32 {lanes.width - 1}")
            [old] = self.scalars(inst, address, total)
            return [out.binary("add", out.splat(old, lanes.width), out.binary("sub", sums, terms))]
        if inst.op in _SETTLING:
            old = out.splat(out.load(row.element, 0, self.pointer(address, row), volatile=True), lanes.width)
            changes = self.differ(row, old, self.combined(inst, row, old, values))
            return out.either(lanes.any(lanes.among(changes)), in_turn, lambda: [old], rare=True)
        return in_turn()

    def scalars(self, inst: Inst, address: Reg, *values: Reg) -> list[Reg]:
        out = self.out
        rows = rows_of(inst, 1)

        def plainly(row: Row) -> Reg:
            old = out.load(row.element, 0, pointer := self.pointer(address, row), volatile=True)
            out.store(self.combined(inst, row, old, values), pointer)
            return old

        def atomically() -> list[Reg]:
            return [self.atomically(inst, row, self.pointer(address, row), values) for row in rows]

        if inst.op not in ops.COMBINER:
            return atomically()
        is_alone = out.binary("icmp ne", out.load("i64", 0, out.offset(WORKER, WORKER_IS_ALONE)), 0)
        return out.either(is_alone, lambda: list(map(plainly, rows)), atomically)

    def atomically(self, inst: Inst, row: Row, pointer: Reg, values: Sequence[Reg]) -> Reg:
        out = self.out
        word = f"i{row.type.bits}"
        new = values[row.fields[0]]

        def swap(expected: Reg, desired: Reg) -> Reg:
            operands = f"{pointer}, {expected}, {out.convert('bitcast', desired, word)}"
            pair = out.let(f"{{{word}, i1}}", 0, f"cmpxchg {operands} seq_cst seq_cst")
            return out.let(word, 0, f"extractvalue {pair}, 0")

        def attempt(guess: Reg) -> list[Reg]:
            desired = self.combined(inst, row, out.convert("bitcast", guess, row.element), values)
            [found] = out.either(self.differ(row, guess, desired), lambda: [swap(guess, desired)], lambda: [guess])
            return [out.binary("icmp ne", found, guess), found]

        if inst.op is ops.COMPARE_EXCHANGE:
            found = swap(out.convert("bitcast", values[1], word), new)
        elif inst.op is ops.EXCHANGE or (inst.op is ops.FETCH_ADD and row.type.kind != "f"):
            verb = "xchg" if inst.op is ops.EXCHANGE else "add"
            found = out.let(word, 0, f"atomicrmw {verb} {pointer}, {out.convert('bitcast', new, word)} seq_cst")
        else:
            [found] = out.repeat([out.load(word, 0, pointer, volatile=True)], attempt)
        return out.convert("bitcast", found, row.element)

    def combined(self, inst: Inst, row: Row, old: Reg, values: Sequence[Reg]) -> Reg:
        return self.lanes.arithmetic.apply(ops.COMBINER[inst.op], row.type, [old, values[row.fields[0]]])

    def differ(self, row: Row, a: Reg, b: Reg) -> Reg:
        return self.out.binary("icmp ne", *(self.out.convert("bitcast", x, f"i{row.type.bits}") for x in (a, b)))

    def pointer(self, address: Reg, row: Row) -> Reg:
        return self.out.offset(self.out.convert("inttoptr", address, "ptr"), row.at)
