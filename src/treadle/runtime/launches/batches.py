"""Launches that are prepared first and then run by the pool in one call."""

from __future__ import annotations

from treadle.runtime.devices import CPU
from treadle.runtime.kernels.cache import thread_pool
from treadle.runtime.launches.arguments import Arrays
from treadle.runtime.launches.planner import Plan
from treadle.runtime.tapes.recorded import raise_failure


class Batch:
    def __init__(self) -> None:
        self.blocks: list[bytes] = []
        self.launches: dict[int, tuple[Plan, Arrays]] = {}
        """By their positions among the blocks. Any other block moves bytes, and cannot fail."""

    def add_launch(self, plan: Plan, block: bytes, arrays: Arrays) -> None:
        if plan.device is CPU:
            self.launches[len(self.blocks)] = plan, arrays
            self.blocks.append(block)
            return
        self.flush()
        if report := plan.run(block):
            raise_failure(plan, arrays, report)

    def flush(self) -> None:
        """Run what has been added, and forget it."""
        if self.blocks:
            self.settle(thread_pool().batch(self.blocks)())
            self.blocks, self.launches = [], {}

    def settle(self, failure: tuple[int, bytes] | None) -> None:
        """Raise the error that stopped a run, or go on from there if it was only a warning."""
        start = 0
        while failure is not None:
            raise_failure(*self.launches[start + failure[0]], failure[1])
            start += failure[0] + 1
            failure = thread_pool().batch(self.blocks[start:])()
