"""Singular value, eigenvalue and QR decompositions of small matrices, and their gradients."""

from typing import Any

from treadle.frontend.objects import leaves, rebuild, structure
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.ir.core import Value
from treadle.library.annotations import Mat22, Mat33, Vec2, Vec3
from treadle.library.definitions import helper, private_intrinsic
from treadle.library.intrinsics import stop_gradient
from treadle.library.jacobi import eigen_factors3, frame, largest_entry, singular_factors2, singular_factors3
from treadle.library.linear_algebra import matrix_from_cols, transpose
from treadle.library.precision import converted, widened
from treadle.types.functions import builtin
from treadle.types.generics import Static, ref


@private_intrinsic
def as_factors_of(scope: Scope, A: Any, factors: Any) -> Any:
    """Give factors their derivatives with respect to the matrix."""
    shape = ops.Decomposition(A.type._shape_[0], is_symmetric=len(factors) == 2)
    results = [Value(leaf.type) for leaf in leaves(factors)]
    scope.builder.append(ops.FACTORS, leaves((A, factors)), results, shape)
    return rebuild(structure(factors), iter(results))


@helper
def decomposed(A: Any, method: Static) -> Any:
    wide = widened(A)
    return [converted(factor, A.dtype) for factor in as_factors_of(wide, method(stop_gradient(wide)))]


@builtin
def svd2(A: Mat22) -> tuple[Mat22, Vec2, Mat22]:
    """Return ``U, sigma, V`` such that ``A = U * diag(sigma) * transpose(V)``, or store them in those arguments.

    ``U`` is orthogonal and ``V`` is a rotation. The singular values are in decreasing order, and none is negative.
    Gradients at repeated values are as for `svd3`.
    """
    return decomposed(A, singular_factors2)


@builtin
def svd2(A: Mat22, U: ref[Mat22], sigma: ref[Vec2], V: ref[Mat22]) -> None:
    U, sigma, V = svd2(A)


@builtin
def svd3(A: Mat33) -> tuple[Mat33, Vec3, Mat33]:
    """Return ``U, sigma, V`` such that ``A = U * diag(sigma) * transpose(V)``, or store them in those arguments.

    ``U`` and ``V`` are rotations. The singular values decrease in magnitude, and only the last can be negative: it has
    the sign of the determinant.

    A result that is a smooth function of ``A``, such as ``U * transpose(V)``, has its true first and second derivatives
    even where values are repeated or zero. Compute it in the same kernel: the vectors of such values have no derivative
    themselves, and one that reaches them through an array gives a `GradientWarning`.
    """
    return decomposed(A, singular_factors3)


@builtin
def svd3(A: Mat33, U: ref[Mat33], sigma: ref[Vec3], V: ref[Mat33]) -> None:
    U, sigma, V = svd3(A)


@builtin
def eig3(A: Mat33) -> tuple[Mat33, Vec3]:
    """Return ``Q, d`` such that a symmetric ``A = Q * diag(d) * transpose(Q)``, or store them in those arguments.

    ``Q`` is a rotation, and the eigenvalues are in decreasing order. Of any other matrix the symmetric part is
    decomposed. Gradients at repeated values are as for `svd3`.
    """
    return decomposed(A, eigen_factors3)


@builtin
def eig3(A: Mat33, Q: ref[Mat33], d: ref[Vec3]) -> None:
    Q, d = eig3(A)


@builtin
def qr3(A: Mat33) -> tuple[Mat33, Mat33]:
    """Return a rotation ``Q`` and an upper triangular ``R`` such that ``A = Q * R``, or store them in those arguments.

    Only the last entry of the diagonal of ``R`` can be negative. The factors have a derivative wherever the first two
    columns of ``A`` are independent.
    """
    wide = widened(A)
    a, b, _ = transpose(wide / largest_entry(wide))
    Q = matrix_from_cols(*frame(a, b))
    R = transpose(Q) * wide
    return type(A)(Q), type(A)([R[i, j] if i <= j else 0 for i in range(3) for j in range(3)])


@builtin
def qr3(A: Mat33, Q: ref[Mat33], R: ref[Mat33]) -> None:
    Q, R = qr3(A)
