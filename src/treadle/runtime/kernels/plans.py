"""Plans: for a program and the layouts of its arguments, which code to run and how. Each device makes its own.

A plan is made with the least specialisation that gives a good one, so that it serves many launches.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from treadle import config
from treadle.autodiff.log import Log
from treadle.errors import Position, warn_user
from treadle.ir import ops
from treadle.ir.core import Program, Value
from treadle.passes.accesses import INDIRECT
from treadle.passes.dependences import Pass
from treadle.passes.flow import describes_blocks
from treadle.passes.footprints import Outline, fill
from treadle.passes.jam import Jam
from treadle.runtime.kernels.compiling import remembered
from treadle.runtime.kernels.effects import Bounds, Invocation, MemoryEffects, Specialisation
from treadle.runtime.kernels.packers import null_buffer
from treadle.runtime.kernels.signatures import ArgumentError, Buffers
from treadle.runtime.memory.layout import Layout
from treadle.runtime.memory.regions import MemorySpace, Work, part_of

MAX_PLANS = 16384
MAX_FOOTPRINTS = 65536

Footprint = tuple[int, Layout] | None
"""The offset and the layout of the part of an argument that a launch touches, if there is any."""
LaunchLog = Any
"""Where a recorded launch leaves values for its adjoint. Only the device that made it looks inside."""
Site = tuple[ops.Fault, Position | None]


class Grid(NamedTuple):
    """How the threads of a launch are grouped into units, which are in the order of their first threads."""

    extents: tuple[int, ...]
    width: int
    lane_axis: int
    skew: int = 0
    """Idle lanes at the start of each row, so that the vectors of `a[i + 1]` start where cache lines do."""
    has_blocks: bool = False
    """Whether the extents count blocks of threads. Each is a unit, with vectors of its own inside."""
    jams: tuple[Jam, ...] = ()
    is_inspected: bool = False
    """Whether lanes may collide, and then run in order."""

    @property
    def jammed_extents(self) -> list[int]:
        extents = list(self.extents)
        for jam in self.jams:
            extents[jam.axis] //= jam.copies
        return extents

    @property
    def counts(self) -> list[int]:
        """The units along each axis."""
        counts = self.jammed_extents
        counts[self.lane_axis] = -(-(counts[self.lane_axis] + self.skew) // self.width)
        return counts

    @property
    def units(self) -> int:
        return math.prod(self.counts)

    def thread(self, unit: int, lane: int, shifts: Iterable[tuple[int, int]] = ()) -> tuple[int, ...]:
        index = self.counts
        for axis in reversed(range(len(index))):
            unit, index[axis] = divmod(unit, index[axis])
        index[self.lane_axis] = index[self.lane_axis] * self.width + lane % self.width - self.skew
        for jam in self.jams:
            index[jam.axis] *= jam.step
        for axis, shift in shifts:
            index[axis] += shift
        return tuple(index)


class Plan(ABC):
    failed_at = 0
    """The latest time at which a launch was found to have failed after Python had gone on."""
    last_failure = 0
    """The same for all plans."""
    native_addresses = 0, 0
    """On the CPU, those of the thread pool's entry and of its plan."""
    is_ready = True
    """Otherwise its code is still being compiled on another thread, and to use it means to wait."""

    def __init__(
        self, planner: Planner, device: MemorySpace, grid: Grid, read_write: frozenset[Value], has_log: bool
    ) -> None:
        effects = self.effects = planner.effects
        self.is_adjoint = planner.kind is Pass.ADJOINT
        self.is_recorded = planner.is_recorded
        self.device = device
        self.grid = grid
        self.read_write = read_write
        self.has_log = has_log
        self.read = effects.positions(effects.read)
        self.written = effects.positions(effects.written & {p.data for p in effects.signature.arrays})
        self.written_gradients = effects.positions(effects.written & {p.grad for p in effects.signature.arrays})
        self.moves_arrays = effects.is_indirect or effects.stores_loaded_arrays or bool(effects.stored)
        self.is_direct = not (self.moves_arrays or self.written_gradients)
        """Whether it touches its arguments' elements and nothing else."""
        self.replaced: Sequence[int] = ()
        """The positions of the arguments whose every element it stores, without reading any."""
        self.bounds: Bounds = {}
        """Those of the index arrays in every launch of this plan, if it depends on them."""
        self.integers: Sequence[Value] = ()
        """The integer arguments on whose values it depends."""
        self.depends_on_values = True
        """Whether it serves only launches with the same integers, or the same arrays in memory."""
        self.form: bytes | None = None
        self.adjoint_forms: tuple[bytes, ...] = ()
        self.adjoint_effects: MemoryEffects | None = None
        """Those of the all-active adjoint, once they have been asked for."""
        self.needed: Sequence[int] = ()
        """The positions of the arguments whose values that may load."""
        self.needed_whole: set[int] = set()
        """Those at which it has been found to load every element, whatever the other arguments are."""
        self._footprints: dict[Hashable, Footprint] = {}
        self._outlines: dict[tuple[int, bool], Outline | None] = {}

    @abstractmethod
    def run(self, packed: bytes, log: LaunchLog, buffers: Buffers) -> None:
        """Run a launch, or queue it."""

    @abstractmethod
    def work(self, packed: bytes, log: LaunchLog, buffers: Buffers, is_replayed: bool) -> Work | None:
        """Prepare a launch for the device's `batch`, unless it needs Python."""

    @abstractmethod
    def new_log(self) -> LaunchLog:
        """Return an empty log for one launch."""

    def log_form(self, packed: bytes) -> Hashable:
        """Launches for which this is equal can use one log in turn."""
        return ()

    def footprint(self, effects: MemoryEffects, position: int, buffers: Buffers, packed: bytes) -> Footprint:
        """The elements of an argument that the launch writes or, given its adjoint's effects, that this loads."""
        writes = effects is self.effects
        integers = effects.read_integers(packed)
        try:
            return self._footprints[position, writes, integers]
        except KeyError:
            call = Invocation(self.grid.extents, buffers, packed, self.bounds)
        layout = buffers[position]._layout
        if (position, writes) not in self._outlines:
            footprints = effects.footprints(Specialisation.SHAPES, call)
            accesses = effects.accesses_to(footprints, position, writes)
            is_tight = footprints.keeps_all_symbols(accesses) and not self.bounds
            self._outlines[position, writes] = footprints.outline(accesses, len(layout.shape)) if is_tight else None
        if (outline := self._outlines[position, writes]) is None:
            box = effects.box(call, position, writes)
        else:
            box = fill(outline, layout.shape, dict(zip(effects.integers, integers)))
        if len(self._footprints) > MAX_FOOTPRINTS:
            self._footprints.clear()
        found = part_of(layout, box) if box and all(low <= high for low, high in box) else None
        self._footprints[position, writes, integers] = found
        if found and found[1] is layout and not (writes or integers):
            self.needed_whole.add(position)
        return found

    def report(self, site: Site, thread: tuple[int, ...], value: int, size: int, buffers: Sequence[object]) -> None:
        """Raise the error of a failed check."""
        signature = self.effects.signature
        unit = "block" if self.grid.has_blocks else "thread"
        stage = "the backward pass of kernel" if self.is_adjoint else "kernel"
        missing = [f"`{p.name}`" for p, buffer in zip(signature.arrays, buffers) if buffer is null_buffer(p.type)]
        advice = f"None was given for {', '.join(missing)}." if missing and size == 0 else ""
        culprit = f"{stage} `{signature.name}`, {unit} {thread if thread[1:] else thread[0]}"
        report_fault(site, value, size, culprit, advice)


def report_fault(site: Site, value: int, size: int, culprit: str, advice: str = "") -> None:
    """Debug mode only warns of what does not end a launch."""
    fault, where = site
    message = "\n".join(filter(None, [f"{fault.format(value, size)} ({culprit})", where and str(where), advice]))
    if issubclass(fault.error, Warning):
        warn_user(message, fault.error)
    elif fault.stops or config.verify_fp:
        raise fault.error(message)
    else:
        warn_user(message, RuntimeWarning)


class Processor(MemorySpace):
    """The part of a device's interface that commands use."""

    @abstractmethod
    def plan(
        self, planner: Planner, specialisations: Sequence[Specialisation], call: Invocation, forward: Grid | None
    ) -> tuple[Plan, Specialisation]:
        """Return a plan, and the first specialisation that was enough. An adjoint is given its launch's grid."""


class _Variant(Protocol):
    @property
    def read_write(self) -> frozenset[Value]: ...


Variant = TypeVar("Variant", bound=_Variant)
Code = TypeVar("Code")


class Planner:
    """The plans of one program. `log_for` gives its log by the roots that it both reads and writes."""

    def __init__(
        self,
        effects: MemoryEffects,
        kind: Pass,
        program_for: Callable[[Log], Program],
        log_for: Callable[[frozenset[Value]], Log] | None = None,
        codes: dict[Hashable, object] | None = None,
        is_serial: bool = False,
    ) -> None:
        self.effects = effects
        self.kind = kind
        self.is_recorded = log_for is not None
        self.is_serial = is_serial or config.serial or config.interpret
        self.has_blocks = describes_blocks(effects.program.block)
        self.digest: bytes | None = None
        """What stands for the program of `effects` in keys of the disk cache, if anything does."""
        self.plans: dict[Hashable, Plan] = {}
        """By their `plan_key`, where that is all that they depend on."""
        self.launchers: dict[Hashable, Any] = {}
        """For each `dim`, the `launch` of `forms.ll`, with the forms of the latest plans."""
        self.analyses: dict[type, Any] = {}
        """What a device has worked out about the program."""
        self._program_for = program_for
        self._log_for = log_for
        self._codes = {} if codes is None else codes
        self._levels: dict[Hashable, Specialisation] = {}
        self._particular: dict[Hashable, Plan] = {}

    def has_log(self, read_write: frozenset[Value]) -> bool:
        return self._log_for is not None and bool(self._log_for(read_write).slots)

    def code(
        self, variant: Variant, emit: Callable[[Program, Variant, Mapping[Value, int], Sequence[ops.Slot]], Code]
    ) -> Code:
        """Have a back end compile a variant of the program, once."""
        log = self._log_for(variant.read_write) if self._log_for else Log()
        slots = tuple(log.slots.values())
        offsets = self.effects.signature.offsets
        made = remembered(self._codes, (variant, slots), lambda: emit(self._program_for(log), variant, offsets, slots))
        return cast(Code, made)

    def find(
        self, key: Hashable, call: Invocation, may_overlap: bool, device: MemorySpace, forward: Grid | None = None
    ) -> Plan:
        effects = self.effects
        may_overlap |= effects.is_indirect
        if device is not MemorySpace.host and not any(buffer.size for buffer in call.buffers):
            key = key, device  # Otherwise the layouts say where the launch runs.
        if key not in self._levels:
            effects.signature.check_arrays(call.buffers)
        overlaps = effects.overlaps(call.buffers) if may_overlap else ()
        if (specialisation := self._levels.get((key, overlaps))) is not None:
            if plan := self._particular.get((key, overlaps, *effects.facts(specialisation, call).items())):
                return plan
        if len(self._particular) > MAX_PLANS:
            for table in (self.plans, self.launchers, self._levels, self._particular):
                table.clear()
        plan, reached = self.make_plan(device, self._levels_for(call, bool(overlaps)), call, forward)
        specialisation = max(reached, specialisation or reached)
        self._levels[key] = self._levels[key, overlaps] = specialisation
        facts = effects.facts(specialisation, call)
        plan.bounds = {root: facts[root] for root in effects.index_arrays if root in facts}
        plan.integers = [param for param in effects.integers if param in facts]
        if not overlaps:
            plan.replaced = [k for k in effects.stored_by_each_thread if call.buffers[k].shape == call.extents]
        self._particular[(key, overlaps, *facts.items())] = plan
        plan.depends_on_values = specialisation > Specialisation.SHAPES or plan.moves_arrays
        if specialisation <= Specialisation.SHAPES and not may_overlap:
            self.plans[key] = plan
        return plan

    def make_plan(
        self, device: MemorySpace, specialisations: Sequence[Specialisation], call: Invocation, forward: Grid | None
    ) -> tuple[Plan, Specialisation]:
        return cast(Processor, device).plan(self, specialisations, call, forward)

    def _levels_for(self, call: Invocation, has_overlap: bool) -> list[Specialisation]:
        effects = self.effects
        for root in effects.written - {INDIRECT}:
            for view in effects.views(root, call.buffers):
                has_overlap |= view._layout.overlaps_itself
                if not view._layout.is_writable:
                    name = effects.signature.name
                    raise ArgumentError(f"kernel `{name}` writes to `{root.name}`, whose memory is read-only")
        can_help = [not has_overlap, True, bool(effects.integers), bool(effects.index_arrays)]
        return [specialisation for specialisation in Specialisation if can_help[specialisation]]
