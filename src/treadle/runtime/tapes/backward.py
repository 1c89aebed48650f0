"""A backward pass: setting the seeds, and going through a journal's steps from last to first."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from treadle.runtime.arrays.array import array
from treadle.runtime.arrays.transfers import before_write, copy
from treadle.runtime.launches.batches import Batch
from treadle.runtime.memory.allocation import Allocation
from treadle.runtime.memory.spans import whole_box
from treadle.runtime.recording import current, paused
from treadle.runtime.tapes.hidden_writes import as_scratch, undo_writes
from treadle.runtime.tapes.journal import Clear, Journal, Undo
from treadle.runtime.tapes.recorded import RecordedLaunch
from treadle.runtime.tapes.retention import Retention, retentions_for


@dataclass
class RecordedFunction:
    backward: Callable[[], Any]
    reached: Sequence[array[Any]]

    def needs(self, given: array[Any]) -> list[tuple[int, int]]:
        return whole_box(given)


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
            try:
                Sweep(self.journal, self.gradients, retentions).run(steps)
            finally:
                for retention in retentions.values():
                    retention.finish()

    def capture(self, steps: list[Any]) -> None:
        """Add this pass to the current graph: as native steps, unless it has to look at what arrays hold."""
        if any(given.retain_grad for given in self.arrays) or any(map(_needs_python, steps)):
            for grad in self.gradients:
                before_write(grad)
            current.graph.add_call(lambda: self.run(steps))
        else:
            self.run(steps)


class Sweep:
    """Runs the adjoints of some steps, from last to first. A checkpoint among them has it run more, by `unfold`."""

    def __init__(
        self, journal: Journal, gradients: Collection[array[Any]], retentions: Mapping[Allocation, Retention]
    ) -> None:
        self.journal, self.gradients, self.retentions = journal, gradients, retentions
        self.retained = {memory: retention.begin() for memory, retention in retentions.items()}

    def run(self, steps: list[Any], inner: Journal | None = None) -> None:
        """`inner` is the journal of the steps, if that is not the tape's."""
        # Python prepares launches faster when no kernel has just pushed it out of the caches.
        adjoints, undone, scratch, guard = Batch(), [], None, ExitStack()
        try:
            for step in reversed(steps):
                if type(step) is RecordedLaunch:
                    step.backward(self.retained, adjoints)
                    continue
                adjoints.flush()
                if isinstance(step, Undo):
                    step.swap()
                    undone.append(step)
                elif isinstance(step, Clear):
                    self._clear(step.target.grad)
                elif isinstance(step, RecordedFunction):
                    scratch = scratch or guard.enter_context(as_scratch(self._needed(inner)))
                    step.backward()
                    undo_writes(scratch)
                elif hasattr(step, "unfold"):
                    step.unfold(self)
                else:
                    step.backward()
            adjoints.flush()
        finally:
            guard.close()
            for step in reversed(undone):
                step.swap()

    def _clear(self, grad: Any) -> None:
        if grad is not None:
            retention = self.retentions.get((grad if isinstance(grad, array) else grad.data)._memory)
            retention.clear(grad) if retention else grad.zero_()

    def _needed(self, inner: Journal | None) -> set[Allocation]:
        """What a function from `record_func` may write to only as scratch."""
        return self.journal.watched.union(inner.watched if inner else ()) - {grad._memory for grad in self.gradients}


def _needs_python(step: Any) -> bool:
    if isinstance(step, RecordedLaunch):
        return bool(
            step.plan.index_arrays
        )  # Its adjoint must be planned as it was, for what its arrays of indices hold.
    return not isinstance(step, Undo | Clear)
