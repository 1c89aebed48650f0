"""The steps that a tape has recorded, and the undo log that keeps overwritten values for them.

For each allocation, a journal knows one range of bytes that covers the values which its adjoints will read. Any write
that meets the range first saves what it is about to replace, as a step of its own. A backward pass swaps these in as
it reaches them, so that each adjoint sees memory as its launch left it, and swaps them out again at the end.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.passes.footprints import Box
from treadle.runtime.arrays.array import array
from treadle.runtime.memory.allocation import Allocation
from treadle.runtime.memory.spans import overlap, raw_box, span, whole_box
from treadle.runtime.recording import current, transfer

watching: set[Journal] = set()
"""The journals that need, or have needed, some memory."""


class Undo:
    """Some memory, and the other content that it had or will have."""

    def __init__(self, view: NDArray[Any]) -> None:
        self.view, self.other = view, np.empty_like(view, order="C")
        self.is_captured = current.graph is not None
        """Whether a graph has the address of `other`."""
        transfer(self.other, view)

    def swap(self) -> None:
        if current.graph is not None:
            self.is_captured = True
            current.graph.add_swap(self)
            return
        present = self.view.copy()
        self.view[...] = self.other
        if self.is_captured:
            self.other[...] = present
        else:
            self.other = present


@dataclass
class Clear:
    """Constants were written over these elements, so their gradient ends here."""

    target: Any


class Need(list[Any]):
    """What a journal needs of one allocation. Footprints are worked out only once something writes there.

    Until then this lists the recorded launches that the range does not cover, each followed by an array that it read.
    """

    low: float = math.inf
    high: float = -math.inf

    def settle(self) -> None:
        for launch, given in zip(self[::2], self[1::2]):
            if (box := launch.needs(given)) is not None:
                low, high = span(given, box)
                self.low, self.high = min(self.low, low), max(self.high, high)
        self.clear()


class Journal:
    def __init__(self) -> None:
        self.steps: list[Any] = []
        self.is_open = False
        self.watched: set[Allocation] = set()
        self.capture: Any = None
        """A `TapeCapture`, if the steps are in a graph."""
        self.flaw: str | None = None
        """Why the steps cannot be differentiated, where a device has found that out only later."""
        self.is_replaying = False
        """Whether that graph is running. It holds the steps that save what it overwrites."""
        self._met: dict[Allocation, dict[tuple[int, int], array[Any]]] = {}
        self._met_ranges: dict[Allocation, tuple[int, int]] = {}
        self._steps_met = 0
        self._versions: list[tuple[Any, array[Any], Callable[[], int], int]] = []

    def watch(self, launch: Any, arrays: Sequence[array[Any]], positions: Iterable[int] | None = None) -> None:
        """Note that a step's backward pass may read these arrays, or those at some positions."""
        if not self.watched:
            watching.add(self)
        for position in range(len(arrays)) if positions is None else positions:
            given = arrays[position]
            memory = given._memory
            if (need := memory.watchers.get(self)) is None:
                need = memory.watchers[self] = Need()
                self.watched.add(memory)
            need.append(launch)
            need.append(given)
            if memory.version is not None:
                self._versions.append((launch, given, memory.version, memory.version()))

    def add(self, step: Any) -> None:
        if current.graph is not None:
            current.graph.will_record(self)
        self.steps.append(step)

    def renew_versions(self) -> None:
        self._versions = [(launch, given, version, version()) for launch, given, version, _ in self._versions]

    def check(self) -> None:
        """Raise if the steps no longer describe what memory holds."""
        if self.flaw:
            raise RuntimeError(f"cannot differentiate this tape: {self.flaw}")
        if self.capture is not None:
            self.capture.check(self)
        # PyTorch's writes pass the undo log by, but it counts them.
        for launch, given, version, recorded in self._versions:
            if version() != recorded and launch.needs(given) is not None:
                user = f"kernel `{launch.compiled.name}`" if hasattr(launch, "compiled") else "a recorded function"
                raise RuntimeError(
                    f"the gradient of {user} needs {given!r}, a tensor that has been modified by an inplace operation "
                    "since it was recorded: change a clone of the tensor instead"
                )

    def release(self) -> None:
        watching.discard(self)
        watched, self.watched = self.watched, set()
        for memory in watched:
            memory.watchers.pop(self, None)

    def has_met(self, target: array[Any]) -> bool:
        """Whether a recorded launch was given any of an array's memory."""
        for given in dict.fromkeys(x for step in self.steps[self._steps_met :] for x in getattr(step, "reached", ())):
            low, high = span(given)
            known = self._met_ranges.get(given._memory, (low, high))
            self._met_ranges[given._memory] = min(low, known[0]), max(high, known[1])
            self._met.setdefault(given._memory, {})[given._address, id(given._layout)] = given
        self._steps_met = len(self.steps)
        (low, high), known = span(target), self._met_ranges.get(target._memory, (0, 0))
        return (
            low < known[1]
            and known[0] < high
            and any(overlap(target, x) for x in reversed(self._met[target._memory].values()))
        )


class Lease:
    """Keeps a journal watching. Its tape holds this, and so does a graph that has only its backward pass."""

    def __init__(self) -> None:
        self.journal = Journal()

    def __del__(self) -> None:
        self.journal.release()


def preserve(target: array[Any], footprint: Callable[[], Box | None] | None = None) -> None:
    """Save, for each journal that needs it, what a write is about to replace: all of `target`, or its `footprint`."""
    memory, graph = target._memory, current.graph
    for journal, need in list(memory.watchers.items()):
        if journal.is_replaying if graph is None else journal not in graph.tapes:
            continue  # A graph holds the saves for its own tapes, and sees to the others at each replay.
        need.settle()
        if need.low < need.high:
            box = footprint() if footprint else whole_box(target)
            if box is None:
                return
            low, high = span(target, box)
            if low >= need.high or high <= need.low:
                continue
            if journal.is_open:
                view = raw_box(target, box)
            else:  # Whatever is written from now on, one copy of the range will do.
                low, high = int(need.low), int(need.high)
                view = memory.view(low, [high - low], [1], np.uint8)
            journal.steps.append(Undo(view))
            if low > need.low or high < need.high or view.nbytes != high - low:
                continue
        del memory.watchers[journal]
