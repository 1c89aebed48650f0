"""Assembly from lists of rows, columns and values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from treadle.runtime.api.array import array
from treadle.runtime.api.creation import empty
from treadle.runtime.api.launching import launch
from treadle.runtime.api.transfers import clone
from treadle.runtime.devices.device import Device, DeviceLike
from treadle.sparse import kernels
from treadle.sparse.matrix import (
    Array,
    BsrMatrix,
    as_blocks,
    block_type_of,
    check_device,
    check_indices,
    check_matrices,
    checked_size,
    first,
    new_matrix,
    shape_of,
    shown,
    values_to_write,
)
from treadle.sparse.patterns import Positions, checked_topology, drop_zeros, pattern_of, set_pattern, slots_in
from treadle.types.composites import Matrix, matrix, scalar_of
from treadle.types.generics import type_name
from treadle.types.scalars import int32, is_scalar
from treadle.utils import radix_sort_pairs
from treadle.utils.common import building


@dataclass(init=False, eq=False, repr=False)
class BsrTripletMap:
    """Where each of some triplets goes in a matrix. `bsr_set_from_triplets` fills it, and it grows as needed."""

    def __init__(self, capacity: int = 0, device: DeviceLike = None) -> None:
        self._allocate(checked_size("capacity", capacity), device)
        self._count = 0
        self._matrix: tuple[int, int, Array, Array] | None = None

    def _allocate(self, capacity: int, device: DeviceLike) -> None:
        self._slots = empty(capacity, int32, device)
        self._order = empty(capacity, int32, device)
        self._starts = empty(capacity + 1, int32, device)

    @property
    def capacity(self) -> int:
        """For how many triplets it has room."""
        return self._slots.size

    @property
    def device(self) -> Device:
        """Where its arrays are."""
        return self._slots.device

    def validate(self, dest: BsrMatrix[Any]) -> None:
        """Raise unless `dest` has the size, the `offsets` and the `columns` for which the map was built."""
        if self._matrix is None:
            raise ValueError("`mapping` has not been built: pass it to `bsr_set_from_triplets` as `build_mapping`")
        nrow, ncol, offsets, columns = self._matrix
        if (nrow, ncol) != (dest.nrow, dest.ncol) or offsets is not dest.offsets or columns is not dest.columns:
            raise ValueError("`mapping` was built for another matrix than `dest`, or for an earlier pattern")

    def _build(self, dest: BsrMatrix[Any], positions: Positions) -> None:
        self._count = count = len(positions.rows)
        self._matrix = dest.nrow, dest.ncol, dest.offsets, dest.columns
        if count > self.capacity:
            self._allocate(count, self.device)
        with building():
            slots = clone(slots_in(dest, positions, first(self._slots, count)))
            launch(kernels.multiples, count, [1, self._order])
            radix_sort_pairs(slots, self._order, count)
            launch(kernels.find_starts, dest.nnz + 1, [slots, self._starts])


def bsr_from_triplets(
    rows_of_blocks: int,
    cols_of_blocks: int,
    rows: Array,
    columns: Array,
    values: Array,
    prune_numerical_zeros: bool = True,
) -> BsrMatrix[Any]:
    """Return the compact matrix that is the sum of some blocks. See `bsr_set_from_triplets`."""
    made = new_matrix(rows_of_blocks, cols_of_blocks, _block_type_in(values), values.device)
    values = _checked_values(values, made, rows, columns)
    positions = _positions(made, rows, columns, None, values if prune_numerical_zeros else None)
    set_pattern(made, pattern_of(positions, made.nrow, made.ncol).trimmed(), "compact")
    made.values._clear_at_each_replay()
    launch(kernels.add_to_slots, len(values), [values, slots_in(made, positions), values_to_write(made, values)])
    return made


def bsr_set_from_triplets(
    dest: BsrMatrix[Any],
    rows: Array,
    columns: Array,
    values: Array | None = None,
    count: Array | None = None,
    prune_numerical_zeros: bool = True,
    topology: str | None = None,
    build_mapping: BsrTripletMap | bool | None = None,
) -> BsrTripletMap | None:
    """Make a matrix the sum of the blocks `values[t]` at `(rows[t], columns[t])`, for each `t` below any `count[0]`.

    `values` holds blocks, or has three dimensions of numbers. Without it only the pattern is set. An index of -1 marks
    a triplet as unused, and any other outside the matrix is an `IndexError`. Blocks of zeros are pruned only while no
    derivative is being taken. With `build_mapping`, a map for `bsr_set_from_mapped_values` is filled and returned.
    """
    check_matrices(dest=dest)
    topology = checked_topology(topology)
    mapping = BsrTripletMap(0, dest.device) if build_mapping is True else build_mapping or None
    if mapping is not None:
        _check_mapping("build_mapping", mapping, dest)
        if topology != "compact" or prune_numerical_zeros:
            raise ValueError("`build_mapping` needs the `topology` 'compact', and `prune_numerical_zeros=False`")
    values = None if values is None else _checked_values(values, dest, rows, columns)
    prunes = prune_numerical_zeros and topology != "masked"
    positions = _positions(dest, rows, columns, count, values if prunes else None)
    if columns._memory is dest.columns._memory:
        positions = Positions(positions.rows, clone(columns))
    if topology != "masked":
        set_pattern(dest, pattern_of(positions, dest.nrow, dest.ncol), topology)
    if mapping is not None:
        mapping._build(dest, positions)
    if values is not None and mapping is not None:
        _sum_groups(dest, mapping, values)
    elif values is not None:
        set_sums(dest, slots_in(dest, positions), values)
    return mapping


def bsr_set_from_mapped_values(
    dest: BsrMatrix[Any], mapping: BsrTripletMap, values: Array, reduction: str = "gather"
) -> None:
    """Assemble a matrix again from new `values` of the same triplets, which takes no sort and no search.

    With the `reduction` `"gather"` each block adds up its triplets in order. With `"atomic"` each triplet adds itself.
    """
    check_matrices(dest=dest)
    _check_mapping("mapping", mapping, dest)
    mapping.validate(dest)
    if reduction not in ("gather", "atomic"):
        raise ValueError(f"`reduction` must be 'gather' or 'atomic', not {reduction!r}")
    values = _checked_values(values, dest)
    if len(values) != mapping._count:
        raise ValueError(f"`values` has {len(values)} blocks, but `mapping` was built for {mapping._count}")
    if reduction == "gather":
        _sum_groups(dest, mapping, values)
    else:
        set_sums(dest, mapping._slots, values)


def _sum_groups(dest: BsrMatrix[Any], mapping: BsrTripletMap, values: Array) -> None:
    launch(kernels.sum_groups, dest.nnz, [values, mapping._order, mapping._starts, values_to_write(dest, values)])


def set_sums(dest: BsrMatrix[Any], slots: Array, values: Array) -> None:
    target = values_to_write(dest, values)
    launch(kernels.clear, len(target), [target])
    launch(kernels.add_to_slots, len(values), [values, slots, target])


def _positions(
    dest: BsrMatrix[Any], rows: Array, columns: Array, count: Array | None, pruned: Array | None
) -> Positions:
    check_indices("rows", rows, dest.device)
    check_indices("columns", columns, dest.device)
    if len(rows) != len(columns):
        raise ValueError(f"`rows` has {len(rows)} elements, but `columns` has {len(columns)}")
    if count is not None:
        check_indices("count", count, dest.device, least=1)
    used = empty(len(rows), int32, dest.device)
    with building():
        launch(kernels.triplets_in_use, len(rows), [rows, columns, count, dest.nrow, dest.ncol, used])
    if pruned is not None:
        drop_zeros(used, pruned)
    return Positions(used, columns)


def _block_type_in(values: Any) -> Any:
    if isinstance(values, array):
        if values.ndim == 3 and is_scalar(values.dtype):
            return block_type_of(values.shape[1:], values.dtype)
        if values.ndim == 1 and (is_scalar(values.dtype) or issubclass(values.dtype, Matrix)):
            return values.dtype
    raise TypeError(
        f"`values` must be a 1-D array of numbers or matrices, or a 3-D one of numbers, not {shown(values)}"
    )


def _checked_values(values: Array, dest: BsrMatrix[Any], *indices: Array) -> Array:
    """As blocks, in memory that the assembly does not write."""
    found = _block_type_in(values)
    if (shape_of(found), scalar_of(found)) != (dest.block_shape, dest.scalar_type):
        raise ValueError(f"`values` has blocks of {type_name(found)}, but the matrix of {type_name(dest.dtype)}")
    check_device("values", values, dest.device)
    for name, listed in zip(("rows", "columns"), indices):
        check_indices(name, listed, dest.device)
        if len(listed) != len(values):
            raise ValueError(f"`values` has {len(values)} blocks, but `{name}` has {len(listed)} elements")
    if values._memory is dest.values._memory or (values.ndim == 3 and not values.is_contiguous):
        values = clone(values)
    if values.ndim == 3:
        return values._view(values.shape[:1], None, dtype=matrix(dest.block_shape, dest.scalar_type))
    return as_blocks(values)


def _check_mapping(name: str, mapping: object, dest: BsrMatrix[Any]) -> None:
    if not isinstance(mapping, BsrTripletMap):
        raise TypeError(f"`{name}` must be a `BsrTripletMap`, not {shown(mapping)}")
    check_device(name, mapping, dest.device)
