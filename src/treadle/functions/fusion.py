"""Decide which steps become one launch: neighbours of one size, in which no thread sees what another has written."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable, Iterable, Sequence

from treadle.functions.dead_work import Liveness
from treadle.functions.fused_kernels import Part, Pattern, fused_launch, part_for
from treadle.functions.steps import Step
from treadle.runtime.memory.regions import Allocation, Region, overlap

MAX_INSTRUCTIONS = 1200
"""Compile time grows faster than a kernel does."""
MAX_PUT_OFF = 8
MAX_UNROLLED = 8
"""A loop with more iterations stays rolled: no launch holds two of them, and so all share their machine code."""


class _Accesses:
    def __init__(self) -> None:
        self._by_memory: dict[Allocation, dict[Hashable, tuple[Region, bool, Pattern]]] = {}

    def add(self, accesses: Iterable[tuple[Region, bool, Pattern]]) -> None:
        for region, is_written, pattern in accesses:
            key = region._address, region._layout, is_written, pattern
            self._by_memory.setdefault(region._memory, {})[key] = region, is_written, pattern

    def conflict_with(self, accesses: Iterable[tuple[Region, bool, Pattern]]) -> bool:
        """Whether the order of threads could matter, if these were made in the same launch."""
        for region, is_written, pattern in accesses:
            for other, is_other_written, other_pattern in self._by_memory.get(region._memory, {}).values():
                is_same = (region._address, region._layout, pattern) == (other._address, other._layout, other_pattern)
                if (is_written or is_other_written) and not (is_same and pattern is not Pattern.ANY):
                    if overlap(region, other):
                        return True
        return False


def _any_accesses(step: Step) -> list[tuple[Region, bool, Pattern]]:
    return [(region, region in step.writes, Pattern.ANY) for region in (*step.reads, *step.writes)]


class _Group:
    """Steps for one launch, and others that have been moved before it or after it."""

    def __init__(self, rolled: set[Hashable]) -> None:
        self.before: list[Step] = []
        self.members: list[tuple[Step, Part]] = []
        self.after: list[Step] = []
        self._rolled = rolled
        self._size = 0
        self._own = _Accesses()
        self._later = _Accesses()

    def take(self, step: Step, part: Part | None) -> bool:
        """Whether the step has found a place."""
        accesses = _any_accesses(step)
        if step.has_other_effects() or (step.site in self._rolled and self._has_site(step.site)):
            return False
        is_free = not self._later.conflict_with(accesses) and not _shares_log(step, self.after)
        if is_free and part is not None and self._fits(part):
            self.members.append((step, part))
            self._own.add(part.accesses)
            self._size += part.size
        elif is_free and not self._own.conflict_with(accesses) and self._is_smaller(step):
            self.before.append(step)
        elif len(self.after) < MAX_PUT_OFF:
            self.after.append(step)
            self._later.add(accesses)
        else:
            return False
        return True

    def _has_site(self, site: Hashable) -> bool:
        return any(step.site == site for step in (*self.before, *(step for step, _ in self.members), *self.after))

    def _fits(self, part: Part) -> bool:
        if not self.members:
            return True
        first = self.members[0][1]
        is_alike = (part.extents, part.device) == (first.extents, first.device)
        return is_alike and self._size + part.size <= MAX_INSTRUCTIONS and not self._own.conflict_with(part.accesses)

    def _is_smaller(self, step: Step) -> bool:
        """Any other launch may start a group of its own."""
        return step.launch is None or step.launch.dim == (1,)


def _shares_log(step: Step, others: Sequence[Step]) -> bool:
    log = step.launch and step.launch.log
    return log is not None and any(other.launch is not None and other.launch.log is log for other in others)


def fuse(steps: Sequence[Step], live: Liveness) -> list[Step]:
    found: list[Step] = []
    for members in reversed(_groups(steps)):
        if isinstance(members, Step):
            found.append(members)
        else:
            launch = fused_launch([part for _, part in members], live.__contains__)
            found.append(Step(launch, fused=[part.name for _, part in members]))
        live.pass_over(found[-1])
    return found[::-1]


def _groups(steps: Sequence[Step]) -> list[Step | list[tuple[Step, Part]]]:
    rolled = {site for site, count in Counter(step.site for step in steps).items() if count > MAX_UNROLLED} - {None}
    parts = {step: part_for(step) for step in steps}
    found: list[Step | list[tuple[Step, Part]]] = []
    pending = deque(steps)
    while pending:
        group = _Group(rolled)
        if parts[pending[0]] is None or not group.take(pending[0], parts[pending[0]]):
            found.append(pending.popleft())
            continue
        pending.popleft()
        while pending and group.take(pending[0], parts[pending[0]]):
            pending.popleft()
        members = group.members
        pending.extendleft(reversed(group.after))
        while len(members) > 1 and members[-1][0].launch is None and not _reads_from(members[-1][0], members[:-1]):
            pending.appendleft(members.pop()[0])
        found += group.before
        found += [members] if _is_worth_fusing([step for step, _ in members]) else [step for step, _ in members]
    return found


def _reads_from(step: Step, members: Sequence[tuple[Step, Part]]) -> bool:
    return any(source._memory is target._memory for source in step.reads for own, _ in members for target in own.writes)


def _is_worth_fusing(steps: Sequence[Step]) -> bool:
    """It costs a compilation, and pays only if the steps have memory in common."""
    uses = Counter(memory for step in steps for memory in {region._memory for region in (*step.reads, *step.writes)})
    return any(step.launch for step in steps) and max(uses.values(), default=0) > 1
