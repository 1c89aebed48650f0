"""Questions about gradients that kernels answer, so that the host need not wait, and a graph can hold them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.library.intrinsics import thread_indices
from treadle.runtime.commands.command import Reset
from treadle.runtime.commands.executor import EXECUTOR
from treadle.runtime.commands.handlers import Level
from treadle.runtime.commands.launches import Launch
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.memory.buffers import Buffer
from treadle.runtime.memory.layout import layout_of
from treadle.runtime.memory.regions import MemorySpace, contents
from treadle.runtime.transforms.gradients import on_floats
from treadle.types.scalars import int32

Pair = Sequence[Buffer]


def _flag_matches(a: Any, b: Any, c: Any, d: Any, flag: Any) -> None:
    index = thread_indices(a)
    if a[index] == b[index] and c[index] != d[index]:
        flag[0] = 1


def _flag_new(present: Any, earlier: Any, flag: Any) -> None:
    index = thread_indices(present)
    if present[index] != earlier[index] and present[index] != present.dtype(0):
        flag[0] = 1


def _intersect(flag: Any, other: Any) -> None:
    flag[0] &= other[0]


_FLAG_MATCHES, _FLAG_NEW, _INTERSECT = (
    Kernel(python, python.__name__.lstrip("_"), enable_backward=False)
    for python in (_flag_matches, _flag_new, _intersect)
)


def with_zeros(buffer: Buffer) -> Pair:
    """The zeros take the memory of one element."""
    return buffer, Buffer._new(layout_of(buffer.dtype, buffer.shape, [0] * buffer.ndim), buffer._memory.device)


class Flag:
    """To take it as a truth value waits."""

    def __init__(self, device: MemorySpace, level: Level = EXECUTOR) -> None:
        self.buffer = Buffer._new(layout_of(int32, (1,)), device)
        self._level = level.base
        if level.is_deferred:
            self._level.submit(Reset([self.buffer]))

    def set_if_any(self, equal: Pair, unequal: Pair) -> Flag:
        """Set it if, at some index, the floats of one pair of buffers are equal and those of another are not."""
        self._level.submit_all(on_floats(_FLAG_MATCHES, *equal, *unequal, others=[self.buffer]))
        return self

    def set_if_new(self, present_and_earlier: Pair) -> Flag:
        """Set it if a float of one buffer is neither zero nor that of another."""
        self._level.submit_all(on_floats(_FLAG_NEW, *present_and_earlier, others=[self.buffer]))
        return self

    def clear_unless(self, other: Flag) -> None:
        flags = self.buffer, other.buffer
        device = self.buffer._memory.device
        self._level.submit(Launch.planned(_INTERSECT.compiled_for(flags), (1,), flags, b"", device, False, True))

    def when_set(self, action: Callable[[], object]) -> None:
        def act_if_set(content: NDArray[np.uint8]) -> None:
            if content.any():
                action()

        self.buffer._memory.device.read_later(self.buffer, act_if_set)

    def __bool__(self) -> bool:
        return bool(contents(self.buffer).any())
