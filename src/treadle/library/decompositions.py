"""Singular value, eigenvalue and QR decompositions of small matrices, and their gradients.

Where two values coincide, their vectors have no derivative, yet ``U * diag(f(sigma)) * transpose(V)`` has one. It
holds the quotient ``(f(a) - f(b)) / (a - b)``, which no rule can recover from adjoints computed at ``a == b``. So where
the vectors are used, a backward pass moves such values slightly apart, and finds the gradient at that nearby matrix.
"""

from typing import Any

from treadle.frontend.places import adjoint
from treadle.library.annotations import Mat22, Mat33, Vec2, Vec3
from treadle.library.definitions import gradient_of, helper, replay_of
from treadle.library.intrinsics import vector_type, where
from treadle.library.jacobi import eigen_factors3, frame, largest_entry, singular_factors2, singular_factors3
from treadle.library.linear_algebra import diag, dot, matrix_from_cols, transpose
from treadle.library.precision import converted, widened
from treadle.library.scalar_math import sign, sqrt
from treadle.types.functions import builtin
from treadle.types.generics import Float, Static, ref


@helper
def parted(high: Float, middle: Float, low: Float) -> Vec3:
    """Keep two values a least distance from the one between them: one that balances its own error against rounding."""
    scale = where(middle != 0.0, abs(middle), max(abs(high), abs(low)))
    gap = 0.3 * sqrt(type(high)(type(high).epsilon)) * where(scale > 0.0, scale, 1.0)
    return vector_type(3, type(high))(max(high, middle + gap), middle, min(low, middle - gap))


@helper
def parted_singular_values(sigma: Any) -> Any:
    separated = parted(sigma[0], sigma[1], abs(sigma[-1]))
    separated.z *= sign(sigma[-1])
    return separated[: len(sigma)]


@helper
def twist(axes: Any, axes_adj: Any, i: Static, j: Static) -> Any:
    """Return the adjoint of a rotation in the plane of two columns, and the size of its rounding error."""
    noise = axes.dtype.epsilon * sum(abs(axes_adj[:, i]) + abs(axes_adj[:, j]))
    return dot(axes[:, i], axes_adj[:, j]) - dot(axes[:, j], axes_adj[:, i]), noise


@helper
def per_gap(amount: Float, noise: Float, gap: Float) -> Float:
    """Divide by a gap, unless that would only magnify rounding."""
    return where(abs(amount) < noise or gap == 0.0, 0.0, 0.5 * amount / gap)


@helper
def singular_gradient(U: Any, sigma: Any, V: Any, U_adj: Any, sigma_adj: Any, V_adj: Any) -> Any:
    core = diag(sigma_adj)
    separated = parted_singular_values(sigma)
    for i in range(len(sigma)):
        for j in range(i):
            left, left_noise = twist(U, U_adj, i, j)
            right, right_noise = twist(V, V_adj, i, j)
            difference, total = separated[j] - separated[i], separated[j] + separated[i]
            # Of these two divisors only the smaller needs the values apart. The other is left exact.
            if sigma[i] > 0.0:
                total = sigma[j] + sigma[i]
            elif sigma[i] < 0.0:
                difference = sigma[j] - sigma[i]
            stretch = per_gap(left + right, left_noise + right_noise, difference)
            spin = per_gap(left - right, left_noise + right_noise, total)
            core[i, j], core[j, i] = stretch + spin, stretch - spin
    return U * core * transpose(V)


@builtin
def svd2(A: Mat22) -> tuple[Mat22, Vec2, Mat22]:
    """Return ``U, sigma, V`` such that ``A = U * diag(sigma) * transpose(V)``, or store them in those arguments.

    ``U`` is orthogonal and ``V`` is a rotation. The singular values are in decreasing order, and none is negative.
    Gradients at repeated values are as for `svd3`.
    """
    return [converted(factor, A.dtype) for factor in singular_factors2(widened(A))]


@replay_of(svd2, if_used=(0, 2))
def _(A: Mat22) -> Any:
    U, sigma, V = svd2(A)
    return U, parted_singular_values(sigma), V


@gradient_of(svd2)
def _(A: Mat22, U_adj: Mat22, sigma_adj: Vec2, V_adj: Mat22) -> None:
    adjoint[A] += singular_gradient(*svd2(A), U_adj, sigma_adj, V_adj)


@builtin
def svd2(A: Mat22, U: ref[Mat22], sigma: ref[Vec2], V: ref[Mat22]) -> None:
    U, sigma, V = svd2(A)


@builtin
def svd3(A: Mat33) -> tuple[Mat33, Vec3, Mat33]:
    """Return ``U, sigma, V`` such that ``A = U * diag(sigma) * transpose(V)``, or store them in those arguments.

    ``U`` and ``V`` are rotations. The singular values decrease in magnitude, and only the last can be negative: it has
    the sign of the determinant.

    Where values are repeated, or nearly so, and the vectors are used, the gradient is taken at a matrix whose values
    are a little apart: by 1e-4 of their size in float32, and by 5e-9 in float64. It is finite, and for any result that
    does not depend on the choice of vectors it is the true one, to within 1e-2 in float32 and 1e-6 in float64.
    """
    return [converted(factor, A.dtype) for factor in singular_factors3(widened(A))]


@replay_of(svd3, if_used=(0, 2))
def _(A: Mat33) -> Any:
    U, sigma, V = svd3(A)
    return U, parted_singular_values(sigma), V


@gradient_of(svd3)
def _(A: Mat33, U_adj: Mat33, sigma_adj: Vec3, V_adj: Mat33) -> None:
    adjoint[A] += singular_gradient(*svd3(A), U_adj, sigma_adj, V_adj)


@builtin
def svd3(A: Mat33, U: ref[Mat33], sigma: ref[Vec3], V: ref[Mat33]) -> None:
    U, sigma, V = svd3(A)


@builtin
def eig3(A: Mat33) -> tuple[Mat33, Vec3]:
    """Return ``Q, d`` such that a symmetric ``A = Q * diag(d) * transpose(Q)``, or store them in those arguments.

    ``Q`` is a rotation, and the eigenvalues are in decreasing order. Of any other matrix the symmetric part is
    decomposed. Gradients at repeated values are as for `svd3`.
    """
    return [converted(factor, A.dtype) for factor in eigen_factors3(widened(A))]


@replay_of(eig3, if_used=(0,))
def _(A: Mat33) -> Any:
    Q, d = eig3(A)
    return Q, parted(*d)


@gradient_of(eig3)
def _(A: Mat33, Q_adj: Mat33, d_adj: Vec3) -> None:
    Q, d = eig3(A)
    core = diag(d_adj)
    separated = parted(*d)
    for i in range(3):
        for j in range(i):
            core[i, j] = core[j, i] = per_gap(*twist(Q, Q_adj, i, j), separated[j] - separated[i])
    adjoint[A] += Q * core * transpose(Q)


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
