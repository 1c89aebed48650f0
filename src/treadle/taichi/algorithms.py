"""`ti.algorithms`: sorting and scanning fields. These run in NumPy, and pass on no gradient."""

from typing import Any

import numpy as np


def parallel_sort(keys: Any, values: Any = None) -> None:
    """Sort a field of keys in place, and a field of values along with it."""
    order = np.argsort(keys.to_numpy(), kind="stable")
    keys.from_numpy(keys.to_numpy()[order])
    if values is not None:
        values.from_numpy(values.to_numpy()[order])


class PrefixSumExecutor:
    """Replaces each of the first `length` elements of a field with the sum up to and including it."""

    def __init__(self, length: int) -> None:
        self.length = length

    def run(self, input_arr: Any) -> None:
        values = input_arr.to_numpy()
        values[: self.length] = np.cumsum(values[: self.length])
        input_arr.from_numpy(values)
