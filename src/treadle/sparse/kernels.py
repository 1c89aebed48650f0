"""The kernels of sparse matrices. A slot is a position in a matrix's `columns` and `values`, and -1 stands for none."""

from typing import Any

from treadle.library.definitions import helper
from treadle.library.intrinsics import components, require
from treadle.library.public import atomic_add, tid, transpose, where
from treadle.runtime.api.array import array
from treadle.runtime.kernels.kernel import func
from treadle.runtime.memory.layout import MAX_EXTENT
from treadle.types.scalars import int32, int64
from treadle.utils.common import own_kernel, run_kernel

BSR_STATUS_SUCCESS = 0
BSR_STATUS_ROW_CAPACITY_EXCEEDED = 1

Indices = array[int32]

MOST_INSERTED = 256

_OUTSIDE = " has an index outside the matrix, which counts in blocks. Only -1 marks a triplet as unused"
_ROW_OUTSIDE = "`rows`" + _OUTSIDE
_COLUMN_OUTSIDE = "`columns`" + _OUTSIDE


@helper
def first_at_least(values: Any, low: int, high: int, wanted: Any) -> int:
    """The first position in a sorted range whose value is not below `wanted`, or the range's end."""
    while low < high:
        middle = low + ((high - low) >> 1)
        low, high = where(values[middle] < wanted, (middle + 1, high), (low, middle))
    return low


@helper
def row_end(offsets: Indices, row_counts: Indices, row: int) -> int:
    if row_counts:
        return offsets[row] + row_counts[row]
    return offsets[row + 1]


@helper
def slot_between(columns: Indices, start: int, end: int, column: int) -> int:
    slot = first_at_least(columns, start, end, column)
    return slot if slot < end and columns[slot] == column else -1


@func
def bsr_block_index(row: int, col: int, bsr_offsets: Indices, bsr_columns: Indices) -> int:
    """In a kernel, the position of a block in a matrix's `values`, or -1. Add the `row_counts` of a padded matrix."""
    return -1 if row < 0 else slot_between(bsr_columns, bsr_offsets[row], bsr_offsets[row + 1], col)


@func
def bsr_block_index(row: int, col: int, bsr_offsets: Indices, bsr_columns: Indices, bsr_row_counts: Indices) -> int:
    return (
        -1 if row < 0 else slot_between(bsr_columns, bsr_offsets[row], row_end(bsr_offsets, bsr_row_counts, row), col)
    )


@func
def bsr_row_index(offsets: Indices, row_count: int, block_index: int) -> int:
    """In a kernel, the row of a position in a matrix's `values`, or -1. Add the `row_counts` of a padded matrix."""
    row = first_at_least(offsets, 0, row_count + 1, block_index + 1) - 1
    return row if row < row_count else -1


@func
def bsr_row_index(offsets: Indices, row_count: int, block_index: int, row_counts: Indices) -> int:
    row = bsr_row_index(offsets, row_count, block_index)
    return row if row >= 0 and block_index < row_end(offsets, row_counts, row) else -1


# Patterns


@own_kernel
def multiples(step: int, target: Indices):
    i = tid()
    target[i] = i * step


@own_kernel
def diagonal_offsets(length: int, offsets: Indices):
    row = tid()
    offsets[row] = min(row, length)


@own_kernel
def checked_capacities(row_capacity: Indices, capacities: Indices):
    row = tid()
    capacities[row] = require(row_capacity[row] >= 0, row_capacity[row], ValueError, "`row_capacity` is negative")


@run_kernel
def rows_of_slots(offsets: Indices, row_counts: Indices, rows: Indices):
    row = tid()
    for slot in range(offsets[row], row_end(offsets, row_counts, row)):
        rows[slot] = row


@own_kernel
def triplets_in_use(rows: Indices, columns: Indices, count: Indices, nrow: int, ncol: int, used_rows: Indices):
    t = tid()
    row, column = rows[t], columns[t]
    if row == -1 or column == -1 or (count and t >= count[0]):
        row = -1
    else:
        row = require(row >= 0 and row < nrow, row, IndexError, _ROW_OUTSIDE)
        row = require(column >= 0 and column < ncol, row, IndexError, _COLUMN_OUTSIDE)
    used_rows[t] = row


@own_kernel
def columns_in_use(rows: Indices, columns: Indices, used: Indices):
    t = tid()
    used[t] = where(rows[t] < 0, -1, columns[t])


@own_kernel
def drop_outside(columns: Indices, ncol: int, rows: Indices):
    t = tid()
    if columns[t] < 0 or columns[t] >= ncol:
        rows[t] = -1


@own_kernel
def drop_zeros(values: array[Any], keeps_zeros: Indices, rows: Indices):
    t = tid()
    is_needed = keeps_zeros and keeps_zeros[0] != 0
    for number in components(values[t]):
        is_needed |= number != type(number)(0)
    if not is_needed:
        rows[t] = -1


@own_kernel
def rank_in_rows(rows: Indices, counts: Indices, ranks: Indices):
    t = tid()
    if rows[t] >= 0:
        ranks[t] = atomic_add(counts, rows[t], 1)


@run_kernel
def rank_in_order(rows: Indices, counts: Indices, ranks: Indices):
    """The same in one thread, which on a CPU is faster than atomics on all cores."""
    for t in range(len(rows)):
        row = rows[t]
        if row >= 0:
            ranks[t] = counts[row]
            counts[row] = ranks[t] + 1


@run_kernel
def list_by_row(rows: Indices, columns: Indices, ranks: Indices, starts: Indices, listed: Indices):
    t = tid()
    if rows[t] >= 0:
        listed[starts[rows[t]] + ranks[t]] = columns[t]


@helper
def heap_sort(values: Indices, start: int, size: int):
    unheaped = size // 2
    while size > 1:
        if unheaped > 0:
            unheaped -= 1
            sinking = values[start + unheaped]
        else:
            size -= 1
            sinking = values[start + size]
            values[start + size] = values[start]
        parent = unheaped
        while parent < size // 2:
            child = 2 * parent + 1
            child += int32(child + 1 < size and values[start + child + 1] > values[start + child])
            if values[start + child] <= sinking:
                break
            values[start + parent] = values[start + child]
            parent = child
        values[start + parent] = sinking


@run_kernel
def sort_rows(starts: Indices, listed: Indices, counts: Indices):
    """Each row is left with its distinct columns at its start. Insertion is quick where few remain."""
    row = tid()
    start, stop = starts[row], starts[row + 1]
    end, is_long = start, False
    for position in range(start, stop):
        if end - start == MOST_INSERTED:
            is_long = True
            break
        column = listed[position]
        place = end
        if end > start and listed[end - 1] >= column:
            place = first_at_least(listed, start, end - 1, column)
            if listed[place] == column:
                continue
        for k in range(end - place):
            listed[end - k] = listed[end - k - 1]
        listed[place] = column
        end += 1
    if is_long:  # What lies between `end` and the rest are repeats.
        heap_sort(listed, start, stop - start)
        end = start + 1
        for position in range(start + 1, stop):
            if listed[position] != listed[end - 1]:
                listed[end] = listed[position]
                end += 1
    counts[row] = end - start


@run_kernel
def merge_rows(
    offsets: Indices,
    row_counts: Indices,
    columns: Indices,
    other_offsets: Indices,
    other_counts: Indices,
    other_columns: Indices,
    starts: Indices,
    listed: Indices,
    counts: Indices,
):
    row = tid()
    a, a_end = offsets[row], row_end(offsets, row_counts, row)
    b, b_end = other_offsets[row], row_end(other_offsets, other_counts, row)
    start, count = a + b, 0
    while a < a_end or b < b_end:
        own = columns[a] if a < a_end else MAX_EXTENT
        other = other_columns[b] if b < b_end else MAX_EXTENT
        listed[start + count] = min(own, other)
        a += int32(own <= other)
        b += int32(other <= own)
        count += 1
    starts[row] = start
    counts[row] = count


@run_kernel
def pack_rows(starts: Indices, listed: Indices, offsets: Indices, columns: Indices):
    row = tid()
    start, first = starts[row], offsets[row]
    for k in range(offsets[row + 1] - first):
        columns[first + k] = listed[start + k]


@run_kernel
def match_rows(
    offsets: Indices,
    row_counts: Indices,
    columns: Indices,
    other_offsets: Indices,
    other_counts: Indices,
    other_columns: Indices,
    slots: Indices,
):
    """For each block of one matrix, the slot that it has in the other."""
    row = tid()
    other, end = other_offsets[row], row_end(other_offsets, other_counts, row)
    for slot in range(offsets[row], row_end(offsets, row_counts, row)):
        while other < end and other_columns[other] < columns[slot]:
            other += 1
        if other < end and other_columns[other] == columns[slot]:
            slots[slot] = other


@run_kernel
def fit_rows(
    offsets: Indices, columns: Indices, rooms: Indices, row_counts: Indices, padded_columns: Indices, status: Indices
):
    row = tid()
    count = offsets[row + 1] - offsets[row]
    if count > rooms[row + 1] - rooms[row]:
        count = rooms[row + 1] - rooms[row]
        status[0] |= BSR_STATUS_ROW_CAPACITY_EXCEEDED
    row_counts[row] = count
    for k in range(count):
        padded_columns[rooms[row] + k] = columns[offsets[row] + k]


@run_kernel
def find_slots(
    rows: Indices, columns: Indices, offsets: Indices, row_counts: Indices, own_columns: Indices, slots: Indices
):
    t = tid()
    row, slot = rows[t], -1
    if row >= 0:
        slot = slot_between(own_columns, offsets[row], row_end(offsets, row_counts, row), columns[t])
    slots[t] = slot


@own_kernel
def find_starts(sorted_slots: Indices, starts: Indices):
    slot = tid()
    starts[slot] = first_at_least(sorted_slots, 0, len(sorted_slots), slot)


@own_kernel
def covering_blocks(rows: Indices, columns: Indices, old_shape: Any, new_shape: Any, new_rows: Any, new_columns: Any):
    """The blocks of a new shape that each old one touches."""
    slot, i, j = tid()
    row = (rows[slot] * old_shape[0]) // new_shape[0] + i
    new_rows[slot, i, j] = where(rows[slot] < 0, -1, row)
    new_columns[slot, i, j] = (columns[slot] * old_shape[1]) // new_shape[1] + j


@run_kernel
def count_products(
    offsets: Indices,
    row_counts: Indices,
    columns: Indices,
    right_offsets: Indices,
    right_counts: Indices,
    counts: Indices,
    total: array[int64],
):
    row, count = tid(), int64(0)
    for slot in range(offsets[row], row_end(offsets, row_counts, row)):
        count += int64(row_end(right_offsets, right_counts, columns[slot]) - right_offsets[columns[slot]])
    counts[row] = int32(count)
    total[0] += count


@run_kernel
def list_products(
    offsets: Indices,
    row_counts: Indices,
    columns: Indices,
    right_offsets: Indices,
    right_counts: Indices,
    right_columns: Indices,
    starts: Indices,
    listed: Indices,
):
    row = tid()
    position = starts[row]
    for slot in range(offsets[row], row_end(offsets, row_counts, row)):
        for other in range(right_offsets[columns[slot]], row_end(right_offsets, right_counts, columns[slot])):
            listed[position] = right_columns[other]
            position += 1


# Values


@own_kernel
def clear(target: array[Any]):
    """To a derivative a fill may set an input, but this is always a store."""
    target[tid()] = target.dtype()


@own_kernel
def scale(source: array[Any], factor: Any, target: array[Any]):
    i = tid()
    target[i] = source[i] * factor


@own_kernel
def add_to_slots(values: array[Any], slots: Indices, target: array[Any]):
    t = tid()
    if slots[t] >= 0:
        target[slots[t]] += values[t]


@own_kernel
def sum_groups(values: array[Any], order: Indices, starts: Indices, target: array[Any]):
    slot = tid()
    total = target.dtype()
    for position in range(starts[slot], starts[slot + 1]):
        total += values[order[position]]
    target[slot] = total


@own_kernel
def take(source: array[Any], slots: Indices, factor: Any, target: array[Any]):
    i = tid()
    target[i] = target.dtype(source[slots[i]]) * factor if slots[i] >= 0 else target.dtype()


@own_kernel
def take_transposed(source: array[Any], slots: Indices, target: array[Any]):
    i = tid()
    target[i] = transpose(source[slots[i]]) if slots[i] >= 0 else target.dtype()


@own_kernel
def add_taken(source: array[Any], slots: Indices, factor: Any, target: array[Any]):
    i = tid()
    if slots[i] >= 0:
        target[i] += source[slots[i]] * factor


@own_kernel
def take_scalars(
    rows: Indices,
    columns: Indices,
    offsets: Indices,
    row_counts: Indices,
    source_columns: Indices,
    source: Any,
    target: Any,
):
    """Between blocks of different shapes."""
    slot, i, j = tid()
    number = target.dtype(0)
    if rows[slot] >= 0:
        row = rows[slot] * target.shape[1] + i
        column = columns[slot] * target.shape[2] + j
        found = bsr_block_index(row // source.shape[1], column // source.shape[2], offsets, source_columns, row_counts)
        if found >= 0:
            number = target.dtype(source[found, row % source.shape[1], column % source.shape[2]])
    target[slot, i, j] = number


@helper
def row_product(offsets: Indices, row_counts: Indices, columns: Indices, values: Any, x: Any, row: int, total: Any):
    for slot in range(offsets[row], row_end(offsets, row_counts, row)):
        total += values[slot] @ x[columns[slot]]
    return total


@own_kernel
def multiply(offsets: Indices, row_counts: Indices, columns: Indices, values: Any, x: Any, alpha: Any, z: Any):
    row = tid()
    z[row] = row_product(offsets, row_counts, columns, values, x, row, z.dtype()) * alpha


@own_kernel
def multiply_and_add(
    offsets: Indices, row_counts: Indices, columns: Indices, values: Any, x: Any, alpha: Any, y: Any, beta: Any, z: Any
):
    row = tid()
    z[row] = row_product(offsets, row_counts, columns, values, x, row, z.dtype()) * alpha + y[row] * beta


@own_kernel
def add_transposed_product(
    offsets: Indices, row_counts: Indices, columns: Indices, values: Any, x: Any, alpha: Any, z: Any
):
    row = tid()
    weights = x[row] * alpha
    for slot in range(offsets[row], row_end(offsets, row_counts, row)):
        z[columns[slot]] += weights @ values[slot]


@own_kernel
def add_products(
    rows: Indices,
    columns: Indices,
    values: Any,
    alpha: Any,
    right_offsets: Indices,
    right_counts: Indices,
    right_columns: Indices,
    right_values: Any,
    offsets: Indices,
    row_counts: Indices,
    target_columns: Indices,
    target: Any,
):
    """A thread multiplies one block of the left matrix by a row of the right one."""
    slot = tid()
    row = rows[slot]
    if row >= 0:
        block, inner = values[slot] * alpha, columns[slot]
        start, end = offsets[row], row_end(offsets, row_counts, row)
        for other in range(right_offsets[inner], row_end(right_offsets, right_counts, inner)):
            found = slot_between(target_columns, start, end, right_columns[other])
            if found >= 0:
                target[found] += block @ right_values[other]
