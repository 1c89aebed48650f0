"""A backward pass: setting the seeds, and going through a journal's steps from last to first."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.runtime.allocation import Allocation
from treadle.runtime.arrays import array
from treadle.runtime.batches import Batch
from treadle.runtime.journal import Clear, Journal, Undo
from treadle.runtime.recorded import RecordedLaunch
from treadle.runtime.recording import current, paused
from treadle.runtime.retention import Retention, retentions_for
from treadle.runtime.scratch import ScratchGuard
from treadle.runtime.transfers import before_write, copy


@dataclass
class RecordedFunction:
    backward: Callable[[], Any]
    reached: Sequence[array[Any]]

    def needs(self, given: array[Any]) -> list[tuple[int, int]]:
        return [(0, size - 1) for size in given.shape]


@dataclass
class BackwardPass:
    journal: Journal
    loss: array[Any] | None
    seeds: Mapping[array[Any], array[Any]]
    arrays: Collection[array[Any]]
    """All that the steps were given."""
    gradients: Collection[array[Any]]

    def run(self, steps: list[Any]) -> None:
        with paused():
            retentions = retentions_for(self.arrays)
            if self.loss is not None:
                self.loss.grad.fill_(1)
            for target, seed in self.seeds.items():
                if target.grad is not seed:
                    copy(target.grad, seed)
            self._sweep(steps, retentions)

    def capture(self, steps: list[Any]) -> None:
        """Add this pass to the current graph: as native steps, unless it has to look at what arrays hold."""
        if any(given.retain_grad for given in self.arrays) or any(map(_needs_python, steps)):
            for grad in self.gradients:
                before_write(grad)
            current.graph.add_call(lambda: self.run(steps))
        else:
            self.run(steps)

    def _sweep(self, steps: list[Any], retentions: Mapping[Allocation, Retention]) -> None:
        retained = {memory: retention.begin() for memory, retention in retentions.items()}
        # Python prepares launches faster when no kernel has just pushed it out of the caches.
        adjoints, undone, guard = Batch(), [], None
        try:
            for step in reversed(steps):
                if type(step) is RecordedLaunch:
                    step.backward(retained, adjoints)
                    continue
                adjoints.flush()
                if isinstance(step, Undo):
                    step.swap()
                    undone.append(step)
                elif isinstance(step, Clear):
                    if (grad := step.target.grad) is not None:
                        retention = retentions.get((grad if isinstance(grad, array) else grad.data)._memory)
                        retention.clear(grad) if retention else grad.zero_()
                elif isinstance(step, RecordedFunction):
                    guard = guard or ScratchGuard(self.journal, self.gradients)
                    step.backward()
                    guard.undo_writes()
                else:
                    step.backward()
            adjoints.flush()
        finally:
            if guard:
                guard.release()
            for step in reversed(undone):
                step.swap()
            for retention in retentions.values():
                retention.finish()


def _needs_python(step: Any) -> bool:
    if isinstance(step, RecordedLaunch):
        return bool(step.plan.tables)  # Its adjoint must be planned as it was, for what its arrays of indices hold.
    return not isinstance(step, Undo | Clear)
