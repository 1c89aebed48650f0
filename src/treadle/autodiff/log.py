"""The log of a launch: the values that its adjoint needs and cannot compute again.

These are the results of atomics, and loads from memory that the same launch writes. With them logged, an adjoint never
has to repeat or undo a store.
"""

from collections.abc import Iterable

from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import Inst, Program, Value
from treadle.ir.rewriter import Rewriter


class Log:
    """A slot for each logged value of a primal program, in tables that nest as its loops do."""

    def __init__(self, values: Iterable[Value] = ()) -> None:
        self.values = set(values)
        self.slots: dict[Value, ops.Slot] = {}
        self.tables: dict[Inst, ops.Table] = {}

    def keep_only_those_read_by(self, adjoint: Program) -> None:
        read = {inst.attr for inst in adjoint.block.walk() if inst.op is ops.RESTORE}
        self.slots = {value: slot for value, slot in self.slots.items() if slot in read}
        self.values = set(self.slots)


class LogRewriter(Rewriter):
    """A rewriter that knows which iteration of each enclosing loop it is in, and so where a value is logged."""

    def __init__(self, log: Log) -> None:
        super().__init__()
        self.log = log
        self.loops: list[Inst] = []

    def locate(self, value: Value) -> tuple[Value, ops.Slot]:
        table, frame = ops.LOG_ROOT, self.builder.apply(ops.FRAME, attr=ops.LOG_ROOT)
        for loop in self.loops:
            table = self.log.tables.setdefault(loop, ops.Table(table))
            frame = self.builder.apply(ops.FRAME, frame, self.copies[loop.blocks[0].params[0]], attr=table)
        return frame, self.log.slots.setdefault(value, ops.Slot(table, value.type))


def forward_program(primal: Program, log: Log) -> Program:
    """What a launch runs: the primal program without its custom rules, saving the values in `log`."""
    return _Forward(log).run(primal)


class _Forward(LogRewriter):
    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is ops.CUSTOM:
            return self.inline(inst.blocks[0])
        if inst.op is ops.LOOP:
            self.loops.append(inst)
        results = super().rewrite(inst, operands)
        if inst.op is ops.LOOP:
            self.loops.pop()
        for value, result in zip(inst.results, results):
            if value in self.log.values:
                frame, slot = self.locate(value)
                self.builder.append(ops.SAVE, (frame, result), (), slot)
        return results
