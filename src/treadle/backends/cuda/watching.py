"""The part that a kernel plays in a launch whose threads may race. The device decides all, so the host never waits.

First the conflict table is filled, by an inspector or else by a speculative run, which leaves a verdict in the launch's
`Findings`. The last run then goes by that:

| The verdict | After an inspector | After a speculative run |
|---|---|---|
| no conflict | all threads at once | nothing more |
| `CONTESTED` | all at once, with priority writes | the same, once memory has been rolled back |
| `RACED` | one thread runs them all in order | the same, once memory has been rolled back |
"""

from __future__ import annotations

from functools import partial, reduce

from treadle.backends.cpu.emitter import Site
from treadle.backends.cuda.conflicts import ConflictTable, Verdict
from treadle.backends.cuda.inspection import inspector_of
from treadle.backends.cuda.interface import KNOWN_FINGERPRINTS, RACE, Findings, GpuVariant, Needs, Outcome, Setup
from treadle.backends.cuda.memory import GpuMemory
from treadle.backends.cuda.outcomes import Outcomes
from treadle.backends.cuda.text import GpuWriter, i32
from treadle.backends.cuda.warps import add_over_warp
from treadle.backends.llvm.text import Reg, i64
from treadle.ir.core import Inst, Program


class Watcher:
    def __init__(
        self, memory: GpuMemory, outcomes: Outcomes, program: Program, variant: GpuVariant, needs: Needs
    ) -> None:
        out = self.out = memory.out
        self.outcomes = outcomes
        self.setup = setup = outcomes.setup
        self.table = ConflictTable(memory, program, variant, setup)
        self._inspector = inspector_of(program, self.table)
        self.only_inspects = variant.only_inspects
        self.is_speculative = self._inspector is None
        needs.can_be_inspected = not self.is_speculative
        needs.grain = self.table.grain
        needs.entry_size = self.table.entry_size
        self.is_first_run = out.binary("icmp ne", setup.is_first_run, 0)
        self.found = out.variable(i32(0))
        """The verdicts of this thread's accesses."""
        self.fingerprint = out.variable(i64(0))
        # The first run writes the verdict, and has no use for it.
        self.verdict = out.select(self.is_first_run, i32(0), out.read("i32", self._finding(Findings.VERDICT)))

    def _finding(self, word: Findings) -> Reg:
        return self.out.pointer(self.setup.findings, word.value)

    def _has(self, verdict: Reg, flag: Verdict) -> Reg:
        return self.out.binary("icmp ne", self.out.binary("and", verdict, int(flag)), 0)

    def share(self, own: Reg, step: Reg, threads: Reg) -> tuple[Reg, Reg]:
        """The first unit that a worker runs, and the step to its next, given what those would be without races."""
        out = self.out
        if self.only_inspects:
            is_unknown = out.binary("icmp ne", out.read("i32", self._finding(Findings.IS_UNKNOWN)), 0)
            return out.select(out.binary("or", self.is_first_run, is_unknown), own, threads), step
        in_order = self._has(self.verdict, Verdict.RACED)
        is_idle = out.binary("and", in_order, out.binary("icmp ne", own, 0))
        if self.is_speculative:
            is_needed = out.binary("or", self.is_first_run, out.binary("icmp ne", self.verdict, 0))
            is_idle = out.binary("or", is_idle, out.binary("xor", is_needed, -1))
        return out.select(is_idle, threads, own), out.select(in_order, step.like(1), step)

    def leaves_out(self, inst: Inst) -> bool:
        return self.only_inspects and (inst in self.table.kinds or inst not in (self._inspector or ()))

    def watch(self, inst: Inst, address: Reg, unit: Reg) -> list[Reg]:
        """Come before a watched op. For a priority write, return whether to skip each of its scalars."""
        out = self.out
        table = self.table

        def add_to_fingerprint() -> None:
            total = out.binary("add", out.load("i64", 0, self.fingerprint), table.fingerprint(inst, address, unit))
            out.store(total, self.fingerprint)

        if self.only_inspects:
            out.either(self.is_first_run, add_to_fingerprint, lambda: self._record(inst, address, unit))
            return []
        if not table.is_priority_write(inst):
            if self.is_speculative:
                out.either(self.is_first_run, lambda: self._record(inst, address, unit))
            return []
        uses_table = out.binary("icmp eq", self.verdict, int(Verdict.CONTESTED))
        record = partial(table.record, inst, address, unit)
        if self.is_speculative:
            uses_table = out.binary("or", uses_table, self.is_first_run)
            record = partial(self._record, inst, address, unit)
        verdicts = out.either(uses_table, record, lambda: [i32(0)] * len(inst.field_offsets))
        return [self._has(verdict, Verdict.SUPERSEDED) for verdict in verdicts]

    def _record(self, inst: Inst, address: Reg, unit: Reg) -> list[Reg]:
        out = self.out
        verdicts = self.table.record(inst, address, unit)
        overall = reduce(partial(out.binary, "or"), verdicts)
        out.store(out.binary("or", out.load("i32", 0, self.found), overall), self.found)
        note = partial(self.outcomes.note, Outcome.RACED, Site(RACE, inst.where), unit, i32(0), i32(0))
        out.either(self._has(overall, Verdict.RACED), note, rare=True)
        return verdicts

    def finish(self, worker: Reg) -> None:
        """End a thread."""
        out = self.out
        is_last_run = out.binary("xor", self.is_first_run, -1)
        if self.only_inspects:
            total = out.load("i64", 0, self.fingerprint)
            out.either(self.is_first_run, lambda: add_over_warp(out, self._finding(Findings.FINGERPRINT), total))
            out.either(is_last_run, self._give_verdict)
            return
        if self.is_speculative:
            out.either(self.is_first_run, self._give_verdict)
        out.either(out.binary("and", is_last_run, out.binary("icmp eq", worker, 0)), self._conclude, rare=True)

    def _give_verdict(self) -> None:
        out = self.out
        found = out.binary("and", out.load("i32", 0, self.found), int(Verdict.RACED | Verdict.CONTESTED))
        out.either(out.binary("icmp ne", found, 0), lambda: [out.atomic("or", self._finding(Findings.VERDICT), found)])

    def _conclude(self) -> None:
        out = self.out
        setup = self.setup
        reports = out.binary("add", setup.findings, Findings.REPORTS.value)

        def without_conflict() -> None:
            if self.is_speculative:  # That run stands, and so does all that it has reported.
                for outcome in (Outcome.WARNED, Outcome.STOPPED):
                    self.outcomes.pass_on(outcome, reports)
            else:
                fingerprint = out.read("i64", self._finding(Findings.FINGERPRINT))
                out.write(fingerprint, _place_among_known(out, setup.known_fingerprints, fingerprint), volatile=True)

        def with_conflict() -> None:
            warns = out.binary("icmp ne", setup.warns_of_races, 0)
            out.either(warns, lambda: self.outcomes.pass_on(Outcome.RACED, reports))

        if self.is_speculative:  # Its pages stay claimed, so a second run would not count them again.
            self.outcomes.pass_on(Outcome.CROWDED, reports)
        out.either(out.binary("icmp eq", self.verdict, 0), without_conflict, with_conflict)


def _place_among_known(out: GpuWriter, known: Reg, fingerprint: Reg) -> Reg:
    return out.pointer(
        out.binary("add", known, out.binary("mul", out.binary("urem", fingerprint, KNOWN_FINGERPRINTS), 8))
    )


def look_up_text() -> str:
    """A kernel for one thread, which says if the fingerprint is unknown. Other streams may change that at any time."""
    out = GpuWriter()
    setup = Setup(*out.words(len(Setup._fields)))
    fingerprint = out.read("i64", out.pointer(setup.findings, Findings.FINGERPRINT.value))
    known = out.read("i64", _place_among_known(out, setup.known_fingerprints, fingerprint), volatile=True)
    is_unknown = out.convert("zext", out.binary("icmp ne", known, fingerprint), "i32")
    out.write(is_unknown, out.pointer(setup.findings, Findings.IS_UNKNOWN.value))
    return out.kernel("look_up", len(setup))
