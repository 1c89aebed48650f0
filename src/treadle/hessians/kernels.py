"""What is done with blocks. `blocks[a, b, e]` belongs to element `e`, so that neighbouring threads are neighbours."""

from functools import cache
from typing import Any

from treadle.library.intrinsics import tid, where
from treadle.library.linear_algebra import transpose
from treadle.library.scalar_math import abs, copysign, max, min, sqrt
from treadle.runtime.kernels.kernel import Kernel, func, kernel
from treadle.types.scalars import int32

MAX_SWEEPS = 30
"""Jacobi's method takes fewer than ten."""


@cache
def adding_blocks(size: int) -> Kernel:
    """The kernel that adds the squares of `size` rows in the blocks' upper triangles to that of the matrix.

    A slot is twice a position, plus one to transpose. A square on a block's diagonal counts half.
    """

    def add_blocks(blocks: Any, pairs: Any, slots: Any, first: int32, upper: Any) -> None:
        pair, e = tid()
        a, b = pairs[pair]
        share = blocks.dtype(0.5 if a == b else 1.0)
        square = upper.dtype()
        for row in range(size):
            for column in range(size):
                square[row, column] = share * blocks[size * a + row, size * b + column, e]
        slot = slots[pair, first + e]
        if slot >= 0:
            upper[slot >> 1] += where(slot & 1 == 1, transpose(square), square)

    return Kernel(add_blocks, "add_blocks", enable_backward=False)


@kernel(enable_backward=False)
def add_transpose(upper: Any, sources: Any, values: Any) -> None:
    """A source is four times a position in `upper`, plus one for that block and two for its transpose."""
    i = tid()
    source = sources[i]
    block = upper[source >> 2]
    nothing = values.dtype()
    values[i] = where(source & 1 != 0, block, nothing) + where(source & 2 != 0, transpose(block), nothing)


@kernel(enable_backward=False)
def add_at(source: Any, positions: Any, target: Any) -> None:
    i = tid()
    target[positions[i]] += source[i]


@func
def _merge_repeats(blocks: Any, numbers: Any, e: int32, column: int32) -> None:
    """Leave each unknown in one row and one column, and a constant in none."""
    n = blocks.shape[0]
    zero = blocks.dtype(0.0)
    for p in range(n):
        for q in range(p + 1):
            if (q < p and numbers[p, column] == numbers[q, column]) or (q == p and numbers[p, column] < 0):
                for k in range(n):
                    blocks[q, k, e] += blocks[p, k, e]
                    blocks[p, k, e] = zero
                for k in range(n):
                    blocks[k, q, e] += blocks[k, p, e]
                    blocks[k, p, e] = zero


@func
def _rotate(blocks: Any, vectors: Any, e: int32, p: int32, q: int32) -> None:
    """Clear one entry. Only the upper triangle counts."""
    one = blocks.dtype(1.0)
    entry = blocks[p, q, e]
    first = blocks[p, p, e]
    second = blocks[q, q, e]
    cotangent = (second - first) / (entry + entry)
    tangent = copysign(one, cotangent) / (abs(cotangent) + sqrt(cotangent * cotangent + one))
    c = one / sqrt(tangent * tangent + one)
    s = tangent * c
    for k in range(blocks.shape[0]):
        a = blocks[min(k, p), max(k, p), e]
        b = blocks[min(k, q), max(k, q), e]
        blocks[min(k, p), max(k, p), e] = c * a - s * b
        blocks[min(k, q), max(k, q), e] = s * a + c * b
        u = vectors[p, k, e]
        v = vectors[q, k, e]
        vectors[p, k, e] = c * u - s * v
        vectors[q, k, e] = s * u + c * v
    blocks[p, p, e] = first - tangent * entry
    blocks[q, q, e] = second + tangent * entry
    blocks[p, q, e] = blocks.dtype(0.0)


@kernel(enable_backward=False)
def project_blocks(blocks: Any, numbers: Any, first: int32, epsilon: Any, vectors: Any) -> None:
    """Set the negative eigenvalues of each block to zero, by Jacobi's method. `numbers` names the unknowns."""
    e = tid()
    n = blocks.shape[0]
    zero = blocks.dtype(0.0)
    _merge_repeats(blocks, numbers, e, first + e)
    largest = zero
    poison = zero  # It is NaN unless all entries are finite.
    for p in range(n):
        for q in range(n):
            vectors[p, q, e] = blocks.dtype(p == q)
            largest = max(largest, abs(blocks[p, q, e]))
            poison += blocks[p, q, e] * zero
    sweeps = 0
    has_turned = True
    while has_turned and sweeps < MAX_SWEEPS:
        has_turned = False
        sweeps += 1
        for q in range(n):
            for p in range(q):
                if abs(blocks[p, q, e]) > epsilon * largest:
                    _rotate(blocks, vectors, e, p, q)
                    has_turned = True
    for p in range(n):
        root = sqrt(max(blocks[p, p, e], zero))
        for k in range(n):
            vectors[p, k, e] = root * vectors[p, k, e]
    for p in range(n):
        for q in range(p + 1):
            total = poison
            for k in range(n):
                total += vectors[k, p, e] * vectors[k, q, e]
            blocks[p, q, e] = total
            blocks[q, p, e] = total
