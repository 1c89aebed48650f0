"""`kernel.grad(...)`, the manual adjoint: the adjoints of a kernel's stages, last to first, with no tape.

They read memory as it stands. The runtime refuses adjoints that need what their own launch, or a later one,
overwrote. Hidden arrays are filled again by running the stages without their other writes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.errors import Position
from treadle.frontend.objects import leaves
from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import Inst, Program, Value
from treadle.ir.rewriter import Rewriter
from treadle.runtime.api.manual_adjoints import invocation
from treadle.runtime.commands.handlers import stack, submit
from treadle.runtime.commands.traces import Call
from treadle.runtime.kernels.compiled import Activity, Compiled
from treadle.runtime.kernels.compiling import remembered
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.transforms.manual import Hazard, find_overwritten
from treadle.taichi.stages import Arguments, Stage
from treadle.taichi.storage import KernelCompilation


class _Requirements(NamedTuple):
    """What a backward pass relies on, for one choice of the arrays that have gradients."""

    replays: list[Stage]
    hazards: list[Hazard]
    uses_seed: bool


class ManualAdjoint:
    """The backward pass of one instance of a kernel, with no tape."""

    def __init__(self, stages: Sequence[Stage], compilation: KernelCompilation, where: Position) -> None:
        self.stages = stages
        self.where = where
        self.seed = compilation.seed
        self.hidden = {tree.leaves[0] for tree in compilation.hidden}
        self.arguments = {tree.leaves[0] for tree in compilation.parameters.values()}
        self.fields = [field.array for field in compilation.fields]
        self.is_simple = len(stages) == 1 and not (self.hidden or compilation.draws)
        self._requirements: dict[tuple[bool, ...], _Requirements] = {}

    def run(self, args: Arguments, knows_seed: bool) -> None:
        """Launch the stages' adjoints. `knows_seed` says whether `args` ends in the seed of the forward call."""
        if stack.top.is_deferred and any(stage.is_measured_in_memory for stage in self.stages):
            buffers = [arg for arg in (*self.fields, *args) if isinstance(arg, Buffer)]
            gradients = [buffer.grad for buffer in buffers if buffer.grad is not None]
            submit(Call("an adjoint launch", lambda: self.run(args, knows_seed), buffers, gradients))
            return
        if not self.is_simple:
            self._prepare(args, knows_seed)
        for stage in reversed(self.stages):
            stage.submit(args, adjoint=True)

    def _prepare(self, args: Arguments, knows_seed: bool) -> None:
        key = tuple([getattr(arg, "_grad", None) is None for arg in (*self.fields, *args)])
        required = self._requirements.get(key) or remembered(
            self._requirements, key, lambda: self._find_requirements(args)
        )
        if required.uses_seed and not knows_seed:
            raise self._refusal("the random numbers of a call with these arguments")
        for replay in required.replays:
            replay.submit(args, record_tape=False)
        if required.hazards:
            calls = [invocation(stage.only, stage.measure(args), stage.fields + args)[2] for stage in self.stages]
            if (root := find_overwritten(required.hazards, calls)) is not None:
                raise self._refusal(f"values of `{root.name}` that the kernel overwrites")

    def _find_requirements(self, args: Arguments) -> _Requirements:
        readers = []  # For each program: its stage, its effects, and the first that can overwrite its inputs.
        replays = []
        for k, stage in enumerate(self.stages):
            buffers = invocation(stage.only, (1,), stage.fields + args)[2].buffers
            activity = Activity(tuple(buffer._grad is not None for buffer in buffers))
            readers.append((k, stage.only.derivative(frozenset()).planner(activity, False).effects, k + 1))
        is_measured = any(stage.is_measured_in_memory for stage in self.stages)
        if is_measured or any(effects.read & self.hidden for _, effects, _ in readers):
            for k, stage in enumerate(self.stages):
                if stage.only.effects.written & self.hidden:
                    replays.append(self._replay(stage))
                    readers.append((k, replays[-1].only.effects, k))
        hazards = [
            Hazard(k, reader, read, later, self.stages[later].only.effects, written)
            for k, reader, first in readers
            for read in (p.data for p in reader.signature.arrays if p.data in reader.read - self.hidden)
            for later in range(first, len(self.stages))
            for written in self.stages[later].only.effects.written
            if written is read or {read, written} <= self.arguments
        ]
        uses_seed = any(
            self.seed in inst.operands for _, effects, _ in readers for inst in effects.program.block.walk()
        )
        return _Requirements(replays, hazards, uses_seed)

    def _replay(self, stage: Stage) -> Stage:
        program: Program = _OnlyHidden(self.hidden).run(stage.only.primal)
        program.block.params = leaves(tuple(stage.parameters.values()))
        compiled = Compiled(program, stage.parameters, self.where, has_backward=True, is_debug=False)
        return Stage(compiled, stage.parameters, stage.fields, stage.measure, stage.extents, False)

    def _refusal(self, what: str) -> RuntimeError:
        advice = "Call the kernel under `ti.ad.Tape`, which keeps what it needs."
        return RuntimeError(f"the gradient of kernel `{self.where.function}` needs {what}\n{self.where}\n{advice}")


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
