"""Copies, fills and swaps of strided memory on a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cuda.moves import Move, move_arguments, move_text
from treadle.runtime.cuda.work import Function, Work
from treadle.runtime.memory.views import DeviceView

if TYPE_CHECKING:
    from treadle.runtime.cuda.device import CudaDevice

_BLOCK_SIZE, _MOST_BLOCKS = 256, 1 << 16


def copying(device: CudaDevice, target: DeviceView, source: DeviceView) -> Work:
    if np.may_share_memory(target.outline(), source.outline()):

        def through_scratch(stream: int, scratch: int) -> None:
            between = source.at(scratch, source.shape, source.dtype)
            copying(device, between, source).enqueue(stream, 0)
            copying(device, target, between).enqueue(stream, 0)

        # The scratch is aligned for any word, so these load the kernels that the work will need.
        aligned = source.at(0, source.shape, source.dtype)
        _moving(device, Move.COPY, aligned, source), _moving(device, Move.COPY, target, aligned)
        return Work(through_scratch, source.nbytes)
    if target.is_dense and source.is_dense:
        ends = target.address, source.address, target.nbytes
        return Work(lambda stream, _: device.driver.call("cuMemcpyDtoDAsync", *ends, stream))
    return _moving(device, Move.COPY, target, source)


def swapping(device: CudaDevice, first: DeviceView, second: DeviceView) -> Work:
    return _moving(device, Move.SWAP, first, second)


def filling(device: CudaDevice, target: DeviceView, element: bytes) -> Work:
    """An element that does not repeat a short pattern is stored one word at a time."""
    alignment = _word_size(target.address, target.itemsize, *target.strides)
    for size in (1, 2, 4):
        if target.is_dense and size <= alignment and element == element[:size] * (len(element) // size):
            memset = f"cuMemsetD{8 * size}Async", target.address, _number(element[:size]), target.nbytes // size
            return Work(lambda stream, _: device.driver.call(*memset, stream))  # noqa: B023
    parts = []
    for at in range(0, len(element), alignment):
        column = target.at(target.address + at, target.shape, f"u{alignment}", target.strides)
        parts.append(_moving(device, Move.FILL, column, column, _number(element[at : at + alignment])))
    return Work(lambda stream, _: [part.enqueue(stream, 0) for part in parts])


def upload(device: CudaDevice, target: DeviceView, source: NDArray[Any]) -> None:
    if not any(stride for stride, extent in zip(source.strides, source.shape) if extent > 1) and source.itemsize <= 64:
        device.run(filling(device, target, source.flat[:1].tobytes()))
    elif not target.is_dense:
        upload(device, dense := DeviceView.empty(device, target.shape, target.dtype), source)
        device.run(copying(device, target, dense))
    else:
        source, stream = np.ascontiguousarray(source), device.stream.cuda_stream
        device.driver.call("cuMemcpyHtoDAsync", target.address, source.ctypes.data, target.nbytes, stream)
        device.driver.call("cuStreamSynchronize", stream)  # The driver may read the source until then.


def download(device: CudaDevice, target: NDArray[Any], source: DeviceView) -> None:
    dense, stream = source if source.is_dense else source.copy(), device.stream
    host = target if target.flags.c_contiguous else np.empty(target.shape, target.dtype)
    device.driver.call("cuMemcpyDtoHAsync", host.ctypes.data, dense.address, dense.nbytes, stream.cuda_stream)
    device.driver.call("cuStreamSynchronize", stream.cuda_stream)
    if host is not target:
        target[...] = host


def _number(word: bytes) -> int:
    return int.from_bytes(word, "little")


def _word_size(*multiples: int) -> int:
    return math.gcd(8, *multiples)


def _moving(device: CudaDevice, move: Move, target: DeviceView, source: DeviceView, word: int | None = None) -> Work:
    axes = _merged([*zip(target.shape, target.strides, source.strides), (target.itemsize, 1, 1)])
    (length, _, _), outer = axes[-1], axes[:-1]
    size = _word_size(target.address, source.address, length, *(stride for axis in outer for stride in axis[1:]))
    size = size if word is None else target.itemsize
    axes = [axis for axis in [*outer, (length // size, size, size)] if axis[0] > 1] or [(1, 0, 0)]
    count, function = target.nbytes // size, _function(device, move, size, len(axes))
    arguments = move_arguments(target.address, source.address if word is None else word, count, axes)
    blocks = min(-(-count // _BLOCK_SIZE), _MOST_BLOCKS)
    return Work(lambda stream, _: function.launch(stream, blocks, _BLOCK_SIZE, arguments))


def _merged(axes: Sequence[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """Join each axis to the next where that continues it on both sides. The last one, of bytes, always stays."""
    merged = [axes[-1]]
    for extent, *strides in reversed(axes[:-1]):
        inner, a, b = merged[0]
        if strides == [inner * a, inner * b]:
            merged[0] = extent * inner, a, b
        elif extent > 1:
            merged.insert(0, (extent, strides[0], strides[1]))
    return merged


@cache
def _function(device: CudaDevice, move: Move, word_size: int, ndim: int) -> Function:
    return Function(device, move_text(move, word_size, ndim), move.value)
