"""The keys by which builds sort their items."""

from treadle.library.definitions import helper
from treadle.library.intrinsics import cast, tid
from treadle.runtime.api.array import array
from treadle.types.scalars import float32, int32, uint32
from treadle.utils.common import build_kernel
from treadle.utils.kernels.radix import Pairs, item_of, paired


@helper
def key_of_int(x: int32) -> uint32:
    """An unsigned key that sorts as the integer does."""
    return uint32(x) ^ uint32(1 << 31)


@helper
def key_of_float(x: float32) -> uint32:
    """An unsigned key that sorts as the float does."""
    bits = cast(x, int32)
    return key_of_int(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@helper
def float_of_key(key: uint32) -> float32:
    """Undo `key_of_float`."""
    bits = int32(key ^ uint32(1 << 31))
    return cast(bits ^ ((bits >> 31) & 0x7FFFFFFF), float32)


@build_kernel
def take_groups(groups: array[int32], pairs: Pairs):
    """Give each pair the group of its item as a key."""
    row, k = tid()
    item = item_of(pairs[row, k])
    pairs[row, k] = paired(key_of_int(groups[item]), item)
