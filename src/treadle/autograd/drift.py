"""Whether steps that were run again have ended where they did before.

Bits may differ, since threads add in any order, and scratch arrays may differ freely. So each difference is weighted by
the gradient there, which makes it the change that the loss would see. That cannot find equal floats which have changed
places, as in a list that threads append to. But the integers that go with those then differ.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.autograd.divergence import ADVICE
from treadle.autograd.liveness import FirstAccesses, read_by
from treadle.autograd.reuse import Lease
from treadle.errors import GradientWarning
from treadle.ir import ops
from treadle.library.intrinsics import reporting, thread_indices
from treadle.runtime.api.array import array
from treadle.runtime.api.launching import launch
from treadle.runtime.commands.command import Command, DerivativeOf, Move, Reset
from treadle.runtime.commands.handlers import OnTop, stack
from treadle.runtime.devices import CPU
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.memory.buffers import Buffer, float_views, is_real, scalar_views
from treadle.runtime.memory.layout import holds_arrays, layout_of
from treadle.runtime.memory.regions import Allocation, contents, span
from treadle.runtime.transforms.gradients import on_floats
from treadle.runtime.transforms.snapshots import Snapshot
from treadle.runtime.transforms.transposition import buffers_of
from treadle.types.scalars import float64, int64

ALLOWED = {2: 5e-2, 4: 1e-3, 8: 1e-7}
"""The relative drift, by the bytes in the least precise float."""
_LANES = 32
"""Threads add to so many separate sums, since a GPU takes the adds to one address in turn."""
_DRIFT = ops.Fault(
    RuntimeError,
    "steps {value} to {size} of a checkpoint did something else when they were run again: they left other values\n"
    f"{ADVICE} If the order of threads matters, set `config.serial`.",
)
_OTHER_INTEGERS = ops.Fault(
    GradientWarning,
    "steps {value} to {size} of a checkpoint left other integers when they were run again, and later steps read those. "
    "If they tell where floats lie, gradients may have changed places: set `config.serial`.",
    stops=False,
)


def _weigh(new: Any, old: Any, weight: Any, sums: Any) -> None:
    """Sum up the weighted differences and the weighted old values, without NaNs, and count the differences."""
    index = thread_indices(new)
    lane = index[0] % _LANES
    drift = abs(float64(weight[index]) * (float64(new[index]) - float64(old[index])))
    scale = abs(float64(weight[index]) * float64(old[index]))
    if drift > float64(0):
        sums[0, lane] += drift
    if scale > float64(0):
        sums[1, lane] += scale
    if new[index] != old[index]:
        sums[2, lane] += float64(1)


_require_no_drift = reporting(_DRIFT)
_expect_same_integers = reporting(_OTHER_INTEGERS)


def _compare(new: Any, old: Any, first: int64, last: int64) -> None:
    index = thread_indices(new)
    _expect_same_integers(new[index] == old[index], first, last)


def _judge_in_graph(sums: Any, allowed: float64, first: int64, last: int64) -> None:
    """As `_judge`, with no Python."""
    drift = float64(0)
    scale = float64(0)
    for k in range(sums.shape[0]):
        own_scale = float64(0)
        differences = float64(0)
        for lane in range(_LANES):
            drift += sums[k, 0, lane]
            own_scale += sums[k, 1, lane]
            differences += sums[k, 2, lane]
        if differences > float64(0):
            scale += own_scale
    _require_no_drift(not drift > allowed * scale, first, last)


_COMPARE = Kernel(_compare, "compare_integers", enable_backward=False)
_WEIGH = Kernel(_weigh, "weigh_drift", enable_backward=False)
_JUDGE = Kernel(_judge_in_graph, "judge_drift", enable_backward=False)


class DriftCheck:
    """That of one backward pass, which takes the segments last to first. A GPU is not awaited, and reports later."""

    def __init__(self, gradient_of: DerivativeOf, written: Iterable[Buffer], later: Iterable[Command]) -> None:
        """`later` has the steps of the tape that follow the checkpoint."""
        self._gradient_of = gradient_of
        self._accesses = FirstAccesses(())
        integers = {root._memory for root in written if _integer_views(root)}
        self._is_live = dict.fromkeys(integers, False) | dict.fromkeys(read_by(later, integers), True)
        """For the integers that the steps write, whether later steps read them before they write them."""

    def observer(self) -> FirstAccesses:
        """The commands of the next segment must pass through this handler."""
        self._accesses = FirstAccesses(self._is_live)
        return self._accesses

    def check(self, commands: Sequence[Command], before: Snapshot, steps: range) -> None:
        """The `commands` of a segment have just been run again, and `before` has what their first run left."""
        changed = _changed(before, may_read=not stack.top.is_deferred)
        roots = dict.fromkeys(buffer._root for buffer in buffers_of(commands))
        rows = [_rows(root, *changed[root._memory]) for root in roots if root._memory in changed]
        weights = {part: grad for part in rows if is_real(part) and (grad := self._gradient_of(part)) is not None}
        exact = [part for part in rows if self._is_live.get(part._memory) and _integer_views(part)]
        if weights or exact:
            with _first_values(before, dict.fromkeys([*weights, *exact])) as found:
                _compare_integers(exact, found, steps)
                results = _weigh_floats(weights, found)
            allowed = max((ALLOWED[view.dtype._size_] for part in weights for view in float_views(part)), default=0.0)
            for sums in results:
                _submit_judgement(sums, allowed, steps)
        self._is_live |= self._accesses.is_read


@contextmanager
def _first_values(before: Snapshot, parts: Iterable[Buffer]) -> Iterator[dict[Buffer, Buffer]]:
    """Within this block memory is as the first run left it. It gets copies of what some parts hold now."""
    level = stack.top.level
    lease = Lease(level)
    rooms = {part: lease.room_for(part) for part in parts}
    found = {part: part._on(room._layout, room._memory, room._address) for part, room in rooms.items()}
    level.base.submit_all(Move(copy, part) for part, copy in found.items())
    present = Snapshot(lease.room_for)
    level.submit_all(before.restores([present]))
    try:
        with OnTop(level.base):  # No comparison has tangents.
            yield found
    finally:
        level.submit_all(present.restores())


def _integer_views(buffer: Buffer) -> list[Buffer]:
    """Descriptors are left out, since a step's own arrays are new each time."""
    return scalar_views(buffer, are_floats=False) if buffer.size and not holds_arrays(buffer.dtype) else []


def _compare_integers(parts: Iterable[Buffer], found: Mapping[Buffer, Buffer], steps: range) -> None:
    for part in parts:
        for new, old in zip(_integer_views(found[part]), _integer_views(part)):
            launch(_COMPARE, new.shape, [new, old, steps[0], steps[-1]])


def _weigh_floats(weights: Mapping[Buffer, Buffer], found: Mapping[Buffer, Buffer]) -> list[Buffer]:
    """Return the sums of each device."""
    level = stack.top.level
    results: list[Buffer] = []
    for device in {part._memory.device for part in weights}:
        parts = [part for part in weights if part._memory.device is device]
        results.append(array._new(layout_of(float64, (len(parts), 3, _LANES)), device, is_zeroed=False))
        sums = results[-1]
        level.submit(Reset([sums]))
        for k, part in enumerate(parts):
            own = sums._view((3, _LANES), None, k * sums.strides[0])
            level.submit_all(on_floats(_WEIGH, found[part], part, weights[part], others=[own]))
    return results


def _submit_judgement(sums: Buffer, allowed: float, steps: range) -> None:
    if stack.top.is_deferred:
        with OnTop(stack.top.level.base):
            launch(_JUDGE, 1, [sums, allowed, steps[0], steps[-1]])
    else:
        sums._memory.device.read_later(sums, partial(_judge, allowed, steps))


def _judge(allowed: float, steps: range, content: NDArray[np.uint8]) -> None:
    """An array that has not changed does not count towards the scale."""
    with np.errstate(all="ignore"):
        drift, scale, count = content.view(np.float64).reshape(-1, 3, _LANES).sum(axis=2).T
    if drift.sum() > allowed * scale[count > 0].sum():
        raise RuntimeError(_DRIFT.format(steps[0], steps[-1]))


def _changed(snapshot: Snapshot, may_read: bool) -> dict[Allocation, tuple[int, int]]:
    """For each allocation that may now hold something else, a range of addresses that covers the changes."""
    ranges: dict[Allocation, tuple[int, int]] = {}
    for region, content in snapshot.parts():
        if not (may_read and region._memory.device is CPU and np.array_equal(contents(region), contents(content))):
            ends = (*span(region), *ranges.get(region._memory, ()))
            ranges[region._memory] = min(ends), max(ends)
    return ranges


def _rows(buffer: Buffer, low: int, high: int) -> Buffer:
    """The part of a buffer that overlaps a range of addresses, or more. Of a long history that is a few rows."""
    start, end = span(buffer)
    count, *others = buffer.shape
    if (stride := buffer.strides[0]) <= 0:
        return buffer
    rows = range(count)[
        max(count - (end - low + stride - 1) // stride, 0) : max((high - start + stride - 1) // stride, 0)
    ]
    return buffer._view([len(rows), *others], buffer.strides, rows.start * stride if rows else 0)
