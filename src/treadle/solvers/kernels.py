"""The kernels of solvers. Vectors are rows of numbers, and what is summed over them is kept in float64.

Several independent systems can be solved together. `systems` then has the system of each number, and is otherwise 0.
Each system has its own element in the arrays of `Scalars`. One whose residual is small enough takes steps of zero.
"""

from functools import cache
from typing import Any

from treadle.library.definitions import helper
from treadle.library.public import sqrt, tid, transpose, where
from treadle.runtime.api.array import array, array2d, array3d
from treadle.runtime.kernels.kernel import func
from treadle.sparse.kernels import Indices, first_at_least, row_end
from treadle.types.scalars import float64
from treadle.utils.common import own_kernel

Scalars = array[float64]
Columns = array2d[float64]

SLICE = 32
"""The rows that a sliced matrix stores side by side."""


@func
def at(same_for_all: Any, i: int):
    return same_for_all


@func
def at(values: array[Any], i: int):
    return values[i]


@helper
def quotient(numerator: float64, denominator: float64) -> float64:
    return numerator / denominator if denominator != 0.0 else float64(0)


# Differentiated


@own_kernel
def solution(point: Any, step: Any, x: Any):
    i = tid()
    x[i] = point[i] - step[i]


@own_kernel
def store(source: Any, target: Any):
    """To a derivative a copy of constants may set an input, but this is always a store."""
    i = tid()
    target[i] = source[i]


@own_kernel
def linear_residual(product: Any, b: Any, residual: Any):
    i = tid()
    residual[i] = product[i] - b[i]


@own_kernel
def keep_the_rest(batch_offsets: Indices, x: Any, start: Any, residual: Any):
    """Past the last system the equations say that `x` stays as it is."""
    i = tid()
    if i >= batch_offsets[-1]:
        residual[i] = x[i] - start[i]


@own_kernel
def inner(systems: Any, x: Any, y: Any, total: Scalars):
    i = tid()
    total[at(systems, i)] += float64(x[i]) * float64(y[i])


@own_kernel
def dense_product(blocks: Any, x: Any, alpha: Any, y: Any, beta: Any, z: Any):
    row = tid()
    total = z.dtype()
    for column in range(blocks.shape[1]):
        total += blocks[row, column] @ x[column]
    z[row] = total * alpha + y[row] * beta if beta != type(beta)(0) else total * alpha


@own_kernel
def diagonal_product(blocks: Any, x: Any, alpha: Any, y: Any, beta: Any, z: Any):
    row = tid()
    total = blocks[row] @ x[row]
    z[row] = total * alpha + y[row] * beta if beta != type(beta)(0) else total * alpha


# Matrices


@own_kernel
def transpose_blocks(source: Any, target: Any):
    i, j = tid()
    target[j, i] = transpose(source[i, j])


@own_kernel
def reciprocals(diagonal: Any, takes_magnitudes: bool, target: Any):
    i, j = tid()
    number = abs(diagonal[i, j]) if takes_magnitudes else diagonal[i, j]
    target[i, j] = target.dtype(1) / number if number != target.dtype(0) else target.dtype(1)


@own_kernel
def invert_blocks(blocks: Any, must_be_definite: bool, least: float64, work: array3d[float64], inverses: Any):
    """Gauss-Jordan elimination of `[block, identity]` with scaled rows. A block that fails gives the identity."""
    b, size = tid(), blocks.shape[1]
    is_good = True
    for i in range(size):
        largest = float64(0)
        for j in range(size):
            largest = max(largest, abs(float64(blocks[b, i, j])))
        for j in range(size):
            work[b, i, j] = quotient(float64(blocks[b, i, j]), largest)
            work[b, i, size + j] = quotient(float64(i == j), largest)
            skew = abs(float64(blocks[b, i, j]) - float64(blocks[b, j, i]))
            is_good &= not must_be_definite or skew <= sqrt(least) * largest
    for k in range(size):
        chosen = k
        for i in range(k + 1, k if must_be_definite else size):
            chosen = where(abs(work[b, i, k]) > abs(work[b, chosen, k]), i, chosen)
        pivot = work[b, chosen, k]
        is_good &= (pivot if must_be_definite else abs(pivot)) > least
        for j in range(2 * size):
            scaled = quotient(work[b, chosen, j], pivot)
            work[b, chosen, j] = work[b, k, j]
            work[b, k, j] = scaled
        for i in range(size):
            factor = float64(0) if i == k else work[b, i, k]
            for j in range(2 * size):
                work[b, i, j] = work[b, i, j] - factor * work[b, k, j]
    for i in range(size):
        for j in range(size):
            inverses[b, i, j] = inverses.dtype(work[b, i, size + j] if is_good else float64(i == j))


@own_kernel
def slice_lengths(offsets: Indices, row_counts: Indices, nrow: int, lengths: Indices):
    own, longest = tid(), 0
    for row in range(own * SLICE, min(own * SLICE + SLICE, nrow)):
        longest = max(longest, row_end(offsets, row_counts, row) - offsets[row])
    lengths[own] = longest


@own_kernel
def fill_slices(
    offsets: Indices,
    row_counts: Indices,
    columns: Indices,
    values: Any,
    nrow: int,
    starts: Indices,
    sliced_columns: array2d[int],
    sliced_values: Any,
):
    """A short row is filled up with zeros in its last column."""
    own, lane = tid()
    row = min(own * SLICE + lane, nrow - 1)
    start, end, column = offsets[row], row_end(offsets, row_counts, row), row
    for k in range(starts[own + 1] - starts[own]):
        if start + k < end:
            column = columns[start + k]
        sliced_columns[starts[own] + k, lane] = column
        for part in range(values.shape[1]):
            number = values[start + k, part] if start + k < end else values.dtype(0)
            sliced_values[starts[own] + k, part, lane] = number


@cache
def sliced_product(size: int):
    """The kernel for square blocks of a size. It also adds the inner product of `y` and `other` to `total`."""

    @own_kernel
    def sliced_product(starts: Indices, columns: array2d[int], values: Any, x: Any, y: Any, other: Any, total: Scalars):
        own, lane = tid()
        row = own * SLICE + lane
        result = y.dtype()
        for k in range(starts[own], starts[own + 1]):
            near = x[columns[k, lane]]
            for i in range(size):
                for j in range(size):
                    result[i] += values[k, i * size + j, lane] * near[j]
        product = float64(0)
        if row < len(y):
            y[row] = result
            for i in range(size):
                product += float64(result[i]) * float64(other[row][i])
        total[0] += product

    return sliced_product


# Iterations


@own_kernel
def number_systems(batch_offsets: Indices, systems: Indices):
    """What lies outside all of them counts as one more."""
    i = tid()
    system = first_at_least(batch_offsets, 0, len(batch_offsets), i + 1) - 1
    systems[i] = where(system < 0, len(batch_offsets) - 1, system)


@own_kernel
def first_residual(systems: Any, count: int, b: Any, product: Any, r: Any, squares: Scalars, loads: Scalars):
    i = tid()
    system = at(systems, i)
    left = b[i] - product[i] if system < count else r.dtype(0)
    r[i] = left
    squares[system] += float64(left) * float64(left)
    loads[system] += float64(b[i]) * float64(b[i])


@own_kernel
def weigh(systems: Any, weights: Any, x: Any, y: Any, other: Any, total: Scalars):
    i = tid()
    weighted = y.dtype(at(weights, i)) * x[i]
    y[i] = weighted
    total[at(systems, i)] += float64(weighted) * float64(other[i])


@own_kernel
def step_length(numerators: Scalars, denominators: Scalars, squares: Scalars, limits: Scalars, alphas: Scalars):
    """It clears the sums that the step makes again."""
    system = tid()
    is_active = squares[system] > limits[system]
    alphas[system] = quotient(numerators[system], denominators[system]) if is_active else float64(0)
    denominators[system] = 0.0
    squares[system] = 0.0


@own_kernel
def growth(sums: Scalars, earlier: Scalars, betas: Scalars):
    system = tid()
    betas[system] = quotient(sums[system], earlier[system])
    earlier[system] = sums[system]
    sums[system] = 0.0


@helper
def advanced(x: Any, alpha: float64, direction: Any):
    return where(alpha == 0.0, x, x + type(x)(alpha) * direction)


@own_kernel
def take_step(systems: Any, alphas: Scalars, p: Any, q: Any, x: Any, r: Any, squares: Scalars):
    i = tid()
    system = at(systems, i)
    x[i] = advanced(x[i], alphas[system], p[i])
    left = advanced(r[i], -alphas[system], q[i])
    r[i] = left
    squares[system] += float64(left) * float64(left)


@own_kernel
def cg_residual(systems: Any, alphas: Scalars, q: Any, weights: Any, r: Any, squares: Scalars, weighted: Scalars):
    i = tid()
    system = at(systems, i)
    left = advanced(r[i], -alphas[system], q[i])
    r[i] = left
    squares[system] += float64(left) * float64(left)
    weighted[system] += float64(left) * float64(r.dtype(at(weights, i)) * left)


@own_kernel
def cg_direction(systems: Any, alphas: Scalars, betas: Scalars, weights: Any, z: Any, p: Any, x: Any):
    i = tid()
    system = at(systems, i)
    x[i] = advanced(x[i], alphas[system], p[i])
    p[i] = advanced(z.dtype(at(weights, i)) * z[i], betas[system], p[i])


@own_kernel
def subtract_multiple(systems: Any, alphas: Scalars, y: Any, z: Any):
    i = tid()
    z[i] = advanced(z[i], -alphas[at(systems, i)], y[i])


@own_kernel
def cr_directions(systems: Any, betas: Scalars, z: Any, az: Any, p: Any, ap: Any):
    i = tid()
    beta = betas[at(systems, i)]
    p[i] = advanced(z[i], beta, p[i])
    ap[i] = advanced(az[i], beta, ap[i])


@own_kernel
def bicgstab_direction(systems: Any, alphas: Scalars, omegas: Scalars, betas: Scalars, r: Any, v: Any, p: Any):
    i = tid()
    system = at(systems, i)
    beta = betas[system] * quotient(alphas[system], omegas[system])
    p[i] = advanced(r[i], beta, advanced(p[i], -omegas[system], v[i]))


@own_kernel
def gmres_start(
    squares: Scalars, limits: Scalars, norms: Scalars, lengths: Indices, scales: Scalars, goals: Scalars, g: Columns
):
    """A preconditioner on the left changes the norm, so the goal is a fraction of what that is now."""
    system = tid()
    length = sqrt(norms[system])
    norms[system] = 0.0
    lengths[system] = 0
    g[system, 0] = length
    scales[system] = quotient(1.0, length) if squares[system] > limits[system] else float64(0)
    goals[system] = 0.25 * length * sqrt(quotient(limits[system], squares[system]))


@own_kernel
def extend_basis(systems: Any, lengths: Indices, scales: Scalars, w: Any, basis: Any, v: Any):
    i = tid()
    system = at(systems, i)
    unit = v.dtype(float64(w[i]) * scales[system]) if scales[system] != 0.0 else v.dtype(0)
    basis[lengths[system], i] = unit
    v[i] = unit


@own_kernel
def project(systems: Any, lengths: Indices, basis: Any, w: Any, h: Columns):
    j, i = tid()
    system = at(systems, i)
    if j <= lengths[system]:
        h[system, j] += float64(basis[j, i]) * float64(w[i])


@own_kernel
def subtract_projections(systems: Any, lengths: Indices, extra: int, basis: Any, h: Columns, w: Any, norms: Scalars):
    i = tid()
    system = at(systems, i)
    left = float64(w[i])
    for j in range(lengths[system] + extra):
        left -= h[system, j] * float64(basis[j, i])
    w[i] = w.dtype(left)
    norms[system] += left * left


@own_kernel
def gmres_rotate(
    first: Columns,
    second: Columns,
    norms: Scalars,
    goals: Scalars,
    epsilon: float64,
    lengths: Indices,
    scales: Scalars,
    g: Columns,
    cosines: Columns,
    sines: Columns,
    triangle: array3d[float64],
):
    """Add a column to the QR decomposition of the Hessenberg matrix. A system that is done gets a scale of zero."""
    system = tid()
    k, below = lengths[system], sqrt(norms[system])
    entry = first[system, 0] + second[system, 0]
    size = below + abs(entry)
    for j in range(k):
        following = first[system, j + 1] + second[system, j + 1]
        size += abs(following)
        triangle[system, j, k] = cosines[system, j] * entry + sines[system, j] * following
        entry = cosines[system, j] * following - sines[system, j] * entry
    for j in range(k + 1):
        first[system, j] = 0.0
        second[system, j] = 0.0
    norms[system] = 0.0
    diagonal, scale = sqrt(entry * entry + below * below), float64(0)
    if scales[system] != 0.0 and diagonal > epsilon * size:
        triangle[system, k, k] = diagonal
        cosines[system, k] = entry / diagonal
        sines[system, k] = below / diagonal
        left = -below / diagonal * g[system, k]
        g[system, k] = entry / diagonal * g[system, k]
        g[system, k + 1] = left
        lengths[system] = k + 1
        if abs(left) > goals[system] and below > epsilon * size:
            scale = 1.0 / below
    scales[system] = scale


@own_kernel
def gmres_solve(lengths: Indices, triangle: array3d[float64], g: Columns, signs: Scalars):
    """Leave the coefficients of the basis in `g`. They will be subtracted from zero, hence the sign."""
    system = tid()
    for j in reversed(range(lengths[system])):
        left = g[system, j]
        for k in range(j + 1, lengths[system]):
            left -= triangle[system, j, k] * g[system, k]
        g[system, j] = left / triangle[system, j, j]
    signs[system] = -float64(lengths[system] > 0)
