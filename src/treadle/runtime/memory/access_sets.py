"""Sets of regions that answer questions about overlap in far less than linear time. They keep no memory alive."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from treadle.runtime.memory.layout import Layout
from treadle.runtime.memory.regions import Allocation, Region, layouts_overlap, span

View = tuple[int, Layout]
"""The address and the layout of a region."""


class AccessSet:
    """Regions, each with the time at which it was first accessed."""

    def __init__(self) -> None:
        self._views: WeakKeyDictionary[Allocation, _Views] = WeakKeyDictionary()

    def add(self, region: Region, time: int = 0) -> None:
        if (views := self._views.get(region._memory)) is None:
            views = self._views[region._memory] = _Views()
        if (region._address, region._layout) not in views.times and region._layout.size:
            views.add((region._address, region._layout), time)

    def overlaps(self, region: Region, before: float = math.inf) -> bool:
        """Whether any of a region's elements was accessed before some time."""
        for memory in (region._memory, *region._memory.absorbed):
            if (views := self._views.get(memory)) is not None and views.overlap(region, before):
                return True
        return False

    def __iter__(self) -> Iterator[Region]:
        """The regions whose memory is still in use."""
        for memory, views in list(self._views.items()):
            yield from (Region(memory, *view) for view in views.times)


class _Views:
    """The regions of one allocation, in groups of about the same size."""

    def __init__(self) -> None:
        self.times: dict[View, int] = {}
        self._groups: dict[tuple[int, int, int], _Group] = {}

    def add(self, view: View, time: int) -> None:
        self.times[view] = time
        layout = view[1]
        key = layout.period, 1 << layout.run_size.bit_length(), 1 << (layout.high - layout.low).bit_length()
        if key not in self._groups:
            self._groups[key] = _Group(*key)
        self._groups[key].add(view)

    def overlap(self, region: Region, before: float) -> bool:
        own = region._address, region._layout
        if self.times.get(own, math.inf) < before:
            return True
        candidates = (view for group in self._groups.values() for view in group.candidates(region))
        return any(self.times[view] < before and layouts_overlap(*own, *view) for view in candidates)


class _Group:
    """Regions in two orders. Rows of a matrix differ in their starts, and columns in their starts modulo the period."""

    def __init__(self, period: int, longest_run: int, longest_span: int) -> None:
        self._period = period
        self._longest_run = longest_run
        self._longest_span = longest_span
        self._views: list[View] = []
        self._by_start: list[tuple[int, int]] = []
        self._by_phase: list[tuple[int, int]] = []

    def add(self, view: View) -> None:
        start = view[0] + view[1].low
        bisect.insort(self._by_start, (start, len(self._views)))
        if self._period:
            bisect.insort(self._by_phase, (start % self._period, len(self._views)))
        self._views.append(view)

    def candidates(self, region: Region) -> Iterator[View]:
        """A superset of the views that overlap a region, by the order that gives fewer."""
        low, high = span(region)
        order, ranges = self._by_start, [_between(self._by_start, low - self._longest_span, high)]
        layout = region._layout
        if self._period:
            run = high - low if layout.period % self._period else layout.run_size
            phases = [low % self._period + shift for shift in (-self._period, 0, self._period)]
            in_phase = [_between(self._by_phase, phase - self._longest_run, phase + run) for phase in phases]
            if run < self._period and sum(map(len, in_phase)) < len(ranges[0]):
                order, ranges = self._by_phase, in_phase
        return (self._views[order[position][1]] for positions in ranges for position in positions)


def _between(order: list[tuple[int, int]], low: int, high: int) -> range:
    return range(bisect.bisect_left(order, (low,)), bisect.bisect_left(order, (high,)))


class Coverage:
    """The parts of one allocation that have been saved."""

    def __init__(self) -> None:
        self._edges: list[int] = []
        """The addresses at which ranges start and end, by turns and in order."""
        self._strided: set[View] = set()

    def add(self, region: Region) -> list[Region]:
        """Cover a region, and return the parts of it that may not have been covered before."""
        edges = self._edges
        low, high = span(region)
        first = bisect.bisect_right(edges, low)
        if low == high or (first % 2 and high <= edges[first]) or (region._address, region._layout) in self._strided:
            return []
        if region._layout.period:
            self._strided.add((region._address, region._layout))
            return [region]
        first, end = bisect.bisect_left(edges, low), bisect.bisect_right(edges, high)
        opening = [] if first % 2 else [low]
        closing = [] if end % 2 else [high]
        gaps = opening + edges[first:end] + closing
        edges[first:end] = opening + closing
        return [region._memory.region(start, stop) for start, stop in zip(gaps[::2], gaps[1::2]) if start < stop]
