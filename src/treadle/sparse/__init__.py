"""Sparse matrices of blocks, whose operations are launches and so are differentiable in the values.

An operation first finds its result's pattern (`patterns`), which has no derivative. Ordinary kernels then fill in the
values, by looking blocks up in the patterns. Start at `matrix`.
"""

from treadle.sparse.algebra import (
    bsr_assign,
    bsr_axpy,
    bsr_axpy_work_arrays,
    bsr_compress,
    bsr_copy,
    bsr_scale,
    bsr_set_transpose,
    bsr_transposed,
)
from treadle.sparse.diagonals import bsr_diag, bsr_get_diag, bsr_identity, bsr_set_diag, bsr_set_identity
from treadle.sparse.exchange import from_scipy, to_scipy
from treadle.sparse.kernels import BSR_STATUS_ROW_CAPACITY_EXCEEDED, BSR_STATUS_SUCCESS, bsr_block_index, bsr_row_index
from treadle.sparse.matrix import BsrMatrix, bsr_matrix_t
from treadle.sparse.products import bsr_mm, bsr_mm_work_arrays, bsr_mv
from treadle.sparse.triplets import BsrTripletMap, bsr_from_triplets, bsr_set_from_mapped_values, bsr_set_from_triplets
from treadle.sparse.zeros import bsr_set_zero, bsr_zeros

__all__ = [
    "BSR_STATUS_ROW_CAPACITY_EXCEEDED",
    "BSR_STATUS_SUCCESS",
    "BsrMatrix",
    "BsrTripletMap",
    "bsr_assign",
    "bsr_axpy",
    "bsr_axpy_work_arrays",
    "bsr_block_index",
    "bsr_compress",
    "bsr_copy",
    "bsr_diag",
    "bsr_from_triplets",
    "bsr_get_diag",
    "bsr_identity",
    "bsr_matrix_t",
    "bsr_mm",
    "bsr_mm_work_arrays",
    "bsr_mv",
    "bsr_row_index",
    "bsr_scale",
    "bsr_set_diag",
    "bsr_set_from_mapped_values",
    "bsr_set_from_triplets",
    "bsr_set_identity",
    "bsr_set_transpose",
    "bsr_set_zero",
    "bsr_transposed",
    "bsr_zeros",
    "from_scipy",
    "to_scipy",
]
