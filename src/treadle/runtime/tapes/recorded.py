"""A launch on a tape, and the launch of its adjoint."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from treadle import config
from treadle.passes.accesses import INDIRECT
from treadle.passes.footprints import Box
from treadle.runtime.arrays.array import array
from treadle.runtime.kernels.code import LaunchLog, read_failure
from treadle.runtime.kernels.compiled import Activity, Compiled, Derivative
from treadle.runtime.launches.arguments import Arrays, reachable_arrays
from treadle.runtime.launches.handles import Named
from treadle.runtime.launches.packers import null_array
from treadle.runtime.launches.planner import Plan
from treadle.runtime.memory.allocation import Allocation
from treadle.runtime.memory.spans import whole_box
from treadle.runtime.recording import current
from treadle.runtime.tapes.checksums import Checksums
from treadle.runtime.tapes.journal import preserve

Arguments = Sequence[Any]


class RecordedLaunch:
    """It holds its arguments by value, but for the arrays' gradients, which are looked up by each backward pass."""

    def __init__(
        self, kernel: Any, compiled: Compiled, plan: Plan, arrays: Arrays, packed: bytes, args: Arguments, split: int
    ) -> None:
        self.kernel = kernel
        self.compiled = compiled
        self.plan = plan
        self.arrays = arrays
        self.packed = packed
        self._args = args
        self._split = split
        self.log: LaunchLog | None = None
        self.met: list[bool] | None = None
        self.named: Named | None = None
        self.sets_input = False
        """Whether this copies into memory that the tape had not met: a store only if its source has a gradient."""
        self.reached = arrays
        """The arguments, and the arrays that are stored in them or that their ids lead to."""
        if plan.moves_arrays:
            self.named = Named(plan.effects.possible_ids(arrays, packed))
            self.reached = (*arrays, *reachable_arrays(arrays), *self.named.arrays)

    @property
    def inputs(self) -> Arguments:
        return self._args[: self._split]

    @property
    def outputs(self) -> Arguments:
        return self._args[self._split :]

    @property
    def dim(self) -> tuple[int, ...]:
        return self.plan.grid.extents

    @property
    def derivative(self) -> Derivative:
        return self.compiled.derivative(self.plan.read_write)

    def run(self, tape: Any, graph: Any) -> None:
        plan, arrays, journal = self.plan, self.arrays, tape.journal
        if not self.compiled.has_backward:
            # Like a write from Python, such a kernel sets an input unless it overwrites what the tape has met.
            self.met = [k in plan.written and journal.has_met(given) for k, given in enumerate(arrays)]
        if plan.code.log_size:
            self.log = plan.new_log()
        block = (plan.prefix if self.log is None else plan.address + self.log.address) + self.packed
        try:
            if graph is not None:
                graph.will_record(journal)
                graph.add_launch(plan, block, arrays, self.log)
            elif report := plan.run(block):
                raise_failure(plan, arrays, report)
        except BaseException:
            tape.failed_kernel = self.compiled.name
            raise
        journal.steps.append(self)
        if self.met is None or any(self.met):
            journal.watch(self, arrays, plan.read)
            if plan.moves_arrays and INDIRECT in plan.effects.read:
                journal.watch(self, self.reached)
            if config.mode == "debug" and graph is None:
                journal.steps.append(Checksums(self))

    def needs(self, given: array[Any]) -> Box | None:
        """The elements of an array whose values the adjoint may read."""
        if self.named and given in self.named.arrays and self.derivative.all_active.is_indirect:
            is_needed = self.named.arrays[given] or self.derivative.all_active.searches
            return whole_box(given) if is_needed else None
        return self.plan.box(self.derivative.all_active, given, self.arrays, self.packed, writes=False)

    def backward(self, retained: Mapping[Allocation, int], batch: Any = None) -> Plan | None:
        """`retained` says how far from each gradient's memory its retained copy lies. A `batch` takes the launch."""
        arrays = self.arrays
        if self.sets_input and arrays[0]._grad is None:
            return None
        if self.met is not None:
            arrays = [given if met else given._with_grad(None) for given, met in zip(arrays, self.met)]
        if self.named:
            self.named.attach_gradients(batch)
        return run_adjoint(self.compiled, self.plan, arrays, self.packed, retained, self.log, batch)


def run_adjoint(
    compiled: Compiled,
    forward: Plan,
    arrays: Arrays,
    packed: bytes,
    retained: Mapping[Allocation, int],
    log: LaunchLog | None,
    batch: Any = None,
) -> Plan | None:
    key, packed, is_watched = compiled.signature.repack(packed, arrays)
    kept: tuple[bool, ...] = ()
    if retained and any(shifts := [None if a._grad is None else retained.get(a._grad._memory) for a in arrays]):
        kept = tuple(map(bool, shifts))
        packed += b"".join(
            struct.pack("Q", a.grad._address + shift if shift else 0) for a, shift in zip(arrays, shifts)
        )
    if kept or log is not None:
        key = (*key, kept, log is None)
    plan = forward.adjoint_plans.get(key) or _plan_adjoint(
        compiled, forward, arrays, packed, key, kept, log is not None
    )
    if plan is None:
        return None
    if is_watched:
        if batch is not None:
            batch.flush()
        for grad in _gradients(arrays):
            preserve(grad)
    block = (plan.prefix if log is None else plan.address + log.address) + packed
    if (graph := current.graph) is not None:
        if kept:
            raise RuntimeError("a graph cannot capture an adjoint launch on arrays with `retain_grad`: use a `Tape`")
        stored = plan.effects.views(INDIRECT, arrays) if INDIRECT in plan.effects.written else ()
        for target in (*_gradients(arrays), *stored):
            graph.will_write(target)
        graph.add_launch(plan, block, arrays, log)
    elif batch is not None:
        batch.add_launch(plan, block, arrays)
    elif report := plan.run(block):
        raise_failure(plan, arrays, report)
    return plan


def _gradients(arrays: Arrays) -> list[array[Any]]:
    return [given._grad for given in arrays if given._grad is not None]


def _plan_adjoint(
    compiled: Compiled, forward: Plan, arrays: Arrays, packed: bytes, key: Any, kept: tuple[bool, ...], has_log: bool
) -> Plan | None:
    """Return None for an adjoint that would do nothing."""
    touched = [*arrays, *_gradients(arrays)]
    if len(touched) == len(arrays) and not forward.moves_arrays:
        return None
    activity = Activity(tuple(given._grad is not None for given in arrays), kept)
    planner = compiled.derivative(forward.read_write).planner(activity, has_log)
    if not planner.effects.written:
        return None
    full_key = (key, forward.grid, *[given._layout for given in arrays])
    may_overlap = len({each._memory for each in touched}) < len(touched)
    plan = planner.find(full_key, forward.grid.extents, arrays, packed, may_overlap, forward.grid, forward.device)
    if full_key in planner.plans:
        forward.adjoint_plans[key] = plan
    return plan


def raise_failure(plan: Plan, arrays: Arrays, report: bytes) -> None:
    failure, signature = read_failure(report), plan.effects.signature
    thread = plan.grid.thread(failure.unit, failure.lane)
    unit = "block" if plan.grid.has_blocks else "thread"
    stage = "the backward pass of kernel" if plan.code.variant.is_adjoint else "kernel"
    missing = [f"`{p.name}`" for p, given in zip(signature.arrays, arrays) if given is null_array(p.type)]
    advice = f"None was given for {', '.join(missing)}." if missing and failure.size == 0 else ""
    plan.code.report(failure, f"{stage} `{signature.name}`, {unit} {thread if thread[1:] else thread[0]}", advice)
