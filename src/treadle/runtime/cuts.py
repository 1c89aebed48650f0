"""Finding where a gradient stops on its way from the loss to an input, which is more often a slip than a wish."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from treadle.runtime.allocation import Allocation
from treadle.runtime.recorded import RecordedLaunch


def find_cut(launches: Iterable[RecordedLaunch], seeded: Collection[Any]) -> str | None:
    """Describe the first place where a value loses its gradient and is then used for one that has a gradient."""
    cut: dict[Allocation, str] = {}
    for launch in launches:
        arrays, plan, compiled = launch.arrays, launch.plan, launch.compiled
        inputs = [arrays[k] for k in plan.read if _holds_floats(arrays[k])]
        inherited = next((cut[given._memory] for given in inputs if given._memory in cut), None)
        for k in plan.written:
            target, name = arrays[k], compiled.signature.arrays[k].name
            if not _holds_floats(target):
                continue
            if target._grad is not None and compiled.has_backward:
                if inherited:
                    return inherited
            elif inherited or any(given._grad is not None for given in inputs):
                reason = (
                    f"its output `{name}` has no `requires_grad`"
                    if compiled.has_backward
                    else "`enable_backward` is false"
                )
                cut[target._memory] = (
                    inherited or f"the gradient stops at kernel `{compiled.name}`, because {reason}\n{compiled.where}"
                )
    return next((cut[given._memory] for given in seeded if given._memory in cut), None)


def _holds_floats(given: Any) -> bool:
    return any(leaf.kind == "f" for _, leaf in given.dtype._leaves_)
