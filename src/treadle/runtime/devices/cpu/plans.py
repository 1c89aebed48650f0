"""Plans for the CPU: how threads become vectors, and how the thread pool spreads those over its workers."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treadle import config
from treadle.backends.cpu.lowering import Variant
from treadle.backends.cpu.pool import Failure, Private, worker_count
from treadle.backends.cpu.target import host
from treadle.ir import ops
from treadle.passes.accesses import INDIRECT, Access
from treadle.passes.dependences import Dependences, Pass, Split
from treadle.passes.footprints import Footprints
from treadle.runtime.devices.cpu.assumptions import Assumptions
from treadle.runtime.devices.cpu.code import CpuCode, CpuLog
from treadle.runtime.devices.cpu.grids import Layouts
from treadle.runtime.kernels.cache import thread_pool
from treadle.runtime.kernels.effects import Invocation, MemoryEffects, Specialisation
from treadle.runtime.kernels.plans import Grid, Plan, Planner
from treadle.runtime.kernels.signatures import Buffers
from treadle.runtime.memory.regions import MemorySpace, boxed, span

# Work is counted in cycles.
WORK_FOR_A_WORKER = 4_000
WORK_IN_A_CHUNK = 100_000
WORK_TO_MERGE_A_BYTE = 0.5
WORK_TO_PASS_A_LINE = 300
"""From one core's cache to another's, as workers do with a counter that they share."""
MERGES_AT_ONCE = 4
"""So many cores use up the bandwidth of memory."""

_NO_LOG = bytes(8)

CpuWork = tuple[bytes, "CpuPlan | None", Any]
"""A block of arguments for the pool, its plan if it is a launch and so can fail, and the memory that it uses."""


class CpuPlan(Plan):
    """Its code may still be compiling. Whatever needs the pool's plan waits for that."""

    def __init__(
        self, planner: Planner, grid: Grid, code: CpuCode, schedule: Callable[[], Any], is_brief: bool
    ) -> None:
        super().__init__(planner, MemorySpace.host, grid, code.variant.read_write, code.log_size > 0)
        self.code = code
        self._schedule = schedule
        self._native: dict[int, ctypes.Array[ctypes.c_int64]] = {}
        self._address = b""
        self._is_brief = is_brief
        self._units = grid.units
        self._launch = thread_pool().run

    @property
    def is_ready(self) -> bool:  # type: ignore[override]
        return self.code.is_ready

    @property
    def native_addresses(self) -> tuple[int, int]:  # type: ignore[override]
        native = self._native.get(0) or self._native.setdefault(0, self._schedule())  # Threads must agree on one.
        return thread_pool().library["launch_briefly" if self._is_brief else "launch"], ctypes.addressof(native)

    def run(self, packed: bytes, log: CpuLog | None, buffers: Buffers) -> None:
        if report := self._launch(self._head(log) + packed):
            self.fail(report, buffers)

    def work(self, packed: bytes, log: CpuLog | None, buffers: Buffers, is_replayed: bool) -> CpuWork:
        return self._head(log) + packed, self, buffers

    def _head(self, log: CpuLog | None) -> bytes:
        """The first bytes of a block of arguments."""
        self._address = self._address or struct.pack("Q", self.native_addresses[1])
        return self._address + (_NO_LOG if log is None else log.address)

    def new_log(self) -> CpuLog:
        return CpuLog(self.code, self._units)

    def fail(self, report: bytes, buffers: Buffers) -> None:
        failure = Failure.read(report)
        site = self.code.sites[failure.site]
        self.report(
            site, self.grid.thread(failure.unit, failure.lane, site.fault.shifts), failure.value, failure.size, buffers
        )


class _Analysis(NamedTuple):
    specialisation: Specialisation
    dependences: Dependences
    footprints: Footprints | None


def make_plan(
    planner: Planner, specialisations: Sequence[Specialisation], call: Invocation, forward: Grid | None
) -> tuple[Plan, Specialisation]:
    if Layouts not in planner.analyses:
        planner.analyses[Assumptions] = Assumptions(planner.effects)
        planner.analyses[Layouts] = Layouts(planner.effects, host().width)
    assumptions: Assumptions = planner.analyses[Assumptions]
    layouts: Layouts = planner.analyses[Layouts]
    analysis = _analyse(planner, layouts, specialisations, call)
    dependences = analysis.dependences
    grid = _grid(planner, layouts, dependences, call.extents, forward)
    in_bounds, equal = assumptions.about_sizes(call)
    unrolled_axis = next((jam.axis for jam in grid.jams if jam.step == 0), None)
    counts = grid.counts
    variant = Variant(
        grid.width,
        max(axis for axis, count in enumerate(counts) if count > 1 or axis == grid.lane_axis) + 1,
        grid.lane_axis,
        is_adjoint=planner.kind is Pass.ADJOINT,
        constants=frozenset((dict(equal) | dict(planner.effects.constants(call.buffers, unrolled_axis))).items()),
        read_write=frozenset(dependences.read_write),
        deferrable=frozenset(dependences.deferrable),
        skew=grid.skew,
        has_blocks=grid.has_blocks,
        in_bounds=in_bounds,
        offsets_32_bit=assumptions.roots_with_32_bit_offsets(call.buffers),
        jams=grid.jams,
        ordered=tuple(dependences.ordered) if grid.is_inspected else (),
    )
    code = planner.code(variant, CpuCode)
    work = int(layouts.cycles(grid))
    if planner.has_long_threads:
        work = max(work, grid.units * WORK_IN_A_CHUNK)
    schedule = _schedule(code, planner.effects, grid, work, analysis, call.buffers)
    is_brief = work < WORK_FOR_A_WORKER and not layouts.ops & {ops.LOOP, ops.CALL, ops.PRINT}
    return CpuPlan(planner, grid, code, schedule, is_brief), analysis.specialisation


def _analyse(
    planner: Planner, layouts: Layouts, specialisations: Sequence[Specialisation], call: Invocation
) -> _Analysis:
    """Specialise until the threads are seen to be independent, or nothing more can be learnt."""

    def at(specialisation: Specialisation) -> _Analysis:
        return _Analysis(specialisation, *planner.effects.dependences(specialisation, planner.kind, call))

    def is_small(dependences: Dependences) -> bool:
        grid = layouts.in_order(call.extents) if planner.has_blocks else layouts.best(call.extents, dependences, False)
        return layouts.cycles(grid) < 2 * WORK_FOR_A_WORKER

    def is_good(dependences: Dependences) -> bool:
        must_log = dependences.read_write and planner.kind is Pass.RECORDED
        return not must_log and (dependences.is_independent or worker_count() == 1 or is_small(dependences))

    analysis = at(specialisations[0])
    for specialisation in specialisations[1:]:
        dependences = analysis.dependences
        if not dependences.one_at_a_time and (specialisation is Specialisation.INDEX_ARRAYS or is_good(dependences)):
            break
        analysis = at(specialisation)
    return analysis


def _grid(
    planner: Planner, layouts: Layouts, dependences: Dependences, extents: tuple[int, ...], forward: Grid | None
) -> Grid:
    """An adjoint has the grid of its launch, if it reads that one's log or must reverse its order."""
    if planner.is_serial or planner.has_blocks:
        return forward or layouts.in_order(extents, planner.has_blocks)
    has_log = planner.has_log(frozenset(dependences.read_write))
    if forward and (has_log or dependences.ordered):
        return forward._replace(jams=())
    return layouts.best(extents, dependences, may_jam=not has_log)


def _schedule(
    code: CpuCode, effects: MemoryEffects, grid: Grid, work: int, analysis: _Analysis, buffers: Buffers
) -> Callable[[], Any]:
    _, dependences, footprints = analysis
    units = grid.units
    workers = max(1, min(worker_count(), units, work // WORK_FOR_A_WORKER))
    keeps_order = dependences.split is Split.NOWHERE or config.serial or config.interpret or config.deterministic
    if keeps_order or (dependences.private and footprints is None):
        workers = 1
    private = []
    if workers > 1 and footprints:
        for root, adds in dependences.private.items():
            target = buffers[effects.parameters[root][0]]
            dtype = adds[0].scalars[0].type
            box = footprints.box(adds, target.shape)
            if any(low > high for low, high in box) or any(stride % dtype._size_ for stride in target.strides):
                workers = 1
            else:
                low, high = span(boxed(target, box))
                private.append(Private(effects.signature.offsets[root], low - target._address, high - low, dtype))
    # Each worker but the first clears and merges a buffer of its own, so more of them gain less and less.
    if merge := sum(part.size for part in private) * WORK_TO_MERGE_A_BYTE:
        workers = min(range(1, workers + 1), key=lambda n: work / n + merge * (n - 1) / min(n, MERGES_AT_ONCE))

    # Chunks that are not neighbours cannot conflict, so the even ones run first and then the odd ones.
    phases = 2 if dependences.halo else 1
    grain = 1 if dependences.split is Split.ANYWHERE else math.prod(grid.counts[1:]) or 1
    chunks = phases * workers * max(1, min(16, work // (WORK_IN_A_CHUNK * workers * phases)))
    halo = -(-dependences.halo // grid.width) if grid.lane_axis == 0 else dependences.halo
    grains = max(-(-units // (grain * chunks)), halo, 1)
    retains = any(root is effects.parameters[root][1].retained for root in effects.written - {INDIRECT})
    size = effects.signature.size + (8 * len(buffers) if retains else 0)
    extents = grid.jammed_extents
    counts = (access for group in dependences.contested for access in group if access.inst.op is ops.FETCH_ADD)
    is_contended = work < WORK_TO_PASS_A_LINE * units and any(_is_at_one_element(access) for access in counts)
    return lambda: thread_pool().plan(
        code.address, units, grain * grains, workers, phases, extents, size, private, starts_alone=is_contended
    )


def _is_at_one_element(access: Access) -> bool:
    return access.indices is not None and all(index.constant is not None for index in access.indices)
