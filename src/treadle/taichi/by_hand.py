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
from treadle.passes.footprints import boxes_overlap
from treadle.runtime.kernels.compiled import Activity, Compiled, remembered
from treadle.runtime.launches.arguments import Arrays
from treadle.runtime.launches.effects import MemoryEffects, Specialisation
from treadle.runtime.launches.launching import launch
from treadle.runtime.memory.spans import overlap
from treadle.taichi.stages import Arguments, Stage
from treadle.taichi.storage import KernelCompilation


class _Hazard(NamedTuple):
    """A backward pass reads an array for one stage, and another stage may have overwritten it."""

    stage: int
    reader: MemoryEffects
    read: Value
    later: int
    written: Value


class _Needs(NamedTuple):
    """What a backward pass relies on, for one choice of the arrays that have gradients."""

    replays: list[Stage]
    hazards: list[_Hazard]
    draws: bool


class Backward:
    def __init__(self, stages: Sequence[Stage], compilation: KernelCompilation, where: Position) -> None:
        self.stages, self.where, self.seed = stages, where, compilation.seed
        self.hidden = {tree.leaves[0] for tree in compilation.hidden}
        self.arguments = {tree.leaves[0] for tree in compilation.parameters.values()}
        self.fields = [field.array for field in compilation.fields]
        self.is_simple = len(stages) == 1 and not (self.hidden or compilation.draws)
        self._needs: dict[Any, _Needs] = {}

    def run(self, args: Arguments, knows_seed: bool) -> None:
        if not self.is_simple:
            self._prepare(args, knows_seed)
        for stage in reversed(self.stages):
            launch(stage, stage.extents or stage.measure(args), stage.fields + args, adjoint=True)  # type: ignore[arg-type]

    def _prepare(self, args: Arguments, knows_seed: bool) -> None:
        key = tuple([getattr(given, "_grad", None) is None for given in (*self.fields, *args)])
        needs = self._needs.get(key) or remembered(self._needs, key, lambda: self._find_needs(args))
        if needs.draws and not knows_seed:
            self._refuse("the random numbers of a call with these arguments")
        for replay in needs.replays:
            launch(replay, replay.measure(args), replay.fields + args, record_tape=False)  # type: ignore[arg-type]
        packs = [self._packed(stage, args) for stage in self.stages] if needs.hazards else []

        def box(k: int, effects: MemoryEffects, target: Any, writes: bool) -> Any:
            footprints = effects.footprints(Specialisation.INDEX_ARRAYS, self.stages[k].measure(args), *packs[k])
            return effects.box(footprints, target, packs[k][0], writes)

        for k, reader, read, later, written in needs.hazards:
            writer = self.stages[later].only.effects
            source, target = reader.array_of(read, packs[k][0]), writer.array_of(written, packs[later][0])
            if source is target or overlap(source, target):
                boxes = box(k, reader, source, False), box(later, writer, target, True)
                if None not in boxes and (source is not target or boxes_overlap(*boxes)):
                    self._refuse(f"values of `{read.name}` that the kernel overwrites")

    @staticmethod
    def _packed(stage: Stage, args: Arguments) -> tuple[Arrays, bytes]:
        signature = stage.only.signature
        return signature.pack(1, signature.convert(stage.fields + args))[1:]

    def _find_needs(self, args: Arguments) -> _Needs:
        readers = []  # Each program that runs: its stage, its usage, and the first stage that can spoil it.
        replays = []
        for k, stage in enumerate(self.stages):
            activity = Activity(tuple(given._grad is not None for given in self._packed(stage, args)[0]), ())
            readers.append((k, stage.only.derivative(frozenset()).planner(activity, False).effects, k + 1))
        is_measured = any(stage.is_measured_in_memory for stage in self.stages)
        if is_measured or any(effects.read & self.hidden for _, effects, _ in readers):
            for k, stage in enumerate(self.stages):
                if stage.only.effects.written & self.hidden:
                    replays.append(self._replay(stage))
                    readers.append((k, replays[-1].only.effects, k))
        hazards = [
            _Hazard(k, reader, read, later, written)
            for k, reader, first in readers
            for read in (p.data for p in reader.signature.arrays if p.data in reader.read - self.hidden)
            for later in range(first, len(self.stages))
            for written in self.stages[later].only.effects.written
            if written is read or {read, written} <= self.arguments
        ]
        draws = any(self.seed in inst.operands for _, effects, _ in readers for inst in effects.program.block.walk())
        return _Needs(replays, hazards, draws)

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
