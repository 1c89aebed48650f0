"""The runs that a launch needs before its last, if its threads may race. `backends/cuda/watching.py` has their logic.

An inspector first takes a fingerprint of the launch's accesses, which costs little more than to read its index arrays.
It fills the conflict table only if no launch with that fingerprint has been found free of conflicts.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

from treadle.backends.cuda.interface import ENTRIES_IN_A_PAGE, Findings, Setup
from treadle.backends.cuda.moves import Move
from treadle.backends.cuda.watching import look_up_text
from treadle.runtime.devices.cuda.base import CudaBase
from treadle.runtime.devices.cuda.code import GpuCode
from treadle.runtime.devices.cuda.moves import MoveKernel
from treadle.runtime.devices.cuda.snapshots import Reach, Snapshot
from treadle.runtime.memory.regions import span
from treadle.types.layout import round_up

SHARE_FOR_CONFLICTS = 1 / 8
"""Of the device's memory. With too small a table a launch only runs in order."""
_look_up_text = cache(look_up_text)

Run = Callable[[Setup], None]
"""It queues one run of the launch's inspector, or else of its kernel."""


def conflict_pages(reach: Reach, code: GpuCode) -> int:
    """Half as many again as the launch can touch."""
    grains = dict(code.variant.grains)
    watched = [access for access in reach.effects.accesses if access.root in code.variant.watched]
    pages = entries = 0
    for root in code.variant.watched:
        own = [access for access in watched if access.root is root]
        grain = grains.get(root, code.needs.grain)
        pages += sum((high - low) // (ENTRIES_IN_A_PAGE * grain) + 2 for low, high in map(span, reach.regions(own)))
        entries += sum(-(-sum(value.type._size_ for value in access.scalars) // grain) for access in own)
    if not code.needs.has_blocks and not any(access.in_loop for access in watched):
        pages = min(pages, entries * math.prod(reach.call.extents))
    return min(pages * 3 // 2 + 8, int(reach.device.total_memory * SHARE_FOR_CONFLICTS) // _page_size(code))


def _page_size(code: GpuCode) -> int:
    return 8 + ENTRIES_IN_A_PAGE * code.needs.entry_size


class RaceDetection:
    """It needs `size` bytes of scratch. With a `snapshot` the launch is speculative, and otherwise inspected."""

    def __init__(self, device: CudaBase, code: GpuCode, pages: int, snapshot: Snapshot | None) -> None:
        self.device = device
        self.pages = pages
        self.snapshot = snapshot
        self._table_size = round_up(pages * _page_size(code), 16)
        self.size = Findings.END + self._table_size + (snapshot.size if snapshot else 0)
        if not snapshot:
            self._known = device.status.known_fingerprints
            self._look_up = device.function(_look_up_text(), "look_up")
            self._clear = MoveKernel(device, Move.FILL, 8, 1)

    def enqueue(self, stream: int, scratch: int, setup: Setup, run: Run) -> Setup:
        """Return the setup of the last run."""
        setup = setup._replace(findings=scratch, conflict_pages=self.pages)
        private = setup._replace(status=scratch + Findings.STATUS, reports=scratch + Findings.REPORTS)
        table = scratch + Findings.END
        if self.snapshot:
            self.device.driver.call("cuMemsetD8Async", scratch, 0, Findings.END + self._table_size, stream)
            self.snapshot.save(stream, table + self._table_size)
            run(private._replace(is_first_run=True))
            self.snapshot.restore(stream, table + self._table_size, guard=scratch + Findings.VERDICT)
            return setup
        setup = setup._replace(known_fingerprints=self._known)
        self.device.driver.call("cuMemsetD8Async", scratch, 0, Findings.END.value, stream)
        run(private._replace(is_first_run=True))
        self._look_up.launch(stream, 1, 1, setup.packed())
        self._clear.launch(stream, table, 0, [(self._table_size // 8, 8, 8)], guard=scratch + Findings.IS_UNKNOWN)
        run(private)
        return setup
