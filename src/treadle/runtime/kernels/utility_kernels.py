"""The kernels that the runtime launches for itself."""

from typing import Any

from treadle.library.intrinsics import thread_indices
from treadle.runtime.kernels.kernel import Kernel


def _own(python: Any) -> Kernel:
    return Kernel(python, enable_backward=True)


@_own
def copy_elements(source: Any, target: Any) -> None:
    index = thread_indices(source)
    target[index] = source[index]


@_own
def fill_elements(value: Any, target: Any) -> None:
    target[thread_indices(target)] = value


@_own
def add_elements(source: Any, target: Any) -> None:
    index = thread_indices(source)
    target[index] += source[index]


@_own
def split_unchanged(earlier: Any, stays: Any, target: Any, rest: Any) -> None:
    """Where `target` still holds what it did earlier, leave only the part that stays, and set the rest aside."""
    index = thread_indices(target)
    if target[index] == earlier[index]:
        rest[index] += target[index] - stays[index]
        target[index] = stays[index]


@_own
def move_unless(source: Any, target: Any, flag: Any) -> None:
    index = thread_indices(source)
    if flag[0] == 0:
        target[index] += source[index]
        source[index] = source.dtype(0)


@_own
def add_where_nonzero(source: Any, condition: Any, target: Any) -> None:
    index = thread_indices(source)
    if condition[index] != condition.dtype(0):
        target[index] += source[index]


def _assign_where(condition: Any, source: Any, target: Any) -> None:
    index = thread_indices(source)
    if condition[index] != condition.dtype(0):
        target[index] = source[index]


assign_where = Kernel(_assign_where, "assign_where", enable_backward=False)
"""It writes constants, as Python does."""
