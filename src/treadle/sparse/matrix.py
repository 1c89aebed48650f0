"""The matrix: a struct of arrays in compressed rows, and views of its values."""

from __future__ import annotations

import operator
from functools import cache
from numbers import Real
from typing import Any, Generic, TypeVar

from treadle import sparse
from treadle.pickles import Reduced, reduced
from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty
from treadle.runtime.api.launching import launch
from treadle.runtime.commands.handlers import active, stack
from treadle.runtime.devices.device import Device
from treadle.runtime.memory.layout import MAX_EXTENT
from treadle.runtime.transforms.capture import Capture
from treadle.sparse import kernels
from treadle.types.arrays import array_type
from treadle.types.composites import Matrix, matrix, scalar_of
from treadle.types.generics import as_type, type_name
from treadle.types.scalars import ScalarValue, int32, is_scalar
from treadle.types.structs import struct
from treadle.types.values import describe
from treadle.utils.common import building

Block = TypeVar("Block")
Array = array[Any]


class BsrMatrix(Generic[Block]):
    """A sparse matrix of `nrow` by `ncol` blocks, which are scalars or small matrices. `bsr_zeros` and others make one.

    The blocks of row `r` are at `offsets[r]:offsets[r + 1]` in `values`, in the order of their `columns`. In a padded
    matrix only the first `row_counts[r]` of those are used; in a compact one `row_counts` is None. `nnz` is an upper
    bound on `offsets[nrow]`. Matrices have `+`, `-` and `@`, and `*` and `/` by a number. Kernels take them as structs.
    """

    nrow: int
    ncol: int
    nnz: int
    offsets: Array
    row_counts: Array | None
    columns: Array
    values: Array
    status: Array | None

    __array_ufunc__ = None

    @property
    def dtype(self) -> Any:
        """The type of a block."""
        return self.values.dtype

    @property
    def scalar_type(self) -> Any:
        """The type of the numbers in a block."""
        return scalar_of(self.dtype)

    @property
    def block_shape(self) -> tuple[int, int]:
        """The rows and the columns of a block."""
        return shape_of(self.dtype)

    @property
    def block_size(self) -> int:
        """How many numbers a block has."""
        return operator.mul(*self.block_shape)  # type: ignore[no-any-return]

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and the columns of numbers."""
        height, width = self.block_shape
        return self.nrow * height, self.ncol * width

    @property
    def device(self) -> Device:
        """Where its arrays are."""
        return self.values.device

    @property
    def requires_grad(self) -> bool:
        """Whether `values` has a `grad`."""
        return self.values.requires_grad

    @property
    def scalar_values(self) -> Array:
        """A view of `values` as numbers, with three dimensions."""
        return as_blocks(self.values).view(self.scalar_type)

    def uncompress_rows(self, out: Array | None = None) -> Array:
        """Return the row of each of the first `nnz` positions in `values`, or -1 where there is no block."""
        if out is None:
            out = empty(self.nnz, int32, self.device)
        check_indices("out", out, self.device, least=self.nnz)
        with building():
            first(out, self.nnz).fill_(-1)
            launch(kernels.rows_of_slots, self.nrow, [self.offsets, self.row_counts, out])
        return out

    def nnz_sync(self) -> int:
        """Set `nnz` to `offsets[nrow]` and return it. For a compact matrix that is the number of blocks."""
        _refuse_in_capture("nnz_sync")
        self.nnz = int(self.offsets[self.nrow : self.nrow + 1]._values()[0])
        return self.nnz

    def copy_nnz_async(self) -> None:
        """Do nothing, since `nnz_sync` needs no preparation."""

    def notify_nnz_changed(self, nnz: int | None = None, nnz_capacity: int | None = None) -> None:
        """Set `nnz` after `offsets` has been written by hand, and make `columns` and `values` large enough."""
        if nnz is None:
            nnz = self.nnz_sync() if nnz_capacity is None else nnz_capacity
        reserve(self, max(checked_size("nnz", nnz), checked_size("nnz_capacity", nnz_capacity or 0)))
        self.nnz = nnz

    def status_sync(self) -> int:
        """Return `BSR_STATUS_ROW_CAPACITY_EXCEEDED` if a block has found no room in a padded row, or else zero."""
        _refuse_in_capture("status_sync")
        return kernels.BSR_STATUS_SUCCESS if self.status is None else int(self.status._values()[0])

    def status_message(self) -> str:
        """Return the status in words."""
        return "row capacity exceeded" if self.status_sync() else "success"

    def clear_status(self) -> None:
        """Reset the status, which no operation does."""
        if self.status is not None:
            self.status.zero_()

    def transpose(self) -> BsrMatrix[Any]:
        """Return the transpose, as a new matrix."""
        return sparse.bsr_transposed(self)

    def eval(self) -> BsrMatrix[Block]:
        """Return the matrix itself, since no operation is delayed."""
        return self

    def __copy__(self) -> BsrMatrix[Block]:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __add__(self, other: Any) -> Any:
        return sparse.algebra.sum_of(self, other, 1) if isinstance(other, BsrMatrix) else NotImplemented

    def __sub__(self, other: Any) -> Any:
        return sparse.algebra.sum_of(self, other, -1) if isinstance(other, BsrMatrix) else NotImplemented

    def __iadd__(self, other: Any) -> Any:
        return sparse.bsr_axpy(other, self)

    def __isub__(self, other: Any) -> Any:
        return sparse.bsr_axpy(other, self, -1.0)

    def __mul__(self, factor: Any) -> Any:
        if not isinstance(factor, Real | ScalarValue):
            return NotImplemented
        topology = "compact" if self.row_counts is None else "padded"
        return sparse.bsr_scale(sparse.bsr_copy(self, topology=topology), factor)

    __rmul__ = __mul__

    def __imul__(self, factor: Any) -> Any:
        return sparse.bsr_scale(self, factor)

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1.0 / float(divisor)) if isinstance(divisor, Real | ScalarValue) else NotImplemented

    def __neg__(self) -> Any:
        return self * -1.0

    def __matmul__(self, other: Any) -> Any:
        return sparse.bsr_mm(self, other) if isinstance(other, BsrMatrix) else sparse.bsr_mv(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return sparse.bsr_mv(self, other, transpose=True)

    def __imatmul__(self, other: Any) -> Any:
        return sparse.bsr_mm(self, other, self)


def _described(self: BsrMatrix[Any]) -> str:
    return f"BsrMatrix(nrow={self.nrow}, ncol={self.ncol}, nnz={self.nnz}, values={self.values!r})"


def _reduced(self: BsrMatrix[Any]) -> Reduced:
    return reduced("bsr_matrix", self)


def bsr_matrix_t(dtype: Any) -> Any:
    """Return the struct type of the matrices whose blocks are of `dtype`, for a kernel's annotation."""
    block = as_type(dtype)
    scalar = scalar_of(block) if isinstance(block, type) and issubclass(block, Matrix) else block
    if not is_scalar(scalar) or scalar.kind == "b":
        raise ValueError(f"`block_type` must be a type of numbers or of matrices, not {type_name(block)}")
    return _struct_for(block)


@cache
def _struct_for(block: Any) -> Any:
    indices = array_type(int32, 1)
    fields = {"nrow": int32, "ncol": int32, "nnz": int32, "offsets": indices, "row_counts": indices, "columns": indices}
    members = {"__annotations__": fields | {"values": array_type(block, 1), "status": indices}}
    made = struct(type(f"BsrMatrix_{type_name(block)}", (BsrMatrix,), members))
    made.__repr__ = _described
    made.__reduce__ = _reduced
    return made


def new_matrix(nrow: int, ncol: int, block_type: Any, device: Any) -> BsrMatrix[Any]:
    """It has no blocks."""
    made: BsrMatrix[Any] = bsr_matrix_t(block_type)()
    made.nrow = checked_size("rows_of_blocks", nrow)
    made.ncol = checked_size("cols_of_blocks", ncol)
    made.offsets = empty(made.nrow + 1, int32, device)
    made.columns = empty(0, int32, device)
    made.values = empty(0, block_type, device)
    return made


def reserve(target: BsrMatrix[Any], count: int) -> None:
    """Arrays that are large enough stay, so that graphs which use them follow the matrix."""
    if (graph := open_graph()) and 0 < min(target.columns.size, target.values.size) < count:
        _refuse_to_grow(target, graph)
    if target.columns.size < count:
        target.columns = empty(count, int32, target.device)
    if target.values.size < count:
        target.values = empty(count, target.dtype, target.device, target.requires_grad)


def open_graph() -> Capture | None:
    """The capture of a graph, unless there is none or it is for `jit`, whose Python runs again when it must."""
    captures = active(Capture)
    return captures[-1] if captures and not captures[-1].is_tracing else None


def _refuse_to_grow(target: BsrMatrix[Any], graph: Capture) -> None:
    """The next replay would start from the old arrays."""
    for memory in (target.columns._memory, target.values._memory):
        for command in graph.trace.commands:
            if any(region._memory is memory for region in command.reads()):
                raise RuntimeError(
                    "a graph cannot read a matrix and then give it more blocks than its arrays hold: use the "
                    "`topology` 'masked' or 'padded', or write the result to another matrix"
                )
            if any(region._memory is memory for region in command.writes()):
                break


def resize(target: BsrMatrix[Any], nrow: int, ncol: int) -> None:
    target.nrow = checked_size("rows_of_blocks", nrow)
    target.ncol = checked_size("cols_of_blocks", ncol)
    if target.offsets.size <= nrow:
        target.offsets = empty(nrow + 1, int32, target.device)


def values_to_write(target: BsrMatrix[Any], *sources: Array | BsrMatrix[Any]) -> Array:
    """Its blocks, which get a gradient if one of their sources has one."""
    if any(source.requires_grad for source in sources):
        target.values.requires_grad = True
    return blocks(target)


def blocks(source: BsrMatrix[Any]) -> Array:
    return as_blocks(first(source.values, source.nnz))


def as_blocks(values: Array) -> Array:
    """Kernels see a number as a matrix of one row and one column."""
    return values.view(matrix((1, 1), values.dtype)) if is_scalar(values.dtype) else values


def first(values: Array, count: int) -> Array:
    return values if len(values) == count else values[:count]


def shape_of(block_type: Any) -> tuple[int, int]:
    return (1, 1) if is_scalar(block_type) else block_type._shape_


def block_type_of(shape: tuple[int, ...], scalar: Any) -> Any:
    return scalar if shape == (1, 1) else matrix(shape, scalar)


def checked_size(name: str, size: int) -> int:
    try:
        size = operator.index(size)
    except TypeError:
        raise TypeError(f"`{name}` must be an integer, not {describe(size)}") from None
    if not 0 <= size < MAX_EXTENT:
        raise ValueError(f"`{name}` must be from 0 to {MAX_EXTENT - 1}, but is {size}")
    return size


def checked_factor(name: str, factor: Any, scalar: Any) -> Any:
    if not isinstance(factor, (float, Real, ScalarValue)):
        raise TypeError(f"`{name}` must be a number, not {describe(factor)}: a kernel can scale by an array")
    return scalar(factor)


def check_matrices(**named: Any) -> None:
    """Raise unless all are sparse matrices on one device, with arrays as large as they say."""
    for name, value in named.items():
        if not isinstance(value, BsrMatrix):
            raise TypeError(f"`{name}` must be a sparse matrix, not {describe(value)}")
        if value.offsets is None or value.columns is None or value.values is None:
            raise ValueError(f"`{name}` lacks `offsets`, `columns` or `values`")
        if value.offsets.size <= value.nrow or min(value.columns.size, value.values.size) < value.nnz:
            raise ValueError(f"the arrays of `{name}` are too small for its {value.nrow} rows and {value.nnz} blocks")
        check_device(name, value, next(iter(named.values())).device)


def check_indices(name: str, indices: Any, device: Device, least: int = 0) -> None:
    if not isinstance(indices, array) or indices.dtype is not int32 or indices.ndim != 1:
        raise TypeError(f"`{name}` must be a 1-D array of int32, not {shown(indices)}")
    if indices.size < least:
        raise ValueError(f"`{name}` must have at least {least} element(s), but has {indices.size}")
    check_device(name, indices, device)


def check_device(name: str, value: Any, device: Device) -> None:
    if value.device is not device:
        raise ValueError(f"`{name}` must be on the matrix's device, {device}, but is on {value.device}")


def shown(value: object) -> str:
    return repr(value) if isinstance(value, array | BsrMatrix) else describe(value)


def _refuse_in_capture(method: str) -> None:
    if stack.top.is_deferred:
        raise NotImplementedError(f"in a graph or under `jit`, `{method}` has no number to return: call it afterwards")
