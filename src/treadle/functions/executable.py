"""An optimised trace, and its run on new arguments.

A small argument or result is copied into or out of memory that the trace keeps, so that all its commands are one native
batch. The commands that touch a large one are moved onto its own memory at each call.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from treadle.functions.dead_work import Liveness, remove_dead_work, sink_fills
from treadle.functions.fusion import fuse
from treadle.functions.lowering import Lowered
from treadle.functions.memory_reuse import place_temporaries
from treadle.functions.stand_ins import Twins
from treadle.functions.steps import Placement, Step, moved, relocation, twin_of
from treadle.runtime.commands.command import Command, Copy
from treadle.runtime.commands.executor import EXECUTOR, compile_commands
from treadle.runtime.devices.device import Device
from treadle.runtime.memory.borrowing import indexed
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Allocation
from treadle.runtime.transforms.leftovers import mirror_leftovers

BYTES_FOR_A_MOVED_COMMAND = 1 << 16
"""To copy so many takes about as long as to move one command."""


class _Argument(NamedTuple):
    own: Buffer
    writable: Buffer
    is_written: bool
    is_pinned: bool


class Executable:
    def __init__(self, lowered: Lowered, pinned: Mapping[Allocation, Allocation], fuses: bool) -> None:
        private = set(lowered.blocks) - pinned.keys()
        written = [own for own, is_written in zip(lowered.arguments, lowered.is_written) if is_written]
        outputs = {buffer._memory for buffer in (*written, *lowered.results)}
        ports = outputs | {argument._memory for argument in lowered.arguments}
        self.traced_count = len(lowered.steps)
        steps = sink_fills(remove_dead_work(lowered.steps, Liveness(private, outputs)), private)
        self.dropped_count = len(lowered.steps) - len(steps)
        self.steps = steps = fuse(steps, Liveness(private, outputs)) if fuses else steps
        uses = Counter(memory for step in steps for memory in {r._memory for r in (*step.reads, *step.writes)})
        self._in_place = {block for block in ports & private if block.size > BYTES_FOR_A_MOVED_COMMAND * uses[block]}
        self._in_place -= {result._memory for result in lowered.results if not uses[result._memory]}
        placement = place_temporaries(steps, private - ports)
        self.temporary_bytes = sum(memory.size for memory in {memory for memory, _ in placement.values()})
        placement |= {block: (memory, 0) for block, memory in pinned.items()}
        placement |= {block: _new_memory(block) for block in (ports & private) - self._in_place}
        devices = {block.device for block in lowered.blocks}
        self.gpus = [device for device in devices if isinstance(device, Device) and device.is_cuda]
        relocate = relocation(placement)
        self._actions = _compiled([step.moved(relocate) for step in steps], self._in_place)
        self._arguments = [
            _Argument(
                own, own._twin_in(own._memory, 0), is_written and own._layout.is_writable, block._memory in pinned
            )
            for block, own, is_written in zip(lowered.arguments, map(relocate, lowered.arguments), lowered.is_written)
        ]
        self._results = list(map(relocate, lowered.results))
        self._pinned_results = [own for block, own in zip(lowered.results, self._results) if block._memory in pinned]
        self._copied_results = Twins([result for result in self._results if result._memory not in self._in_place])

    def __call__(self, arguments: Sequence[Buffer]) -> list[Buffer]:
        """Return the results, in new memory."""
        placement: dict[Allocation, tuple[Allocation, int]] = {}
        written = []
        for argument, (own, writable, is_written, is_pinned) in zip(arguments, self._arguments):
            if own._memory in self._in_place:
                placement[own._memory] = argument._memory, argument._address - own._address
                continue
            _copy(writable, argument, is_pinned)
            if is_written:
                written.append((argument, own, is_pinned))
        for block in self._in_place:
            placement[block] = placement.get(block) or _new_memory(block)
        try:
            for action in self._actions:
                action(placement)
        finally:
            for transfer in written:
                _copy(*transfer)
        copies = self._copied_results.make()
        for own in self._pinned_results:
            mirror_leftovers(copies[own], own)
        return [copies[own] if own in copies else twin_of(own, *placement[own._memory]) for own in self._results]


def _copy(target: Buffer, source: Buffer, may_have_leftovers: bool) -> None:
    """A tape in the function must warn of the same stale gradients as it would without `jit`."""
    if target._memory.watchers or source._memory.references:
        EXECUTOR.submit(Copy(target, source))
    else:
        target._memory.device.copy(target, source)
    if may_have_leftovers:
        mirror_leftovers(target, source)


def _new_memory(block: Allocation) -> tuple[Allocation, int]:
    memory = indexed(block.device.allocate(block.size, False))
    return memory, memory.address - block.address


def _compiled(steps: Sequence[Step], in_place: Collection[Allocation]) -> list[Callable[[Placement], None]]:
    def is_moved(step: Step) -> bool:
        return any(region._memory in in_place for region in (*step.reads, *step.writes))

    actions: list[Callable[[Placement], None]] = []
    for are_moved, group in itertools.groupby(steps, is_moved):
        commands = [step.command for step in group]
        actions.append(_Moved(commands) if are_moved else partial(_run_all, compile_commands(commands)))
    return actions


class _Moved:
    """Commands on the memory of large arguments. Once that is the same twice in a row, they become a batch."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self._commands = commands
        self._blocks = {region._memory for command in commands for region in Step(command).regions}
        self._places: object = None
        self._batch: Sequence[Callable[[], None]] = ()

    def __call__(self, placement: Placement) -> None:
        places = [(memory.birth, distance) for block, (memory, distance) in placement.items() if block in self._blocks]
        relocate = relocation(placement)
        if places == self._places:
            self._batch = self._batch or compile_commands(moved(command, relocate) for command in self._commands)
            _run_all(self._batch, placement)
            return
        self._places = places
        self._batch = ()
        for command in self._commands:
            EXECUTOR.submit(moved(command, relocate))


def _run_all(actions: Sequence[Callable[[], None]], _: Placement) -> None:
    for action in actions:
        action()
