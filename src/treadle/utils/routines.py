"""Kernels for which a GPU runs code of its own, in place of a program that would take far longer.

The program says what a launch does. So tapes, graphs and `jit` treat it like any other, but no derivative may pass.
"""

from __future__ import annotations

from collections.abc import Sequence

from treadle.autodiff.log import Log
from treadle.passes.dependences import Pass
from treadle.runtime.kernels.compiled import Compiled
from treadle.runtime.kernels.effects import Invocation, Specialisation
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.kernels.lowering import Lowered
from treadle.runtime.kernels.plans import Grid, Plan, Planner
from treadle.runtime.memory.regions import MemorySpace


class WithRoutine(Kernel):
    """`routine` names a plan in `runtime.devices.cuda.routines`, which is imported only for a GPU."""

    def __init__(self, kernel: Kernel, routine: str) -> None:
        super().__init__(kernel.func, options=kernel.options)
        self._routine = routine

    def _compile(self, lowered: Lowered) -> Compiled:
        compiled = super()._compile(lowered)
        compiled.plain = _RoutinePlanner(compiled, Pass.PLAIN, self._routine)
        compiled.recorded = _RoutinePlanner(compiled, Pass.RECORDED, self._routine)
        return compiled


class _RoutinePlanner(Planner):
    def __init__(self, compiled: Compiled, kind: Pass, routine: str) -> None:
        log_for = (lambda _: Log()) if kind is Pass.RECORDED else None
        super().__init__(compiled.effects, kind, compiled.forward, log_for)
        self._routine = routine

    def make_plan(
        self, device: MemorySpace, specialisations: Sequence[Specialisation], call: Invocation, forward: Grid | None
    ) -> tuple[Plan, Specialisation]:
        from treadle.runtime.devices.cuda import routines

        return getattr(routines, self._routine)(device, self, call), specialisations[0]
