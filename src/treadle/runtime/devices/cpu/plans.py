"""Plans for the CPU: how threads become vectors, and how the thread pool spreads those over its workers."""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from treadle import config
from treadle.backends.cpu.kernel import Variant
from treadle.backends.cpu.pool import Failure, Private, worker_count
from treadle.backends.cpu.target import host
from treadle.passes.accesses import INDIRECT
from treadle.passes.dependences import Dependences, Pass, Split
from treadle.passes.footprints import Footprints
from treadle.runtime.devices.cpu.assumptions import Assumptions
from treadle.runtime.devices.cpu.code import CpuCode, CpuLog
from treadle.runtime.kernels.cache import thread_pool
from treadle.runtime.kernels.effects import Invocation, Specialisation
from treadle.runtime.kernels.plans import Grid, Plan, Planner
from treadle.runtime.kernels.signatures import Buffers
from treadle.runtime.memory.regions import MemorySpace, boxed, span

# Work is counted in instructions on one vector, of which a core gets through about three in a nanosecond.
WORK_FOR_A_WORKER = 4_000
WORK_IN_A_CHUNK = 100_000
WORK_TO_MERGE_A_BYTE = 0.5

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
        thread = self.grid.thread(failure.unit, failure.lane)
        self.report(self.code.sites[failure.site], thread, failure.value, failure.size, buffers)


class _Analysis(NamedTuple):
    specialisation: Specialisation
    grid: Grid
    dependences: Dependences
    footprints: Footprints | None


def make_plan(
    planner: Planner, specialisations: Sequence[Specialisation], call: Invocation, forward: Grid | None
) -> tuple[Plan, Specialisation]:
    if Assumptions not in planner.analyses:
        planner.analyses[Assumptions] = Assumptions(planner.effects)
    assumptions: Assumptions = planner.analyses[Assumptions]
    analysis = _analyse(planner, assumptions, specialisations, call, forward)
    grid = analysis.grid
    in_bounds, equal = assumptions.about_sizes(call)
    variant = Variant(
        grid.width,
        len(call.extents),
        grid.lane_axis,
        is_adjoint=planner.kind is Pass.ADJOINT,
        constants=frozenset((dict(equal) | dict(planner.effects.constants(call.buffers))).items()),
        read_write=frozenset(analysis.dependences.read_write),
        deferrable=frozenset(analysis.dependences.deferrable),
        skew=grid.skew,
        has_blocks=grid.has_blocks,
        in_bounds=in_bounds,
        offsets_32_bit=assumptions.roots_with_32_bit_offsets(call.buffers),
    )
    code = planner.code(variant, CpuCode)
    schedule = _schedule(code, assumptions, analysis, call.buffers)
    is_brief = assumptions.is_straight and _total_work(grid, assumptions) < WORK_FOR_A_WORKER
    return CpuPlan(planner, grid, code, schedule, is_brief), analysis.specialisation


def _analyse(
    planner: Planner,
    assumptions: Assumptions,
    specialisations: Sequence[Specialisation],
    call: Invocation,
    forward: Grid | None,
) -> _Analysis:
    """Specialise until the threads are seen to be independent, or nothing more can be learnt."""

    def at(specialisation: Specialisation, grid: Grid) -> _Analysis:
        return _Analysis(
            specialisation, grid, *planner.effects.dependences(specialisation, planner.kind, grid.outermost, call)
        )

    in_order = Grid(call.extents, 1, len(call.extents) - 1, has_blocks=planner.has_blocks)
    grid = forward or (in_order if planner.is_serial or planner.has_blocks else _vector_grid(call.extents, assumptions))
    is_small = _total_work(grid, assumptions) < 2 * WORK_FOR_A_WORKER or worker_count() == 1
    analysis = at(specialisations[0], grid)
    for specialisation in specialisations[1:]:
        dependences = analysis.dependences
        must_log = dependences.read_write and planner.kind is Pass.RECORDED
        is_good = not must_log and (is_small or dependences.is_independent)
        if not dependences.one_at_a_time and (is_good or specialisation is Specialisation.INDEX_ARRAYS):
            break
        analysis = at(specialisation, grid)
    return (
        at(analysis.specialisation, in_order) if analysis.dependences.one_at_a_time and grid != in_order else analysis
    )


def _total_work(grid: Grid, assumptions: Assumptions) -> int:
    return grid.units * assumptions.work * -(-grid.width // host().width)


def _schedule(code: CpuCode, assumptions: Assumptions, analysis: _Analysis, buffers: Buffers) -> Callable[[], Any]:
    effects = assumptions.effects
    _, grid, dependences, footprints = analysis
    units = grid.units
    work = _total_work(grid, assumptions)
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
    if sum(part.size for part in private) * WORK_TO_MERGE_A_BYTE > work * (1 - 1 / workers):
        workers = 1

    # Chunks that are not neighbours cannot conflict, so the even ones run first and then the odd ones.
    phases = 2 if dependences.halo else 1
    is_flat = len(grid.extents) == 1
    units_in_a_band = units // max(grid.extents[grid.outermost], 1) or 1
    grain = 1 if is_flat or dependences.split is Split.ANYWHERE else units_in_a_band
    chunks = phases * workers * max(1, min(16, work // (WORK_IN_A_CHUNK * workers * phases)))
    halo = -(-dependences.halo // grid.width) if is_flat else dependences.halo
    grains = max(-(-units // (grain * chunks)), halo, 1)
    retains = any(root is effects.parameters[root][1].retained for root in effects.written - {INDIRECT})
    size = effects.signature.size + (8 * len(buffers) if retains else 0)
    return lambda: thread_pool().plan(code.address, units, grain * grains, workers, phases, grid.extents, size, private)


def _vector_grid(extents: tuple[int, ...], assumptions: Assumptions) -> Grid:
    """Vectors run along the last axis, where memory is usually contiguous, unless that leaves most lanes idle."""
    last, native = len(extents) - 1, host().width
    if math.prod(extents) == 1:
        return Grid(extents, 1, last)

    def fullness(axis: int, width: int = native) -> float:
        return extents[axis] / (width * -(-extents[axis] // width) or 1)

    axis = last if fullness(last) >= 0.5 else max(reversed(range(last + 1)), key=fullness)
    width = next((width for width in assumptions.widths(native, axis) if fullness(axis, width) >= 0.85), native)
    return Grid(extents, width, axis, assumptions.effects.shift(axis) % width if extents[axis] >= 4 * width else 0)
