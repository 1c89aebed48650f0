"""Tapes and graphs. A replay runs a captured tape's launches anew, so the tape then stands for that run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.runtime.memory.allocation import Allocation
from treadle.runtime.recording import current
from treadle.runtime.tapes.journal import Journal, Lease, Need, Undo

_IN_PART = "only some of its launches were captured in one graph: capture all of them together, or none"
_REPEATED = "its graph was launched more than once while it was open, and it holds those launches only once"
IN_A_BRANCH = "it holds launches inside a captured `capture_if` or `capture_while`, which may run any number of times"


class TapeCapture:
    """The state of a tape whose launches are in a graph."""

    def __init__(self) -> None:
        self.length: int | None = None
        """How many steps the journal had when the capture ended. Any after those belong to the last replay."""
        self.needs: dict[Allocation, Need] = {}
        self.has_run = False
        self.flaw: str | None = None
        """Why the tape does not describe what has run. That matters only to a backward pass."""

    @classmethod
    def begin(cls, journal: Journal) -> TapeCapture:
        capture: TapeCapture = journal.capture or cls()
        if journal.steps:
            capture.flaw = capture.flaw or _IN_PART
        journal.capture = capture
        return capture

    def finish(self, journal: Journal) -> None:
        self.length = len(journal.steps)
        self.needs = {memory: memory.watchers[journal] for memory in journal.watched if journal in memory.watchers}

    def rewind(self, journal: Journal) -> None:
        """Before a replay, forget what has been saved since the last one, and watch for overwrites again."""
        journal.is_replaying = True
        journal.renew_versions()
        if journal.is_open and self.has_run:
            self.flaw = self.flaw or _REPEATED
        if len(journal.steps) != self.length and not self._find_flaw(journal):
            del journal.steps[self.length :]
            for memory in journal.watched & self.needs.keys():
                memory.watchers[journal] = self.needs[memory]

    def check(self, journal: Journal) -> None:
        """Raise unless a backward pass can run, or be captured, now."""
        reason, graph = self._find_flaw(journal), current.graph
        if self.length is None and (graph is None or journal not in graph.tapes):
            reason = reason or "its launches are still being captured, and this backward pass is not beside them"
        if graph is None and not (self.has_run or journal.is_replaying):
            reason = reason or "its launches are in a graph that `capture_launch` has not run to its end"
        if reason:
            raise RuntimeError(f"cannot differentiate this tape: {reason}")

    def _find_flaw(self, journal: Journal) -> str | None:
        if self.length is not None and not all(isinstance(step, Undo) for step in journal.steps[self.length :]):
            self.flaw = self.flaw or _IN_PART
        return self.flaw


def capture_backward(lease: Lease, run: Callable[[list[Any]], None]) -> None:
    """Add a backward pass to the current graph. `run` captures it, given the journal's steps."""
    graph, journal = current.graph, lease.journal
    if journal in graph.tapes:
        run(list(journal.steps))
        return
    length = len(journal.steps) if journal.capture is None else journal.capture.length
    with graph.capturing_part() as part:
        run(journal.steps[:length])

    def replay() -> None:
        """The tape was recorded elsewhere, so what has been overwritten since is known only now."""
        journal = lease.journal
        journal.check()
        later = [step for step in journal.steps[length:] if isinstance(step, Undo)]
        for undo in reversed(later):
            undo.swap()
        try:
            part.replay()
        finally:
            for undo in later:
                undo.swap()

    graph.add_call(replay, part)
