"""Jacobi preconditioners. A solution does not depend on its preconditioner, so these are constants."""

from __future__ import annotations

from treadle.runtime.api.creation import empty, empty_like
from treadle.runtime.api.launching import launch
from treadle.solvers import kernels
from treadle.solvers.operators import AnyMatrix, LinearOperator, arrays_of, as_operator, blocks_of, stored_matrix
from treadle.solvers.vectors import EPSILON, Array, check_floats
from treadle.sparse import BsrMatrix, bsr_get_diag
from treadle.sparse.matrix import as_blocks, shape_of
from treadle.types.composites import scalar_of, vector
from treadle.types.generics import type_name
from treadle.types.scalars import HALVES, float64
from treadle.utils.common import building

_BY_NUMBERS = ("diag", "diag_abs")
_BY_BLOCKS = ("block_jacobi_direct", "block_jacobi_sequential", "block_jacobi_tile")


def preconditioner(A: AnyMatrix | LinearOperator, ptype: str = "diag") -> LinearOperator | None:
    """Return an approximate inverse of a matrix, for a solver's `M`.

    `"diag"` inverts the numbers on the diagonal, and `"diag_abs"` their magnitudes. `"block_jacobi_direct"` inverts the
    blocks there, and `"block_jacobi_sequential"` and `"block_jacobi_tile"` those that are symmetric and positive
    definite. What cannot be inverted counts as one. `"id"` gives None.
    """
    if ptype == "id":
        return None
    if ptype not in (*_BY_NUMBERS, *_BY_BLOCKS):
        raise ValueError(
            f"`ptype` must be one of {', '.join(map(repr, ('id', *_BY_NUMBERS, *_BY_BLOCKS)))}, not {ptype!r}"
        )
    operator = as_operator("A", A)
    if (matrix := stored_matrix(operator)) is None:
        raise ValueError(
            "`A` is known only by its `matvec`, and so has no diagonal: pass an array of reciprocals as `M`"
        )
    check_floats("A", origin := arrays_of(matrix)[-1])
    if ptype in _BY_BLOCKS and not isinstance(matrix, BsrMatrix):
        raise ValueError(f"for {ptype!r}, `A` must be a sparse matrix")
    if ptype == "block_jacobi_tile" and operator.scalar_type in HALVES:
        raise ValueError(f"for {ptype!r}, `A` must hold float32 or float64")
    with building():
        blocks = _diagonal_blocks(matrix)
        height, width = shape_of(blocks.dtype)
        if operator.shape[0] != operator.shape[1] or height != width:
            raise ValueError(f"`A` and its blocks must be square, not {operator.shape} and {type_name(operator.dtype)}")
        if ptype in _BY_BLOCKS and height > 1:
            inverse = _inverse_blocks(blocks, must_be_definite=ptype != "block_jacobi_direct")
        else:
            inverse = _reciprocals(blocks, takes_magnitudes=ptype == "diag_abs")
    return as_operator("M", inverse, origin=origin)


def _diagonal_blocks(matrix: AnyMatrix) -> Array:
    if isinstance(matrix, BsrMatrix):
        return as_blocks(bsr_get_diag(matrix))
    blocks = blocks_of(matrix)
    return blocks._view([min(blocks.shape)], [sum(blocks.strides)])


def _reciprocals(blocks: Array, takes_magnitudes: bool) -> Array:
    scalar = scalar_of(blocks.dtype)
    size, _ = shape_of(blocks.dtype)
    diagonal = blocks._view([len(blocks), size], [blocks.strides[0], (size + 1) * scalar._size_], dtype=scalar)
    inverse = empty(len(blocks), scalar if size == 1 else vector(size, scalar), blocks.device)
    launch(
        kernels.reciprocals,
        diagonal.shape,
        [diagonal, takes_magnitudes, inverse._view(diagonal.shape, None, 0, scalar)],
    )
    return inverse


def _inverse_blocks(blocks: Array, must_be_definite: bool) -> Array:
    scalar = scalar_of(blocks.dtype)
    size, _ = shape_of(blocks.dtype)
    inverse = empty_like(blocks, requires_grad=False)
    work = empty((len(blocks), size, 2 * size), float64, blocks.device)
    least = size * EPSILON[scalar]
    launch(
        kernels.invert_blocks, len(blocks), [blocks.view(scalar), must_be_definite, least, work, inverse.view(scalar)]
    )
    return inverse
