"""Second blocks of memory, laid out as the first, for derivatives. Arrays that overlap have shadows that overlap."""

from __future__ import annotations

from functools import cache
from typing import Any

from treadle.runtime.allocation import Allocation, allocate
from treadle.runtime.arrays import array
from treadle.runtime.layout import layout_of


class Shadows:
    def __init__(self) -> None:
        self._blocks: dict[Allocation, tuple[int, Allocation]] = {}
        """For each allocation, the address that its shadow stands for, and the shadow."""

    def __contains__(self, primal: array[Any]) -> bool:
        return primal._memory in self._blocks

    def of(self, primal: array[Any]) -> array[Any]:
        """Return an array's shadow, which holds zeros at first."""
        memory = primal._memory
        start, block = self._blocks.get(memory, (0, None))
        if block is None or block.bytes.size != memory.bytes.size:
            # Borrowed memory grows when a larger view of it comes along.
            earlier, block = block, allocate(memory.bytes.size)
            if earlier is not None:
                block.bytes[start - memory.address :][: earlier.bytes.size] = earlier.bytes
            start, _ = self._blocks[memory] = memory.address, block
        shadow: array[Any] = object.__new__(array)
        shadow._place(
            layout_of(primal.dtype, primal.shape, primal.strides), block, block.address + primal._address - start
        )
        return shadow


@cache
def holds_floats(dtype: Any) -> bool:
    return any(leaf.kind == "f" for _, leaf in dtype._leaves_)
