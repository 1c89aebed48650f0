"""Which blocks a matrix has. All of this is launches and a sort, and no derivative passes through it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.runtime.api.creation import empty, zeros
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import copy
from treadle.runtime.commands.handlers import active, is_tracing, stack, submit
from treadle.runtime.commands.traces import Call
from treadle.runtime.transforms.tangents import Tangents
from treadle.sparse import kernels
from treadle.sparse.matrix import Array, BsrMatrix, constant, first, reserve
from treadle.types.scalars import int32, int64
from treadle.utils import array_scan, radix_sort_pairs

TOPOLOGIES = ("compact", "masked", "padded")


class Positions(NamedTuple):
    """Of blocks, in any order and with repeats. A row of -1 stands for none."""

    rows: Array
    columns: Array

    def transposed(self) -> Positions:
        rows = empty(len(self.rows), int32, self.rows.device)
        with constant():
            launch(kernels.columns_in_use, len(rows), [*self, rows])
        return Positions(rows, self.rows)


class Pattern(NamedTuple):
    """Compact and sorted. `columns` may be longer than `offsets` says."""

    offsets: Array
    columns: Array

    def trimmed(self) -> Pattern:
        """Only a graph must keep room for what later replays may find."""
        if stack.top.is_deferred:
            return self
        return Pattern(self.offsets, first(self.columns, int(self.offsets[-1:]._values()[0])))


def checked_topology(topology: str | None, allowed: Sequence[str] = TOPOLOGIES) -> str:
    if topology is not None and topology not in allowed:
        raise ValueError(f"`topology` must be {' or '.join(map(repr, allowed))}, not {topology!r}")
    return topology or "compact"


def positions_of(source: BsrMatrix[Any]) -> Positions:
    return Positions(source.uncompress_rows(), first(source.columns, source.nnz))


def joined(one: Positions, other: Positions) -> Positions:
    both = Positions(*(empty(len(one.rows) + len(other.rows), int32, one.rows.device) for _ in one))
    with constant():
        for target, start, end in zip(both, one, other):
            copy(target[: len(start)], start)
            copy(target[len(start) :], end)
    return both


def pattern_of(positions: Positions, nrow: int, ncol: int) -> Pattern:
    count, device = len(positions.rows), positions.rows.device
    pattern = Pattern(empty(nrow + 1, int32, device), empty(min(count, nrow * ncol), int32, device))
    shift = max(ncol - 1, 0).bit_length()
    keys = empty(count, int64, device)
    with constant():
        marks = zeros(count + 1, int32, device)
        launch(kernels.sort_keys, count, [*positions, nrow, shift, keys])
        radix_sort_pairs(keys, marks, count, end_bit=shift + nrow.bit_length())
        launch(kernels.mark_blocks, count, [keys, nrow, shift, marks])
        array_scan(marks, marks, inclusive=False)
        launch(kernels.list_columns, count, [keys, shift, marks, pattern.columns])
        launch(kernels.list_offsets, nrow + 1, [keys, shift, marks, pattern.offsets])
    return pattern


def set_pattern(target: BsrMatrix[Any], pattern: Pattern, topology: str) -> None:
    """The values are left to the caller."""
    device = target.device
    with constant():
        if topology == "compact":
            target.row_counts = None
            target.nnz = len(pattern.columns)
            reserve(target, target.nnz)
            copy(first(target.offsets, target.nrow + 1), pattern.offsets)
            copy(first(target.columns, target.nnz), pattern.columns)
            return
        if target.row_counts is None:
            target.row_counts = empty(target.nrow, int32, device)
        if target.status is None:
            target.status = empty(1, int32, device)
        arrays = target.offsets, target.row_counts, target.columns, target.status
        launch(kernels.fit_rows, target.nrow, [*pattern, *arrays])


def set_positions(target: BsrMatrix[Any], positions: Positions, topology: str) -> None:
    set_pattern(target, pattern_of(positions, target.nrow, target.ncol).trimmed(), topology)


def structure(source: BsrMatrix[Any]) -> tuple[Array, Array | None, Array]:
    """In the order in which kernels take them."""
    return source.offsets, source.row_counts, source.columns


def slots_in(source: BsrMatrix[Any], positions: Positions, slots: Array | None = None) -> Array:
    if slots is None:
        slots = empty(len(positions.rows), int32, source.device)
    with constant():
        launch(kernels.find_slots, len(slots), [*positions, *structure(source), slots])
    return slots


def drop_zeros(rows: Array, values: Array) -> None:
    """A zero may have a derivative, which would be lost with its block. So all stay while one is being taken."""
    if _is_differentiating():
        return
    keeps_zeros = None
    if stack.top.is_deferred and not is_tracing():  # A tape may be open at a replay.
        keeps_zeros = flag = empty(1, int32, rows.device)
        submit(Call("pruning", lambda: flag.fill_(int(_is_differentiating())), (), [flag]))
    with constant():
        launch(kernels.drop_zeros, len(rows), [values, keeps_zeros, rows])


def _is_differentiating() -> bool:
    return stack.top.records or bool(active(Tangents))
