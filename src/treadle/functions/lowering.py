"""From a trace on real memory to one on virtual blocks, which the passes may drop, share or move.

A block stands for an argument, or for some regions of an allocation that the function made, and has no memory. Once the
first trace has been let go, an allocation that still lives is known to Python, and its blocks are pinned to it.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from treadle.functions.stand_ins import clusters, span_of
from treadle.functions.steps import R, Step, twin_of
from treadle.runtime.commands.command import Reset
from treadle.runtime.commands.launches import Launch
from treadle.runtime.memory.borrowing import allocation_at
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Allocation, Region


class Lowered:
    def __init__(
        self,
        steps: Sequence[Step],
        stand_ins: Sequence[Buffer],
        results: Sequence[Buffer],
        is_own: Callable[[Allocation], bool],
    ) -> None:
        """`results` are those in memory that the function made."""
        steps = list(_zeroing_new_arrays(steps, is_own))
        written = {target._memory for step in steps for target in step.writes}
        self._addressed = list(_addressed_by(steps))
        arguments = {stand_in._memory for stand_in in stand_ins}
        movable = arguments | set(filter(is_own, written))
        regions = [region for step in steps if not step.is_opaque for region in step.regions]
        regions += [*results, *(memory.whole for memory in arguments)]
        self._origins: dict[Allocation, weakref.ref[Allocation]] = {}
        blocks: dict[Region, Allocation] = {}
        for cluster in clusters(
            region for region in dict.fromkeys([*regions, *stand_ins]) if region._memory in movable
        ):
            low, high = span_of(cluster)
            block = Allocation(cluster[0]._memory.device, low, high - low, None)
            self._origins[block] = weakref.ref(cluster[0]._memory)
            blocks.update(dict.fromkeys(cluster, block))

        def relocate(region: R) -> R:
            return twin_of(region, blocks.get(region, region._memory), 0)

        self.steps = [step.moved(relocate) for step in steps]
        self.arguments = list(map(relocate, stand_ins))
        self.results = list(map(relocate, results))
        self.is_written = [stand_in._memory in written or stand_in._memory in self._addressed for stand_in in stand_ins]
        self.has_opaque_steps = any(step.is_opaque for step in steps)

    @property
    def blocks(self) -> Collection[Allocation]:
        return self._origins.keys()

    def pinned(self) -> dict[Allocation, Allocation]:
        """The allocation of each block whose allocation still lives."""
        if not self.has_opaque_steps and any(origin() for origin in self._origins.values()):
            gc.collect()
        return {block: memory for block, origin in self._origins.items() if (memory := origin()) is not None}


def _zeroing_new_arrays(steps: Sequence[Step], is_own: Callable[[Allocation], bool]) -> Iterator[Step]:
    """An array starts as zeros, even from `empty`. Dead work is removed later."""
    arrays = {region._memory for step in steps for region in (*step.reads, *step.writes) if isinstance(region, Buffer)}
    pending = set(filter(is_own, arrays & {target._memory for step in steps for target in step.writes}))
    for step in steps:
        pending.difference_update(step.replaced())
        for region in (*step.reads, *step.writes):
            if region._memory in pending:
                pending.remove(region._memory)
                yield Step(Reset([region._memory.whole]))
        yield step


def _addressed_by(steps: Iterable[Step]) -> Iterator[Allocation]:
    """The memory whose address a launch is given as a number."""
    for step in steps:
        if step.is_opaque and isinstance(launch := step.command, Launch):
            for number in launch.plan.effects.possible_ids((), launch.packed, False):
                if (memory := allocation_at(number, number + 1)) is not None:
                    yield memory
