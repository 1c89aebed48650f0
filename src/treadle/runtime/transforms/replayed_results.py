"""The results of a captured backward pass. A graph cannot know what the gradients will hold when a replay begins.

So before each replay Python sets aside what earlier passes have left, and after it marks what this one has.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import partial

from treadle.runtime.commands.command import Command, Copy, Custom, Fill
from treadle.runtime.commands.executor import EXECUTOR, Action
from treadle.runtime.commands.handlers import Level
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Allocation, Region, covers
from treadle.runtime.memory.watched import Watched
from treadle.runtime.transforms.capture import Capture
from treadle.runtime.transforms.earlier_results import EarlierResults
from treadle.runtime.transforms.leftovers import Leftovers, Renewal, leftovers_on

Writes = Sequence[tuple[Command, Region]]


class ReplayedResults:
    def __init__(self, level: Level, capture: Capture, earlier: EarlierResults) -> None:
        """`earlier` stands for the pass in each replay."""
        self._level = level
        self._capture = capture
        self._earlier = earlier
        self._add_back = Custom("the results of the last replay", earlier.add_back)

    def set_aside(self, outputs: Iterable[Buffer], compared: Collection[Buffer]) -> None:
        """If a kernel writes to a gradient, all of that is a seed, unless its output is among those `compared`."""
        capture = self._capture
        earlier = self._earlier
        writes = {output: capture.written.get(output.grad._memory, []) for output in outputs}
        unknown = [output for output in writes if _keeps_part(output.grad, writes[output])]
        assignments = [write for output in unknown for write in writes[output]]
        changed = [output for output in compared if _is_changed_in_part(output.grad, writes[output], capture)]
        memories = [output.grad._memory for output in unknown]
        watched = Watched(memories)
        earlier.has_seed |= any(writes.values())
        add_back = self._add_back

        def set_aside() -> None:
            earlier.forget()
            if watched.by(EXECUTOR) or not earlier.seeded:
                for command, target in assignments:  # They will come before the pass, but after this.
                    for leftovers in leftovers_on(target._memory, EXECUTOR):
                        leftovers.before_write(command, target)
                _set_aside_marked(earlier, unknown)

        def drop_if_cleared() -> None:
            """A call of Python in the middle of a graph is worth avoiding."""
            if not any(leftovers_on(memory, capture) or capture.is_uncertain(memory) for memory in memories):
                add_back.function = None

        capture.before_replay.append(set_aside)
        if changed:
            self._level.submit(Custom("what a kernel has left of them", partial(_set_aside_marked, earlier, changed)))
        else:
            capture.at_finish.append(drop_if_cleared)

    def add_back(self) -> None:
        self._level.submit(self._add_back)

    def renew(self, leftovers: Leftovers, memories: Sequence[Allocation], is_retained: bool) -> None:
        """Have each replay leave the results that the pass has left in the capture."""
        capture = self._capture
        capture.at_finish.append(lambda: capture.after_replay.extend(self._renewals(leftovers, memories)))
        if is_retained:
            leftovers.hand_over = partial(self._hand_over, leftovers, memories)

    def _renewals(self, leftovers: Leftovers, memories: Sequence[Allocation]) -> list[Action]:
        leftovers.hand_over = None
        if leftovers.level is None or not any(leftovers in memory.watchers for memory in memories):
            return []
        earlier = self._earlier
        marks = [] if earlier.seeded else [lambda: leftovers.mark_seeded(earlier.seeded_outside)]
        return [Renewal(leftovers, dict.fromkeys(memories)), *marks]

    def _hand_over(self, leftovers: Leftovers, memories: Sequence[Allocation]) -> None:
        for action in self._renewals(leftovers, memories):
            self._capture.submit(renewal := Custom("the results so far", action))
            for memory in memories:  # Later passes on these must run from Python too.
                self._capture.written.setdefault(memory, []).append((renewal, memory.whole))


def _set_aside_marked(earlier: EarlierResults, outputs: Iterable[Buffer]) -> None:
    memories = {output: output.grad._memory for output in outputs if output.grad is not None}
    earlier.set_aside([output for output, memory in memories.items() if memory.watchers or memory.is_shared])


def _keeps_part(grad: Buffer, writes: Writes) -> bool:
    """Whether some writes only set parts of a gradient, and leave the rest as it was."""
    return all(isinstance(command, Fill | Copy) and not covers(target, grad) for command, target in writes)


def _is_changed_in_part(grad: Buffer, writes: Writes, capture: Capture) -> bool:
    """Whether a kernel of a graph may have changed a part of what the last replay left in a gradient."""
    is_replaced = any(command.replaces(target) and covers(target, grad) for command, target in writes)
    return not (is_replaced or _keeps_part(grad, writes) or leftovers_on(grad._memory, capture))
