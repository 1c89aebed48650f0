"""Large values. Each lies in a room on the stack, a register's worth for each scalar, and loops work on it there.

A scalar is loaded from its room only where another instruction uses it. So a value that goes from memory through
products to memory costs no more to compile than a small one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from treadle.backends.cpu.lanes import Lanes
from treadle.backends.llvm.text import Reg, element_type, i64, shaped
from treadle.errors import CompileError
from treadle.ir import ops
from treadle.ir.core import Inst, Value
from treadle.ir.matmul import Rows, entries, factors, in_rows
from treadle.passes.fma import FUSABLE

MAX_BYTES = 4 << 20
"""Half of a worker's stack."""
MAX_SUMS = 12
"""The entries of a product's row that are summed at once, each in a register."""


class Room(NamedTuple):
    """Where a matrix lies. The steps count entries."""

    start: Reg
    row_step: int
    column_step: int
    element: str
    lanes: int


class Rooms:
    def __init__(self, lanes: Lanes) -> None:
        self.lanes, self.out = lanes, lanes.out
        self.homes: dict[Value, tuple[Room, int]] = {}
        self.size = 0

    def make(self, like: Value, rows: int, columns: int) -> Room:
        self.size += rows * columns * like.type._size_ * self.lanes.width
        if self.size > MAX_BYTES:
            fact = f"the large vectors and matrices of this kernel need more than {MAX_BYTES:,} bytes of stack"
            where = [like.inst.where] if like.inst and like.inst.where else []
            raise CompileError(fact, "Keep them in arrays of scalars, or split the kernel.", where)
        element, lanes = element_type(like.type), self.lanes.width if self.lanes.width > 1 else 0
        return Room(self.out.alloca(f"[{rows * columns} x {shaped(element, lanes)}]"), columns, 1, element, lanes)

    def holding(self, matrix: Rows[Value]) -> Room:
        """The room in which a matrix, or its transpose, has been left. Otherwise a new one."""
        values, (rows, columns) = entries(matrix), (len(matrix), len(matrix[0]))
        homes = [self.homes.get(value) for value in values]
        for down, across in ((columns, 1), (1, rows)) if homes[0] else ():
            room = self.homes[values[0]][0]
            if homes == [(room, i * down + j * across) for i in range(rows) for j in range(columns)]:
                return room._replace(row_step=down, column_step=across)
        if len(set(values)) == 1:
            room = self.make(values[0], 1, 1)
            self.out.store(self.lanes.get(values[0], room.lanes > 0), room.start)
            return room._replace(row_step=0, column_step=0)
        room = self.make(values[0], rows, columns)
        for position, value in enumerate(values):
            self.out.store(self.lanes.get(value, room.lanes > 0), self.entry(room, 0, position))
        return room

    def leave(self, room: Room, values: Sequence[Value]) -> list[Reg]:
        """Note that a room from `make` holds `values`. Return their registers, if they need any."""
        self.homes.update({value: (room, position) for position, value in enumerate(values)})
        loaders = [partial(self.load, room, 0, position) for position in range(len(values))]
        if not room.lanes:
            return [load() for load in loaders]
        self.lanes.loaders.update(zip(values, loaders))
        return []

    def entry(self, room: Room, row: Reg | int, column: Reg | int) -> Reg:
        pointer, unit = room.start, shaped(room.element, room.lanes)
        for index, step in ((row, room.row_step), (column, room.column_step)):
            pointer = self.out.offset(pointer, index, f"[{step} x {unit}]")
        return pointer

    def shifted(self, room: Room, row: Reg | int, column: Reg | int) -> Room:
        return room._replace(start=self.entry(room, row, column))

    def load(self, room: Room, row: Reg | int, column: Reg | int) -> Reg:
        return self.out.load(room.element, room.lanes, self.entry(room, row, column))

    def count(self, limit: int, body: Callable[..., Sequence[Reg] | None], *initial: Reg) -> list[Reg]:
        """Emit a loop of one iteration or more. `body(iteration, *carried)` returns what is carried on."""

        def step(iteration: Reg, *carried: Reg) -> list[Reg]:
            following, later = body(iteration, *carried) or (), self.out.binary("add", iteration, 1)
            return [self.out.binary("icmp ult", later, limit), later, *following]

        return self.out.repeat([i64(0), *initial], step)[1:]

    def multiply(self, inst: Inst) -> list[Reg]:
        shape, first = inst.product, inst.results[0]
        left, right, addend = factors(shape, inst.operands)
        a, b = self.holding(left), self.holding(right)
        c = self.holding(in_rows(addend, shape.columns)) if addend else None
        result, arithmetic = self.make(first, shape.rows, shape.columns), self.lanes.arithmetic
        fuses = first.type in FUSABLE and self.lanes.target.has_fma

        def multiply_add(x: Reg, y: Reg, total: Reg) -> Reg:
            if fuses:
                return arithmetic.apply(ops.FMA, first.type, [x, y, total])
            return arithmetic.apply(ops.ADD, first.type, [total, arithmetic.apply(ops.MUL, first.type, [x, y])])

        def columns(start: Reg | int, count: int) -> None:
            def row(i: Reg) -> None:
                def terms(k: Reg, *sums: Reg) -> list[Reg]:
                    x, line = self.load(a, i, k), self.shifted(b, k, start)
                    return [multiply_add(x, self.load(line, 0, j), total) for j, total in enumerate(sums)]

                nothing = Reg(result.element, result.lanes, "zeroinitializer")
                initial = [self.load(self.shifted(c, i, start), 0, j) if c else nothing for j in range(count)]
                sums, line = self.count(shape.inner, terms, *initial), self.shifted(result, i, start)
                for j, total in enumerate(sums):
                    self.out.store(total, self.entry(line, 0, j))

            self.count(shape.rows, row)

        whole, rest = divmod(shape.columns, MAX_SUMS)
        if whole:
            self.count(whole, lambda group: columns(self.out.binary("mul", group, MAX_SUMS), MAX_SUMS))
        if rest:
            columns(whole * MAX_SUMS, rest)
        return self.leave(result, inst.results)
