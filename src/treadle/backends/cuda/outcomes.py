"""How a thread tells the host that a check has failed, or of anything else that it must know."""

from __future__ import annotations

from collections.abc import Sequence

from treadle.backends.cpu.emitter import Site
from treadle.backends.cuda.interface import REPORT_SIZE, Outcome, Setup
from treadle.backends.cuda.text import GpuWriter, i32
from treadle.backends.llvm.text import Reg, literal


class Outcomes:
    """A thread keeps its outcomes in registers, and reports them as it ends, so that each check adds little code."""

    def __init__(self, out: GpuWriter, setup: Setup, sites: list[Site]) -> None:
        self.out = out
        self.setup = setup
        self.sites = sites
        self._notes: dict[tuple[Outcome, str], list[Reg]] = {}
        """For an outcome and the type of its numbers, the variables of its report. A site of -1 means none."""

    def note(self, outcome: Outcome, site: Site, unit: Reg, value: Reg, size: Reg) -> None:
        """Of several outcomes of a kind, the first is kept."""
        out = self.out
        words = i32(len(self.sites)), unit, value, size
        self.sites.append(site)
        if (key := (outcome, value.element)) not in self._notes:
            self._notes[key] = [
                out.variable(i32(-1)),
                *(out.variable(word._replace(name="poison")) for word in words[1:]),
            ]
        variables = self._notes[key]

        def keep() -> None:
            for word, variable in zip(words, variables):
                out.store(word, variable)

        if outcome is Outcome.STOPPED:
            keep()
        else:
            out.either(out.binary("icmp slt", out.load("i32", 0, variables[0]), 0), keep)

    def report_notes(self, unit_type: str) -> None:
        out = self.out
        for (outcome, element), variables in self._notes.items():
            words = [out.load(kind, 0, at) for kind, at in zip(("i32", unit_type, element, element), variables)]
            self._report_if(out.binary("icmp sge", words[0], 0), outcome, words)

    def pass_on(self, outcome: Outcome, reports: Reg) -> None:
        """Repeat what an earlier run has reported elsewhere."""
        out = self.out
        fields = range(outcome * REPORT_SIZE, (outcome + 1) * REPORT_SIZE, 8)
        *words, launch = (out.read("i64", out.pointer(reports, at)) for at in fields)
        self._report_if(out.binary("icmp ne", launch, 0), outcome, words)

    def has_any_thread(self, outcome: Outcome) -> Reg:
        out = self.out
        status = out.read("i32", out.pointer(self.setup.status), volatile=True)
        return out.binary("icmp ne", out.binary("and", status, 1 << outcome), 0)

    def _report_if(self, condition: Reg, outcome: Outcome, words: Sequence[Reg]) -> None:
        """Write a `Report` if this thread is the first with the outcome. `words` are its fields but the last.

        The host waits before it reads those, so there is no fence. One would have all atomics wait for their results.
        """
        out = self.out

        def write() -> None:
            start = out.binary("add", self.setup.reports, outcome * REPORT_SIZE)
            for position, word in enumerate([*words, self.setup.launch]):
                out.write(out.convert("sext", word, "i64"), out.pointer(start, 8 * position), volatile=True)

        def write_if_first() -> None:
            earlier = out.atomic("or", out.pointer(self.setup.status), literal("i32", 0, 1 << outcome))
            out.either(out.binary("icmp eq", out.binary("and", earlier, 1 << outcome), 0), write)

        out.either(condition, write_if_first, rare=True)
