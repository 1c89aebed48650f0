"""The arrays that a traced function gets in place of its arguments, so that its trace serves other arrays too."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence

from treadle.functions.steps import R
from treadle.runtime.memory.borrowing import indexed
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Allocation, Region, span


def with_gradients(arrays: Iterable[Buffer]) -> list[Buffer]:
    """Each array once, and then their gradients."""
    found = dict.fromkeys(arrays)
    return list(found | {grad: None for leaf in found if (grad := leaf.grad) is not None})


def form_of(arrays: Sequence[Buffer], leaves: Sequence[Buffer]) -> Hashable:
    """All but the addresses of some arrays and their `leaves`: layouts, gradients, and which overlap and how."""
    position: dict[Buffer | None, int] = {leaf: k for k, leaf in enumerate(leaves)}
    form: list[object] = [position[leaf] for leaf in arrays]
    form += [(leaf._layout, position.get(leaf._grad), leaf._retain_grad) for leaf in leaves]
    if len({leaf._memory for leaf in leaves}) < len(leaves):
        shared = [group for group in clusters(leaves) if len(group) > 1]
        form += sorted(tuple((position[leaf], leaf._address - group[0]._address) for leaf in group) for group in shared)
    return tuple(form)


def clusters(regions: Iterable[R]) -> list[list[R]]:
    """Groups of regions whose spans overlap, each in the order of addresses."""
    by_memory: dict[Allocation, list[R]] = {}
    for region in regions:
        by_memory.setdefault(region._memory, []).append(region)
    found: list[list[R]] = []
    for members in by_memory.values():
        end = 0
        for region in sorted(members, key=span):
            low, high = span(region)
            if low >= end:
                found.append([])
            found[-1].append(region)
            end = max(end, high)
    return found


def span_of(cluster: Sequence[Region]) -> tuple[int, int]:
    return span(cluster[0])[0], max(span(region)[1] for region in cluster)


class Twins:
    """Makes arrays in new memory that hold the same values as some others, and overlap in the same way."""

    def __init__(self, originals: Sequence[Buffer]) -> None:
        self._clusters = [(cluster, *span_of(cluster)) for cluster in clusters(originals)]

    def make(self) -> dict[Buffer, Buffer]:
        twins = {}
        for cluster, low, high in self._clusters:
            device = cluster[0]._memory.device
            memory = indexed(device.allocate(high - low, False))
            for original in cluster:
                twin = twins[original] = original._on(
                    original._layout, memory, memory.address + original._address - low
                )
                device.copy(twin, original)
                memory.references |= original._memory.references
        return twins


def twins_of(leaves: Sequence[Buffer]) -> dict[Buffer, Buffer]:
    """They also have each other as gradients."""
    twins = Twins(leaves).make()
    for leaf, twin in twins.items():
        twin.grad = twins.get(leaf._grad, leaf._grad)  # type: ignore[arg-type]
        twin._retain_grad = leaf._retain_grad
    return {leaf: twins[leaf] for leaf in leaves}


def fixed_among(leaves: Sequence[Buffer], reached: Collection[Allocation]) -> set[Allocation]:
    """The memory that can have no stand-in, because the function may reach it in another way too."""
    fixed = {leaf._memory for leaf in leaves if leaf._memory in reached or leaf._memory.references}
    while True:
        pairs = [{leaf._memory, leaf._grad._memory} for leaf in leaves if leaf._grad is not None]
        more = fixed.union(*(pair for pair in pairs if pair & fixed))
        if more == fixed:
            return fixed
        fixed = more
