"""Finding memory that a tape meets in two roles: under two gradients, or as both a value and a gradient."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from treadle.runtime.arrays.array import array
from treadle.runtime.memory.allocation import Allocation
from treadle.runtime.memory.shadows import holds_floats
from treadle.runtime.memory.spans import overlap
from treadle.runtime.tapes.journal import Journal
from treadle.runtime.tapes.recorded import RecordedLaunch


def refuse_gradients_as_values(journal: Journal, gradients: Collection[array[Any]]) -> None:
    """A backward pass changes the gradients, so no adjoint can find there what its launch read."""
    suspects = [grad for grad in gradients if grad._memory in journal.watched]
    for step in journal.steps if suspects else ():
        for given in getattr(step, "reached", ()):
            if any(overlap(given, grad) for grad in suspects) and step.needs(given) is not None:
                user = f"kernel `{step.compiled.name}`" if isinstance(step, RecordedLaunch) else "a step"
                raise RuntimeError(
                    f"cannot differentiate this tape: {user} reads {given!r}, which is the `grad` of another array on "
                    "it, and which the backward pass would change. Pass a clone of that gradient."
                )


def find_split_gradient(steps: Sequence[Any], arrays: Collection[array[Any]]) -> str | None:
    """Describe a launch that meets elements under another gradient than an earlier one did, where that matters."""
    if len({given._memory for given in arrays}) == len(arrays):
        return None
    shifts: dict[Allocation, int | None] = {}
    split = {
        given._memory
        for given in arrays
        if shifts.setdefault(given._memory, shift := _shift(given)) != shift and holds_floats(given.dtype)
    }
    earlier: dict[Allocation, dict[array[Any], bool]] = {memory: {} for memory in split}
    """The arrays with a gradient that have been met, and whether each was written."""
    for step in steps if split else ():
        for k in {*step.plan.read, *step.plan.written} if isinstance(step, RecordedLaunch) else ():
            given, is_written = step.arrays[k], k in step.plan.written
            if given._memory not in split or not holds_floats(given.dtype):
                continue
            met = earlier[given._memory]
            for other, was_written in met.items():
                if (is_written or was_written) and _shift(other) != _shift(given) and overlap(other, given):
                    name, compiled = step.compiled.signature.arrays[k].name, step.compiled
                    return (
                        f"the gradient does not pass between the argument `{name}` of kernel `{compiled.name}` and "
                        f"another array on the same memory, because they do not share their `grad`\n{compiled.where}\n"
                        "Make one a view of the other, by slicing or reshaping. To stop a gradient, copy the values."
                    )
            if given._grad is not None:
                met[given] = met.get(given, False) or is_written
    return None


def _shift(given: array[Any]) -> int | None:
    """It is the same for all views that share a gradient."""
    return None if given._grad is None else given._grad._address - given._address
