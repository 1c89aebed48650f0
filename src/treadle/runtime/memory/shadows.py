"""Second blocks of memory, laid out as the first, for derivatives. Buffers that overlap have shadows that overlap."""

from __future__ import annotations

from collections.abc import Callable
from weakref import WeakKeyDictionary

from treadle.runtime.memory.borrowing import indexed
from treadle.runtime.memory.buffers import Buffer, Self
from treadle.runtime.memory.regions import Allocation, Region, span


class Shadows:
    """A shadow goes when its memory does."""

    def __init__(self, on_new: Callable[[Allocation], None] | None = None) -> None:
        self.may_move = True
        """Whether a shadow can be replaced by a larger one, as it must be when borrowed memory grows."""
        self._on_new = on_new
        self._blocks: WeakKeyDictionary[Allocation, tuple[int, Allocation]] = WeakKeyDictionary()
        """For each allocation, the address that its shadow stands for, and the shadow."""
        self._borrowed: list[Allocation] = []
        """A NumPy array or a tensor lasts, although the array that borrows it may not."""

    def __contains__(self, primal: Region) -> bool:
        return primal._memory in self._blocks or any(part in self._blocks for part in primal._memory.absorbed)

    def adopt(self, primal: Buffer, shadow: Buffer) -> None:
        """Use a buffer as a shadow. Each of the two must have an allocation to itself, and they the same layout."""
        if shadow._layout is not primal._layout or any(x._address != x._memory.address for x in (primal, shadow)):
            raise ValueError(f"{shadow!r} is not laid out as {primal!r} is")
        self._blocks[primal._memory] = primal._address, shadow._memory

    def of(self, primal: Self) -> Self:
        """Return a buffer's shadow, which holds zeros at first."""
        start, block = self._block_for(primal)
        return primal._twin_in(block, block.address - start)

    def of_region(self, primal: Region) -> Region:
        start, block = self._block_for(primal)
        return Region(block, block.address + primal._address - start, primal._layout)

    def _block_for(self, primal: Region) -> tuple[int, Allocation]:
        memory = primal._memory
        low, high = span(primal)
        if memory in self._blocks:
            start, block = self._blocks[memory]
            if low == high or start <= low < high <= start + block.size:
                return start, block
        earlier = [self._blocks[part] for part in (memory, *memory.absorbed) if part in self._blocks]
        if earlier and not self.may_move:
            raise RuntimeError(
                f"{primal!r} overlaps borrowed memory that has a derivative already: borrow all of it beforehand"
            )
        block = indexed(memory.device.allocate(memory.size))
        for start, part in earlier:
            low = block.address + start - memory.address
            memory.device.copy(block.region(low, low + part.size), part.whole)
        for absorbed in memory.absorbed:
            self._blocks.pop(absorbed, None)
        self._blocks[memory] = memory.address, block
        if memory.owners:
            self._borrowed.append(memory)
        if self._on_new:
            self._on_new(block)
        return memory.address, block
