"""Copies and fills of strided memory on a GPU. No region here is empty."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import TypeVar, cast

from treadle.backends.cuda import clearing
from treadle.backends.cuda.moves import Move, move_arguments, move_text
from treadle.runtime.devices.cuda.base import CudaBase
from treadle.runtime.devices.cuda.work import GpuWork
from treadle.runtime.memory.layout import layout_of
from treadle.runtime.memory.regions import Allocation, Region, span

_BLOCK_SIZE = 256
_MOST_BLOCKS = 1 << 16
_move_text, _clear_text = cache(move_text), cache(clearing.clear_text)

Work = TypeVar("Work")
_Axis = tuple[int, int, int]
"""An extent, and the strides in the target and in the source."""


class MoveKernel:
    """It is loaded when it is made, so that `launch` only queues work."""

    def __init__(self, device: CudaBase, move: Move, word_size: int, ndim: int) -> None:
        self._function = device.function(_move_text(move, word_size, ndim), move.value)
        self._resident_blocks = device.resident_threads // _BLOCK_SIZE

    def launch(self, stream: int, target: int, source: int, axes: Sequence[_Axis], guard: int = 0) -> None:
        """A move with a `guard` often has nothing to do, which takes fewer blocks less time: see `move_arguments`."""
        count = math.prod(extent for extent, _, _ in axes)
        blocks = min(-(-count // _BLOCK_SIZE), self._resident_blocks if guard else _MOST_BLOCKS)
        self._function.launch(stream, blocks, _BLOCK_SIZE, move_arguments(target, source, count, axes, guard))


def copying(device: CudaBase, target: Region, source: Region) -> GpuWork:
    size = dense_size(source)
    if span(target)[0] < span(source)[1] and span(source)[0] < span(target)[1]:

        def halves(scratch: int) -> list[GpuWork]:
            between = dense_like(source, Allocation(device, scratch, size, None))
            return [copying_apart(device, between, source), copying_apart(device, target, between)]

        halves(0)  # The scratch is aligned for any word, so this loads the kernels that the work will need.
        return GpuWork(lambda stream, scratch: [half.enqueue(stream, 0) for half in halves(scratch)], halves, size)
    return copying_apart(device, target, source)


def filling(device: CudaBase, target: Region, element: bytes) -> GpuWork:
    """An element that does not repeat a short pattern is stored one word at a time."""
    layout = target._layout
    element = element or bytes(layout.item_size)
    alignment = _word_size(target._address, layout.item_size, *layout.strides)
    for size in (1, 2, 4):
        if layout.is_contiguous and size <= alignment and element == element[:size] * (len(element) // size):
            memset = f"cuMemsetD{8 * size}Async", target._address, _number(element[:size]), layout.high // size
            cleared = None if any(element) else range(*span(target))
            return GpuWork(lambda stream, _: device.driver.call(*memset, stream), target, cleared=cleared)  # noqa: B023
    axes = [*zip(layout.shape, layout.strides, layout.strides), (alignment, 1, 1)]
    words = {target._address + at: _number(element[at : at + alignment]) for at in range(0, len(element), alignment)}
    parts = [_moving(device, Move.FILL, address, word, axes, None) for address, word in words.items()]
    return GpuWork(lambda stream, _: [part.enqueue(stream, 0) for part in parts], target)


def with_clears_joined(device: CudaBase, works: Iterable[Work]) -> Iterator[Work | GpuWork]:
    """A tape has a gradient to clear for each step, and most take less time than it does to start them."""
    for can_be_joined, group in itertools.groupby(works, _clears_words):
        while batch := list(itertools.islice(group, clearing.MOST_RANGES)):
            yield from [_clearing(device, cast(list[GpuWork], batch))] if can_be_joined and batch[1:] else batch


def _clears_words(work: object) -> bool:
    cleared = work.cleared if isinstance(work, GpuWork) else None
    return cleared is not None and cleared.start % clearing.WORD == cleared.stop % clearing.WORD == 0


def _clearing(device: CudaBase, works: Sequence[GpuWork]) -> GpuWork:
    function = device.function(_clear_text(), "clear")
    blocks, arguments = clearing.clear_arguments([work.cleared for work in works if work.cleared])
    return GpuWork(lambda stream, _: function.launch(stream, blocks, clearing.BLOCK_SIZE, arguments), works)


def dense_size(region: Region) -> int:
    return region._layout.size * region._layout.item_size


def dense_like(like: Region, memory: Allocation) -> Region:
    return Region(memory, memory.address, layout_of(like._layout.type.dtype, like._layout.shape))


def _number(word: bytes) -> int:
    return int.from_bytes(word, "little")


def _word_size(*multiples: int) -> int:
    return math.gcd(8, *multiples)


def copying_apart(device: CudaBase, target: Region, source: Region, guard: int = 0) -> GpuWork:
    """The regions do not overlap. With a `guard`, the device decides: see `move_arguments`."""
    layout = target._layout
    if layout.is_contiguous and source._layout.is_contiguous and not guard:
        memcpy = "cuMemcpyDtoDAsync", target._address, source._address, layout.high
        return GpuWork(lambda stream, _: device.driver.call(*memcpy, stream), (target, source))
    axes = [*zip(layout.shape, layout.strides, source._layout.strides), (layout.item_size, 1, 1)]
    return _moving(device, Move.COPY, target._address, source._address, axes, (target, source), guard)


def _moving(
    device: CudaBase, move: Move, target: int, source: int, axes: Sequence[_Axis], alive: object, guard: int = 0
) -> GpuWork:
    """The last axis is that of an element's bytes. A fill's element is one word, which is its `source`."""
    *outer, (length, _, _) = _merged(axes)
    strides = [stride for axis in outer for stride in axis[1:]]
    size = axes[-1][0] if move is Move.FILL else _word_size(target, source, length, *strides)
    axes = [axis for axis in [*outer, (length // size, size, size)] if axis[0] > 1] or [(1, 0, 0)]
    kernel = MoveKernel(device, move, size, len(axes))
    return GpuWork(lambda stream, _: kernel.launch(stream, target, source, axes, guard), alive)


def _merged(axes: Sequence[_Axis]) -> list[_Axis]:
    """Join each axis to the next where that continues it on both sides. The last one, of bytes, always stays."""
    merged = [axes[-1]]
    for extent, *strides in reversed(axes[:-1]):
        inner, a, b = merged[0]
        if strides == [inner * a, inner * b]:
            merged[0] = extent * inner, a, b
        elif extent > 1:
            merged.insert(0, (extent, strides[0], strides[1]))
    return merged
