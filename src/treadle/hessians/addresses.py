"""Floats in memory, known by their addresses. So it does not matter through which view a kernel reaches one."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.runtime.api.array import array
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.regions import Region
from treadle.sparse.matrix import block_type_of
from treadle.types.scalars import float32, float64

Integers = NDArray[np.int64]

ABSENT = -(2**62)
"""In a table of addresses, an entry that no thread has filled."""


def element_addresses(region: Region) -> Integers:
    addresses = np.array(region._address, np.int64)
    for extent, stride in zip(region._layout.shape, region._layout.strides):
        addresses = addresses[..., None] + stride * np.arange(extent, dtype=np.int64)
    return addresses.ravel()


def float_addresses(buffer: Buffer) -> Integers:
    """In the order of `components.read`."""
    offsets = np.array([offset for offset, dtype in buffer.dtype._leaves_ if dtype.kind == "f"], np.int64)
    return (element_addresses(buffer)[:, None] + offsets).ravel()


def positions_in(known: Integers, wanted: Integers) -> Integers:
    """Where each wanted number is among some sorted ones, or -1."""
    if not known.size:
        return np.full(wanted.shape, -1)
    found = np.minimum(np.searchsorted(known, wanted), known.size - 1)
    return np.where(known[found] == wanted, found, -1)


def looked_up(known: Integers, values: NDArray[Any], wanted: Integers, default: int) -> NDArray[Any]:
    """The value at each wanted address. The known ones may be in any order."""
    if known.size == 1:  # As for most totals.
        return np.where(wanted == known[0], values[0], default)
    order = np.argsort(known, kind="stable")
    found: NDArray[Any] = np.append(values[order], default)[positions_in(known[order], wanted)]
    return found


class Unknowns:
    """The floats of `x`. All addresses in tables count from its own, so that they are the same for its clones."""

    def __init__(self, x: array[Any]) -> None:
        self.x = x
        self.origin = x._address
        self.device = x.device
        types = [dtype for _, dtype in x.dtype._leaves_ if dtype.kind == "f"]
        self.scalar = float64 if float64 in types else float32
        """That of the Hessian."""
        self.block_size = len(types)
        self.block_type = block_type_of((len(types), len(types)), self.scalar)
        self.count = x.size * len(types)

    @cached_property
    def addresses(self) -> Integers:
        return float_addresses(self.x) - self.origin

    def numbers(self, addresses: Integers) -> Integers:
        """Which unknown is at each address, or -1."""
        return looked_up(self.addresses, np.arange(self.count), addresses, -1)
