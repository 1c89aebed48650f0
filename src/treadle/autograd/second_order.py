"""Forward mode over reverse mode: the duals of the launches go on a tape, whose backward pass then has tangents too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from treadle.runtime.arrays.array import array
from treadle.runtime.launches.arguments import Arrays
from treadle.runtime.launches.launching import launch
from treadle.runtime.launches.planner import Plan
from treadle.runtime.memory.shadows import Shadows
from treadle.runtime.recording import current
from treadle.runtime.tapes.backward import BackwardPass
from treadle.runtime.tapes.journal import Clear
from treadle.runtime.tapes.tangents import Tangents
from treadle.runtime.tapes.tape import Tape


class RecordedTangents(Tangents):
    """The gradients are shadows too, so no array needs `requires_grad`, and each `grad` is left as it is."""

    name = "`hvp`"

    def __init__(self, given: Mapping[array[Any], array[Any]]) -> None:
        super().__init__(given)
        self._shadows, self._gradients = Shadows(may_move=False), Shadows(may_move=False)
        self._tape = Tape()
        self._tape.journal.is_open = True

    def __exit__(self, *exception: object) -> None:
        current.tangents = current.observer = None

    def __getitem__(self, primal: array[Any]) -> array[Any]:
        raise RuntimeError("`hvp` cannot follow an operation whose derivatives are computed in Python")

    def differentiate(self, loss: array[Any]) -> None:
        if self._tape.failed_kernel:
            raise RuntimeError(f"the launch of kernel `{self._tape.failed_kernel}` did not finish")
        journal = self._tape.journal
        try:
            BackwardPass(journal, self._with_gradient(loss), {}, (), ()).run(list(journal.steps))
        finally:
            self._tape.reset()

    def tangent_of_gradient(self, primal: array[Any]) -> array[Any]:
        return self._gradients.of(self._shadows.of(primal))

    def _launch(self, dual: Any, plan: Plan, values: bytes, arrays: Arrays, active: tuple[bool, ...]) -> None:
        own = [
            self._with_gradient(given) if varies else given._with_grad(None) for given, varies in zip(arrays, active)
        ]
        tangents = [self._with_gradient(self._shadows.of(given)) for given, varies in zip(arrays, active) if varies]
        current.tape = self._tape
        try:
            launch(dual, plan.grid.extents, [values, *own, *tangents], device=plan.device)
        finally:
            current.tape = None

    def _make_constant(self, target: array[Any]) -> None:
        super()._make_constant(target)
        for each in (target, self._shadows.of(target)):
            self._tape.journal.add(Clear(self._with_gradient(each)))

    def _with_gradient(self, given: array[Any]) -> array[Any]:
        return given._with_grad(self._gradients.of(given))
