"""Adding blocks into a sparse matrix on their device, by a pattern that is kept while the addresses stay the same."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from treadle.hessians.addresses import Integers, Unknowns, positions_in
from treadle.hessians.kernels import add_at, adding_blocks, project_blocks
from treadle.hessians.launches import Chunk
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty_like, zeros
from treadle.runtime.api.launching import launch
from treadle.runtime.memory.layout import MAX_EXTENT, layout_of
from treadle.types.composites import matrix
from treadle.types.scalars import int32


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
        return array(starts.astype(np.int32), device=self.device)

    @cached_property
    def columns(self) -> array[Any]:
        return array((self.keys % max(self.size, 1)).astype(np.int32), device=self.device)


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
        launch(add_at, len(found), [term.values, array(found.astype(np.int32), device=device), result.values])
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
    """Where the blocks of one launch go, if its elements load nothing that varies but `x`."""

    def __init__(self, unknowns: Unknowns, addresses: Integers) -> None:
        self._key = unknowns.x._layout, unknowns.device
        self._addresses = addresses
        numbers = unknowns.numbers(addresses)
        size, whole = unknowns.x.size, unknowns.block_size
        self._step = step = whole if _are_whole_elements(numbers, whole) else 1
        """So many rows go into the matrix together."""
        rows, within = np.divmod(numbers[::step], whole)
        is_present = (rows[:, None] >= 0) & (rows >= 0)
        keys = (rows[:, None] * size + rows)[is_present]
        self.pattern = Pattern(size, [keys], unknowns.device)
        if len(self.pattern.keys) * (whole // step) ** 2 > MAX_EXTENT:
            raise MemoryError(f"this Hessian has {len(self.pattern.keys):,} blocks, which are too many")
        slots = np.full(is_present.shape, -1, np.int32)
        slots[is_present] = np.searchsorted(self.pattern.keys, keys)
        if step != whole:
            slots = np.where(is_present, (slots * whole + within[:, None]) * whole + within, -1).astype(np.int32)
        self._slots: array[Any] = array(slots, int32, device=unknowns.device)
        self.numbers: array[Any] = array(numbers.astype(np.int32), int32, device=unknowns.device)

    def fits(self, unknowns: Unknowns, addresses: Integers) -> bool:
        return self._key == (unknowns.x._layout, unknowns.device) and np.array_equal(self._addresses, addresses)

    def term(self, unknowns: Unknowns, chunks: Iterable[Chunk]) -> Term:
        term = zero_term(unknowns, self.pattern)
        values, step = term.values, self._step
        layout = layout_of(matrix((step, step), unknowns.scalar), [values.size * (unknowns.block_size // step) ** 2])
        squares = values._on(layout, values._memory, values._address)
        for chunk in chunks:
            launch(
                adding_blocks(step, len(self._slots)), chunk.count, [chunk.blocks, self._slots, chunk.first, squares]
            )
        return term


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
