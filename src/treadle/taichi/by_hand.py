"""`kernel.grad(...)`: the adjoints of a kernel's stages, last to first, with no tape.

They read memory as it stands. The runtime refuses an adjoint that needs what its own launch overwrote, and this one
that needs what a later stage did. Hidden arrays are filled again by running the stages without their other writes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from treadle.errors import Position
from treadle.frontend.objects import leaves
from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import Inst, Program, Value
from treadle.ir.rewriter import Rewriter
from treadle.passes.footprints import boxes_meet
from treadle.runtime.compiled import Activity, Compiled, remembered
from treadle.runtime.journal import overlap
from treadle.runtime.launching import launch
from treadle.runtime.usage import Knowledge, Usage
from treadle.taichi.stages import Arguments, Stage
from treadle.taichi.storage import KernelCompilation


class _Needs(NamedTuple):
    """What a backward pass reads, for one choice of the arrays that have gradients."""

    readers: list[tuple[int, Usage, int]]
    """For each program that it runs: its stage, its use of memory, and the first stage whose writes would spoil it."""
    replays: list[Stage]


class Backward:
    def __init__(self, stages: Sequence[Stage], compilation: KernelCompilation, where: Position) -> None:
        self.stages, self.where, self.seed = stages, where, compilation.seed
        self.hidden = {tree.leaves[0] for tree in compilation.hidden}
        self.is_simple = len(stages) == 1 and not (self.hidden or compilation.draws)
        self._needs: dict[Any, _Needs] = {}

    def run(self, args: Arguments) -> None:
        if not self.is_simple:
            self._prepare(args)
        for stage in reversed(self.stages):
            launch(stage, stage.extents or stage.measure(args), stage.fields + args, adjoint=True)  # type: ignore[arg-type]

    def _prepare(self, args: Arguments) -> None:
        signatures = [stage.only.signature for stage in self.stages]
        packs = [s.pack(1, *s.convert(stage.fields + args))[1:] for s, stage in zip(signatures, self.stages)]
        active = tuple(tuple(given._grad is not None for given in arrays) for arrays, _ in packs)
        needs = remembered(self._needs, active, lambda: self._find_needs(active))
        for replay in needs.replays:
            launch(replay, replay.measure(args), replay.fields + args, record_tape=False)  # type: ignore[arg-type]

        def box(k: int, usage: Usage, root: Value, writes: bool) -> Any:
            arrays, packed = packs[k]
            footprints = usage.footprints(Knowledge.TABLES, self.stages[k].measure(args), arrays, packed)
            return usage.box(footprints, usage.array_of(root, arrays), arrays, writes)

        for k, reader, first in needs.readers:
            for read in (p.data for p in reader.signature.arrays if p.data in reader.read - self.hidden):
                source = reader.array_of(read, packs[k][0])
                for later in range(first, len(self.stages)):
                    writer = self.stages[later].only.usage
                    for written in writer.written:
                        target = writer.array_of(written, packs[later][0])
                        if target is not None and overlap(source, target):
                            boxes = box(k, reader, read, False), box(later, writer, written, True)
                            if None not in boxes and (source is not target or boxes_meet(*boxes)):
                                self._refuse(f"values of `{read.name}` that the kernel overwrites")

    def _find_needs(self, active: Sequence[tuple[bool, ...]]) -> _Needs:
        readers, replays = [], []
        for k, stage in enumerate(self.stages):
            readers.append((k, stage.only.derivative(frozenset()).planner(Activity(active[k], ()), False).usage, k + 1))
        is_measured = any(stage.is_measured_in_memory for stage in self.stages)
        if is_measured or any(usage.read & self.hidden for _, usage, _ in readers):
            for k, stage in enumerate(self.stages):
                if stage.only.usage.written & self.hidden:
                    replays.append(self._replay(stage))
                    readers.append((k, replays[-1].only.usage, k))
        if any(self.seed in inst.operands for _, usage, _ in readers for inst in usage.program.block.walk()):
            self._refuse("the random numbers that the kernel drew")
        return _Needs(readers, replays)

    def _replay(self, stage: Stage) -> Stage:
        program: Program = _OnlyHidden(self.hidden).run(stage.only.primal)
        program.block.params = leaves(tuple(stage.parameters.values()))
        compiled = Compiled(program, stage.parameters, self.where, has_backward=True, is_debug=False)
        return Stage(compiled, stage.parameters, stage.fields, stage.measure, stage.extents, False)

    def _refuse(self, what: str) -> NoReturn:
        advice = "Call the kernel under `ti.ad.Tape`, which keeps what it needs."
        raise RuntimeError(f"the gradient of kernel `{self.where.function}` needs {what}\n{self.where}\n{advice}")


class _OnlyHidden(Rewriter):
    """Drops every write but those to hidden arrays. An atomic becomes a load, of memory that its stage overwrites."""

    def __init__(self, hidden: set[Value]) -> None:
        super().__init__()
        self.hidden = hidden

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is ops.PRINT or (inst.op in ops.MEMORY and operands[0] not in self.hidden):
            types = [result.type for result in inst.results]
            return self.builder.effect(ops.LOAD, operands[:3], inst.attr, types) if types else ()
        return super().rewrite(inst, operands)
