"""The seeds of a backward pass, and the results that it leaves in the same gradients."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from treadle.runtime.commands.command import Command, Move, Reset
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import Level
from treadle.runtime.kernels.utility_kernels import add_elements
from treadle.runtime.memory.access_sets import AccessSet
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.layout import layout_of
from treadle.runtime.transforms.capture import Capture
from treadle.runtime.transforms.earlier_results import EarlierResults
from treadle.runtime.transforms.gradients import on_floats
from treadle.runtime.transforms.intervals import Interval
from treadle.runtime.transforms.leftovers import Leftovers
from treadle.runtime.transforms.outputs import Outputs
from treadle.runtime.transforms.replayed_results import ReplayedResults
from treadle.runtime.transforms.retention import Retention


def set_seeds(level: Level, seeds: Sequence[tuple[Buffer, Buffer | bytes]]) -> None:
    """Give each gradient its seed, an array or one element. Where gradients overlap, their seeds add up."""
    if len(seeds) == 1 and isinstance(seeds[0][1], bytes):
        level.submit(_write(*seeds[0]))
        return
    targets = AccessSet()
    overlapping = False
    for grad, _ in seeds:
        overlapping |= targets.overlaps(grad)
        targets.add(grad)
    writes: list[Command] = [Reset([grad for grad, _ in seeds])] if overlapping else []
    for grad, seed in seeds:
        if overlapping or (isinstance(seed, Buffer) and targets.overlaps(seed)):
            staged = grad._new(layout_of(grad.dtype, grad.shape), grad._memory.device)
            level.submit(_write(staged, seed))
            seed = staged
            if overlapping:  # A graph can tell which parts a copy leaves alone, but not a kernel.
                writes += on_floats(add_elements, grad, staged)
        writes.append(_write(grad, seed))
    for write in writes:
        level.submit(write)


def _write(target: Buffer, value: Buffer | bytes) -> Command:
    return Move(target, value) if isinstance(value, Buffer) else Reset([target], value)


class Seeds:
    """One pass's dealings with the gradients of the buffers that its tape writes, and with those that are retained."""

    def __init__(self, level: Level, interval: Interval, outputs: Outputs, seeded: Sequence[Buffer]) -> None:
        """`seeded` has the buffers with explicit seeds."""
        self._level = level
        self._interval = interval
        self._outputs = outputs
        self._seeded = seeded
        self._earlier = EarlierResults(level, interval, outputs, seeded)
        self._retention = Retention(level)
        self.taken = self._retention.taken
        self._replayed: ReplayedResults | None = None
        if isinstance(capture := level.base, Capture):
            self._replayed = ReplayedResults(level, capture, EarlierResults(EXECUTOR, interval, outputs, seeded))

    @contextmanager
    def kept_apart(self, found: Mapping[Buffer, Buffer], retained: Collection[Buffer]) -> Iterator[None]:
        """Within this block gradients hold seeds, and no earlier results. Enter it once the explicit seeds are set."""
        outputs = self._outputs
        marked = list(dict.fromkeys([*_with_history(outputs.written), *retained]))
        if self._replayed:
            compared = _roots([*(outputs.may_hold_results if self._seeded else ()), *retained])
            self._replayed.set_aside(_roots([*outputs.written, *retained]), compared)
        else:
            self._earlier.check_former_inputs(marked)
            for buffer in found.keys() - outputs.written:
                found[buffer]._memory.filled_by = self._interval
        set_aside = self._earlier.set_aside(marked)
        self._retention.begin([root.grad for root in retained], self._seeded)
        may_hold_results = outputs.written  # If the pass fails, gradients are on their way in any of them.
        try:
            yield
            may_hold_results = outputs.may_hold_results
        finally:
            self._retention.end()
            self._earlier.add_back()
            if self._replayed:
                self._replayed.add_back()
            self._mark_results([*may_hold_results, *retained], set_aside)

    def _mark_results(self, outputs: Sequence[Buffer], set_aside: Sequence[Buffer]) -> None:
        """A seed that the user put in the gradient of a sum stays there, and stays a seed."""
        retained = self._retention.remains.keys()
        outputs = [buffer for buffer in dict.fromkeys([*outputs, *set_aside]) if buffer.grad is not None]
        sums = {root.grad for root in self._outputs.sums()}
        changed = {buffer.grad._memory for buffer in (*self._seeded, *set_aside) if buffer.grad is not None}
        if unchanged := {grad for grad in sums if grad._memory not in changed} - retained:
            outputs = [buffer for buffer in outputs if buffer._root.grad not in unchanged]
        leftovers = Leftovers(self._interval, outputs)
        self._retention.note_seeds_in(leftovers)
        leftovers.mark_seeded({**self._earlier.seeded_outside, **dict.fromkeys(sums - unchanged, True)})
        memories = [buffer.grad._memory for buffer in outputs]
        leftovers.begin(self._level.base, memories)
        if self._replayed:
            self._replayed.renew(leftovers, memories, bool(retained))


def are_uncertain(buffers: Iterable[Buffer], level: Level) -> bool:
    """Whether only a replay can tell the seeds in the gradients of some buffers from earlier results."""
    capture = level.base
    grads = [buffer.grad for buffer in buffers if buffer.grad is not None]
    return isinstance(capture, Capture) and any(capture.is_uncertain(grad._memory) for grad in grads)


def _roots(buffers: Iterable[Buffer]) -> dict[Buffer, None]:
    return dict.fromkeys(buffer._root for buffer in buffers if buffer._grad is not None)


def _with_history(outputs: Iterable[Buffer]) -> list[Buffer]:
    """The arrays in whose gradients an earlier pass, or another library, may have left something."""
    return [
        output._root
        for output in outputs
        if (grad := output._grad) is not None
        and ((memory := grad._memory).watchers or memory.filled_by or memory.is_shared)
    ]
