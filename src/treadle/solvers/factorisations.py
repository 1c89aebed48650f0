"""Factorisations by LAPACK and SuperLU, through SciPy. They run on the host, in float64."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.solvers.implicit import ConvergenceError
from treadle.solvers.operators import AnyMatrix, arrays_of, blocks_of
from treadle.sparse import BsrMatrix, to_scipy
from treadle.sparse.exchange import scipy_sparse

Numbers = NDArray[np.float64]
Factors = Callable[[Numbers, bool], Numbers]
"""Solves with a matrix, or with its transpose."""

WIDEST_BAND = 40
"""The numbers in a band for each one of the matrix, up to which LAPACK is faster than SuperLU."""
LARGEST_BAND = 1 << 26
REFINED = 1e-11
ALLOWED = 1e-4
"""Relative residuals: one that is not worth refining, and one that only a system which is all but singular leaves."""
_ADVICE = "See that no part of the problem is free to move, or add a small number to the diagonal."


class Factorisation:
    """The factors of the last matrix that it was given, which serve for as long as later ones hold the same."""

    def __init__(self) -> None:
        self._contents: list[NDArray[Any]] = []
        self._form: object = None

    def solve(self, matrix: AnyMatrix, b: NDArray[Any], is_transposed: bool = False) -> Numbers:
        """Raise a `ConvergenceError` if the system is singular or not finite."""
        b = b.astype(np.float64)
        if not np.isfinite(b).all():
            raise ConvergenceError("`direct` cannot solve for a right-hand side that is not finite")
        if not len(b):
            return b
        self._follow(matrix)
        product = self._matrix.T if is_transposed else self._matrix
        with np.errstate(all="ignore"):
            load = _norm(b)
            x = self._factors(b, is_transposed)
            left = b - product @ x
            if _norm(left) > REFINED * load:
                x += self._factors(left, is_transposed)
                left = b - product @ x
            if not _norm(left) <= ALLOWED * load:
                fact = f"its residual is {_norm(left):.3g}, for a right-hand side of {load:.3g}"
                raise ConvergenceError(f"the matrix of `direct` is singular, or nearly so: {fact}.\n{_ADVICE}")
        return x

    def _follow(self, matrix: AnyMatrix) -> None:
        contents = [part._values() for part in arrays_of(matrix)]
        form = matrix.shape, matrix.dtype, len(contents)
        if form == self._form and all(map(np.array_equal, contents, self._contents)):
            return
        self._form = None
        self._matrix = host = _on_host(matrix)
        is_dense = isinstance(host, np.ndarray)
        if not np.isfinite(host if is_dense else host.data).all():
            raise ConvergenceError("the matrix of `direct` has a number that is not finite")
        self._factors = _dense(host) if is_dense else _sparse(host)
        self._contents = [content.copy() for content in contents]
        self._form = form


def _norm(vector: Numbers) -> float:
    """The greatest magnitude, which cannot overflow."""
    return float(np.abs(vector).max())


def _on_host(matrix: AnyMatrix) -> Any:
    sparse = scipy_sparse()
    if isinstance(matrix, BsrMatrix):
        rows = to_scipy(matrix).tocsr().astype(np.float64, copy=False)
        rows.sum_duplicates()
        return rows
    blocks = blocks_of(matrix)._values().astype(np.float64)
    if matrix.ndim == 1:
        return sparse.bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1))).tocsr()
    return blocks.transpose(0, 2, 1, 3).reshape(len(blocks) * blocks.shape[2], -1)


def _dense(matrix: Numbers) -> Factors:
    from scipy import linalg

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", linalg.LinAlgWarning)  # The residual will tell.
        factors = linalg.lu_factor(matrix, check_finite=False)
    return lambda b, is_transposed: linalg.lu_solve(factors, b, int(is_transposed), check_finite=False)


def _sparse(matrix: Any) -> Factors:
    from scipy.sparse.linalg import splu

    columns = matrix.tocsc()
    has_symmetric_pattern = np.array_equal(matrix.indptr, columns.indptr) and np.array_equal(
        matrix.indices, columns.indices
    )
    options = {}
    if has_symmetric_pattern and (diagonal := matrix.diagonal()).all():
        scales = np.repeat(np.abs(diagonal), np.diff(matrix.indptr))
        is_symmetric = (np.abs(matrix.data - columns.data) <= 1e-9 * scales).all()
        with suppress(np.linalg.LinAlgError):
            if is_symmetric and (diagonal > 0).all() and (factors := _banded_cholesky(matrix)):
                return factors
        options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0.01, "options": {"SymmetricMode": True}}
    try:
        lu = splu(columns, **options)
    except RuntimeError as error:
        raise ConvergenceError(f"the matrix of `direct` is singular: it has a pivot of zero.\n{_ADVICE}") from error
    return lambda b, is_transposed: lu.solve(b, "T" if is_transposed else "N")


def definite_factors(matrix: Any) -> Factors | None:
    """Those of a symmetric matrix in compressed rows, or None unless it is positive definite."""
    from scipy.sparse.linalg import splu

    try:
        if factors := _banded_cholesky(matrix):
            return factors
        lu = splu(matrix.T, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
    except (np.linalg.LinAlgError, RuntimeError):
        return None
    is_definite = np.array_equal(lu.perm_r, lu.perm_c) and (lu.U.diagonal() > 0).all()
    return (lambda b, _: lu.solve(b)) if is_definite else None


def _banded_cholesky(matrix: Any) -> Factors | None:
    """None if the band is too wide. It raises a `LinAlgError` unless the matrix is positive definite."""
    from scipy.linalg import lapack
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    size = matrix.shape[0]
    own_rows = np.repeat(np.arange(size, dtype=np.int32), np.diff(matrix.indptr))
    order = reverse_cuthill_mckee(matrix, symmetric_mode=True)
    places = np.empty(size, np.int32)
    places[order] = np.arange(size, dtype=np.int32)
    columns = places[matrix.indices]
    depths = places[own_rows] - columns
    if (own_rows - matrix.indices).max() <= depths.max():
        order = places = np.arange(size)
        columns, depths = matrix.indices, own_rows - matrix.indices
    height = int(depths.max()) + 1
    if size * height > min(WIDEST_BAND * matrix.nnz, LARGEST_BAND):
        return None
    is_below = depths >= 0
    band = np.zeros(size * height)
    band[(columns * height + depths)[is_below]] = matrix.data[is_below]
    with _one_blas_thread():
        lower, failure = lapack.dpbtrf(band.reshape(size, height).T, lower=1, overwrite_ab=1)
    if failure:
        raise np.linalg.LinAlgError
    return lambda b, _: lapack.dpbtrs(lower, b[order], lower=1)[0][places]


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """A band's panels are small. OpenBLAS's threads wait for each other at each, on a busy machine for very long."""
    set_threads = _openblas_setter()
    before = set_threads(1)
    try:
        yield
    finally:
        set_threads(before)


@cache
def _openblas_setter() -> Callable[[int], int]:
    """It returns the earlier number of threads. With any other library it does nothing."""
    try:
        from scipy.linalg import cython_lapack

        return ctypes.CDLL(cython_lapack.__file__).openblas_set_num_threads_local
    except (OSError, AttributeError):
        return int
