"""Finding where a gradient stops on its way from the loss to an input, which is more often a slip than a wish."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from treadle.ir import ops
from treadle.passes.accesses import INDIRECT
from treadle.runtime.allocation import Allocation
from treadle.runtime.arrays import array
from treadle.runtime.recorded import RecordedLaunch
from treadle.runtime.usage import Usage


def find_cut(steps: Sequence[Any], seeded: Collection[Any]) -> str | None:
    """Describe a place where a tape loses a gradient. With nothing `seeded`, any array that has one may be a loss."""
    suspects = [step for step in steps if isinstance(step, RecordedLaunch) and _may_cut(step)]
    if not suspects:
        return None
    return next((fact for launch in suspects for fact in _slips_in_stored_arrays(launch)), None) or _trace(
        steps, seeded
    )


def _may_cut(launch: RecordedLaunch) -> bool:
    if launch.plan.moves_arrays or not launch.compiled.has_backward:
        return True
    for k in launch.plan.written:  # noqa: SIM110  A generator would cost a tenth of a small launch's backward pass.
        if launch.arrays[k]._grad is None and _holds_floats(launch.arrays[k]):
            return True
    return False


def _trace(steps: Sequence[Any], seeded: Collection[Any]) -> str | None:
    cut: dict[Allocation, str] = {}
    """For memory whose values come, in part, by a way that no gradient goes back: where that way ends."""
    loaded: dict[Usage, list[int]] = {}
    for step in steps:
        if not isinstance(step, RecordedLaunch):
            for given in getattr(step, "reached", ()):  # A recorded function supplies the gradient of its arrays.
                cut.pop(given._memory, None)
            continue
        compiled, usage = step.compiled, step.plan.usage
        if usage not in loaded:
            loaded[usage] = usage.positions({a.root for a in usage.accesses if a.inst.op is ops.LOAD})
        stored = list(step.reached[len(step.arrays) :])
        inputs = [step.arrays[k] for k in loaded[usage]] + stored * (INDIRECT in usage.read)
        inputs = list(filter(_holds_floats, inputs))
        inherited = next((cut[given._memory] for given in inputs if given._memory in cut), None)
        for k in step.plan.written:
            target, fact = step.arrays[k], inherited
            if not _holds_floats(target):
                continue
            if target._grad is not None and compiled.has_backward:
                if fact and not seeded:
                    return fact
            elif not fact and any(given._grad is not None for given in inputs):
                reason = f"its output `{compiled.signature.arrays[k].name}` has no `requires_grad`"
                reason = reason if compiled.has_backward else "`enable_backward` is false"
                fact = f"the gradient stops at kernel `{compiled.name}`, because {reason}\n{compiled.where}"
            if fact:
                cut[target._memory] = fact
    return next((cut[given._memory] for given in seeded if given._memory in cut), None)


def _slips_in_stored_arrays(launch: RecordedLaunch) -> Iterator[str]:
    compiled = launch.compiled
    for stored in launch.reached[len(launch.arrays) :]:
        subject = f"kernel `{compiled.name}` reaches {stored!r} through an array of structs"
        origin = getattr(stored, "_origin", None)
        if origin is not None and origin.grad is not None and origin.grad.ptr != getattr(stored.grad, "ptr", None):
            advice = "Set `requires_grad` or `grad` first, and then make the array of structs."
            yield f"{subject}, which was made before that array had its gradient\n{compiled.where}\n{advice}"
        elif stored.retain_grad and INDIRECT in launch.plan.usage.written:
            yield f"{subject}, and a store made that way takes the gradient despite `retain_grad`\n{compiled.where}"


def _holds_floats(given: array[Any]) -> bool:
    return any(leaf.kind == "f" for _, leaf in given.dtype._leaves_)
