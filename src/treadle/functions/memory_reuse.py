"""Give temporary arrays their memory. Those that are not in use at the same time share it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from treadle.functions.steps import Step
from treadle.runtime.memory.regions import Allocation


def place_temporaries(
    steps: Sequence[Step], temporaries: Collection[Allocation]
) -> dict[Allocation, tuple[Allocation, int]]:
    """The block that was freed last is taken first, because it is most likely to be in a cache."""
    used = [[r._memory for r in (*step.reads, *step.writes) if r._memory in temporaries] for step in steps]
    last_use = {memory: position for position, memories in enumerate(used) for memory in memories}
    placement: dict[Allocation, tuple[Allocation, int]] = {}
    free: dict[object, list[Allocation]] = {}
    for position, memories in enumerate(used):
        for memory in memories:
            if memory not in placement:
                blocks = free.get((memory.device, _size_class(memory.size)))
                block = blocks.pop() if blocks else memory.device.allocate(_size_class(memory.size), False)
                placement[memory] = block, block.address - memory.address
        for memory in dict.fromkeys(memories):
            if last_use[memory] == position:
                block = placement[memory][0]
                free.setdefault((block.device, block.size), []).append(block)
    return placement


def _size_class(size: int) -> int:
    """At most an eighth more."""
    step = 1 << max(size.bit_length() - 4, 6)
    return -(-size // step) * step
