"""Direct solves, whose derivatives use the same factors."""

from __future__ import annotations

from functools import partial
from typing import Any

from treadle.runtime.api.array import array
from treadle.runtime.api.transfers import copy
from treadle.solvers.factorisations import Factorisation
from treadle.solvers.implicit import differentiate_root, solve_as_one_step
from treadle.solvers.operators import AnyMatrix, LinearOperator, arrays_of, stored_matrix
from treadle.solvers.products import product_of
from treadle.solvers.systems import LinearSolverState, Operator, residual_of
from treadle.solvers.vectors import Array, flat
from treadle.sparse.exchange import scipy_sparse


class Direct(LinearSolverState):
    """What `direct` gives with `run=False`. Its calls share the factors, for as long as the matrix holds the same."""

    def __init__(self, A: Operator, b: Array, x: Array) -> None:
        scipy_sparse()
        super().__init__(A, b, x)
        self._factorisation = Factorisation()

    def _solve(self, A: LinearOperator, b: Array, x: Array, M: LinearOperator | None) -> None:
        if (matrix := stored_matrix(A)) is None or A.batch_offsets is not None or M is not None:
            raise ValueError("`direct` needs a sparse or a dense matrix as `A`, with no `batch_offsets` and no `M`")
        factorisation = self._factorisation
        reads = arrays_of(matrix)
        solve_as_one_step("`direct`", lambda: copy(flat(x), solution(factorisation, matrix, flat(b))), [b, *reads], [x])
        residual = partial(residual_of, product_of(A, b), b)
        differentiate_root("`direct`", x, residual, lambda _, *load: solution(factorisation, matrix, *load), reads)


def solution(factorisation: Factorisation, matrix: AnyMatrix, b: Array, is_transposed: bool = False) -> Array:
    return array(factorisation.solve(matrix, b._values(), is_transposed), b.dtype, device=b.device)


def direct(A: Operator, b: Array, x: Array, run: bool = True) -> Any:
    """Set `x` to the solution of `A x = b`, by a factorisation on the CPU, which needs SciPy.

    A system that is singular or not finite raises a `ConvergenceError`. Without `run`, a solver is returned, which can
    be called with other operands, and which factorises again only when the matrix has changed.
    """
    solver = Direct(A, b, x)
    return solver() if run else solver
