"""Pools, which give rows of their arrays to the blocks of one node.

An *entry* is a place in the parent's blocks where a block may hang. Row 0 stands for all inactive blocks, and holds
zeros. The arrays have room for `capacity` blocks, but a launch is given only the rows that have been used, so the
others take no time and, on the CPU, no memory.

Threads take rows in any order. So a checkpoint does not rewind which block holds which row, and a step that is run
again finds those of its first run.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import TRUE, Value, const
from treadle.ir.expr import Expr
from treadle.runtime.api.array import array
from treadle.runtime.memory.regions import contents
from treadle.runtime.transforms.snapshots import never_rewound
from treadle.taichi.fields import DenseField, ScalarField
from treadle.taichi.sparse_fields.code import Activation, Address, Code
from treadle.types.scalars import int32, int64

_TAKEN, _ROUND = range(2)
_LOCKED = -1
_SEGMENT = 256
"""How many entries one thread gives rows to."""
_FEWEST_ROWS = 16


def table(name: str, pool: Pool | None, width: int) -> DenseField:
    """An array of integers with a row for each block of a pool. Outside any pool there is one block."""
    made = ScalarField(int32, name)
    made.pool = pool
    made.place((pool.capacity + 1 if pool else 1, width))
    return made


def rows_of(pool: Pool | None, code: Code) -> Expr | int:
    """How many rows have been used."""
    return code.load(pool.used, code.at(0, 0)) + 1 if pool else 1


def _first_number(table: DenseField) -> int:
    return int((contents(table.array).view("i4").ravel() if table._scalars is None else table._scalars)[0])


class Pool:
    def __init__(self, kind: str, parent: Pool | None, width: int, capacity: int) -> None:
        self.parent = parent
        self.width = width
        """The entries in each row of the parent."""
        self.capacity = capacity
        self.depth: int = parent.depth + 1 if parent else 0
        self.active = table("active blocks", parent, width)
        """The row of each entry that is active, or else 0."""
        self.held = table("rows of blocks", parent, width)
        """The same for each that has a row, active or not."""
        self.owners = table("owners of rows", self, 2)
        self.spare = table("spare rows", self, 1)
        """The rows in the order in which they are taken, each as its difference from the natural order."""
        self.counts = table("counts of rows", None, 2)
        """How many rows are taken, and the number of the current round of requests."""
        self.used = table("last row", None, 1)
        """The highest that has been active."""
        self.requests = table("requests for blocks", parent, width)
        self.needs = table("rows needed", parent, -(-width // _SEGMENT))
        self.starts = table("rows granted", parent, -(-width // _SEGMENT))
        self.tables = [self.active, self.held, self.owners, self.spare, self.counts, self.used]
        """Those that hold something from one kernel to the next."""
        never_rewound.update(part.array._memory for part in (self.held, self.owners, self.counts))
        self._views: dict[tuple[int, int, bool], array[Any]] = {}
        self._full = ops.Fault(
            MemoryError,
            f"a `{kind}` node is out of room for its {capacity:,} blocks: make it with a larger `capacity`, as in"
            f" `{kind}(..., capacity={2 * capacity})`. While a tape lives, deactivated blocks keep their room",
        )

    def used_rows(self) -> int:
        return _first_number(self.used) + 1

    def taken_rows(self) -> int:
        return _first_number(self.counts)

    def in_use(self, whole: array[Any]) -> array[Any]:
        """The used rows of one of its arrays, and up to a quarter more, so that few views serve."""
        rows = max(self.used_rows(), _FEWEST_ROWS)
        step = 1 << rows.bit_length() - 3
        rows = -(-rows // step) * step
        if rows >= whole.shape[0]:
            return whole
        key = id(whole), rows, whole._grad is None
        if key not in self._views:
            self._views[key] = whole[:rows]
        return self._views[key]

    # Finding blocks

    def find(self, code: Code, entry: Address, even_if_inactive: bool = False) -> Expr:
        row = code.load(self.held if even_if_inactive else self.active, entry).apply(ops.MAX, 0)
        return (row < rows_of(self, code)).where(row, 0) if even_if_inactive else row

    def owner(self, code: Code, row: Expr) -> tuple[Address, Expr]:
        """The entry of a row, and whether its block is active."""
        entry = Address(*(code.load(self.owners, code.at(row, k)).apply(ops.MAX, 0) for k in range(2)))
        return entry, (row > 0) & code.load(self.active, entry).apply(ops.EQ, row)

    def taken(self, code: Code) -> Expr:
        return code.load(self.counts, code.at(0, _TAKEN))

    def row_at(self, code: Code, position: Expr) -> Expr:
        """The row that is taken after so many others."""
        return position + 1 + code.load(self.spare, code.at(position, 0))

    def _note_use(self, code: Code, row: Expr | Value) -> None:
        code.atomic(ops.FETCH_MAX, self.used, code.at(0, 0), row)

    # Activation by one thread

    def activate(self, code: Code, entry: Address, if_full: Callable[[], object] | None = None) -> Expr:
        """Return the row of an entry, once that is active. With code to run `if_full`, this is never hoisted."""
        row = self.find(code, entry)
        found = row.apply(ops.EQ, 0).rarely(lambda: self._activate_under_lock(code, entry, if_full), row)
        if if_full is None and found.value.inst is not None:
            code.activations[found.value.inst] = Activation(self, entry, row.value)
        return found

    def _activate_under_lock(self, code: Code, entry: Address, if_full: Callable[[], object] | None) -> Expr:
        """Of the threads that find it inactive, one takes a row and the others wait, so that no row is lost."""
        builder = code.builder

        def publish() -> Values:
            held = code.load(self.held, entry)
            [row] = builder.branch((held > 0).value, lambda: [held.value], lambda: [self._take(code, entry).value])
            self._note_use(code, row)
            code.atomic(ops.EXCHANGE, self.active, entry, row)
            return [row]

        def attempt(_: Value, previous: Value) -> Values:
            old = code.atomic(ops.COMPARE_EXCHANGE, self.active, entry, _LOCKED, 0)
            [row] = builder.branch(old.apply(ops.EQ, 0).value, publish, lambda: [old.value])
            return [(old.like(row) < 0).value, row]

        row = code.number(builder.loop(const(int64, 2**62), [const(int32, 0)], attempt)[1])
        if if_full is not None:
            code.when(row.apply(ops.EQ, 0), if_full)
        return (row > 0).apply(ops.CHECK, row, attr=self._full).apply(ops.KEEP)

    def _take(self, code: Code, entry: Address) -> Expr:
        """A new row for an entry, or 0 if there is none."""
        position = code.atomic(ops.FETCH_ADD, self.counts, code.at(0, _TAKEN), 1)

        def grant() -> Values:
            return [self._assign(code, entry, position).value]

        def refuse() -> Values:
            code.atomic(ops.FETCH_MIN, self.counts, code.at(0, _TAKEN), self.capacity)
            return [const(int32, 0)]

        return code.number(code.builder.branch((position < self.capacity).value, grant, refuse)[0])

    def _assign(self, code: Code, entry: Address, position: Expr) -> Expr:
        row = self.row_at(code, position)
        code.store(self.held, entry, row)
        for k, part in enumerate(entry):
            code.store(self.owners, code.at(row, k), part)
        return row

    # Activation by launches. Rows go to entries in their order.

    def begin_requests(self, code: Code) -> None:
        code.store(self.counts, code.at(0, _ROUND), self.round(code) + 1)

    def round(self, code: Code) -> Expr:
        """What a thread stores in `requests`. As this changes, old requests need no clearing."""
        return code.load(self.counts, code.at(0, _ROUND))

    def grant_requests(self, code: Code) -> None:
        rows = rows_of(self.parent, code)
        segments = self.needs.shape[1]
        code.launch([rows, self.width], lambda *entry: self._count_request(code, Address(*entry)))
        self._divide_rows(code, rows, segments)
        code.launch([rows, segments], lambda *segment: self._grant_segment(code, Address(*segment)))

    def _is_requested(self, code: Code, entry: Address) -> Expr:
        return code.load(self.requests, entry).apply(ops.EQ, self.round(code))

    def _count_request(self, code: Code, entry: Address) -> None:
        def count() -> None:
            held = code.load(self.held, entry)
            code.store(self.active, entry, held)
            self._note_use(code, held)
            segment = Address(entry.row, entry.column / _SEGMENT)
            code.when(held.apply(ops.EQ, 0), lambda: code.access(ops.ACCUMULATE, self.needs, segment, 1))

        code.when(self._is_requested(code, entry), count)

    def _divide_rows(self, code: Code, rows: Expr | int, segments: int) -> None:
        """Give each segment that needs rows the position of its first, and each other one -1."""

        def step(iteration: Value, taken: Value) -> Values:
            number = code.number(iteration)
            segment = Address(number / segments, number.apply(ops.REM, segments))
            needed = code.load(self.needs, segment)
            code.store(self.needs, segment, 0)
            code.store(self.starts, segment, (needed > 0).where(needed.like(taken), -1))
            return [TRUE, (needed + taken).value]

        before = self.taken(code)
        taken = code.number(code.builder.loop(code.extent(rows * segments), [before.value], step)[1])
        taken = (taken <= self.capacity).apply(ops.CHECK, taken, attr=self._full)
        code.store(self.counts, code.at(0, _TAKEN), taken)
        code.when(taken > before, lambda: self._note_use(code, taken))

    def _grant_segment(self, code: Code, segment: Address) -> None:
        start = code.load(self.starts, segment)
        first = segment.column * _SEGMENT

        def step(iteration: Value, position: Value) -> Values:
            entry = Address(segment.row, first + code.number(iteration))
            is_new = self._is_requested(code, entry) & code.load(self.held, entry).apply(ops.EQ, 0)
            code.when(is_new, lambda: code.store(self.active, entry, self._assign(code, entry, start.like(position))))
            return [TRUE, (is_new.cast(int32) + position).value]

        count = code.extent((self.width - first).apply(ops.MIN, _SEGMENT))
        code.when(start >= 0, lambda: code.builder.loop(count, [start.value], step))

    # Deactivation

    def for_each_row(self, code: Code, body: Callable[[Expr], object]) -> None:
        code.launch([rows_of(self, code)], body)

    def deactivate_all(self, code: Code) -> None:
        self.for_each_row(code, lambda row: code.store(self.active, self.owner(code, row)[0], 0))

    def free_inactive(self, code: Code) -> None:
        def free(row: Expr, entry: Address) -> None:
            position = code.atomic(ops.FETCH_ADD, self.counts, code.at(0, _TAKEN), -1) - 1
            code.store(self.spare, code.at(position, 0), row - position - 1)
            code.store(self.held, entry, 0)

        def visit(row: Expr) -> None:
            entry, is_active = self.owner(code, row)
            is_held = (row > 0) & code.load(self.held, entry).apply(ops.EQ, row)
            code.when(is_held & ~is_active, lambda: free(row, entry))

        def start_afresh() -> None:
            code.repeat(rows_of(self, code), lambda row: code.store(self.spare, code.at(row, 0), 0))
            code.store(self.used, code.at(0, 0), 0)

        self.for_each_row(code, visit)
        code.when(self.taken(code).apply(ops.EQ, 0), start_afresh)
