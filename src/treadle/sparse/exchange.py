"""Copies to and from SciPy's sparse matrices."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from treadle.runtime.api.array import array
from treadle.runtime.devices.device import DeviceLike
from treadle.sparse.matrix import BsrMatrix, block_type_of, bsr_matrix_t, check_matrices, checked_size, shown
from treadle.types.generics import as_type
from treadle.types.scalars import HALVES, dtype_from_numpy, int32


def scipy_sparse() -> ModuleType:
    try:
        import scipy.sparse
    except ImportError as error:
        raise ImportError("this needs SciPy: install `treadle[scipy]`") from error
    return scipy.sparse  # type: ignore[no-any-return]


def from_scipy(
    matrix: Any,
    block_shape: tuple[int, int] | None = None,
    scalar_type: Any = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> BsrMatrix[Any]:
    """Copy a sparse matrix of SciPy's, in any format. By default the blocks and the type of number are its own."""
    scipy = scipy_sparse()
    if not scipy.issparse(matrix) or matrix.ndim != 2:
        raise TypeError(f"`matrix` must be one of SciPy's sparse matrices, not {shown(matrix)}")
    if matrix.dtype.kind not in "fiu":
        raise TypeError(f"`matrix` must hold real numbers, not {matrix.dtype}")
    shape = tuple(block_shape or getattr(matrix, "blocksize", (1, 1)))
    if len(shape) != 2 or min(shape) < 1 or any(size % extent for size, extent in zip(matrix.shape, shape)):
        raise ValueError(f"`block_shape` must divide the shape of the matrix, {matrix.shape}, but is {shape}")
    rows = matrix.tocsr(copy=True)
    rows.sum_duplicates()
    if shape != (1, 1):
        rows = rows.tobsr(shape)
        rows.sort_indices()
    block_type = block_type_of(shape, dtype_from_numpy(matrix.dtype) if scalar_type is None else as_type(scalar_type))
    made: BsrMatrix[Any] = bsr_matrix_t(block_type)()
    made.nrow = checked_size("the number of rows", matrix.shape[0] // shape[0])
    made.ncol = checked_size("the number of columns", matrix.shape[1] // shape[1])
    made.nnz = checked_size("the number of blocks", len(rows.indices))
    made.offsets = array(rows.indptr.astype(np.int32), int32, device=device)
    made.columns = array(rows.indices.astype(np.int32), int32, device=device)
    made.values = array(rows.data, block_type, device=device, requires_grad=requires_grad)
    return made


def to_scipy(A: BsrMatrix[Any]) -> Any:
    """Return a copy as SciPy's `bsr_array`, or as a `csr_array` if the blocks are numbers."""
    check_matrices(A=A)
    scipy = scipy_sparse()
    offsets = A.offsets._values()[: A.nrow + 1].copy()
    used: Any = slice(0, offsets[-1])
    if A.row_counts is not None:
        counts = A.row_counts._values()[: A.nrow]
        ends = np.cumsum(counts, dtype=np.int32)
        used = np.arange(counts.sum()) + np.repeat(offsets[:-1] - (ends - counts), counts)
        offsets[0], offsets[1:] = 0, ends
    values = A.values._values()[used]
    values = values.astype(np.float32) if A.scalar_type in HALVES else values.copy()
    columns = A.columns._values()[used].copy()
    is_sound = offsets[0] == 0 and offsets[-1] == len(columns) == len(values) and (np.diff(offsets) >= 0).all()
    if not is_sound or (len(columns) and not 0 <= columns.min() <= columns.max() < A.ncol):  # SciPy would crash.
        raise IndexError("the `offsets` or the `columns` of `A` lead outside the matrix")
    if A.block_size == 1:
        return scipy.csr_array((values.reshape(-1), columns, offsets), A.shape)
    return scipy.bsr_array((values, columns, offsets), A.shape)
