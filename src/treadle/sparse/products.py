"""Products of a matrix with a vector, and with another matrix."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty, zeros
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone, copy
from treadle.runtime.commands.command import Custom
from treadle.runtime.commands.handlers import stack, submit
from treadle.runtime.memory.regions import overlap
from treadle.sparse import kernels
from treadle.sparse.algebra import apart_from, bsr_scale, check_blocks, check_size, take, take_size
from treadle.sparse.matrix import (
    Array,
    BsrMatrix,
    block_type_of,
    blocks,
    check_device,
    check_matrices,
    checked_factor,
    checked_size,
    first,
    new_matrix,
    shown,
    values_to_write,
)
from treadle.sparse.patterns import (
    Pattern,
    Structure,
    checked_topology,
    pattern_of_rows,
    positions_of,
    set_pattern,
    structure,
    union,
)
from treadle.types.composites import scalar_of, vector
from treadle.types.generics import type_name
from treadle.types.scalars import int32, int64
from treadle.utils.common import building, scratch
from treadle.utils.scans import scan

MOST_BLOCKS_RESERVED = 1 << 20
"""For a captured product without `max_new_nnz`, which must have room for any pattern."""


def bsr_mv(
    A: BsrMatrix[Any],
    x: Array,
    y: Array | None = None,
    alpha: Any = 1.0,
    beta: Any = 0.0,
    transpose: bool = False,
    work_buffer: Array | None = None,
    tile_size: int = 0,
) -> Array:
    """Set `y` to `alpha * A @ x + beta * y`, or with `transpose` that of `A`, and return it or else a new array.

    The arrays hold numbers or vectors, and may be the same. `work_buffer` and `tile_size` have no effect.
    """
    check_matrices(A=A)
    if y is None:
        count, length = (A.ncol, A.block_shape[1]) if transpose else (A.nrow, A.block_shape[0])
        requires_grad = A.requires_grad or getattr(x, "requires_grad", False)
        y = empty(count, A.scalar_type if length == 1 else vector(length, A.scalar_type), A.device, requires_grad)
        beta = 0.0
    multiply(A, x, y, y, alpha, beta, transpose)
    return y


def multiply(A: BsrMatrix[Any], x: Array, y: Array, z: Array, alpha: Any, beta: Any, transpose: bool = False) -> None:
    """Set `z` to `alpha * A @ x + beta * y`."""
    rows, columns = zip((A.nrow, A.ncol), A.block_shape)
    outer, inner = (columns, rows) if transpose else (rows, columns)
    source = as_vectors("x", x, *inner, A)
    addend = as_vectors("y", y, *outer, A)
    target = addend if z is y else as_vectors("z", z, *outer, A)
    factor = checked_factor("alpha", alpha, A.scalar_type)
    weight = checked_factor("beta", beta, A.scalar_type)
    if overlap(source, target):
        source = clone(source)
    product = *structure(A), blocks(A), source, factor
    if transpose or alpha == 0:
        if beta == 0:
            launch(kernels.clear, len(target), [target])
        else:
            launch(kernels.scale, len(target), [addend, weight, target])
        if alpha != 0:
            launch(kernels.add_transposed_product, A.nrow, [*product, target])
    elif beta == 0:
        launch(kernels.multiply, A.nrow, [*product, target])
    else:
        launch(kernels.multiply_and_add, A.nrow, [*product, addend, weight, target])


def as_vectors(name: str, values: Any, count: int, length: int, A: Array | BsrMatrix[Any]) -> Array:
    """A view of an array as `count` vectors of a `length`, with the type of number and the device of a matrix."""
    scalar = scalar_of(A.dtype)
    if not isinstance(values, array) or scalar_of(values.dtype) is not scalar:
        raise TypeError(f"`{name}` must be an array of {type_name(scalar)} or of vectors of that, not {shown(values)}")
    width = values.dtype._size_ // scalar._size_
    if values.size * width != count * length:
        raise ValueError(f"`{name}` must hold {count * length} numbers to fit the matrix, but is {values!r}")
    check_device(name, values, A.device)
    if values.is_contiguous:
        return values._view([count], None, dtype=vector(length, scalar))
    if values.ndim == 1 and width == length:
        return values.view(vector(length, scalar))
    raise ValueError(f"`{name}` must be contiguous, or have one dimension and {length} number(s) in each element")


@dataclass(eq=False)
class bsr_mm_work_arrays:
    """Where `bsr_mm` keeps the pattern of a product, for `reuse_topology`."""

    _pattern: Pattern | None = field(default=None, init=False)


def bsr_mm(
    x: BsrMatrix[Any],
    y: BsrMatrix[Any],
    z: BsrMatrix[Any] | None = None,
    alpha: Any = 1.0,
    beta: Any = 0.0,
    work_arrays: bsr_mm_work_arrays | None = None,
    reuse_topology: bool = False,
    tile_size: int = 0,
    max_new_nnz: int | None = None,
    topology: str | None = None,
) -> BsrMatrix[Any]:
    """Set `z` to `alpha * x @ y + beta * z`, and return it or else a new matrix. Any of them may be the same.

    With `reuse_topology` the result has the pattern that an earlier call left in `work_arrays`. Otherwise a large
    compact product in a graph or under `jit` needs `max_new_nnz`, a bound on its blocks. `tile_size` has no effect.
    """
    check_matrices(x=x, y=y)
    topology = checked_topology(topology)
    check_blocks("y", y, (x.block_shape[1], y.block_shape[1]), x.scalar_type)
    check_size(y, "y", (x.ncol, y.ncol))
    block_shape = x.block_shape[0], y.block_shape[1]
    factor = checked_factor("alpha", alpha, x.scalar_type)
    weight = checked_factor("beta", beta, x.scalar_type)
    if z is None:
        if topology != "compact":
            raise ValueError(f"the `topology` {topology!r} needs `z`")
        z = new_matrix(x.nrow, y.ncol, block_type_of(block_shape, x.scalar_type), x.device)
        beta = 0.0
    check_matrices(x=x, z=z)
    check_blocks("z", z, block_shape, x.scalar_type)
    x, y = apart_from(z, x), apart_from(z, y)
    take_size(z, "z", (x.nrow, y.ncol), topology if beta == 0 else "masked")
    old = None if beta == 0 or topology == "masked" else apart_from(z, z)
    operands = structure(x), structure(y), None if old is None else structure(old)
    if reuse_topology:
        if topology != "compact" or work_arrays is None or work_arrays._pattern is None:
            raise ValueError(
                "`reuse_topology` needs the `topology` 'compact', and the `work_arrays` of an earlier call"
            )
        set_pattern(z, work_arrays._pattern, topology)
    elif topology != "masked":
        if stack.top.is_deferred:
            room = _room(x, y, z.nnz if topology == "padded" else None, max_new_nnz) + (old.nnz if old else 0)
            pattern = _at_each_replay(operands, x.nrow, y.ncol, min(room, x.nrow * y.ncol))
        else:
            pattern = _product_pattern(*operands, x.nrow, y.ncol)
        set_pattern(z, pattern, topology)
        if work_arrays is not None:
            work_arrays._pattern = pattern
    target = values_to_write(z, x, y)
    if old is None:
        bsr_scale(z, beta)
    else:
        take(z, old, weight)
    if alpha != 0:
        launch(
            kernels.add_products,
            x.nnz,
            [*positions_of(x), blocks(x), factor, *structure(y), blocks(y), *structure(z), target],
        )
    return z


def _product_pattern(left: Structure, right: Structure, addend: Structure | None, nrow: int, ncol: int) -> Pattern:
    device = left[0].device
    with building():
        starts, total = zeros(nrow + 1, int32, device), zeros(1, int64, device)
        launch(kernels.count_products, nrow, [*left, *right[:2], starts, total])
        listed = scratch((checked_size("the number of products of blocks", total._values()[0]),), int32, device)
        scan(starts, starts, inclusive=False)
        launch(kernels.list_products, nrow, [*left, *right, starts, listed])
        pattern = pattern_of_rows(starts, listed, ncol).trimmed()
    return pattern if addend is None else union((pattern.offsets, None, pattern.columns), addend, nrow, ncol).trimmed()


def _room(x: BsrMatrix[Any], y: BsrMatrix[Any], padded: int | None, max_new_nnz: int | None) -> int:
    if max_new_nnz is not None:
        return checked_size("max_new_nnz", max_new_nnz)
    most = min(x.nrow, x.nnz) * min(y.ncol, y.nnz)
    if most > MOST_BLOCKS_RESERVED and padded is None:
        raise RuntimeError("in a graph or under `jit`, the size of this product is not known: give `max_new_nnz`")
    return min(most, MOST_BLOCKS_RESERVED + (padded or 0))


def _at_each_replay(operands: Sequence[Any], nrow: int, ncol: int, room: int) -> Pattern:
    """Only the host can make room for all the products of blocks."""
    reads = [part for operand in operands for part in operand or () if part is not None]
    pattern = Pattern(empty(nrow + 1, int32, reads[0].device), empty(room, int32, reads[0].device))
    left, right, addend = operands

    def find() -> None:
        found = _product_pattern(left, right, addend, nrow, ncol)
        if len(found.columns) > room:
            raise RuntimeError(f"a product has {len(found.columns)} blocks, but room for {room}: raise `max_new_nnz`")
        copy(pattern.offsets, found.offsets)
        copy(first(pattern.columns, len(found.columns)), found.columns)

    submit(Custom("the pattern of a product", find, reads, pattern))
    return pattern
