"""Which blocks a matrix has. All of this is launches, and no derivative passes through it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.runtime.api.creation import empty, full, zeros
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import copy
from treadle.runtime.commands.handlers import active, stack, submit
from treadle.runtime.commands.traces import Call
from treadle.runtime.transforms.recorder import Recorder
from treadle.runtime.transforms.tangents import Tangents
from treadle.sparse import kernels
from treadle.sparse.matrix import Array, BsrMatrix, checked_size, first, open_graph, reserve
from treadle.types.scalars import int32
from treadle.utils.common import building, scratch
from treadle.utils.scans import scan

Structure = tuple[Array, Array | None, Array]
"""The `offsets`, `row_counts` and `columns` of a matrix."""

TOPOLOGIES = ("compact", "masked", "padded")


class Positions(NamedTuple):
    """Of blocks, in any order and with repeats. A row of -1 stands for none."""

    rows: Array
    columns: Array

    def transposed(self) -> Positions:
        rows = empty(len(self.rows), int32, self.rows.device)
        with building():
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


def pattern_of(positions: Positions, nrow: int, ncol: int) -> Pattern:
    """A counting sort by rows, and then a sort within each."""
    count, device = len(positions.rows), positions.rows.device
    ranks, listed = (scratch((count,), int32, device) for _ in range(2))
    with building():
        starts = zeros(nrow + 1, int32, device)
        kernel, threads = (kernels.rank_in_order, 1) if device.is_cpu else (kernels.rank_in_rows, count)
        launch(kernel, threads, [positions.rows, starts, ranks])
        scan(starts, starts, inclusive=False)
        launch(kernels.list_by_row, count, [*positions, ranks, starts, listed])
        return pattern_of_rows(starts, listed, ncol)


def pattern_of_rows(starts: Array, listed: Array, ncol: int) -> Pattern:
    """`listed` has the columns of each row, in any order and with repeats."""
    counts = zeros(len(starts), int32, starts.device)
    launch(kernels.sort_rows, len(starts) - 1, [starts, listed, counts])
    return _packed(starts, listed, counts, ncol)


def union(one: Structure, other: Structure, nrow: int, ncol: int) -> Pattern:
    device = one[0].device
    starts = scratch((nrow,), int32, device)
    listed = scratch((checked_size("the blocks of two matrices", len(one[2]) + len(other[2])),), int32, device)
    with building():
        counts = zeros(nrow + 1, int32, device)
        launch(kernels.merge_rows, nrow, [*one, *other, starts, listed, counts])
        return _packed(starts, listed, counts, ncol)


def _packed(starts: Array, listed: Array, counts: Array, ncol: int) -> Pattern:
    nrow = len(counts) - 1
    scan(counts, counts, inclusive=False)
    columns = empty(min(len(listed), nrow * ncol), int32, listed.device)
    launch(kernels.pack_rows, nrow, [starts, listed, counts, columns])
    return Pattern(counts, columns)


def set_pattern(target: BsrMatrix[Any], pattern: Pattern, topology: str) -> None:
    """The values are left to the caller."""
    device = target.device
    with building():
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


def structure(source: BsrMatrix[Any]) -> Structure:
    return source.offsets, source.row_counts, first(source.columns, source.nnz)


def matching_slots(source: BsrMatrix[Any], target: BsrMatrix[Any]) -> Array:
    """The slot in `source` of each block of `target`."""
    with building():
        slots = full(target.nnz, -1, int32, target.device)
        launch(kernels.match_rows, target.nrow, [*structure(target), *structure(source), slots])
    return slots


def slots_in(source: BsrMatrix[Any], positions: Positions, slots: Array | None = None) -> Array:
    if slots is None:
        slots = empty(len(positions.rows), int32, source.device)
    with building():
        launch(kernels.find_slots, len(slots), [*positions, *structure(source), slots])
    return slots


def drop_zeros(rows: Array, values: Array) -> None:
    """A zero may have a derivative, which would be lost with its block. So all stay while one is being taken."""
    if _is_differentiating():
        return
    keeps_zeros = None
    if open_graph():  # A tape may be open at a replay.
        keeps_zeros = flag = empty(1, int32, rows.device)
        submit(Call("pruning", lambda: flag.fill_(int(_is_differentiating())), (), [flag]))
    with building():
        launch(kernels.drop_zeros, len(rows), [values, keeps_zeros, rows])


def _is_differentiating() -> bool:
    """The body of a captured loop is recorded only later, by a tape that lies below its capture."""
    return any(not recorder.is_paused for recorder in active(Recorder)) or bool(active(Tangents))
