"""A batch of work that is run again and again: as a CUDA graph, or step by step into that of another library."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from treadle.runtime.devices.cuda.base import CudaBase
from treadle.runtime.devices.cuda.transfers import PinnedEnds, using_pinned
from treadle.runtime.devices.cuda.work import ChangingWork, CudaGraph, GpuWork, ScratchWork


class Replay:
    """Its graph is captured anew whenever some work has changed."""

    def __init__(self, device: CudaBase, steps: Sequence[GpuWork | ChangingWork | ScratchWork]) -> None:
        self._device = device
        self._works = works = list(_with_shared_scratch(device, steps))
        self._changing = [work for work in works if isinstance(work, ChangingWork)]
        fixed = [work for work in works if isinstance(work, GpuWork)]
        self._pinned = [work.alive.memory for work in fixed if isinstance(work.alive, PinnedEnds)]
        self._graph = None if self._changing or device.stream.foreign_graph() else CudaGraph(device, fixed)
        self._versions: list[Hashable] = []

    def run(self) -> None:
        if foreign := self._device.stream.foreign_graph():
            foreign.keep(self._works)
            self._run_each()
        elif self._pinned:
            with using_pinned(self._device, self._pinned):
                self._launch()
        else:
            self._launch()

    def _run_each(self) -> None:
        for work in self._works:
            if isinstance(work, ChangingWork):
                work.run()
            else:
                self._device.status.expect(work.reporters)
                work.run(self._device)

    def _launch(self) -> None:
        self._device.status.check()  # A report may make some work change.
        versions = [work.version() for work in self._changing]
        if None in versions:
            self._run_each()
            return
        if self._graph is None or versions != self._versions:
            self._graph = None  # The new one can have its memory.
            self._versions = []
            self._graph = CudaGraph(self._device, list(map(self._prepared, self._works)))
        self._graph.launch()

    def _prepared(self, work: GpuWork | ChangingWork) -> GpuWork:
        """Its version is noted at once, since preparing later work may move a log that this one reads."""
        if isinstance(work, GpuWork):
            return work
        prepared = work.prepare()
        self._versions.append(work.version())
        return prepared


def _with_shared_scratch(
    device: CudaBase, steps: Sequence[GpuWork | ChangingWork | ScratchWork]
) -> Iterator[GpuWork | ChangingWork]:
    scratch = None
    for step in steps:
        if isinstance(step, ScratchWork):
            scratch = scratch or device.allocate(max(s.size for s in steps if isinstance(s, ScratchWork)), False)
            yield from step.prepare(scratch)
        else:
            yield step
