"""What the iterations multiply by. Each kind maps one row of numbers to another."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

from treadle.runtime.api.creation import empty, empty_like, zeros, zeros_like
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import copy
from treadle.runtime.memory.buffers import real_buffers
from treadle.runtime.memory.regions import Region
from treadle.solvers import kernels
from treadle.solvers.operators import LinearOperator, Matvec, Multiply, arrays_of, blocks_of, stored_matrix
from treadle.solvers.subroutines import Jacobian, Subroutine
from treadle.solvers.vectors import Array, flat, shaped_like
from treadle.sparse import BsrMatrix, bsr_transposed
from treadle.sparse.matrix import blocks, shape_of
from treadle.sparse.patterns import structure
from treadle.sparse.products import multiply
from treadle.types.composites import matrix, scalar_of, vector
from treadle.types.scalars import float64, int32
from treadle.utils import array_scan

LEAST_SLICED = 8192
"""Numbers in a matrix. A smaller one takes longer to rearrange than that saves."""
LARGEST_SLICED_BLOCK = 6
MOST_PADDING = 3


class Product:
    reads: Sequence[Region] = ()

    def __call__(self, x: Array, y: Array) -> None:
        raise NotImplementedError

    def with_inner(self, systems: Any, x: Array, y: Array, other: Array, total: Array) -> None:
        """Also add the inner product of `y` and `other` to `total`."""
        self(x, y)
        launch(kernels.inner, len(y), [systems, y, other, total])

    def transposed(self) -> Product:
        raise NotImplementedError

    def differentiable(self, x: Array) -> Array:
        """Return the product, by commands that derivatives may follow."""
        has_grad = any(buffer.grad is not None for buffer in real_buffers([x, *self.reads]))
        self(x, y := empty_like(x, requires_grad=has_grad, pinned=False))
        return y

    def for_iterations(self) -> Product:
        """The same product, in a form that pays off if it is used many times."""
        return self

    def undone(self) -> AbstractContextManager[None]:
        """Within this block it has no lasting effect but on its result."""
        return nullcontext()


class Weights(Product):
    """A diagonal of numbers, or the number one."""

    def __init__(self, weights: Array | int) -> None:
        self.weights = weights
        self.reads = [] if isinstance(weights, int) else [weights]

    def __call__(self, x: Array, y: Array) -> None:
        if isinstance(self.weights, int):
            copy(y, x)
        else:
            Multiply(self.weights)(x, y, y, 1.0, 0.0)

    def with_inner(self, systems: Any, x: Array, y: Array, other: Array, total: Array) -> None:
        launch(kernels.weigh, len(y), [systems, self.weights, x, y, other, total])

    def transposed(self) -> Product:
        return self


IDENTITY = Weights(1)


class Dense(Product):
    """Blocks in two dimensions, or those of a diagonal in one."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self.reads = [values]

    def __call__(self, x: Array, y: Array) -> None:
        Multiply(self.values)(x, y, y, 1.0, 0.0)

    def transposed(self) -> Product:
        values = self.values
        source = values if values.ndim == 2 else values._view([len(values), 1], [values.strides[0]] * 2)
        block_type = matrix(shape_of(values.dtype)[::-1], scalar_of(values.dtype))
        target = empty(source.shape[::-1], block_type, values.device)
        launch(kernels.transpose_blocks, source.shape, [source, target])
        return Dense(target if values.ndim == 2 else target.flatten())


class Sparse(Product):
    def __init__(self, stored: BsrMatrix[Any], is_transposed: bool = False) -> None:
        self.matrix = stored
        self.is_transposed = is_transposed
        self.reads = arrays_of(stored)

    def __call__(self, x: Array, y: Array) -> None:
        multiply(self.matrix, x, y, y, 1.0, 0.0, self.is_transposed)

    def transposed(self) -> Product:
        return Sparse(self.matrix, not self.is_transposed)

    def for_iterations(self) -> Product:
        own = self.matrix
        height, width = own.block_shape
        if own.nnz * own.block_size < LEAST_SLICED or height != width or height > LARGEST_SLICED_BLOCK:
            return self
        own = bsr_transposed(own) if self.is_transposed else own
        starts = zeros(-(-own.nrow // kernels.SLICE) + 1, int32, own.device)
        launch(kernels.slice_lengths, len(starts) - 1, [own.offsets, own.row_counts, own.nrow, starts])
        array_scan(starts, starts, inclusive=False)
        length = int(starts[-1:]._values()[0])
        return Sparse(own) if length * kernels.SLICE > MOST_PADDING * own.nnz else Sliced(own, starts, length)


class Sliced(Product):
    """The sliced ELLPACK format: neighbouring threads load neighbouring numbers, and loop equally often."""

    def __init__(self, source: BsrMatrix[Any], starts: Array, length: int) -> None:
        self._size = source.block_shape[0]
        self._element = vector(self._size, source.scalar_type)
        self._dim = len(starts) - 1, kernels.SLICE
        self._unused = zeros(1, float64, source.device)
        self._arrays = (
            starts,
            empty((length, kernels.SLICE), int32, source.device),
            empty((length, source.block_size, kernels.SLICE), source.scalar_type, source.device),
        )
        numbers = flat(blocks(source).contiguous()).reshape((source.nnz, source.block_size))
        launch(kernels.fill_slices, self._dim, [*structure(source), numbers, source.nrow, *self._arrays])

    def __call__(self, x: Array, y: Array) -> None:
        self.with_inner(0, x, y, x, self._unused)

    def with_inner(self, systems: Any, x: Array, y: Array, other: Array, total: Array) -> None:
        if not isinstance(systems, int):
            return super().with_inner(systems, x, y, other, total)
        vectors = [side._view([len(x) // self._size], None, dtype=self._element) for side in (x, y, other)]
        launch(kernels.sliced_product(self._size), self._dim, [*self._arrays, *vectors, total])


class Called(Product):
    """A user's `matvec`, which gets arrays like the right-hand side."""

    def __init__(self, matvec: Matvec, example: Array) -> None:
        self._matvec = matvec
        self._example = example

    def __call__(self, x: Array, y: Array) -> None:
        y.zero_()  # It may multiply this by zero.
        target = shaped_like(y, self._example)
        self._matvec(shaped_like(x, self._example), target, target, 1.0, 0.0)

    def captured(self, name: str) -> Captured:
        def function(x: Array) -> Array:
            y = zeros_like(x)
            self._matvec(x, y, y, 1.0, 0.0)
            return y

        return Captured(Subroutine(name, function, self._example))


class Captured(Product):
    def __init__(self, subroutine: Subroutine) -> None:
        self.subroutine = subroutine
        self.reads = subroutine.reads

    def __call__(self, x: Array, y: Array) -> None:
        copy(y, self.subroutine(x))

    @cached_property
    def _jacobian(self) -> Jacobian:
        """A linear function is its own."""
        return Jacobian(self.subroutine)

    def transposed(self) -> Product:
        return Captured(self._jacobian.product(True))

    def differentiable(self, x: Array) -> Array:
        self._jacobian.prepare(is_transposed=True)
        return self.subroutine.differentiable(x)

    def undone(self) -> AbstractContextManager[None]:
        return self.subroutine.undone()


def product_of(operator: LinearOperator, example: Array) -> Product:
    stored = stored_matrix(operator)
    if stored is None:
        return Called(operator.matvec, example)
    if isinstance(stored, BsrMatrix):
        return Sparse(stored)
    values = blocks_of(stored)
    return (
        Weights(values._view(values.shape, values.strides, dtype=operator.scalar_type))
        if values.ndim == 1 and shape_of(values.dtype) == (1, 1)
        else Dense(values)
    )
