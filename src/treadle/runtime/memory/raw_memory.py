"""Kernels that move bytes of any type and strides, for the steps of a graph that `memmove` cannot do."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.library.intrinsics import thread_indices
from treadle.runtime.arrays.array import array
from treadle.runtime.arrays.transfers import COPY
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.launches.launching import launch
from treadle.runtime.memory.allocation import allocate
from treadle.runtime.memory.layout import layout_of
from treadle.types.composites import vector
from treadle.types.scalars import uint8, uint16, uint32, uint64


def swap_elements(first: Any, second: Any) -> None:
    index = thread_indices(first)
    held = first[index]
    first[index] = second[index]
    second[index] = held


_SWAP = Kernel(swap_elements, module=__name__)


def launch_copy(target: NDArray[Any], source: NDArray[Any]) -> None:
    launch(COPY, target.shape, [_as_words(source), _as_words(target)], record_tape=False)


def launch_swap(first: NDArray[Any], second: NDArray[Any]) -> None:
    if first.flags.c_contiguous and second.flags.c_contiguous:
        word = _widest_word(first.nbytes).storage
        first, second = (side.reshape(-1).view(np.uint8).view(word) for side in (first, second))
    launch(_SWAP, first.shape, [_as_words(first), _as_words(second)], record_tape=False)


def _widest_word(size: int) -> Any:
    return next(word for word in (uint64, uint32, uint16, uint8) if size % word._size_ == 0)


def _as_words(host: NDArray[Any]) -> array[Any]:
    """The array has an allocation of its own, so that no tape takes a write to it for a new one."""
    word = _widest_word(host.itemsize)
    dtype = word if word._size_ == host.itemsize else vector(host.itemsize // word._size_, word)
    memory = allocate(0)
    memory.owners = [host]
    return array._on(layout_of(dtype, host.shape, host.strides), memory, host.ctypes.data)
