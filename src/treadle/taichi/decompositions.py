"""Decompositions of small matrices in kernels: Treadle's builtins, in the forms that Taichi gives them."""

from __future__ import annotations

from typing import Any

from treadle.frontend.calls import call
from treadle.library.decompositions import eig3, svd2, svd3
from treadle.taichi.functions import select, sqrt
from treadle.taichi.matrices import Matrix, Vector
from treadle.taichi.settings import current_scope
from treadle.taichi.symbols import is_float
from treadle.taichi.values import from_python, to_python


def _prepared(name: str, matrix: Any, dt: Any) -> Any:
    current_scope(f"`{name}`")
    if not isinstance(matrix, Matrix) or matrix.get_shape() not in ((2, 2), (3, 3)):
        raise TypeError(f"`{name}` takes a 2x2 or a 3x3 matrix")
    return matrix if dt is None and is_float(matrix[0, 0]) else matrix.cast(dt or float)


def _builtin(function: Any, matrix: Any) -> Any:
    return to_python(call(current_scope(function.key), function, [from_python(matrix)]))


def svd(A: Any, dt: Any = None) -> Any:
    """Return U, S and V with ``A == U @ S @ V.transpose()``, the diagonal of S decreasing in magnitude.

    In three dimensions U and V are rotations, and the last value may be negative. In two, U may be a reflection.
    """
    A = _prepared("svd", A, dt)
    left, values, right = _builtin(svd2 if A.n == 2 else svd3, A)
    return left, Matrix([[values[i] if i == j else 0 for j in range(A.n)] for i in range(A.n)]), right


def polar_decompose(A: Any, dt: Any = None) -> Any:
    """Return an orthogonal R and a symmetric S with ``A == R @ S``."""
    A = _prepared("polar_decompose", A, dt)
    if A.n == 3:
        left, values, right = svd(A)
        return left @ right.transpose(), right @ values @ right.transpose()
    # The sum of a matrix and its cofactors, signed as its determinant is, is a multiple of R.
    cofactors = Matrix([[A[1, 1], -A[1, 0]], [-A[0, 1], A[0, 0]]])
    multiple = A + cofactors * select(A.determinant() < 0, -1, 1)
    squared = multiple[0, :].norm_sqr()
    rotation = select(squared == 0, Matrix.diag(2, 1), multiple * (1 / sqrt(squared)))
    return rotation, rotation.transpose() @ A


def sym_eig(A: Any, dt: Any = None) -> Any:
    """Return the eigenvalues of a symmetric matrix, and its eigenvectors as columns.

    As in Taichi, the values decrease in two dimensions and increase in three.
    """
    A = _prepared("sym_eig", A, dt)
    if A.n == 3:
        vectors, negated = _builtin(eig3, -A)
        return -negated, vectors
    # A closed form would lose the gradient at equal values. The third value is below both, and so comes last.
    size = abs(A).sum()
    vectors, values = _builtin(eig3, Matrix([[*A[0, :], 0], [*A[1, :], 0], [0, 0, select(size == 0, -1, -2 * size)]]))
    x, y = vectors[:2, 0] * select(vectors[0, 0] < 0, -1, 1)
    return values[:2], Matrix([[x, -y], [y, x]])


def solve(A: Any, b: Any, dt: Any = None) -> Any:
    """Return the x with ``A @ x == b``, by elimination with pivoting."""
    A = _prepared("solve", A, dt)
    if len(b) != A.n:
        raise ValueError(f"`solve` needs a vector of {A.n} components, not of {len(b)}")
    rows = [Vector([*row, value]) for row, value in zip(A, b)]
    for k in range(A.n):
        for other in range(k + 1, A.n):
            is_larger = abs(rows[other][k]) > abs(rows[k][k])
            rows[k], rows[other] = select(is_larger, rows[other], rows[k]), select(is_larger, rows[k], rows[other])
        pivot = rows[k] / rows[k][k]
        rows = [pivot if i == k else row - pivot * row[k] for i, row in enumerate(rows)]
    return Vector([row[A.n] for row in rows])
