"""`ti.algorithms`: sorting and scanning fields, by the launches of `treadle.utils`."""

from typing import Any

import numpy as np

from treadle.runtime.api.array import array
from treadle.runtime.api.transfers import clone, copy
from treadle.utils import array_scan, radix_sort_pairs


def parallel_sort(keys: Any, values: Any = None) -> None:
    """Sort a field of keys in place, and a field of values along with it."""
    count = len(keys.array)
    order: array[Any] = array(np.arange(count, dtype=np.int32), device=keys.array.device)
    radix_sort_pairs(keys.array, order, count)
    if values is not None and values is not keys:
        copy(values.array, clone(values.array)[order])


class PrefixSumExecutor:
    """Replaces each of the first `length` elements of a field with the sum up to and including it."""

    def __init__(self, length: int) -> None:
        self.length = length

    def run(self, input_arr: Any) -> None:
        elements = input_arr.array[: self.length]
        array_scan(elements, elements)
