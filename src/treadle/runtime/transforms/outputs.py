"""What the steps of a tape write, as far as that matters to the seeds and the results of its backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, takewhile

from treadle.runtime.commands.command import Assign, Command, Custom, Fill, RecordedFunction
from treadle.runtime.commands.launches import Launch
from treadle.runtime.memory.buffers import Buffer, real_buffers
from treadle.runtime.memory.layout import holds_floats
from treadle.runtime.memory.regions import Allocation, Region
from treadle.runtime.transforms.recorder import Subtrace
from treadle.runtime.transforms.transposition import first_accesses

_NO_USES = (None,)


class Outputs:
    def __init__(self, steps: Sequence[Command], uses: Mapping[Allocation, Sequence[Command]]) -> None:
        self._steps = steps
        self._uses = uses
        self.written: list[Buffer] = []
        self.may_hold_results: list[Buffer] = []
        """Those whose gradients need not end as zeros."""
        self.assignments: list[Command] = []
        """The writes from Python."""
        self.may_be_broken = False
        """Whether any step may stop a gradient, even though its outputs have one."""
        self._added_to: list[Buffer] = []
        known: set[Buffer] = set()
        for step in steps:
            if type(step) is Launch and step.stored is None and step.compiled.has_backward:
                plan = step.plan
                for position in plan.written:
                    if (output := step.buffers[position]) in known:
                        continue
                    self.written.append(output)
                    if position not in plan.replaced or uses.get(output._memory, _NO_USES)[0] is not step:
                        known.add(output)
                        self.may_hold_results.append(output)
                        if position in plan.effects.only_added_to:
                            self._added_to.append(output)
            elif not step.is_internal:
                self._add(step)
        self._stores = self._stores_among(steps) if self.assignments else []
        self.written += self._stores
        self.may_hold_results += self._stores

    def lack_gradients(self) -> bool:
        return any(holds_floats(output.dtype) for output in self.written if output._grad is None)

    def _add(self, step: Command) -> None:
        if isinstance(step, Fill | Assign):
            self.assignments.append(step)
        elif not isinstance(step, RecordedFunction):
            written = [region for region in step.writes() if isinstance(region, Buffer) and step.reached]
            self.written += written
            self.may_hold_results += written
            self._added_to += written
            self.may_be_broken |= isinstance(step, Subtrace) or bool(
                step.writes() and (step.reached or isinstance(step, Custom))
            )

    def _stores_among(self, steps: Sequence[Command]) -> list[Buffer]:
        """The targets of writes from Python that replace what a step was given, unless they are outputs anyway."""
        known = {buffer._root for buffer in self.may_hold_results}
        candidates = [
            (step, target)
            for step in self.assignments
            for target in real_buffers(step.writes())
            if target.grad is not None and target._memory in self._uses and target._root not in known
        ]
        if not candidates:
            return []
        accesses = first_accesses(steps)
        indices = {step: index for index, step in enumerate(steps)}
        return [target for step, target in candidates if accesses.overlaps(target, indices[step])]

    def sums(self) -> set[Buffer]:
        """The arrays that the steps only add to. A seed stays in the gradient of such a one."""
        roots = {buffer._root for buffer in self._added_to if buffer._grad is not None}
        return {root for root in roots if all(s.only_adds_to(root) for s in reversed(self._uses.get(root._memory, ())))}

    def parts_of(self, root: Buffer) -> Iterator[Region]:
        """The parts of an array where a seed would count."""
        steps = self._uses.get(root._memory, ())
        if steps and self._ends_as_constant(root, steps[-1]):
            return iter(())
        writes = ((step, target) for step in steps for target in step.writes() if target._memory is root._memory)
        parts = (part for step, target in writes for part in step.footprints(target, False))
        return chain(parts, (store for store in self._stores if store._memory is root._memory))

    def _ends_as_constant(self, root: Buffer, last_use: Command) -> bool:
        fills = {step for step in self.assignments if any(target is root for target in step.writes())}
        later = takewhile(lambda step: step is not last_use, reversed(self._steps))
        return bool(fills) and not fills.isdisjoint(later)
