"""Linear operators, as users give them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.runtime.api.array import array
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone
from treadle.runtime.commands.command import Custom
from treadle.runtime.commands.handlers import submit
from treadle.runtime.devices.device import Device, DeviceLike, get_device
from treadle.runtime.memory.regions import overlap
from treadle.solvers import kernels
from treadle.solvers.vectors import Array, count_of, flat
from treadle.sparse.matrix import BsrMatrix, as_blocks, check_indices, check_matrices, checked_factor, shape_of, shown
from treadle.sparse.patterns import structure
from treadle.sparse.products import as_vectors, multiply
from treadle.types.composites import Matrix, Vector, scalar_of
from treadle.types.generics import as_type
from treadle.types.scalars import is_scalar

Matvec = Callable[..., object]
AnyMatrix = Array | BsrMatrix[Any]


@dataclass(init=False, eq=False, repr=False)
class LinearOperator:
    """A matrix that is known by a function. `matvec(x, y, z, alpha, beta)` must set `z` to `alpha * A @ x + beta * y`.

    `batch_offsets` cuts the unknowns, counted in numbers, into independent systems, each of which is solved to its own
    tolerance. Any after the last offset are left as they are. `max_batch_length` has no effect.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        dtype: Any,
        device: DeviceLike,
        matvec: Matvec,
        batch_offsets: Array | None = None,
        max_batch_length: int | None = None,
    ) -> None:
        self._shape = tuple(shape)
        self._dtype = as_type(dtype)
        self._device = get_device(device)
        self._matvec = matvec
        self._batch_offsets = batch_offsets
        self._max_batch_length = max_batch_length
        if batch_offsets is not None:
            check_indices("batch_offsets", batch_offsets, self._device, least=2)
        elif max_batch_length is not None:
            raise ValueError("`max_batch_length` requires `batch_offsets`")

    @property
    def shape(self) -> tuple[int, ...]:
        """Its rows and columns."""
        return self._shape

    @property
    def dtype(self) -> Any:
        """The type of an entry, which may be a block."""
        return self._dtype

    @property
    def scalar_type(self) -> Any:
        """The type of its numbers."""
        return scalar_of(self._dtype)

    @property
    def device(self) -> Device:
        """Where its products are computed."""
        return self._device

    @property
    def matvec(self) -> Matvec:
        """Its function."""
        return self._matvec

    @property
    def batch_offsets(self) -> Array | None:
        """Where each independent system starts, and where the last one ends."""
        return self._batch_offsets

    @property
    def batch_count(self) -> int:
        """The number of independent systems."""
        return 1 if self._batch_offsets is None else len(self._batch_offsets) - 1

    @property
    def max_batch_length(self) -> int | None:
        """What it was given as a bound on the size of one system."""
        return self._max_batch_length


@dataclass(eq=False)
class Multiply:
    """The `matvec` of a matrix that is stored. A constant one names the values from which it was computed."""

    matrix: AnyMatrix
    origin: Array | None = None

    def __call__(self, x: Array, y: Array, z: Array, alpha: Any, beta: Any) -> None:
        matrix = self.matrix
        if isinstance(matrix, BsrMatrix):
            multiply(matrix, x, y, z, alpha, beta)
            return
        if self.origin is not None:
            submit(Custom("`preconditioner`", None, [self.origin], [matrix]))
        blocks = blocks_of(matrix)
        height, width = shape_of(blocks.dtype)
        scalar = scalar_of(blocks.dtype)
        source = as_vectors("x", x, blocks.shape[-1], width, blocks)
        addend = as_vectors("y", y, len(blocks), height, blocks)
        target = addend if z is y else as_vectors("z", z, len(blocks), height, blocks)
        source = clone(source) if overlap(source, target) else source
        factors = checked_factor("alpha", alpha, scalar), addend, checked_factor("beta", beta, scalar)
        kernel = kernels.dense_product if blocks.ndim == 2 else kernels.diagonal_product
        launch(kernel, len(blocks), [blocks, source, *factors, target])


def aslinearoperator(
    A: AnyMatrix | LinearOperator, batch_offsets: Array | None = None, max_batch_length: int | None = None
) -> LinearOperator:
    """Return the operator of a sparse matrix, of a dense one in two dimensions, or of a diagonal in one."""
    return as_operator("A", A, batch_offsets, max_batch_length)


def as_operator(name: str, matrix: Any, *batches: Any, origin: Array | None = None) -> LinearOperator:
    if isinstance(matrix, LinearOperator):
        return matrix
    if isinstance(matrix, BsrMatrix):
        check_matrices(**{name: matrix})
        return LinearOperator(matrix.shape, matrix.dtype, matrix.device, Multiply(matrix), *batches)
    if isinstance(matrix, array) and matrix.ndim == 1 and issubclass(matrix.dtype, Vector):
        shape = count_of(matrix), count_of(matrix)
    elif (
        isinstance(matrix, array) and matrix.ndim < 3 and (is_scalar(matrix.dtype) or issubclass(matrix.dtype, Matrix))
    ):
        height, width = shape_of(matrix.dtype)
        shape = matrix.shape[0] * height, matrix.shape[-1] * width
    else:
        kinds = "a sparse matrix, a 2-D array, a 1-D array with a diagonal, or a `LinearOperator`"
        raise TypeError(f"`{name}` must be {kinds}, not {shown(matrix)}")
    return LinearOperator(shape, matrix.dtype, matrix.device, Multiply(matrix, origin), *batches)


def stored_matrix(operator: LinearOperator) -> AnyMatrix | None:
    """A sparse one has the arrays and the sizes that it has now."""
    if not isinstance(operator.matvec, Multiply):
        return None
    matrix = operator.matvec.matrix
    return copy.copy(matrix) if isinstance(matrix, BsrMatrix) else matrix


def arrays_of(matrix: AnyMatrix) -> list[Array]:
    if isinstance(matrix, BsrMatrix):
        return [part for part in (*structure(matrix), matrix.values) if part is not None]
    return [matrix]


def blocks_of(matrix: Array) -> Array:
    """A diagonal of vectors is one of numbers."""
    return as_blocks(flat(matrix.contiguous()) if issubclass(matrix.dtype, Vector) else matrix)
