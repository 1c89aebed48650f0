"""Matrices without blocks, and the room in the rows of padded ones."""

from __future__ import annotations

from typing import Any

from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty, zeros
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import copy
from treadle.runtime.commands.handlers import stack
from treadle.runtime.devices.device import DeviceLike
from treadle.sparse import kernels
from treadle.sparse.matrix import (
    Array,
    BsrMatrix,
    blocks,
    check_indices,
    check_matrices,
    checked_size,
    first,
    new_matrix,
    reserve,
    resize,
)
from treadle.sparse.patterns import checked_topology
from treadle.types.scalars import int32
from treadle.utils import array_scan
from treadle.utils.common import building


def bsr_zeros(
    rows_of_blocks: int,
    cols_of_blocks: int,
    block_type: Any,
    device: DeviceLike = None,
    *,
    topology: str | None = None,
    row_capacity: int | Array | None = None,
    nnz_capacity: int | None = None,
) -> BsrMatrix[Any]:
    """Return a matrix without blocks. With a `row_capacity` it is padded, as `bsr_set_zero` describes."""
    topology = checked_topology(topology or (None if row_capacity is None else "padded"), ("compact", "padded"))
    made = new_matrix(rows_of_blocks, cols_of_blocks, block_type, device)
    made.offsets._clear_at_each_replay()
    bsr_set_zero(made, topology=topology, row_capacity=row_capacity, nnz_capacity=nnz_capacity)
    return made


def bsr_set_zero(
    bsr: BsrMatrix[Any],
    rows_of_blocks: int | None = None,
    cols_of_blocks: int | None = None,
    *,
    topology: str = "compact",
    row_capacity: int | Array | None = None,
    nnz_capacity: int | None = None,
) -> None:
    """Remove all blocks, and perhaps change the size. With the `topology` `"masked"`, set the blocks to zero instead.

    With `"padded"` each row keeps its room, or gets room for `row_capacity` blocks: a number, or an array with one for
    each row. `nnz_capacity` is room for all rows together, and spares reading such an array's sum.
    """
    check_matrices(bsr=bsr)
    nrow = bsr.nrow if rows_of_blocks is None else checked_size("rows_of_blocks", rows_of_blocks)
    ncol = bsr.ncol if cols_of_blocks is None else cols_of_blocks
    topology = checked_topology(topology)
    if row_capacity is not None and topology != "padded":
        raise ValueError(f"`row_capacity` needs the `topology` 'padded', not {topology!r}")
    if topology == "masked":
        if (nrow, ncol) != (bsr.nrow, bsr.ncol):
            raise ValueError("with the `topology` 'masked', a matrix cannot change its size")
        launch(kernels.clear, bsr.nnz, [blocks(bsr)])
        return
    least = 0 if nnz_capacity is None else checked_size("nnz_capacity", nnz_capacity)
    with building():
        if topology == "compact":
            resize(bsr, nrow, ncol)
            bsr.offsets.zero_()
            bsr.row_counts = None
            bsr.nnz = 0
        else:
            _empty_rows(bsr, nrow, ncol, row_capacity, nnz_capacity)
    reserve(bsr, max(bsr.nnz, least))


def _empty_rows(bsr: BsrMatrix[Any], nrow: int, ncol: int, row_capacity: Any, nnz_capacity: int | None) -> None:
    capacities = None
    if isinstance(row_capacity, array):
        capacities = _checked_capacities(row_capacity, nrow, bsr, nnz_capacity)
    elif row_capacity is not None:
        bsr.nnz = checked_size("row_capacity", nrow * checked_size("row_capacity", row_capacity))
    elif nrow > bsr.nrow:
        capacities = zeros(nrow + 1, int32, bsr.device)
        copy(capacities[: bsr.nrow], bsr.offsets[1 : bsr.nrow + 1] - bsr.offsets[: bsr.nrow])
    resize(bsr, nrow, ncol)
    if capacities is not None:
        array_scan(capacities, first(bsr.offsets, nrow + 1), inclusive=False)
    elif row_capacity is not None:
        launch(kernels.multiples, nrow + 1, [row_capacity, bsr.offsets])
    if isinstance(row_capacity, array):
        bsr.nnz = bsr.nnz_sync() if nnz_capacity is None else nnz_capacity
    if bsr.row_counts is None or bsr.row_counts.size < nrow:
        bsr.row_counts = empty(nrow, int32, bsr.device)
    if bsr.status is None:
        bsr.status = empty(1, int32, bsr.device)
    bsr.row_counts.zero_()


def _checked_capacities(row_capacity: Array, nrow: int, bsr: BsrMatrix[Any], nnz_capacity: int | None) -> Array:
    check_indices("row_capacity", row_capacity, bsr.device)
    if row_capacity.size != nrow:
        raise ValueError(f"`row_capacity` must have an element for each of {nrow} rows, but has {row_capacity.size}")
    if nnz_capacity is None and stack.top.is_deferred:
        raise RuntimeError("in a graph or under `jit`, an array as `row_capacity` needs `nnz_capacity`")
    capacities = zeros(nrow + 1, int32, bsr.device)
    launch(kernels.checked_capacities, nrow, [row_capacity, capacities])
    return capacities
