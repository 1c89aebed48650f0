"""Memory ops in which each lane has an element anywhere. The lanes move their rows one by one, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from treadle.backends.cpu.offsets import Scaled
from treadle.backends.cpu.rows import MAX_ROW, Row
from treadle.backends.cpu.shuffles import from_fours, to_fours
from treadle.backends.llvm.text import Reg, i64, integers, literal, suffix
from treadle.ir import ops
from treadle.ir.core import Inst

if TYPE_CHECKING:
    from treadle.backends.cpu.memory import Memory


class Scattered:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.lanes = memory.lanes
        self.out = memory.out
        self.matrices = memory.matrices

    def in_loop(self, inst: Inst, rows: list[Row], addresses: Reg) -> list[Reg]:
        """Move a long element, row by row, between memory and the stack."""
        matrices = self.matrices
        out = self.out
        first = rows[0]
        written = matrices.holding([inst.operands[3:]]) if inst.operands[3:] else None
        read = matrices.allocate(inst.results[0], 1, len(inst.field_offsets)) if inst.results else None

        def move(number: Reg, length: int = MAX_ROW) -> None:
            start = out.binary("mul", number, MAX_ROW)
            row = first._replace(fields=list(range(length)))
            distance = out.splat(out.binary("mul", start, first.type._size_), addresses.lanes)
            row_addresses = out.binary("add", addresses, distance)
            new = [matrices.load(matrices.shifted(written, 0, start), 0, k) for k in row.fields] if written else []
            old = self.scatter(inst, [row], row_addresses, new) if written else self.gather([row], row_addresses)
            if read:
                for k, column in enumerate(old):
                    out.store(column, matrices.entry(matrices.shifted(read, 0, start), 0, k))

        whole, rest = divmod(len(inst.field_offsets), MAX_ROW)
        matrices.count(whole, move)
        if rest:
            move(i64(whole), rest)
        return matrices.define(read, inst.results) if read else []

    def table(self, rows: list[Row], addresses: Reg) -> Reg:
        """The lanes' addresses, in memory. An idle lane goes to a dummy stack slot, which costs less than a branch.

        Each has its own, or their adds would wait for each other.
        """
        lanes = self.lanes
        out = self.out
        pitch = 8 * MAX_ROW
        dummies = out.alloca(f"[{max(row.at for row in rows) + pitch * lanes.width} x i8]")
        first = out.splat(out.convert("ptrtoint", dummies, "i64"), lanes.width)
        idle = out.binary("add", first, integers("i64", range(0, pitch * lanes.width, pitch)))
        return lanes.spill(out.select(lanes.mask, addresses, idle))

    def gather(self, rows: list[Row], addresses: Reg) -> list[Reg]:
        out = self.out
        table = self.table(rows, addresses)
        # Volatile, or LLVM would extract each address from the vector, which is slower than loading it.
        return self.load_rows(rows, lambda lane: out.load("ptr", 0, out.offset(table, 8 * lane), volatile=True))

    def gather_scaled(self, rows: list[Row], base: Reg, offsets: Scaled) -> list[Reg]:
        """This spares the vectors of addresses, which are twice as wide. An idle lane takes the first element."""
        out = self.out
        start = self.memory.pointer(self.out.binary("add", base, offsets.start))
        table = self.lanes.spill(out.select(self.lanes.mask, offsets.indices, offsets.indices.like(0)))

        def element(lane: int) -> Reg:
            index = out.convert("sext", out.load("i32", 0, out.offset(table, 4 * lane), volatile=True), "i64")
            return out.offset(start, out.binary("mul", index, offsets.stride))

        return self.load_rows(rows, element)

    def load_rows(self, rows: list[Row], element: Callable[[int], Reg]) -> list[Reg]:
        columns = []
        for row in rows:
            pointers = (self.out.offset(element(lane), row.at) for lane in range(self.lanes.width))
            columns += self.memory.columns([self.load_row(row, pointer) for pointer in pointers])[: len(row.fields)]
        return columns

    def load_row(self, row: Row, pointer: Reg) -> Reg:
        """Three scalars would take two loads and a shuffle, but for a mask."""
        if len(row.fields) != 3 or row.type.bits != 32 or not self.lanes.target.has("avx2"):
            return self.out.load(row.element, len(row.fields), pointer)
        nothing = literal(row.element, 4, 0)
        mask = integers("i1", [1, 1, 1, 0])
        name = f"llvm.masked.load.{suffix(nothing)}.p0"
        return self.out.call(row.element, 4, name, pointer, literal("i32", 0, 1), mask, nothing)

    def scatter(self, inst: Inst, rows: list[Row], addresses: Reg, values: Sequence[Reg]) -> list[Reg]:
        lanes = self.lanes
        out = self.out
        table = self.table(rows, addresses)
        stack_slots = [list(map(lanes.spill, to_fours(out, [values[field] for field in row.fields]))) for row in rows]
        direction = -1 if self.memory.is_adjoint else 1

        def four_lanes(first: Reg, longest: int) -> list[Reg]:
            # All the addresses first: some processors let no load pass a store whose address is not yet known.
            entries = out.offset(table, first, "i64")
            order = range(4)[::direction]
            elements = [out.load("ptr", 0, out.offset(entries, 8 * lane), volatile=True) for lane in order]
            for row, vectors in zip(rows, stack_slots):
                size = row.type._size_
                count = len(row.fields)
                for lane, element in zip(order, elements):
                    vector, at = divmod(lane * len(vectors), 4)
                    own = out.offset(vectors[vector], first, row.element)
                    piece = min(longest, 2 if count == 3 else count)
                    for start in range(0, count, piece):
                        length = min(piece, count - start)
                        source = out.offset(own, (at + start) * size)
                        target = out.offset(element, row.at + start * size)
                        old = self.memory.update_at(inst, row, target, out.load(row.element, length, source))
                        if inst.results:
                            out.store(old, source)
            first = out.binary("add", first, 4 * direction)
            return [out.binary("icmp ult", first, lanes.width), first]

        def in_pieces(longest: int) -> None:
            out.repeat([i64(lanes.width - 4 if self.memory.is_adjoint else 0)], partial(four_lanes, longest=longest))

        # A load of part of what a recent store wrote stalls until that is done. So rows that overlap go by elements.
        step = inst.operands[2].made_by(ops.INDEX)
        span = rows[-1].end - rows[0].at
        if step and inst.op is ops.ACCUMULATE and 0 < (stride := step.operands[3].constant or 0) < span:
            by_elements = partial(in_pieces, 2 if stride == 2 * rows[0].type._size_ else 1)
            out.either(self.overlap_in_part(addresses, span), by_elements, partial(in_pieces, MAX_ROW))
        else:
            in_pieces(MAX_ROW)
        if not inst.results:
            return []
        columns = []
        for row, vectors in zip(rows, stack_slots):
            old = [out.load(row.element, lanes.width, vector) for vector in vectors]
            columns += from_fours(out, old)[: len(row.fields)]
        return columns

    def overlap_in_part(self, addresses: Reg, span: int) -> Reg:
        """Whether the bytes of some neighbouring lanes overlap, without being the same."""
        out = self.out
        own = out.convert("trunc", addresses, "i32")
        before = out.shuffle(own, own, [0, *range(own.lanes - 1)])
        distance = out.intrinsic("abs", out.binary("sub", own, before), literal("i1", 0, 0))
        return self.lanes.any(out.binary("icmp ult", out.binary("add", distance, -1), span - 1))
