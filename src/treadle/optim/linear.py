"""Solvers of linear systems. A solve is one step of a tape, and is differentiated by its equations."""

from treadle.solvers.direct import Direct, direct
from treadle.solvers.implicit import ConvergenceError
from treadle.solvers.iterative import CG, CR, GMRES, BiCGSTAB, bicgstab, cg, cr, gmres
from treadle.solvers.operators import LinearOperator, aslinearoperator
from treadle.solvers.preconditioners import preconditioner
from treadle.solvers.systems import LinearSolverState

__all__ = [
    "CG",
    "CR",
    "GMRES",
    "BiCGSTAB",
    "ConvergenceError",
    "Direct",
    "LinearOperator",
    "LinearSolverState",
    "aslinearoperator",
    "bicgstab",
    "cg",
    "cr",
    "direct",
    "gmres",
    "preconditioner",
]
