"""Finding where a gradient stops on its way from the loss to an input, which is more often a slip than a wish."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from treadle.ir import ops
from treadle.passes.accesses import INDIRECT
from treadle.runtime.arrays.array import array
from treadle.runtime.launches.effects import MemoryEffects
from treadle.runtime.memory.allocation import Allocation
from treadle.runtime.memory.shadows import holds_floats
from treadle.runtime.tapes.recorded import RecordedLaunch


def find_cut(steps: Sequence[Any], seeded: Collection[Any]) -> str | None:
    """Describe a place where a tape loses a gradient. With nothing `seeded`, any array that has one may be a loss."""
    cuts = Cuts()
    cuts.follow(steps)
    if not seeded:
        return cuts.slip or cuts.first
    return cuts.slip or next((cuts.ends[given._memory] for given in seeded if given._memory in cuts.ends), None)


class Cuts:
    def __init__(self) -> None:
        self.ends: WeakKeyDictionary[Allocation, str] = WeakKeyDictionary()
        """For memory whose values come, in part, by a way that no gradient goes back: where that way ends."""
        self.first: str | None = None
        """The first of those that leads to an array with a gradient."""
        self.slip: str | None = None
        """A gradient that is lost in an array of structs, wherever that leads."""
        self._loaded: dict[MemoryEffects, list[int]] = {}
        """The arguments that each program loads. It is empty until a launch is met that may cut."""

    def follow(self, steps: Sequence[Any]) -> None:
        for step in steps:
            if type(step) is RecordedLaunch:
                if self._loaded or _may_cut(step):
                    self.slip = self.slip or next(_slips_in_stored_arrays(step), None)
                    self._follow_launch(step)
            elif inner := getattr(step, "cuts", None):  # A checkpoint has followed its own steps.
                if inherited := self._inherited(step.reached):
                    self.ends.update({given._memory: inherited for given in step.results})
                self.ends.update(inner.ends)
                self._loaded.update(inner._loaded)
                self.first, self.slip = self.first or inner.first or inherited, self.slip or inner.slip
            elif self._loaded:
                for given in getattr(step, "reached", ()):  # A recorded function supplies the gradient of its arrays.
                    self.ends.pop(given._memory, None)

    def _inherited(self, inputs: Sequence[array[Any]]) -> str | None:
        return next((self.ends[given._memory] for given in inputs if given._memory in self.ends), None)

    def _follow_launch(self, step: RecordedLaunch) -> None:
        compiled, effects = step.compiled, step.plan.effects
        if effects not in self._loaded:
            self._loaded[effects] = effects.positions({a.root for a in effects.accesses if a.inst.op is ops.LOAD})
        stored = list(step.reached[len(step.arrays) :])
        inputs = [step.arrays[k] for k in self._loaded[effects]] + stored * (INDIRECT in effects.read)
        inputs = [given for given in inputs if given.size and holds_floats(given.dtype)]
        inherited = self._inherited(inputs)
        for k in step.plan.written:
            target, fact = step.arrays[k], inherited
            if not (target.size and holds_floats(target.dtype)):
                continue
            if target._grad is not None and compiled.has_backward:
                self.first = self.first or fact
            elif not fact and any(given._grad is not None for given in inputs):
                reason = f"its output `{compiled.signature.arrays[k].name}` has no `requires_grad`"
                reason = reason if compiled.has_backward else "`enable_backward` is false"
                fact = f"the gradient stops at kernel `{compiled.name}`, because {reason}\n{compiled.where}"
            if fact:
                self.ends[target._memory] = fact


def _may_cut(launch: RecordedLaunch) -> bool:
    if launch.plan.moves_arrays or not launch.compiled.has_backward:
        return True
    for k in launch.plan.written:  # noqa: SIM110  A generator would cost a tenth of a small launch's backward pass.
        if launch.arrays[k]._grad is None and holds_floats(launch.arrays[k].dtype):
            return True
    return False


def _slips_in_stored_arrays(launch: RecordedLaunch) -> Iterator[str]:
    compiled = launch.compiled
    for stored in launch.reached[len(launch.arrays) :]:
        subject = f"kernel `{compiled.name}` reaches {stored!r} through an array of structs"
        origin = getattr(stored, "_origin", None)
        if origin is not None and origin.grad is not None and origin.grad.ptr != getattr(stored.grad, "ptr", None):
            advice = "Set `requires_grad` or `grad` first, and then make the array of structs."
            yield f"{subject}, which was made before that array had its gradient\n{compiled.where}\n{advice}"
        elif stored.retain_grad and INDIRECT in launch.plan.effects.written:
            yield f"{subject}, and a store made that way takes the gradient despite `retain_grad`\n{compiled.where}"
