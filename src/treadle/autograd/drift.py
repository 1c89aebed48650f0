"""Whether steps that were run again have ended where they did before.

Bits may differ, since threads add in any order, and scratch arrays may differ freely. So each difference is weighted by
the gradient there, which makes it the change that the loss would see.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from treadle.autograd.divergence import ADVICE
from treadle.runtime.commands.handlers import stack
from treadle.runtime.memory.buffers import Buffer, float_views
from treadle.runtime.memory.regions import Allocation, contents, span
from treadle.runtime.transforms.snapshots import Snapshot
from treadle.utils import components

ALLOWED = {2: 5e-2, 4: 1e-3, 8: 1e-7}
"""The relative drift, by the bytes in the least precise float."""


def check_drift(
    buffers: Iterable[Buffer], gradient_of: Callable[[Buffer], Buffer | None], before: Snapshot, steps: range
) -> None:
    changed = _changed(before)
    rows = [_rows(buffer, *changed[buffer._memory]) for buffer in buffers if buffer._memory in changed]
    state = {part: grad for part in rows if float_views(part) and (grad := gradient_of(part)) is not None}
    if not state:
        return
    found = list(map(components.read, state))
    present = Snapshot()
    stack.top.level.submit_all(before.restores([present]))
    expected = list(map(components.read, state))
    stack.top.level.submit_all(present.restores())
    weights = list(map(components.read, state.values()))
    allowed = max(ALLOWED[view.dtype._size_] for part in state for view in float_views(part))
    with np.errstate(all="ignore"):
        drift = sum(np.nansum(abs(weight * (new - old))) for weight, new, old in zip(weights, found, expected))
        scale = sum(np.nansum(abs(weight * old)) for weight, old in zip(weights, expected))
    if drift > allowed * scale:
        raise RuntimeError(
            f"steps {steps[0]} to {steps[-1]} of a checkpoint did something else when they were run again: they left "
            f"other values\n{ADVICE} If the order of threads matters, set `config.serial`."
        )


def _changed(snapshot: Snapshot) -> dict[Allocation, tuple[int, int]]:
    """For each allocation that now holds something else, a range of addresses that covers the changes."""
    ranges: dict[Allocation, tuple[int, int]] = {}
    for region, content in snapshot.parts():
        if not np.array_equal(contents(region), contents(content)):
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
