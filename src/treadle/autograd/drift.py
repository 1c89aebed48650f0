"""Whether steps that were run again have ended where they did before.

Bits may differ, since threads add in any order, and scratch arrays may differ freely. So each difference is weighted by
the gradient there, which makes it the change that the loss would see.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.autograd.divergence import ADVICE
from treadle.autograd.reuse import Lease
from treadle.frontend.objects import Tree
from treadle.frontend.scope import Scope
from treadle.ir import ops
from treadle.library.definitions import private_intrinsic
from treadle.library.intrinsics import thread_indices
from treadle.runtime.api.array import array
from treadle.runtime.api.launching import launch
from treadle.runtime.commands.command import Move, Reset
from treadle.runtime.commands.handlers import OnTop, stack
from treadle.runtime.devices import CPU
from treadle.runtime.kernels.kernel import Kernel
from treadle.runtime.memory.buffers import Buffer, float_views, is_real
from treadle.runtime.memory.layout import layout_of
from treadle.runtime.memory.regions import Allocation, contents, span
from treadle.runtime.transforms.gradients import on_floats
from treadle.runtime.transforms.snapshots import Snapshot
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


@private_intrinsic
def _require_no_drift(scope: Scope, condition: Tree, first: Tree, last: Tree) -> None:
    scope.builder.apply(ops.REPORT, *condition.leaves, *first.leaves, *last.leaves, attr=_DRIFT)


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


_WEIGH = Kernel(_weigh, "weigh_drift", enable_backward=False)
_JUDGE = Kernel(_judge_in_graph, "judge_drift", enable_backward=False)


def check_drift(
    buffers: Iterable[Buffer], gradient_of: Callable[[Buffer], Buffer | None], before: Snapshot, steps: range
) -> None:
    """A GPU is not awaited, so its error comes later."""
    level = stack.top.level
    changed = _changed(before, may_read=not level.is_deferred)
    rows = [_rows(buffer, *changed[buffer._memory]) for buffer in buffers if buffer._memory in changed]
    state = {part: grad for part in rows if is_real(part) and (grad := gradient_of(part)) is not None}
    if not state:
        return
    base = level.base  # None of this has tangents.
    lease = Lease(level)
    rooms = {part: lease.room_for(part) for part in state}
    found = {part: Buffer._on(room._layout, room._memory, room._address) for part, room in rooms.items()}
    base.submit_all(Move(copy, part) for part, copy in found.items())
    present = Snapshot(lease.room_for)
    level.submit_all(before.restores([present]))
    results: list[Buffer] = []
    for device in {part._memory.device for part in state}:
        parts = [part for part in state if part._memory.device is device]
        sums: Buffer = array._new(layout_of(float64, (len(parts), 3, _LANES)), device, is_zeroed=False)
        results.append(sums)
        base.submit(Reset([sums]))
        for k, part in enumerate(parts):
            own = sums._view((3, _LANES), None, k * sums.strides[0])
            base.submit_all(on_floats(_WEIGH, found[part], part, state[part], others=[own]))
    level.submit_all(present.restores())
    allowed = max(ALLOWED[view.dtype._size_] for part in state for view in float_views(part))
    for sums in results:
        if level.is_deferred:
            with OnTop(base):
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
