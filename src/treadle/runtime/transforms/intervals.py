"""When tapes were recorded. Their order says whether one's result is a seed for another."""

from __future__ import annotations

import math
from functools import cached_property
from itertools import pairwise
from weakref import WeakKeyDictionary

from treadle.runtime.memory.access_sets import View
from treadle.runtime.memory.regions import Allocation, Region, now

Block = tuple[float, float]


class Clock:
    """When a graph was last replayed."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []

    def begin(self) -> None:
        self.blocks = [(now(), math.inf)]

    def end(self) -> None:
        self.blocks = [(self.blocks[0][0], now())]


class Interval:
    """The `with` blocks of a tape. In a graph they keep their order among the graph's, and move with each replay."""

    def __init__(self) -> None:
        self._blocks: list[Block] = [(now(), math.inf)]
        self.clock: Clock | None = None

    @cached_property
    def assigned(self) -> WeakKeyDictionary[Allocation, dict[View, int]]:
        """When each region of the tape's memory was first replaced, since the end."""
        return WeakKeyDictionary()

    def open(self) -> None:
        self._blocks.append((now(), math.inf))

    def close(self) -> None:
        self._blocks[-1] = self._blocks[-1][0], now()

    @property
    def start(self) -> float:
        return self._latest()[0][0]

    def _latest(self) -> list[Block]:
        return (self.clock and self.clock.blocks) or self._blocks

    def _beside(self, other: Interval) -> list[Block]:
        return self._blocks if self.clock is other.clock else self._latest()

    def precedes(self, other: Interval) -> bool:
        return self._beside(other)[-1][1] < other._beside(self)[0][0]

    def nests_with(self, other: Interval) -> bool:
        """Whether the two were ever open at once."""
        if self is other:
            return True
        blocks = sorted([*self._beside(other), *other._beside(self)])
        return any(following[0] < block[1] for block, following in pairwise(blocks))

    def assigned_before(self, other: Interval, memory: Allocation) -> list[Region]:
        start = other._beside(self)[0][0]
        return [Region(memory, *view) for view, when in self.assigned.get(memory, {}).items() if when < start]
