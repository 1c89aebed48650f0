"""The chain rule on sparse factors, with SciPy, for launches that load what others have computed from `x`.

If a launch loads `u`, whose Jacobian by `x` is `J`, its blocks `H` add `transpose(J) H J` to the Hessian. The curvature
of `u` itself is in the blocks of the launch that wrote it, since those are weighted by the gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy import sparse

from treadle.hessians.addresses import ABSENT, Integers, Unknowns, element_addresses, positions_in
from treadle.hessians.assembly import Pattern, Term, projected, zero_term
from treadle.hessians.launches import MAX_ENTRIES, Chunk, Elements
from treadle.runtime.api.array import array
from treadle.runtime.memory.regions import Region, contents

Matrix = Any


class Factors:
    """The derivatives of one launch, by the distinct floats that it loads."""

    def __init__(self, elements: Elements) -> None:
        self._elements = elements
        self.inputs, columns = np.unique(elements.addresses, return_inverse=True)
        self._columns = columns.reshape(elements.addresses.shape)
        self.hessian: Matrix | None = None
        self.jacobian: Matrix | None = None
        self.outputs = elements.outputs
        self.stored = elements.stored()

    def find_hessian(self, chunks: Iterable[Chunk], project: bool) -> None:
        if project:
            numbers = np.where(self._elements.addresses == ABSENT, -1, self._columns).astype(np.int32)
            chunks = projected(chunks, array(numbers, device=self._elements.device))
        self.hessian = self._matrix(chunks, len(self.inputs), lambda direction, e: self._columns[direction, e])

    def find_jacobian(self) -> None:
        elements = self._elements
        first_output = np.repeat(elements.starts[1][:-1], np.diff(elements.starts[0]))
        every = self._matrix(elements.jacobians(), len(self.outputs), lambda output, e: first_output[e] + output)
        surviving = np.flatnonzero(np.broadcast_to(elements.surviving(), self.outputs.shape))
        self.jacobian, self.outputs = every[surviving], self.outputs[surviving]

    def _matrix(self, chunks: Iterable[Chunk], height: int, row_of: Callable[[Any, Any], Any]) -> Matrix:
        parts = [(np.zeros(0), np.zeros(0, np.int64), np.zeros(0, np.int64))]
        count = 0
        for chunk in chunks:
            blocks = contents(chunk.blocks).view(chunk.blocks.dtype.storage)[..., : chunk.count]
            is_entry = blocks != 0
            direction, unknown, element = np.nonzero(is_entry)
            element += chunk.first
            parts.append((blocks[is_entry], row_of(direction, element), self._columns[unknown, element]))
            _check_size(count := count + len(element))
        values, rows, columns = map(np.concatenate, zip(*parts))
        is_real = rows < height  # A thread with fewer outputs than the others may give NaN for those that it lacks.
        return sparse.csr_array((values[is_real], (rows[is_real], columns[is_real])), (height, len(self.inputs)))


class Chain:
    """Follows the launches from first to last, with the Jacobian by `x` of each float that depends on it."""

    def __init__(self, unknowns: Unknowns) -> None:
        self._unknowns = unknowns
        order = np.argsort(unknowns.addresses)
        self._addresses = unknowns.addresses[order]
        self._jacobian = _selection(order, unknowns.count)
        self._hessian = sparse.csr_array((unknowns.count, unknowns.count))

    def follow(self, factors: Factors) -> None:
        inputs = _selection(positions_in(self._addresses, factors.inputs), len(self._addresses)) @ self._jacobian
        if factors.hessian is not None:
            self._hessian += _product(inputs.T.tocsr(), _product(factors.hessian, inputs))
        if factors.jacobian is not None:
            self._keep(~np.isin(self._addresses, factors.stored))
            rows = sparse.vstack([self._jacobian, _product(factors.jacobian, inputs)], format="csr")
            self._addresses, places = np.unique(np.append(self._addresses, factors.outputs), return_inverse=True)
            self._jacobian = _selection(places, len(self._addresses)).T.tocsr() @ rows

    def clear(self, region: Region) -> None:
        """Constants have been written there."""
        starts = np.sort(element_addresses(region)) - self._unknowns.origin
        if starts.size:
            distance = self._addresses - starts[np.maximum(np.searchsorted(starts, self._addresses, "right") - 1, 0)]
            self._keep((distance < 0) | (distance >= region._layout.item_size))

    def _keep(self, is_kept: Any) -> None:
        self._addresses, self._jacobian = self._addresses[is_kept], self._jacobian[np.flatnonzero(is_kept)]

    def term(self) -> Term:
        unknowns = self._unknowns
        size = unknowns.x.size
        blocks = sparse.bsr_array(self._hessian, blocksize=(unknowns.block_size,) * 2)
        keys = np.repeat(np.arange(size, dtype=np.int64), np.diff(blocks.indptr)) * size + blocks.indices
        term = zero_term(unknowns, Pattern(size, [keys], unknowns.device))
        values = np.zeros((term.values.size, *blocks.blocksize), unknowns.scalar.storage)
        values[np.searchsorted(term.pattern.keys, keys)] = blocks.data
        term.values.assign(values.ravel() if unknowns.block_size == 1 else values)
        return term


def _selection(positions: Integers, count: int) -> Matrix:
    """The matrix that picks some of `count` rows. A position of -1 gives a row of zeros."""
    is_found = positions >= 0
    offsets = np.append(0, np.cumsum(is_found))
    return sparse.csr_array((np.ones(offsets[-1]), positions[is_found], offsets), (len(positions), count))


def _product(a: Matrix, b: Matrix) -> Matrix:
    _check_size(min(int(np.diff(b.indptr)[a.indices].sum(dtype=np.int64)), a.shape[0] * b.shape[1]))
    return a @ b


def _check_size(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise MemoryError(
            f"this Hessian would take {entries:,} entries or more. A function of a sum over many elements, such as "
            "its square, makes a Hessian dense: use `hvp`, or leave that function out if it does not move the minimum."
        )
