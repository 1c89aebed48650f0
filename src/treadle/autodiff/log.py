"""The log of a launch: the values that its adjoint needs and cannot compute again.

These are the results of atomics, and loads from memory that the same launch writes. With them logged, an adjoint never
has to repeat or undo a store. The results of `keep` are logged too, to spare it a search.
"""

from collections.abc import Iterable

from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import Inst, Program, Value
from treadle.ir.rewriter import Rewriter


class Log:
    """A slot for each logged value of a primal program, in tables that nest as its loops do."""

    def __init__(self, values: Iterable[Value] = (), root: ops.Table = ops.LOG_ROOT) -> None:
        self.values = set(values)
        self.root = root
        self.slots: dict[Value, ops.Slot] = {}
        self.tables: dict[tuple[ops.Table, Inst], ops.Table] = {}

    def keep_only_those_read_by(self, adjoint: Program) -> None:
        read = {inst.slot for inst in adjoint.block.walk() if inst.op is ops.RESTORE}
        self.slots = {value: slot for value, slot in self.slots.items() if slot in read}
        self.values = set(self.slots)


class LogRewriter(Rewriter):
    """A rewriter that knows which iteration of each enclosing loop it is in, and so where a value is logged."""

    def __init__(self, log: Log) -> None:
        super().__init__()
        self.log = log
        self.loops: list[Inst] = []

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        repeats = inst.op is ops.LOOP or inst.op is ops.FOREACH
        if repeats:
            self.loops.append(inst)
        results = super().rewrite(inst, operands)
        if repeats:
            self.loops.pop()
        return results

    def save(self, log: Log, value: Value, copy: Value, depth: int = 0) -> None:
        frame, slot = self._locate(log, value, depth)
        self.builder.append(ops.SAVE, (frame, copy), (), slot)

    def restore(self, log: Log, value: Value, depth: int = 0) -> Value:
        frame, slot = self._locate(log, value, depth)
        return self.builder.apply(ops.RESTORE, frame, attr=slot)

    def _locate(self, log: Log, value: Value, depth: int) -> tuple[Value, ops.Slot]:
        """The iterations of the outermost `depth` loops share one slot."""
        table = log.root
        frame = self.builder.apply(ops.FRAME, attr=log.root)
        for loop in self.loops[depth:]:
            table = log.tables.setdefault((table, loop), ops.Table(table))
            frame = self.builder.apply(ops.FRAME, frame, self.copies[loop.blocks[0].params[0]], attr=table)
        return frame, log.slots.setdefault(value, ops.Slot(table, value.type))


def forward_program(primal: Program, log: Log, keeps_rules: bool = False) -> Program:
    """What a launch runs: the primal program, saving the values in `log`. Only forward mode needs its custom rules."""
    forward = ForwardPass(log)
    forward.keeps_rules = keeps_rules
    return forward.run(primal)


class ForwardPass(LogRewriter):
    keeps_rules = False

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is ops.CUSTOM and not self.keeps_rules:
            return self.inline(inst.blocks[0])
        results = super().rewrite(inst, operands)
        for value, result in zip(inst.results, results):
            if value in self.log.values:
                self.save(self.log, value, result)
        return results
