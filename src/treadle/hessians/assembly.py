"""Adding blocks into a sparse matrix on their device, by a pattern that is kept while the addresses stay the same."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from treadle.hessians.addresses import Integers, Unknowns, positions_in
from treadle.hessians.kernels import add_at, add_transpose, adding_blocks, project_blocks
from treadle.hessians.launches import Chunk
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty_like, zeros
from treadle.runtime.api.launching import launch
from treadle.runtime.memory.layout import MAX_EXTENT, layout_of
from treadle.sparse.matrix import as_blocks
from treadle.types.composites import matrix, scalar_of
from treadle.types.named import vec2i


def _table(numbers: Integers, device: Any) -> array[Any]:
    return array(numbers.astype(np.int32), device=device)


class Pattern:
    """Which blocks a square matrix has: those with the `keys`, which are `row * size + column`, and the diagonal."""

    def __init__(self, size: int, keys: Iterable[Integers], device: Any) -> None:
        self.size = size
        self.device = device
        every = np.sort(np.concatenate([np.arange(size, dtype=np.int64) * (size + 1), *keys]))
        self.keys: Integers = every[np.append(True, every[1:] != every[:-1])] if size else every

    @cached_property
    def offsets(self) -> array[Any]:
        starts = np.searchsorted(self.keys, np.arange(self.size + 1, dtype=np.int64) * self.size)
        return _table(starts, self.device)

    @cached_property
    def columns(self) -> array[Any]:
        return _table(self.keys % max(self.size, 1), self.device)


class Term(NamedTuple):
    """A part of a Hessian."""

    pattern: Pattern
    values: array[Any]


def zero_term(unknowns: Unknowns, pattern: Pattern) -> Term:
    return Term(pattern, zeros(len(pattern.keys), unknowns.block_type, pattern.device))


def total(unknowns: Unknowns, terms: Sequence[Term]) -> Term:
    """It may take the place of one of the terms."""
    size, device = unknowns.x.size, unknowns.device
    if not terms:
        return zero_term(unknowns, Pattern(size, [], device))
    *others, result = sorted(terms, key=lambda term: len(term.pattern.keys))
    places = [positions_in(result.pattern.keys, term.pattern.keys) for term in others]
    if any((found < 0).any() for found in places):
        others.append(result)
        result = zero_term(unknowns, Pattern(size, [term.pattern.keys for term in terms], device))
        places = [positions_in(result.pattern.keys, term.pattern.keys) for term in others]
    for term, found in zip(others, places):
        launch(add_at, len(found), [term.values, _table(found, device), result.values])
    return result


def projected(chunks: Iterable[Chunk], numbers: array[Any]) -> Iterator[Chunk]:
    """`numbers` tells an element's unknowns apart, and is negative for constants."""
    vectors = None
    for chunk in chunks:
        blocks = chunk.blocks
        vectors = empty_like(blocks) if vectors is None else vectors
        launch(project_blocks, chunk.count, [blocks, numbers, chunk.first, blocks.dtype(blocks.dtype.epsilon), vectors])
        yield chunk


class Assembly:
    """Where the blocks of one launch go, if its elements load nothing that varies but `x`.

    The adds conflict, and so run on one core. They fill only the upper triangle, to which its transpose is then added.
    """

    def __init__(self, unknowns: Unknowns, addresses: Integers) -> None:
        self._key = unknowns.x._layout, unknowns.device
        self._addresses = addresses
        numbers = unknowns.numbers(addresses)
        size, whole = unknowns.x.size, unknowns.block_size
        self._step = step = whole if _are_whole_elements(numbers, whole) else 1
        """So many rows go into the matrix together."""
        pairs = np.triu_indices(len(numbers) // step)
        first, second = (numbers[::step][side] for side in pairs)
        low, high = np.minimum(first, second), np.maximum(first, second)
        is_present = low >= 0
        keys = (low // whole * size + high // whole)[is_present]
        upper = Pattern(size, [keys], unknowns.device).keys
        self._upper_count = len(upper)
        if 4 * len(upper) * (whole // step) ** 2 > MAX_EXTENT:
            raise MemoryError(f"this Hessian has about {2 * len(upper):,} blocks, which are too many")
        slots = np.full(low.shape, -1)
        slots[is_present] = np.searchsorted(upper, keys)
        if step != whole:
            slots = (slots * whole + low % whole) * whole + high % whole
        slots = np.where(is_present, 2 * slots + (first > second), -1)
        self.pattern = Pattern(size, [upper, upper % size * size + upper // size], unknowns.device)
        self.numbers = _table(numbers, unknowns.device)
        self._slots = _table(slots, unknowns.device)
        self._sources = _table(self._mirrored(upper), unknowns.device)
        self._pairs: array[Any] = array(np.stack(pairs, 1), vec2i, device=unknowns.device)

    def _mirrored(self, upper: Integers) -> Integers:
        """The sources for `add_transpose`."""
        size = self.pattern.size
        rows, columns = np.divmod(self.pattern.keys, size)
        positions = np.searchsorted(upper, np.minimum(rows, columns) * size + np.maximum(rows, columns))
        sources: Integers = 4 * positions + (rows <= columns) + 2 * (rows >= columns)
        return sources

    def fits(self, unknowns: Unknowns, addresses: Integers) -> bool:
        return self._key == (unknowns.x._layout, unknowns.device) and np.array_equal(self._addresses, addresses)

    def term(self, unknowns: Unknowns, chunks: Iterable[Chunk]) -> Term:
        upper = zeros(self._upper_count, unknowns.block_type, unknowns.device)
        squares = _as_squares(upper, self._step)
        for chunk in chunks:
            arguments = [chunk.blocks, self._pairs, self._slots, chunk.first, squares]
            launch(adding_blocks(self._step), (len(self._pairs), chunk.count), arguments)
        values = upper._new(layout_of(upper.dtype, self._sources.shape), unknowns.device, is_zeroed=False)
        launch(add_transpose, len(values), [as_blocks(upper), self._sources, as_blocks(values)])
        return Term(self.pattern, values)


def _as_squares(values: array[Any], size: int) -> array[Any]:
    dtype = matrix((size, size), scalar_of(values.dtype))
    return values._view([values.size * values.dtype._size_ // dtype._size_], None, dtype=dtype)


def _are_whole_elements(numbers: Integers, size: int) -> bool:
    if len(numbers) % size:
        return False
    groups = numbers.reshape(len(numbers) // size, size, -1)
    first = groups[:, :1]
    return bool(np.all(groups == np.where(first < 0, -1, first - first % size + np.arange(size)[:, None])))


def assembly_for(unknowns: Unknowns, addresses: Integers, recent: deque[Assembly]) -> Assembly:
    for assembly in tuple(recent):
        if assembly.fits(unknowns, addresses):
            return assembly
    recent.appendleft(assembly := Assembly(unknowns, addresses))
    return assembly
