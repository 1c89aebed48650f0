"""Vectors and matrices."""

from typing import Any

from treadle.ir import ops
from treadle.library.annotations import AnyVector, C, M, V, VectorLike
from treadle.library.definitions import helper
from treadle.library.elimination import determinant_by_elimination, inverse_by_elimination
from treadle.library.intrinsics import components, is_float, matrix_type, primitive, refuse, vector_type
from treadle.library.operators import divisor
from treadle.library.scalar_math import sqrt
from treadle.types.composites import Matrix, Vector, vector
from treadle.types.functions import builtin
from treadle.types.generics import Scalar, Static
from treadle.types.scalars import float32, float64


@builtin
def cw_mul(a: C, b: C) -> C:
    """Multiply component by component."""
    return primitive(ops.MUL, a, b)


@builtin
def cw_div(a: C, b: C) -> C:
    """Divide component by component."""
    return primitive(ops.DIV, a, divisor(b))


@builtin
def dot(a: VectorLike, b: VectorLike) -> Scalar:
    """Return the inner product of two vectors or two quaternions."""
    return sum(cw_mul(a, b))


@builtin
def ddot(a: M, b: M) -> Scalar:
    """Return the sum of the products of two matrices' corresponding entries."""
    return sum(components(cw_mul(a, b)))


@builtin
def cross(a: vector(3, Scalar), b: vector(3, Scalar)) -> Vector:
    """Return the cross product."""
    return type(a)(a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x)


@builtin
def skew(vec: vector(3, Scalar)) -> Matrix:
    """Return the matrix that maps ``v`` to ``cross(vec, v)``."""
    return matrix_type((3, 3), vec.dtype)(0, -vec.z, vec.y, vec.z, 0, -vec.x, -vec.y, vec.x, 0)


@builtin
def outer(a: AnyVector, b: AnyVector) -> Matrix:
    """Return the matrix whose entry ``[i, j]`` is ``a[i] * b[j]``."""
    return matrix_type((len(a), len(b)), a.dtype)([x * y for x in a for y in b])


@builtin
def length_sq(a: VectorLike) -> Scalar:
    """Return the square of the Euclidean length."""
    return dot(a, a)


@builtin
def length(a: VectorLike) -> Scalar:
    """Return the Euclidean length. Its gradient at zero is zero."""
    squared = dot(a, a)
    # Branch before the square root: its derivative is infinite at zero.
    return 0.0 if squared == 0.0 else sqrt(squared)


@builtin
def normalize(a: V) -> V:
    """Scale to unit length. A zero vector gives zero, a zero quaternion the identity, each with a zero gradient."""
    squared = dot(a, a)
    return type(a)() if squared == 0.0 else a / sqrt(squared)


@builtin
def transpose(a: M) -> Matrix:
    """Exchange rows and columns."""
    rows, columns = a.shape
    return matrix_type((columns, rows), a.dtype)([a[i, j] for j in range(columns) for i in range(rows)])


@builtin
def identity(n: Static, dtype: Static = float32) -> Matrix:
    """Return the identity matrix with ``n`` rows."""
    return diag(vector_type(n, dtype)(1))


@builtin
def diag(vec: V) -> Matrix:
    """Return the matrix with ``vec`` on its diagonal and zeros elsewhere."""
    n = len(vec)
    return matrix_type((n, n), vec.dtype)([vec[i] if i == j else 0 for i in range(n) for j in range(n)])


@builtin
def get_diag(mat: M) -> Vector:
    """Return the diagonal of a square matrix."""
    if mat.shape[0] != mat.shape[1]:
        refuse("{} is not square", mat)
    return vector_type(len(mat), mat.dtype)([mat[i, i] for i in range(len(mat))])


@builtin
def trace(a: M) -> Scalar:
    """Return the sum of the diagonal of a square matrix."""
    return sum(get_diag(a))


@builtin
def matrix_from_rows(*rows: Any) -> Matrix:
    """Return the matrix with these vectors as its rows."""
    for row in rows:
        if type(row) != type(rows[0]):  # noqa: E721
            refuse("the vectors of a matrix must have one type, not {}", rows)
    return matrix_type((len(rows), len(rows[0])), rows[0].dtype)([components(row) for row in rows])


@builtin
def matrix_from_cols(*columns: Any) -> Matrix:
    """Return the matrix with these vectors as its columns."""
    return transpose(matrix_from_rows(*columns))


@helper
def cofactor(a: M, row: Static, column: Static) -> Scalar:
    """Return the determinant of ``a`` without one row and one column, with the sign of their place."""
    n = len(a)
    minor = matrix_type((n - 1, n - 1), a.dtype)(
        [a[i, j] for i in range(n) if i != row for j in range(n) if j != column]
    )
    return -determinant(minor) if (row + column) % 2 else determinant(minor)


@builtin
def determinant(a: M) -> Scalar:
    """Return the determinant of a square matrix. One of integers may have up to four rows."""
    if a.shape[0] != a.shape[1] or (len(a) > 4 and not is_float(a)):
        refuse("cannot take the determinant of {}: it must be square, with up to four rows unless it holds floats", a)
    if len(a) > 4:
        return determinant_by_elimination(a)
    if len(a) == 1:
        return a[0, 0]
    if len(a) == 2:
        return a[0, 0] * a[1, 1] - a[0, 1] * a[1, 0]
    return sum([a[0, j] * cofactor(a, 0, j) for j in range(len(a))])


@builtin
def inverse(a: M) -> M:
    """Return the inverse of a square matrix, or zeros if that is exactly singular. Past four rows it pivots."""
    if len(a) > 4 and a.shape[0] == a.shape[1] and is_float(a):
        return inverse_by_elimination(a)
    if len(a) == 4 and a.dtype == float32:  # Cofactors of this size lose too many digits by cancellation.
        return type(a)(inverse(matrix_type(a.shape, float64)(a)))
    volume = determinant(a)
    if volume == 0.0:
        return type(a)()
    return type(a)([cofactor(a, j, i) for i in range(len(a)) for j in range(len(a))]) * (1.0 / volume)


@builtin
def inverse_approx(a: M) -> M:
    """Return `inverse`. The name allows a less exact method, but none is used."""
    return inverse(a)
