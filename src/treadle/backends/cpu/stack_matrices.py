"""Large values. Each lies in a stack slot, a register's worth for each scalar, and loops work on it there.

A scalar is loaded from the stack only where another instruction uses it. So a value that goes from memory through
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


class StackMatrix(NamedTuple):
    """Where a matrix lies. The steps count entries."""

    start: Reg
    row_step: int
    column_step: int
    element: str
    lanes: int


class StackMatrices:
    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes
        self.out = lanes.out
        self.locations: dict[Value, tuple[StackMatrix, int]] = {}
        self.size = 0

    def allocate(self, like: Value, rows: int, columns: int) -> StackMatrix:
        self.size += rows * columns * like.type._size_ * self.lanes.width
        if self.size > MAX_BYTES:
            fact = f"the large vectors and matrices of this kernel need more than {MAX_BYTES:,} bytes of stack"
            where = [like.inst.where] if like.inst and like.inst.where else []
            raise CompileError(fact, "Keep them in arrays of scalars, or split the kernel.", where)
        element = element_type(like.type)
        lanes = self.lanes.width if self.lanes.width > 1 else 0
        return StackMatrix(
            self.out.alloca(f"[{rows * columns} x {shaped(element, lanes)}]"), columns, 1, element, lanes
        )

    def holding(self, rows_of_values: Rows[Value]) -> StackMatrix:
        """Where a matrix, or its transpose, lies on the stack already. Otherwise it is stored to a new slot."""
        values = entries(rows_of_values)
        rows, columns = len(rows_of_values), len(rows_of_values[0])
        locations = [self.locations.get(value) for value in values]
        if locations[0]:
            matrix, _ = locations[0]
            for down, across in ((columns, 1), (1, rows)):
                if locations == [(matrix, i * down + j * across) for i in range(rows) for j in range(columns)]:
                    return matrix._replace(row_step=down, column_step=across)
        if len(set(values)) == 1:
            matrix = self.allocate(values[0], 1, 1)
            self.out.store(self.lanes.get(values[0], matrix.lanes > 0), matrix.start)
            return matrix._replace(row_step=0, column_step=0)
        matrix = self.allocate(values[0], rows, columns)
        for position, value in enumerate(values):
            self.out.store(self.lanes.get(value, matrix.lanes > 0), self.entry(matrix, 0, position))
        return matrix

    def define(self, matrix: StackMatrix, values: Sequence[Value]) -> list[Reg]:
        """Note that a new matrix holds `values`. Return their registers, if they need any."""
        self.locations.update({value: (matrix, position) for position, value in enumerate(values)})
        loaders = [partial(self.load, matrix, 0, position) for position in range(len(values))]
        if not matrix.lanes:
            return [load() for load in loaders]
        self.lanes.loaders.update(zip(values, loaders))
        return []

    def entry(self, matrix: StackMatrix, row: Reg | int, column: Reg | int) -> Reg:
        pointer = matrix.start
        unit = shaped(matrix.element, matrix.lanes)
        for index, step in ((row, matrix.row_step), (column, matrix.column_step)):
            pointer = self.out.offset(pointer, index, f"[{step} x {unit}]")
        return pointer

    def shifted(self, matrix: StackMatrix, row: Reg | int, column: Reg | int) -> StackMatrix:
        return matrix._replace(start=self.entry(matrix, row, column))

    def load(self, matrix: StackMatrix, row: Reg | int, column: Reg | int) -> Reg:
        return self.out.load(matrix.element, matrix.lanes, self.entry(matrix, row, column))

    def count(self, limit: int, body: Callable[..., Sequence[Reg] | None], *initial: Reg) -> list[Reg]:
        """Emit a loop of one iteration or more. `body(iteration, *carried)` returns what is carried on."""

        def step(iteration: Reg, *carried: Reg) -> list[Reg]:
            following = body(iteration, *carried) or ()
            later = self.out.binary("add", iteration, 1)
            return [self.out.binary("icmp ult", later, limit), later, *following]

        return self.out.repeat([i64(0), *initial], step)[1:]

    def multiply(self, inst: Inst) -> list[Reg]:
        shape = inst.product
        first = inst.results[0]
        left, right, addend = factors(shape, inst.operands)
        a, b = self.holding(left), self.holding(right)
        c = self.holding(in_rows(addend, shape.columns)) if addend else None
        result = self.allocate(first, shape.rows, shape.columns)
        arithmetic = self.lanes.arithmetic
        fuses = first.type in FUSABLE and self.lanes.target.has_fma

        def multiply_add(x: Reg, y: Reg, total: Reg) -> Reg:
            if fuses:
                return arithmetic.apply(ops.FMA, first.type, [x, y, total])
            return arithmetic.apply(ops.ADD, first.type, [total, arithmetic.apply(ops.MUL, first.type, [x, y])])

        def columns(start: Reg | int, count: int) -> None:
            def row(i: Reg) -> None:
                def terms(k: Reg, *sums: Reg) -> list[Reg]:
                    x = self.load(a, i, k)
                    line = self.shifted(b, k, start)
                    return [multiply_add(x, self.load(line, 0, j), total) for j, total in enumerate(sums)]

                nothing = Reg(result.element, result.lanes, "zeroinitializer")
                initial = [self.load(self.shifted(c, i, start), 0, j) if c else nothing for j in range(count)]
                sums = self.count(shape.inner, terms, *initial)
                line = self.shifted(result, i, start)
                for j, total in enumerate(sums):
                    self.out.store(total, self.entry(line, 0, j))

            self.count(shape.rows, row)

        whole, rest = divmod(shape.columns, MAX_SUMS)
        if whole:
            self.count(whole, lambda group: columns(self.out.binary("mul", group, MAX_SUMS), MAX_SUMS))
        if rest:
            columns(whole * MAX_SUMS, rest)
        return self.define(result, inst.results)
