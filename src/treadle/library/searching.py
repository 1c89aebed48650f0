"""Finding a position in a sorted array or in a vector."""

from treadle.library.annotations import V
from treadle.library.definitions import helper
from treadle.library.intrinsics import where
from treadle.types.arrays import array_type
from treadle.types.functions import builtin
from treadle.types.generics import Scalar
from treadle.types.scalars import int32, uint32

Sorted = array_type(Scalar, 1)


@builtin
def lower_bound(arr: Sorted, value: Scalar) -> int32:
    """Return the first index at which a sorted array is not below ``value``, or its last index if there is none.

    With ``arr_begin`` and ``arr_end``, only the indices from the one up to but not including the other are searched.
    """
    return lower_bound(arr, 0, len(arr), value)


@builtin
def lower_bound(arr: Sorted, arr_begin: int32, arr_end: int32, value: Scalar) -> int32:
    low, high = arr_begin, arr_end - 1
    while low < high:
        middle = low + ((high - low) >> 1)
        low, high = where(arr[middle] < value, (middle + 1, high), (low, middle))
    return low


@builtin
def argmin(a: V) -> uint32:
    """Return the first index of the least component. NaNs are passed over, and a vector of them gives 0."""
    return first_index(a, min(a))


@builtin
def argmax(a: V) -> uint32:
    """Return the first index of the greatest component. NaNs are passed over, and a vector of them gives 0."""
    return first_index(a, max(a))


@helper
def first_index(a: V, value: Scalar) -> uint32:
    found = uint32(0)
    for index in [k for k in reversed(range(len(a)))]:  # noqa: C416
        found = where(a[index] == value, uint32(index), found)
    return found
