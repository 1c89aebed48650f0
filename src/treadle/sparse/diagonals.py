"""Diagonal matrices, and the diagonals of others."""

from __future__ import annotations

from typing import Any

import numpy as np

from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import copy
from treadle.runtime.devices.device import DeviceLike
from treadle.sparse import kernels
from treadle.sparse.matrix import (
    Array,
    BsrMatrix,
    as_blocks,
    blocks,
    check_device,
    check_matrices,
    first,
    new_matrix,
    reserve,
    resize,
    shown,
    values_to_write,
)
from treadle.sparse.patterns import Positions, slots_in
from treadle.types.generics import type_name
from treadle.types.scalars import int32, is_scalar
from treadle.types.values import type_of
from treadle.utils.common import building


def bsr_get_diag(A: BsrMatrix[Any], out: Array | None = None) -> Array:
    """Return the blocks on the diagonal, in `out` if that is given."""
    check_matrices(A=A)
    length = min(A.nrow, A.ncol)
    if out is None:
        out = empty(length, A.dtype, A.device, A.requires_grad)
    _check_diagonal("out", out, A, length)
    indices = empty(length, int32, A.device)
    with building():
        launch(kernels.multiples, length, [1, indices])
    slots = slots_in(A, Positions(indices, indices))
    launch(kernels.take, length, [blocks(A), slots, A.scalar_type(1), as_blocks(out)])
    return out


def bsr_set_diag(
    A: BsrMatrix[Any], diag: Any, rows_of_blocks: int | None = None, cols_of_blocks: int | None = None
) -> None:
    """Make a matrix diagonal. `diag` is an array of blocks, one block for all, or None to set only the pattern.

    If only one size is given, the matrix is square. If none is, it takes that of the array, or else keeps its own.
    """
    check_matrices(A=A)
    sizes = [size for size in (rows_of_blocks, cols_of_blocks) if size is not None]
    sizes = sizes or ([len(diag)] if isinstance(diag, array) else [A.nrow, A.ncol])
    length = min(sizes)
    if isinstance(diag, array):
        _check_diagonal("diag", diag, A, length)
    resize(A, sizes[0], sizes[-1])
    reserve(A, length)
    A.nnz = length
    A.row_counts = None
    with building():
        launch(kernels.diagonal_offsets, A.nrow + 1, [length, A.offsets])
        launch(kernels.multiples, length, [1, A.columns])
    if isinstance(diag, array):
        copy(values_to_write(A, diag), as_blocks(first(diag, length)))
    elif diag is not None:
        first(A.values, length).fill_(diag)


def bsr_diag(
    diag: Any = None,
    rows_of_blocks: int | None = None,
    cols_of_blocks: int | None = None,
    block_type: Any = None,
    device: DeviceLike = None,
) -> BsrMatrix[Any]:
    """Return a diagonal matrix, as `bsr_set_diag` describes. `block_type` is needed only without `diag`."""
    if isinstance(diag, array):
        block_type, device = diag.dtype, diag.device
    elif rows_of_blocks is None and cols_of_blocks is None:
        raise ValueError("unless `diag` is an array, `rows_of_blocks` or `cols_of_blocks` must give the size")
    elif block_type is None and (block_type := type_of(diag)) is None:
        raise ValueError(f"`block_type` is needed, since `diag` is {shown(diag)}")
    bsr_set_diag(made := new_matrix(0, 0, block_type, device), diag, rows_of_blocks, cols_of_blocks)
    return made


def bsr_set_identity(A: BsrMatrix[Any], rows_of_blocks: int | None = None) -> None:
    """Make a matrix the identity, and with `rows_of_blocks` square."""
    check_matrices(A=A)
    height, width = A.block_shape
    if height != width:
        raise ValueError(f"an identity needs square blocks, not {type_name(A.dtype)}")
    bsr_set_diag(A, 1 if is_scalar(A.dtype) else A.dtype(np.eye(height)), rows_of_blocks)


def bsr_identity(rows_of_blocks: int, block_type: Any, device: DeviceLike = None) -> BsrMatrix[Any]:
    """Return an identity matrix."""
    bsr_set_identity(made := new_matrix(rows_of_blocks, rows_of_blocks, block_type, device))
    return made


def _check_diagonal(name: str, diagonal: object, A: BsrMatrix[Any], length: int) -> None:
    if not isinstance(diagonal, array) or diagonal.ndim != 1 or diagonal.dtype is not A.dtype or len(diagonal) < length:
        wanted = f"a 1-D array of at least {length} blocks of {type_name(A.dtype)}"
        raise ValueError(f"`{name}` must be {wanted}, not {shown(diagonal)}")
    check_device(name, diagonal, A.device)
