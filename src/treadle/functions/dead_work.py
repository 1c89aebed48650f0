"""Remove the commands whose results nobody reads, and put off each fill until its target is first used."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from treadle.functions.steps import Step
from treadle.runtime.commands.command import Fill
from treadle.runtime.commands.launches import Adjoint
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Allocation, covers


class Liveness:
    """Which memory will be read again, at a point that goes from the end of a trace to its start."""

    def __init__(self, private: Collection[Allocation], results: Collection[Allocation]) -> None:
        """Only steps that are not opaque can see `private` memory, and afterwards only `results` are seen."""
        self._private = private
        self._live = set(results)

    def __contains__(self, memory: Allocation) -> bool:
        return memory in self._live or memory not in self._private

    def pass_over(self, step: Step) -> None:
        self._live.difference_update(step.replaced())
        self._live.update(source._memory for source in step.reads)


def remove_dead_work(steps: Sequence[Step], live: Liveness) -> list[Step]:
    kept = []
    logs: set[int] = set()
    for step in reversed(steps):
        launch = step.launch
        is_adjoint = isinstance(step.command, Adjoint)
        leaves_log = launch is not None and launch.log is not None and not is_adjoint and id(launch.log) in logs
        if leaves_log or any(target._memory in live for target in step.writes) or step.has_other_effects():
            kept.append(step)
            live.pass_over(step)
            if launch is not None and is_adjoint:
                logs.add(id(launch.log))
    return kept[::-1]


def sink_fills(steps: Sequence[Step], private: Collection[Allocation]) -> list[Step]:
    """That shortens the lives of temporary arrays, and brings each fill beside the launch that it can be fused with."""
    found: list[Step] = []
    pending: dict[Allocation, Step] = {}
    for step in steps:
        for region in (*step.writes, *step.reads):
            if (fill := pending.pop(region._memory, None)) is not None:
                assert isinstance(fill.command, Fill)
                if not fill.command.element and isinstance(region, Buffer) and covers(region, region._memory.whole):
                    fill = Step(Fill([region._twin_in(region._memory, 0)]))
                found.append(fill)
        replaced = list(step.replaced()) if isinstance(step.command, Fill) else []
        if replaced and replaced[0] in private:
            pending[replaced[0]] = step
        else:
            found.append(step)
    return [*found, *pending.values()]
