"""Remembering arrays without keeping their memory alive, for code that may make new ones at each of many steps."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary, ref

from treadle.runtime.arrays.array import array
from treadle.runtime.memory.allocation import Allocation
from treadle.runtime.memory.layout import Layout
from treadle.runtime.memory.spans import overlap, span


class Visits:
    def __init__(self) -> None:
        self._views: WeakKeyDictionary[Allocation, dict[tuple[int, Layout], tuple[ref[array[Any]], Any]]]
        self._views = WeakKeyDictionary()
        """For each view, the array that it is a view of, and its gradient in case that array does not last."""
        self._ranges: WeakKeyDictionary[Allocation, tuple[int, int]] = WeakKeyDictionary()

    def add(self, given: array[Any]) -> None:
        views, key = self._views.setdefault(given._memory, {}), (given._address, given._layout)
        if key not in views or views[key][0]() is None:
            views[key] = ref(given if given._base is None else given._base), given.grad
            low, high = span(given)
            known = self._ranges.get(given._memory, (low, high))
            self._ranges[given._memory] = min(low, known[0]), max(high, known[1])

    def meets(self, target: array[Any]) -> bool:
        """Whether any element of an array has been visited."""
        memory, (low, high) = target._memory, self._ranges.get(target._memory, (0, 0))
        if target._address + target._layout.low >= high or target._address + target._layout.high <= low:
            return False
        return any(overlap(target, array._on(layout, memory, ptr)) for ptr, layout in reversed(self._views[memory]))

    def arrays(self) -> list[array[Any]]:
        """The visited arrays whose memory is still in use."""
        found = []
        for memory, views in self._views.items():
            for (ptr, layout), (find_whole, grad) in views.items():
                if (whole := find_whole()) is None:
                    found.append(array._on(layout, memory, ptr)._with_grad(grad))
                elif (whole._address, whole._layout) == (ptr, layout):
                    found.append(whole)
                else:
                    found.append(whole._view(layout.shape, layout.strides, ptr - whole._address, layout.type.dtype))
        return found
