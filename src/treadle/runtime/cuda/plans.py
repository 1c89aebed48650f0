"""Plans for a GPU.

All threads run at once. The gradient of a launch is only defined if its threads keep apart, so where that cannot be
proved, a recorded launch and an adjoint run on trial: if threads do meet, the launch is taken back and run again, with
the meetings settled by bids if they can be, and otherwise in order.
"""

from __future__ import annotations

import copy
import itertools
import math
import struct
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from treadle import config
from treadle.backends.cpu.pool import ARGUMENTS
from treadle.backends.cuda.interface import TABLE_FULL, Outcome, Report, Setup, variant_for
from treadle.backends.cuda.target import WARP
from treadle.ir import ops
from treadle.passes.dependences import Pass
from treadle.runtime.cuda.code import Capacities, GpuCode
from treadle.runtime.cuda.trials import Trial
from treadle.runtime.cuda.work import Work
from treadle.runtime.launches.arguments import Arrays
from treadle.runtime.launches.effects import MemoryEffects, Specialisation
from treadle.runtime.launches.planner import Grid, Plan, Planner
from treadle.runtime.tapes.journal import watching
from treadle.runtime.tapes.recorded import raise_failure
from treadle.types.layout import round_up

if TYPE_CHECKING:
    from treadle.runtime.cuda.device import CudaDevice

BLOCK_SIZE = 256
MOST_BLOCKS = 2**31 - 1
SHARE_FOR_SCRATCH = 1 / 16
"""Of the device's memory. If the threads that the GPU can hold would need more, fewer run at a time."""
SPARE_BYTES = 1 << 26
"""What a launch may set aside for iterations that it may never reach, so as not to be on trial."""
FIRST_CAPACITY = 16
SLOW_IN_ORDER = 1024

_numbers = itertools.count(1)
_logs: WeakValueDictionary[bytes, GpuLog] = WeakValueDictionary()


def make_plan(
    device: CudaDevice,
    planner: Planner,
    levels: Sequence[Specialisation],
    extents: tuple[int, ...],
    arrays: Arrays,
    packed: bytes,
) -> tuple[Plan, Specialisation]:
    effects, kind = planner.effects, planner.kind
    for level in levels:
        dependences, _ = effects.dependences(level, kind, 0, extents, arrays, packed)
        only_adds = all(access.inst.op is ops.ACCUMULATE for cluster in dependences.contested for access in cluster)
        if only_adds and not (dependences.read_write and kind is Pass.RECORDED):
            break
    variant = variant_for(
        device.target,
        len(extents),
        kind,
        dependences,
        config.serial or bool(config.deterministic),
        constants=effects.constants(arrays),
        shared_memory=device.max_shared_memory_per_block,
        aliased=frozenset(effects.roots[k] for pair in effects.overlaps(arrays) for k in pair[:2]),
    )
    code: Any = planner.code_for(variant)  # type: ignore[arg-type]
    grid = Grid(extents, 1, len(extents) - 1, has_blocks=planner.has_blocks)
    return GpuPlan(device, effects, grid, code, arrays), level


class GpuLog:
    """A launch's log. The launch allocates it, once it knows how many frames each table needs."""

    def __init__(self) -> None:
        self.address = struct.pack("Q", next(_numbers))
        self.memory: Any = None
        self.lanes = 0
        self.capacities: Capacities = {}
        self.may_move = False
        """Whether each replay of a graph may allocate it anew."""
        _logs[self.address] = self


class GpuPlan(Plan):
    code: GpuCode
    device: CudaDevice

    def __init__(self, device: CudaDevice, effects: MemoryEffects, grid: Grid, code: GpuCode, arrays: Arrays) -> None:
        super().__init__(effects, grid, code)
        self.device, self.number, self.threads = device, next(_numbers), math.prod(grid.extents)
        self.address, self.prefix = bytes(8), bytes(ARGUMENTS)
        self.function = device.function(code.text, code.emitted.entry, code.needs.shared)
        is_untraceable = bool(code.variant.watched) and self.threads >= 2**32 - 1
        self.in_order = config.serial or bool(config.deterministic) or is_untraceable
        self.sufficed = dict.fromkeys(code.filled_tables, FIRST_CAPACITY)
        """For each table that the launch fills, a capacity that has been enough so far."""
        self.needs_arrays = bool(code.variant.watched or self.sufficed)
        self.arrays: Any = [None if given.size else given for given in arrays]
        """Only a copy for one launch holds the arrays. The empty ones serve to describe a failure."""
        self.general, self._read_integers = self, effects.signature.reader(code.integers)
        self._plain: tuple[int, int, bytes] | None = None
        if not (self.needs_arrays or code.frames.offsets or code.needs.buffers or code.needs.tiles_in_scratch):
            blocks, size = self._shape(0, self.in_order)
            self._plain = blocks, size, self._setup(device.status, [])

    def for_launch(self, arrays: Arrays) -> Plan:
        if not self.needs_arrays:
            return self
        own = copy.copy(self)
        own.arrays = arrays
        return own

    def new_log(self) -> GpuLog:
        return GpuLog()

    def run(self, block: bytes) -> bytes | None:
        device = self.device
        device.status.expect([self])
        if self._plain:
            blocks, size, setup = self._plain
            self.function.launch(device.stream.cuda_stream, blocks, size, self._padded(block), setup)
        else:
            log = _logs.get(block[8:ARGUMENTS])
            capacities, is_certain = self._capacities(block, log)
            if not is_certain:
                return self._run_on_trial(block, log)
            device.run(self._work(block, log, capacities, device.status, self.in_order))
        report = device.verify(self.number)
        return report and _as_failure(report)

    def capture(self, graph: Any, block: bytes, arrays: Arrays) -> None:
        log = _logs.get(block[8:ARGUMENTS])
        is_fixed = not (log and log.may_move)
        capacities, is_certain = self._capacities(block, log) if is_fixed else ({}, False)
        if is_certain:
            graph.add_work(self.device, self._work(block, log, capacities, self.device.status, self.in_order), arrays)
            return
        if log:
            log.may_move = True

        def replay() -> None:
            if report := self.run(block):
                raise_failure(self, arrays, report)

        graph.add_call(replay)

    def fail_late(self, report: Report) -> None:
        """Raise the failure of a launch after which Python has gone on. Any tape may hold that launch."""
        if self.code.sites[report.site].fault.stops:
            for journal in list(watching):
                if any(getattr(getattr(step, "plan", None), "number", 0) == self.number for step in journal.steps):
                    journal.flaw = f"a launch of kernel `{self.effects.signature.name}` did not finish"
        raise_failure(self, self.arrays, _as_failure(report))

    def _run_on_trial(self, block: bytes, log: GpuLog | None) -> bytes | None:
        trial, code = Trial(self, self.arrays, block[ARGUMENTS:]), self.code
        in_order, has_all_bids = self.in_order or (bool(code.variant.watched) and not trial.can_be_undone), False
        while True:
            capacities, _ = self._capacities(block, log)
            self.device.run(self._work(block, log, capacities, trial, in_order))
            outcomes = trial.outcomes()
            stop = outcomes.get(Outcome.STOPPED)
            full: Any = stop and code.sites[stop.site].fault is TABLE_FULL and code.frames.tables[stop.value]
            if Outcome.RACED in outcomes:
                in_order = True
                self._warn_of_order(outcomes[Outcome.RACED])
            elif stop and full in self.sufficed and trial.can_be_undone:
                self.sufficed[full], has_all_bids = max(4 * capacities[full], stop.size + 1), False
            elif Outcome.CONTESTED in outcomes and not (has_all_bids or stop):
                has_all_bids = True
            else:
                report = stop or outcomes.get(Outcome.WARNED)
                return report and _as_failure(report)
            trial.undo(keeps_conflict_table=has_all_bids)

    def _warn_of_order(self, meeting: Report) -> None:
        if self.threads >= SLOW_IN_ORDER and not self.code.variant.is_adjoint:
            fault, where = self.code.sites[meeting.site]
            fact = f"kernel `{self.effects.signature.name}` runs one thread at a time, which is very slow on a GPU"
            advice = "That keeps its gradient right. Give each thread elements of its own, or use `atomic_add`."
            warnings.warn(f"{fact}: {fault.message}\n{where}\n{advice}", RuntimeWarning, stacklevel=5)

    def _capacities(self, block: bytes, log: GpuLog | None) -> tuple[Capacities, bool]:
        """Return the capacity of each table, and whether the launch is sure to stand as it runs."""
        code = self.code
        given = log.capacities if log and code.variant.is_adjoint else {}
        least, most = code.bounds(self.grid.extents, self._read_integers(block[ARGUMENTS:]))
        chosen = {table: min(most[table], max(least[table], self.sufficed[table])) for table in most}
        if chosen != most and math.inf not in most.values():
            sizes = code.frames.place({**given, **most})[1]
            logged = sizes[ops.LOG_ROOT] * (not code.variant.is_adjoint)
            if (logged + sizes[ops.SCRATCH_ROOT]) * self.threads * code.needs.team <= SPARE_BYTES:
                chosen = most
        return {**given, **chosen}, chosen == most and not code.variant.watched

    def _work(self, block: bytes, log: GpuLog | None, capacities: Capacities, status: Any, in_order: bool) -> Work:
        needs, (places, sizes) = self.code.needs, self.code.frames.place(capacities)
        if log and not self.code.variant.is_adjoint:
            log.memory, log.capacities, log.lanes = None, capacities, round_up(self.threads * needs.team, 8)
            log.memory = self.device.zeros(sizes[ops.LOG_ROOT] * log.lanes)
        blocks, size = self._shape(
            sizes[ops.SCRATCH_ROOT] + needs.buffers + needs.tiles_in_scratch // needs.team, in_order
        )
        lanes, arguments = round_up(blocks * size, 16), self._padded(block)
        frames_size, logged = sizes[ops.SCRATCH_ROOT] * lanes, (log.memory.address, log.lanes) if log else (0, 0)
        conflict_table = (
            (status.conflict_table, status.conflict_groups) if isinstance(status, Trial) and not in_order else (0, 0)
        )

        def enqueue(stream: int, scratch: int) -> None:
            setup = self._setup(status, places, *logged, scratch, lanes, scratch + frames_size, *conflict_table)
            self.function.launch(stream, blocks, size, arguments, setup)

        return Work(enqueue, frames_size + blocks * (size * needs.buffers + needs.tiles_in_scratch), self)

    def _shape(self, scratch_size: int, in_order: bool) -> tuple[int, int]:
        """Return the number of blocks and their size, given the bytes of scratch that a thread needs."""
        device, needs = self.device, self.code.needs
        workers = 1 if in_order else self.threads * needs.team
        if scratch_size:
            affordable = int(device.total_memory * SHARE_FOR_SCRATCH) // scratch_size
            workers = max(1, min(workers, device.resident_threads, affordable))
        if needs.has_blocks:
            return min(max(workers // needs.team, 1), MOST_BLOCKS), needs.team
        # Smaller blocks spread a small launch over more of the multiprocessors.
        size = min(BLOCK_SIZE, self.function.largest_block, round_up(-(-workers // device.sm_count), WARP), workers)
        return min(-(-workers // size), MOST_BLOCKS), size

    def _setup(self, status: Any, places: Sequence[int], *memory: int) -> bytes:
        setup = Setup(self.threads, self.number, status.flags, status.reports, *(memory or [0] * 7))
        words = [*setup, *self.grid.extents, *places]
        return struct.pack(f"{len(words)}Q", *words)

    def _padded(self, block: bytes) -> bytes:
        return block.ljust(self.code.needs.arguments, b"\0")


def _as_failure(report: Report) -> bytes:
    return struct.pack("6q", report.site, report.thread, 0, report.value, report.size, 0)
