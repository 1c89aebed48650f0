"""Second blocks of memory, laid out as the first, for derivatives. Arrays that overlap have shadows that overlap."""

from __future__ import annotations

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from treadle.runtime.arrays.array import array
from treadle.runtime.memory.allocation import Allocation, allocate
from treadle.runtime.memory.layout import layout_of
from treadle.runtime.memory.spans import span


class Shadows:
    """A shadow goes when its memory does."""

    def __init__(self, may_move: bool = True) -> None:
        self._may_move = may_move
        self._blocks: WeakKeyDictionary[Allocation, tuple[int, Allocation]] = WeakKeyDictionary()
        """For each allocation, the address that its shadow stands for, and the shadow."""
        self._borrowed: list[Allocation] = []
        """A NumPy array or a tensor lasts, although the array that borrows it may not."""

    def __contains__(self, primal: array[Any]) -> bool:
        return primal._memory in self._blocks

    def adopt(self, primal: array[Any], shadow: array[Any]) -> None:
        """Use an array as a shadow. Each of the two must have an allocation to itself, and they the same layout."""
        if shadow._layout is not primal._layout or any(x._address != x._memory.address for x in (primal, shadow)):
            raise ValueError(f"{shadow!r} is not laid out as {primal!r} is")
        self._blocks[primal._memory] = primal._address, shadow._memory

    def of(self, primal: array[Any]) -> array[Any]:
        """Return an array's shadow, which holds zeros at first."""
        memory = primal._memory
        start, block = self._blocks.get(memory, (0, None))
        low, high = span(primal)
        if block is None or (low < high and not start <= low < high <= start + block.bytes.size):
            # Borrowed memory grows when a larger view of it comes along.
            if block is not None and not self._may_move:
                raise RuntimeError(
                    f"{primal!r} overlaps borrowed memory that has a derivative already: borrow all of it beforehand"
                )
            earlier, block = block, allocate(memory.bytes.size, primal.device)
            if earlier is not None:
                block.bytes[start - memory.address :][: earlier.bytes.size] = earlier.bytes
            start, _ = self._blocks[memory] = memory.address, block
            self._borrowed += [memory] * bool(memory.owners)
        layout = layout_of(primal.dtype, primal.shape, primal.strides)
        return array._on(layout, block, block.address + primal._address - start)


@cache
def holds_floats(dtype: Any) -> bool:
    return any(leaf.kind == "f" for _, leaf in dtype._leaves_)
