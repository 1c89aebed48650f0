"""Copies, transposes, multiples and sums of matrices."""

from __future__ import annotations

from typing import Any

from treadle.runtime.api.creation import empty
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone, copy
from treadle.sparse import kernels
from treadle.sparse.matrix import (
    BsrMatrix,
    block_type_of,
    blocks,
    bsr_matrix_t,
    check_matrices,
    checked_factor,
    checked_size,
    first,
    new_matrix,
    resize,
    values_to_write,
)
from treadle.sparse.patterns import (
    Pattern,
    Positions,
    checked_topology,
    drop_zeros,
    matching_slots,
    positions_of,
    set_pattern,
    set_positions,
    slots_in,
    structure,
    union,
)
from treadle.sparse.triplets import set_sums
from treadle.types.composites import with_scalar
from treadle.types.generics import as_type, type_name
from treadle.types.named import vec2i
from treadle.types.scalars import int32, is_scalar
from treadle.utils.common import building


def bsr_copy(
    A: BsrMatrix[Any],
    scalar_type: Any = None,
    block_shape: tuple[int, int] | None = None,
    structure_only: bool = False,
    topology: str = "compact",
) -> BsrMatrix[Any]:
    """Return a copy, perhaps with another type of number or shape of block. A `"padded"` one keeps the rows' room."""
    check_matrices(A=A)
    topology = checked_topology(topology, ("compact", "padded"))
    scalar = A.scalar_type if scalar_type is None else as_type(scalar_type)
    if block_shape is None or tuple(block_shape) == A.block_shape:
        made = new_matrix(A.nrow, A.ncol, scalar if is_scalar(A.dtype) else with_scalar(A.dtype, scalar), A.device)
        if topology == "padded":
            set_pattern(made, _as_stored(A), "compact")
    else:
        if len(block_shape) != 2 or min(checked_size("block_shape", size) for size in block_shape) == 0:
            raise ValueError(f"`block_shape` must be two positive integers, not {block_shape}")
        made = new_matrix(0, 0, block_type_of(tuple(block_shape), scalar), A.device)
        if topology == "padded":
            resize(made, *_size_in(made.block_shape, A))
            set_positions(made, _covering(positions_of(A), A.block_shape, made.block_shape), "compact")
    bsr_assign(made, A, structure_only, topology)
    return made


def bsr_assign(
    dest: BsrMatrix[Any], src: BsrMatrix[Any], structure_only: bool = False, topology: str | None = None
) -> None:
    """Copy `src`, or only its pattern, into a matrix that may have another type of number or shape of block."""
    check_matrices(dest=dest, src=src)
    topology = checked_topology(topology)
    src = apart_from(dest, src)
    is_reblocked = dest.block_shape != src.block_shape
    take_size(dest, "dest", _size_in(dest.block_shape, src), topology)
    is_plain = topology != "masked" and not is_reblocked and src.row_counts is None
    if is_plain:
        set_pattern(dest, _as_stored(src), topology)
    elif topology != "masked":
        set_positions(dest, _covering(positions_of(src), src.block_shape, dest.block_shape), topology)
    if structure_only:
        return
    target = values_to_write(dest, src)
    if is_reblocked:
        scalars = target.view(dest.scalar_type)
        launch(kernels.take_scalars, scalars.shape, [*positions_of(dest), *structure(src), src.scalar_values, scalars])
    elif is_plain and topology == "compact" and dest.scalar_type is src.scalar_type:
        copy(target, blocks(src))
    else:
        take(dest, src, dest.scalar_type(1))


def bsr_transposed(A: BsrMatrix[Any]) -> BsrMatrix[Any]:
    """Return the transpose."""
    check_matrices(A=A)
    block_type = A.dtype if is_scalar(A.dtype) else block_type_of(A.block_shape[::-1], A.scalar_type)
    bsr_set_transpose(made := new_matrix(A.ncol, A.nrow, block_type, A.device), A)
    return made


def bsr_set_transpose(dest: BsrMatrix[Any], src: BsrMatrix[Any], topology: str | None = None) -> None:
    """Set a matrix to the transpose of `src`."""
    check_matrices(dest=dest, src=src)
    topology = checked_topology(topology)
    check_blocks("dest", dest, src.block_shape[::-1], src.scalar_type)
    src = apart_from(dest, src)
    take_size(dest, "dest", (src.ncol, src.nrow), topology)
    if topology != "masked":
        set_positions(dest, positions_of(src).transposed(), topology)
    slots = slots_in(src, positions_of(dest).transposed())
    launch(kernels.take_transposed, dest.nnz, [blocks(src), slots, values_to_write(dest, src)])


def bsr_scale(x: BsrMatrix[Any], alpha: Any) -> BsrMatrix[Any]:
    """Multiply a matrix by a number in place, and return it. Its pattern stays."""
    check_matrices(x=x)
    factor = checked_factor("alpha", alpha, x.scalar_type)
    values = blocks(x)
    if alpha == 0:
        launch(kernels.clear, x.nnz, [values])
    elif alpha != 1:
        launch(kernels.scale, x.nnz, [values, factor, values])
    return x


class bsr_axpy_work_arrays:
    """What `bsr_axpy` accepts as `work_arrays`. It keeps nothing there, since temporary memory is recycled anyway."""


def bsr_axpy(
    x: BsrMatrix[Any],
    y: BsrMatrix[Any] | None = None,
    alpha: Any = 1.0,
    beta: Any = 1.0,
    work_arrays: bsr_axpy_work_arrays | None = None,
    topology: str | None = None,
) -> BsrMatrix[Any]:
    """Set `y` to `alpha * x + beta * y`, and return it. Without `y`, return a new matrix."""
    check_matrices(x=x)
    topology = checked_topology(topology)
    factor = checked_factor("alpha", alpha, x.scalar_type)
    if y is None:
        if topology != "compact":
            raise ValueError(f"the `topology` {topology!r} needs `y`")
        return bsr_scale(bsr_copy(x), alpha)
    _check_terms(x, y)
    weight = checked_factor("beta", beta, x.scalar_type)
    if beta == 0:
        bsr_assign(y, x, topology=topology)
        return bsr_scale(y, alpha)
    if alpha == 0:
        return bsr_scale(y, beta)
    x = apart_from(y, x)
    if topology != "masked":
        return _set_sum(y, x, factor, apart_from(y, y), weight, topology)
    _add(bsr_scale(y, beta), x, factor)
    return y


def sum_of(x: BsrMatrix[Any], y: BsrMatrix[Any], beta: int) -> BsrMatrix[Any]:
    """Return `x + beta * y`."""
    _check_terms(x, y)
    return _set_sum(
        new_matrix(x.nrow, x.ncol, x.dtype, x.device), y, y.scalar_type(beta), x, x.scalar_type(1), "compact"
    )


def _check_terms(x: BsrMatrix[Any], y: BsrMatrix[Any]) -> None:
    check_matrices(x=x, y=y)
    check_blocks("y", y, x.block_shape, x.scalar_type)
    check_size(y, "y", (x.nrow, x.ncol))


def _set_sum(
    dest: BsrMatrix[Any], x: BsrMatrix[Any], alpha: Any, y: BsrMatrix[Any], beta: Any, topology: str
) -> BsrMatrix[Any]:
    set_pattern(dest, union(structure(x), structure(y), y.nrow, y.ncol).trimmed(), topology)
    take(dest, y, beta)
    _add(dest, x, alpha)
    return dest


def _add(dest: BsrMatrix[Any], x: BsrMatrix[Any], factor: Any) -> None:
    launch(kernels.add_taken, dest.nnz, [blocks(x), matching_slots(x, dest), factor, values_to_write(dest, x)])


def bsr_compress(
    src: BsrMatrix[Any],
    prune_numerical_zeros: bool = True,
    inplace: bool = False,
    topology: str | None = None,
    structure_only: bool = False,
) -> BsrMatrix[Any]:
    """Sort the rows of a matrix that was filled by hand, add up repeats, drop columns outside it, and return it.

    Blocks of zeros are pruned only while no derivative is being taken. `inplace` has no effect.
    """
    check_matrices(src=src)
    topology = checked_topology(topology, ("compact", "padded"))
    old = apart_from(src, src)
    positions = positions_of(old)
    with building():
        launch(kernels.drop_outside, old.nnz, [positions.columns, old.ncol, positions.rows])
    if prune_numerical_zeros and not structure_only:
        drop_zeros(positions.rows, blocks(old))
    set_positions(src, positions, topology)
    if not structure_only:
        set_sums(src, slots_in(src, positions), blocks(old))
    return src


def take(dest: BsrMatrix[Any], source: BsrMatrix[Any], factor: Any) -> None:
    """Set each block of `dest` to a multiple of that of `source`."""
    slots = matching_slots(source, dest)
    launch(kernels.take, dest.nnz, [blocks(source), slots, factor, values_to_write(dest, source)])


def apart_from(dest: BsrMatrix[Any], source: BsrMatrix[Any]) -> BsrMatrix[Any]:
    """The source, or a copy of it if writing `dest` could change it."""
    own, others = (
        {
            name: part
            for name in ("offsets", "row_counts", "columns", "values")
            if (part := getattr(side, name)) is not None
        }
        for side in (source, dest)
    )
    if {part._memory for part in own.values()}.isdisjoint(part._memory for part in others.values()):
        return source
    copies = {name: clone(part) for name, part in own.items()}
    return bsr_matrix_t(source.dtype)(source.nrow, source.ncol, source.nnz, **copies)  # type: ignore[no-any-return]


def check_blocks(name: str, found: BsrMatrix[Any], shape: tuple[int, ...], scalar: Any) -> None:
    if (found.block_shape, found.scalar_type) != (shape, scalar):
        wanted = type_name(block_type_of(shape, scalar))
        raise ValueError(f"`{name}` must have blocks of {wanted}, not of {type_name(found.dtype)}")


def check_size(found: BsrMatrix[Any], name: str, size: tuple[int, int]) -> None:
    if (found.nrow, found.ncol) != size:
        raise ValueError(f"`{name}` must have {size[0]} by {size[1]} blocks, not {found.nrow} by {found.ncol}")


def take_size(dest: BsrMatrix[Any], name: str, size: tuple[int, int], topology: str) -> None:
    if topology == "compact":
        resize(dest, *size)
    check_size(dest, name, size)


def _as_stored(source: BsrMatrix[Any]) -> Pattern:
    return Pattern(first(source.offsets, source.nrow + 1), first(source.columns, source.nnz))


def _size_in(block_shape: tuple[int, int], source: BsrMatrix[Any]) -> tuple[int, int]:
    """How many blocks of a shape a matrix has."""
    for new, old, total in zip(block_shape, source.block_shape, source.shape):
        if total % new or (new % old and old % new):
            raise ValueError(
                f"a matrix of shape {source.shape} with blocks of {source.block_shape} cannot have blocks of "
                f"{block_shape}: each extent must divide the matrix's, and be a multiple or a divisor of the old one"
            )
    return source.shape[0] // block_shape[0], source.shape[1] // block_shape[1]


def _covering(positions: Positions, old: tuple[int, int], new: tuple[int, int]) -> Positions:
    if old == new:
        return positions
    shape = len(positions.rows), max(old[0] // new[0], 1), max(old[1] // new[1], 1)
    rows, columns = (empty(shape, int32, positions.rows.device) for _ in range(2))
    with building():
        launch(kernels.covering_blocks, shape, [*positions, vec2i(*old), vec2i(*new), rows, columns])
    return Positions(rows.flatten(), columns.flatten())
