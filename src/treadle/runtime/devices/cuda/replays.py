"""A batch of work that is run again and again: as a CUDA graph, or step by step into that of another library."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import cast

from treadle.runtime.commands.traces import holds
from treadle.runtime.devices.cuda.base import CudaBase
from treadle.runtime.devices.cuda.conditionals import Conditional, as_nodes
from treadle.runtime.devices.cuda.transfers import PinnedEnds, using_pinned
from treadle.runtime.devices.cuda.work import ChangingWork, CudaGraph, GpuWork, ScratchWork
from treadle.runtime.memory.regions import Allocation

_Placed = GpuWork | ChangingWork | Conditional
Step = _Placed | ScratchWork


class Replay:
    """Its graph is captured anew whenever some work has changed."""

    def __init__(self, device: CudaBase, steps: Sequence[Step]) -> None:
        self._device = device
        sizes = [step.size for step in _leaves(steps) if isinstance(step, ScratchWork)]
        self._works = list(_placed(steps, device.allocate(max(sizes), False)) if sizes else cast(list[_Placed], steps))
        works = list(_leaves(self._works))
        self._changing = [work for work in works if isinstance(work, ChangingWork)]
        fixed = [work for work in works if isinstance(work, GpuWork)]
        self._pinned = [work.alive.memory for work in fixed if isinstance(work.alive, PinnedEnds)]
        self._versions: list[Hashable] = []
        self._graph = None if self._changing or device.stream.foreign_graph() else self._new_graph()

    def run(self) -> None:
        if foreign := self._device.stream.foreign_graph():
            foreign.keep(self._works)
            self._run_each(self._works)
        elif self._pinned:
            with using_pinned(self._device, self._pinned):
                self._launch()
        else:
            self._launch()

    def _run_each(self, works: Sequence[_Placed]) -> None:
        for work in works:
            if isinstance(work, ChangingWork):
                work.run()
            elif isinstance(work, Conditional) and work.is_loop:
                while holds(work.condition):
                    self._run_each(work.bodies[0])
            elif isinstance(work, Conditional):
                self._run_each(work.bodies[0 if holds(work.condition) else 1])
            else:
                self._device.status.expect(work.reporters)
                work.run(self._device)

    def _launch(self) -> None:
        self._device.status.check()  # A report may make some work change.
        versions = [work.version() for work in self._changing]
        if None in versions:
            self._run_each(self._works)
            return
        if self._graph is None or versions != self._versions:
            self._graph = None  # The new one can have its memory.
            self._versions = []
            self._graph = self._new_graph()
        self._graph.launch()

    def _new_graph(self) -> CudaGraph:
        return CudaGraph(self._device, list(map(self._prepared, self._works)))

    def _prepared(self, work: _Placed) -> GpuWork:
        """Its version is noted at once, since preparing later work may move a log that this one reads."""
        if isinstance(work, GpuWork):
            return work
        if isinstance(work, Conditional):
            bodies = [list(map(self._prepared, body)) for body in work.bodies]
            return as_nodes(self._device, work._replace(bodies=bodies))
        prepared = work.prepare()
        self._versions.append(work.version())
        return prepared


def _leaves(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield from _leaves(chain(*step.bodies)) if isinstance(step, Conditional) else [step]


def _placed(steps: Sequence[Step], scratch: Allocation) -> Iterator[_Placed]:
    for step in steps:
        if isinstance(step, ScratchWork):
            yield from step.prepare(scratch)
        elif isinstance(step, Conditional):
            yield step._replace(bodies=[list(_placed(body, scratch)) for body in step.bodies])
        else:
            yield step
