"""Adjoints that are launched by hand. With no tape there is no log and no undo, so they read memory as it stands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from treadle.errors import warn_of_gradient
from treadle.ir import ops
from treadle.ir.core import Inst, Value
from treadle.passes.flow import executed
from treadle.runtime.commands.handlers import Control, stack
from treadle.runtime.commands.launches import Adjoint, Launch
from treadle.runtime.commands.traces import Call
from treadle.runtime.kernels.compiled import Activity, Derivative
from treadle.runtime.kernels.compiling import compiling
from treadle.runtime.kernels.effects import Invocation, MemoryEffects
from treadle.runtime.memory.regions import Region, boxed, overlap
from treadle.runtime.transforms.gradients import Gradients
from treadle.runtime.transforms.intervals import Interval
from treadle.runtime.transforms.outputs import Outputs
from treadle.runtime.transforms.seeds import Seeds, are_uncertain
from treadle.runtime.transforms.tangents import Tangents
from treadle.runtime.transforms.transposition import Sweep

_ALWAYS = Interval()
"""All manual adjoints count as passes of one tape."""


class ManualAdjoint(Control):
    """The adjoint of a launch that no tape has recorded."""

    name = "an adjoint launch"
    is_for_level = True

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        launch.log = None
        derivative = launch.compiled.derivative(launch.plan.read_write)
        if derivative.log.values:
            _check_overwrites(derivative, Activity(tuple(buffer._grad is not None for buffer in launch.buffers)))

    def reads(self) -> Sequence[Region]:
        return self.launch.reads()

    def writes(self) -> Sequence[Region]:
        return [buffer._grad for buffer in self.launch.reached if buffer._grad is not None]

    def expand(self) -> None:
        level = stack.top.level
        launch = self.launch
        if isinstance(level, Tangents):
            raise RuntimeError("an adjoint launch cannot be used inside forward mode: use a tape there")
        retained = [buffer._root for buffer in launch.buffers if buffer._retain_grad and buffer._grad is not None]
        if not (retained or launch.stored):
            level.submit(Adjoint(launch, launch.buffers, {}, {}))
        elif are_uncertain(retained, level):
            level.submit(Call(self.name, self.expand, self.reads(), self.writes()))
        else:
            seeds = Seeds(level, _ALWAYS, Outputs((), {}), ())
            with seeds.kept_apart({}, dict.fromkeys(retained)):
                Sweep(level, Gradients(), seeds.taken, None).run([launch], lambda _: True)


class Hazard(NamedTuple):
    """A program reads an array for one of several launches, and a later launch may have overwritten it."""

    launch: int
    reader: MemoryEffects
    read: Value
    later: int
    writer: MemoryEffects
    written: Value


def find_overwritten(hazards: Sequence[Hazard], calls: Sequence[Invocation]) -> Value | None:
    """Return the first root whose hazard is real for these arguments."""

    def touched(effects: MemoryEffects, root: Value, call: Invocation, writes: bool) -> Region | None:
        position, parameter = effects.parameters[root]
        box = effects.box(call, position, writes) if root is parameter.data else None
        return None if box is None else boxed(call.buffers[position], box)

    for launch, reader, read, later, writer, written in hazards:
        sources, targets = reader.views(read, calls[launch].buffers), writer.views(written, calls[later].buffers)
        if any(overlap(source, target) for source in sources for target in targets):
            source, target = touched(reader, read, calls[launch], False), touched(writer, written, calls[later], True)
            if source is not None and target is not None and overlap(source, target):
                return read
    return None


def _check_overwrites(derivative: Derivative, activity: Activity) -> None:
    if activity in derivative.checked_without_log:
        return
    name = derivative.compiled.name
    log = derivative.log
    with compiling():
        read = {inst.slot for inst in derivative.compiled.adjoint(activity, log).block.walk() if inst.op is ops.RESTORE}
    needed = [value.inst for value, slot in log.slots.items() if slot in read and value.inst]
    needed = [inst for inst in needed if inst.op in ops.MEMORY]  # Anything else can be computed again.
    program = list(executed(derivative.compiled.primal.block))
    local = {access.inst for access in derivative.compiled.effects.local_accesses}
    advice = "Record the launch on a `Tape`, which keeps what it needs."
    for inst in needed:
        if inst in local:
            fact = "was in a local array"
        elif inst.op in ops.ATOMICS:
            fact = "is the result of an atomic"
        elif any(_overwrites(later, inst) for later in program[program.index(inst) :]):
            fact = "the kernel has overwritten"
        else:
            continue
        raise RuntimeError(f"the adjoint of kernel `{name}` needs a value that {fact}\n{inst.where}\n{advice}")
    derivative.checked_without_log.add(activity)
    if needed:
        fact = "reads an array that the kernel writes, and is wrong if a value was overwritten after its use"
        warn_of_gradient(f"the adjoint of kernel `{name}` {fact}\n{needed[0].where}\n{advice}")


def _overwrites(write: Inst, load: Inst) -> bool:
    if write.op not in ops.MEMORY or write.op is ops.LOAD or set(write.field_offsets).isdisjoint(load.field_offsets):
        return False
    return list(write.operands[:3]) == list(load.operands[:3])
