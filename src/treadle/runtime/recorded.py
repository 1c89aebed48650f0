"""A launch on a tape, and the launch of its adjoint."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

from treadle import config
from treadle.passes.accesses import INDIRECT
from treadle.passes.footprints import Box
from treadle.runtime.allocation import Allocation
from treadle.runtime.arguments import Arrays, null_array, reachable_arrays
from treadle.runtime.arrays import array
from treadle.runtime.checksums import Checksums
from treadle.runtime.code import LaunchLog, read_failure
from treadle.runtime.compiled import Activity, Compiled, Derivative
from treadle.runtime.journal import preserve
from treadle.runtime.planner import Plan
from treadle.runtime.recording import current


class RecordedLaunch:
    """It holds its arguments by value, but for the arrays' gradients, which are looked up by each backward pass."""

    __slots__ = (
        "arrays",
        "compiled",
        "inputs",
        "kernel",
        "log",
        "met",
        "outputs",
        "packed",
        "plan",
        "reached",
        "sets_input",
    )

    def __init__(
        self,
        kernel: Any,
        compiled: Compiled,
        plan: Plan,
        arrays: Arrays,
        packed: bytes,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
    ) -> None:
        self.kernel, self.compiled, self.plan, self.arrays, self.packed = kernel, compiled, plan, arrays, packed
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.reached = (*arrays, *reachable_arrays(arrays)) if plan.moves_arrays else arrays
        """The arguments, and the arrays that are stored in them."""
        self.log: LaunchLog | None = None
        self.met: list[bool] | None = None
        self.sets_input = False
        """Whether this copies into memory that the tape had not met: a store only if its source has a gradient."""

    @property
    def dim(self) -> tuple[int, ...]:
        return self.plan.grid.extents

    @property
    def derivative(self) -> Derivative:
        return self.compiled.derivative(self.plan.unstable)

    def run(self, tape: Any, graph: Any) -> None:
        plan, arrays, journal = self.plan, self.arrays, tape.journal
        if not self.compiled.has_backward:
            # Like a write from Python, such a kernel sets an input unless it overwrites what the tape has met.
            self.met = [k in plan.written and journal.has_met(given) for k, given in enumerate(arrays)]
        if plan.code.log_size:
            self.log = LaunchLog(plan.code, plan.grid.units)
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
            for position in plan.read:
                journal.watch(self, arrays[position])
            if plan.moves_arrays and INDIRECT in plan.usage.read:
                for given in self.reached:
                    journal.watch(self, given)
            if config.mode == "debug" and graph is None:
                journal.steps.append(Checksums(self))

    def needs(self, given: array[Any]) -> Box | None:
        """The elements of an array whose values the adjoint may read."""
        return self.plan.box(self.derivative.fullest, given, self.arrays, self.packed, writes=False)

    def backward(self, retained: Mapping[Allocation, int], batch: Any = None) -> Plan | None:
        """`retained` says how far from each gradient's memory its retained copy lies. A `batch` takes the launch."""
        arrays = self.arrays
        if self.sets_input and arrays[0]._grad is None:
            return None
        if self.met is not None:
            arrays = [given if met else given._with_grad(None) for given, met in zip(arrays, self.met)]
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
    grads = [given._grad for given in arrays]
    present = [grad for grad in grads if grad is not None]
    if not present and not forward.moves_arrays:
        return None
    packed = b"".join([*[given._packed for given in arrays], packed[compiled.signature.values_start :]])
    distinct = len({each._memory for each in (*arrays, *present)})
    kept = tuple([grad is not None and grad._memory in retained for grad in grads]) if retained else ()
    key = (distinct, kept, log is None, *[grad if grad is None else grad._layout for grad in grads])
    if any(kept):
        packed += b"".join(
            struct.pack("Q", grad._address + retained[grad._memory] if grad is not None and keep else 0)
            for grad, keep in zip(grads, kept)
        )
    if (plan := forward.adjoint_plans.get(key)) is None:
        activity = Activity(tuple(grad is not None for grad in grads), kept if any(kept) else ())
        planner, full_key = (
            compiled.derivative(forward.unstable).planner(activity, log is not None),
            (key, forward.grid, *[a._layout for a in arrays]),
        )
        if not planner.usage.written:
            return None
        plan = planner.find(
            full_key, forward.grid.extents, arrays, packed, distinct < len(arrays) + len(present), forward.grid
        )
        if full_key in planner.plans:
            forward.adjoint_plans[key] = plan
    for grad in present:
        if grad._memory.watchers:
            if batch is not None:
                batch.flush()
            preserve(grad)
    block = (plan.prefix if log is None else plan.address + log.address) + packed
    if (graph := current.graph) is not None:
        if any(kept):
            raise RuntimeError("a graph cannot capture an adjoint launch on arrays with `retain_grad`: use a `Tape`")
        for target in (*present, *(plan.usage.views(INDIRECT, arrays) if INDIRECT in plan.usage.written else ())):
            graph.will_write(target)
        graph.add_launch(plan, block, arrays, log)
    elif batch is not None:
        batch.add_launch(plan, block, arrays)
    elif report := plan.run(block):
        raise_failure(plan, arrays, report)
    return plan


def raise_failure(plan: Plan, arrays: Arrays, report: bytes) -> None:
    failure, signature = read_failure(report), plan.usage.signature
    thread = plan.grid.thread(failure.unit, failure.lane)
    stage = "the backward pass of kernel" if plan.code.variant.is_adjoint else "kernel"
    missing = [f"`{p.name}`" for p, given in zip(signature.arrays, arrays) if given is null_array(p.type)]
    advice = f"None was given for {', '.join(missing)}." if missing and failure.size == 0 else ""
    plan.code.report(failure, f"{stage} `{signature.name}`, thread {thread if thread[1:] else thread[0]}", advice)
