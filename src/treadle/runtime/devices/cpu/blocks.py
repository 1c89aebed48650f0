"""Blocks of the host's memory, and their reuse."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

Block = NDArray[np.uint8]
_SMALLEST_RECYCLED = 1 << 16
_START_OF_BYTES = bytes.__basicsize__ - 1


class _Spares(defaultdict[int, list[Block]]):
    """Blocks that nothing uses any more, by their size."""


class _Recycling(threading.local):
    spares: _Spares | None = None


_recycling = _Recycling()


@contextmanager
def recycling() -> Iterator[None]:
    """The C library gives large blocks back to the system, and then each page of a new one costs a fault."""
    outer = _recycling.spares
    _recycling.spares = _Spares(list) if outer is None else outer
    try:
        yield
    finally:
        _recycling.spares = outer


def address_of(content: bytes) -> int:
    return id(content) + _START_OF_BYTES


def new_block(size: int, is_zeroed: bool) -> tuple[Block, int]:
    """Return some bytes and their address."""
    if size < _SMALLEST_RECYCLED or (spares := _recycling.spares) is None:
        block = np.zeros(size, np.uint8) if is_zeroed else np.empty(size, np.uint8)
    else:
        block = _lend(spares, size, is_zeroed)
    return block, ctypes.addressof(ctypes.c_char.from_buffer(block))  # type: ignore[arg-type]


def _lend(spares: _Spares, size: int, is_zeroed: bool) -> Block:
    if spares[size]:
        block = spares[size].pop()
        if is_zeroed:
            block.fill(0)
    else:
        spares.clear()  # So they never add to the peak.
        block = np.zeros(size, np.uint8) if is_zeroed else np.empty(size, np.uint8)
    lent = np.frombuffer(block.data, np.uint8)  # Unlike a view, it is the base of its own views, which keep it alive.
    weakref.finalize(lent, _take_back, weakref.ref(spares), block).atexit = False
    return lent


def _take_back(owner: weakref.ref[_Spares], block: Block) -> None:
    if (spares := owner()) is not None:
        spares[block.size].append(block)
