"""Plans for a GPU.

All threads run at once, and the host goes on. The gradient of a launch is only defined if its threads do not race, so
where that cannot be proved, a recorded launch and an adjoint look for races on the device: see `races`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from treadle.backends.cpu.pool import ARGUMENTS
from treadle.backends.cuda.interface import (
    REPORTS_SIZE,
    STATUS_SIZE,
    TABLE_FULL,
    Outcome,
    Report,
    Setup,
    extent_words,
)
from treadle.backends.cuda.target import WARP
from treadle.errors import warn_user
from treadle.passes.accesses import INDIRECT
from treadle.runtime.devices.cuda.base import CudaBase
from treadle.runtime.devices.cuda.code import GpuCode
from treadle.runtime.devices.cuda.driver import Function
from treadle.runtime.devices.cuda.races import RaceDetection, conflict_pages
from treadle.runtime.devices.cuda.room import GpuLog, Room
from treadle.runtime.devices.cuda.snapshots import Reach, Snapshot, can_roll_back, stored_views
from treadle.runtime.devices.cuda.status import read_reports
from treadle.runtime.devices.cuda.variants import choose_variant
from treadle.runtime.devices.cuda.work import ChangingWork, GpuWork
from treadle.runtime.kernels.effects import Invocation, Specialisation
from treadle.runtime.kernels.plans import Grid, Plan, Planner
from treadle.runtime.kernels.signatures import Buffers
from treadle.runtime.memory.regions import now
from treadle.types.layout import round_up

BLOCK_SIZE = 256
MOST_BLOCKS = 2**31 - 1
SHARE_FOR_SCRATCH = 1 / 16
"""Of the device's memory. If the threads that the GPU can hold would need more, fewer run at a time."""
SLOW_IN_ORDER = 1024
_MOST_REMEMBERED = 4096

_numbers = itertools.count(1)


def make_plan(
    device: CudaBase, planner: Planner, specialisations: Sequence[Specialisation], call: Invocation
) -> tuple[Plan, Specialisation]:
    shared_memory = device.max_shared_memory_per_block
    variant, specialisation = choose_variant(device.target, shared_memory, planner, specialisations, call)
    return GpuPlan(device, planner, planner.code(variant, GpuCode), call), specialisation


class GpuPlan(Plan):
    device: CudaBase

    def __init__(self, device: CudaBase, planner: Planner, code: GpuCode, call: Invocation) -> None:
        grid = Grid(call.extents, 1, len(call.extents) - 1, has_blocks=planner.has_blocks)
        super().__init__(planner, device, grid, code.variant.read_write, code.has_log)
        signature = self.effects.signature
        self.code = code
        self.number = next(_numbers)
        self.threads = math.prod(grid.extents)
        self._planner = planner
        self._inspector = (
            self._variation(only_inspects=True, alignments=frozenset()) if code.needs.can_be_inspected else None
        )
        self._functions: dict[bool, Function] = {}
        """By whether the arrays are aligned as the code's variant has them."""
        aligned = sorted(code.variant.alignments, key=lambda pair: signature.offsets[pair[0]])
        self._read_addresses = signature.reader([root for root, _ in aligned])
        self._alignments = [alignment for _, alignment in aligned]
        integers = sorted(code.frames.integers, key=signature.offsets.__getitem__)
        self._read_integers = signature.reader(integers)
        self._room = Room(device, code, grid.extents, self.threads, integers)
        self._conflict_pages: dict[tuple[int, ...], int] = {}
        self._extent_words = [word for extent in grid.extents for word in extent_words(extent)]
        self._empty_buffers = [None if buffer.size else buffer for buffer in call.buffers]
        """They serve to describe a late failure."""
        self._reporters = {self.number: self._report_late}
        warns = self.threads >= SLOW_IN_ORDER and not self.is_adjoint
        self._setup = Setup(self.threads, self.number, device.status.word, device.status.reports, warns_of_races=warns)
        self._plain: tuple[int, int, bytes] | None = None
        if not (code.variant.watched or code.frames.tables or code.needs.buffers or code.needs.tiles_in_scratch):
            self._plain = *self._shape(self._function(call.packed), 0), self._setup.packed(*self._extent_words)

    def _variation(self, **changes: Any) -> GpuCode:
        return self._planner.code(replace(self.code.variant, **changes), GpuCode)

    def _load(self, code: GpuCode) -> Function:
        return self.device.function(code.text, code.entry, code.needs.shared)

    def _function(self, packed: bytes) -> Function:
        is_aligned = not any(map(int.__mod__, self._read_addresses(packed), self._alignments))
        if is_aligned not in self._functions:
            self._functions[is_aligned] = self._load(
                self.code if is_aligned else self._variation(alignments=frozenset())
            )
        return self._functions[is_aligned]

    def new_log(self) -> GpuLog:
        return GpuLog(self._room)

    def log_form(self, packed: bytes) -> Hashable:
        return frozenset(self._room.capacities(self._read_integers(packed)).items())

    def run(self, packed: bytes, log: GpuLog | None, buffers: Buffers) -> None:
        device = self.device
        device.status.expect(self._reporters)
        if log and self.is_adjoint:
            log.room.has_seen_a_pass = True
        if self._plain:
            blocks, size, setup = self._plain
            self._function(packed).launch(device.stream_handle, blocks, size, self._padded(packed), setup)
        elif self.code.frames.filled and self._must_wait(packed):
            self._run_until_it_fits(packed, log, buffers)
        else:
            self._work(packed, log, buffers, self._setup).run(device)
        self._room.count_launch()
        device.keep_for_replays(buffers, self, log and log.memory)
        if device.verifies:
            device.verify({self.number: partial(self._report, buffers)})

    def work(
        self, packed: bytes, log: GpuLog | None, buffers: Buffers, is_replayed: bool
    ) -> GpuWork | ChangingWork | None:
        if not is_replayed:
            return None
        prepare = partial(self._work, packed, log, buffers, self._setup)
        is_speculative = bool(self.code.variant.watched) and not self._inspector
        saves_stored = is_speculative and INDIRECT in self.effects.written
        log_may_move = log is not None and (log.may_move or (self.is_adjoint and log.memory is None))
        if not (saves_stored or log_may_move or self._room.is_paged(self._read_integers(packed))):
            return prepare()
        if log and not self.is_adjoint:
            log.may_move = True

        def version() -> Hashable:
            is_cold = self._must_wait(packed) or (log is not None and log.memory is None)
            stored = saves_stored and frozenset(stored_views(self.device, self.effects, buffers, packed))
            return None if is_cold else (self._room.version, log and log.version, stored)

        return ChangingWork(version, prepare, partial(self.run, packed, log, buffers))

    def _must_wait(self, packed: bytes) -> bool:
        may_wait = self.device.verifies or (self._room.is_cold and not self.device.is_in_foreign_graph)
        return may_wait and self._room.is_paged(self._read_integers(packed))

    def _run_until_it_fits(self, packed: bytes, log: GpuLog | None, buffers: Buffers) -> None:
        device = self.device
        stream = device.stream_handle
        snapshot = Snapshot(self._reach(packed, buffers))
        saved = device.allocate(snapshot.size, is_zeroed=False)
        snapshot.save(stream, saved.address)
        while True:
            status = device.allocate(STATUS_SIZE + REPORTS_SIZE)
            setup = self._setup._replace(status=status.address, reports=status.address + STATUS_SIZE)
            self._work(packed, log, buffers, setup).run(device)
            reports = read_reports(device.read(status.whole).tobytes()[STATUS_SIZE:])
            stop = reports.get(Outcome.STOPPED)
            if not (stop and self.code.sites[stop.site].fault == TABLE_FULL and can_roll_back(self.effects)):
                break
            self._room.grow(stop, 4)
            snapshot.restore(stream, saved.address)
        if log and not self.is_adjoint:
            self._room.measure(log)
        else:
            self._room.has_seen_a_pass = True
        for outcome, report in reports.items():
            self._report(buffers, outcome, report)

    def _report(self, buffers: Sequence[object], outcome: Outcome, report: Report) -> None:
        site = (self._inspector or self.code if outcome is Outcome.RACED else self.code).sites[report.site]
        if site.fault == TABLE_FULL:
            self._room.grow(report, 2)
        if outcome is Outcome.RACED:
            fact = f"kernel `{self.effects.signature.name}` runs one thread at a time, which is very slow on a GPU"
            advice = "That keeps its gradient right. Give each thread elements of its own, or use `atomic_add`."
            warn_user(f"{fact}: {site.fault.message}\n{site.where}\n{advice}", RuntimeWarning)
        elif outcome is not Outcome.CROWDED:
            self.report(site, self.grid.thread(report.thread, 0), report.value, report.size, buffers)

    def _report_late(self, outcome: Outcome, report: Report) -> None:
        """Python has gone on after the launch, so any tape may hold it."""
        if outcome is Outcome.STOPPED:
            self.failed_at = Plan.last_failure = now()
            if self.code.sites[report.site].fault == TABLE_FULL:
                self._room.note_late_failure()
        self._report(self._empty_buffers, outcome, report)

    def _reach(self, packed: bytes, buffers: Buffers) -> Reach:
        return Reach(self.device, self.effects, Invocation(self.grid.extents, buffers, packed, {}))

    def _race_detection(self, packed: bytes, buffers: Buffers) -> RaceDetection:
        if not self._inspector:
            reach = self._reach(packed, buffers)
            return RaceDetection(self.device, self.code, conflict_pages(reach, self.code), Snapshot(reach))
        known = self._conflict_pages
        if INDIRECT in self.code.variant.watched or len(known) > _MOST_REMEMBERED:
            known.clear()
        if (integers := self.effects.read_integers(packed)) not in known:
            known[integers] = conflict_pages(self._reach(packed, buffers), self.code)
        return RaceDetection(self.device, self.code, known[integers], None)

    def _work(self, packed: bytes, log: GpuLog | None, buffers: Buffers, setup: Setup) -> GpuWork:
        """Its scratch holds the frames, then the buffers and tiles, and last what it takes to detect races."""
        device = self.device
        needs = self.code.needs
        room = self._room
        function = self._function(packed)
        integers = self._read_integers(packed)
        if log and not self.is_adjoint:
            room.provide(log, integers)
        logged, log_memory = (log.arrangement, log.memory) if log else (None, None)
        own_scratch = room.scratch_of_a_thread(integers) + needs.buffers + needs.tiles_in_scratch // needs.team
        blocks, size = self._shape(function, own_scratch)
        frames = room.scratch(integers, blocks * size)
        buffers_end = frames.size + round_up(blocks * (size * needs.buffers + needs.tiles_in_scratch), 16)
        detection = self._race_detection(packed, buffers) if self.code.variant.watched else None
        detector = self._load(self._inspector) if self._inspector else function
        arguments = self._padded(packed)

        def enqueue(stream: int, scratch: int) -> None:
            places = frames.at(scratch)
            frames.clear_keys(device, stream, scratch)
            if logged and log_memory:
                places |= logged.at(log_memory.address)
                if not self.is_adjoint:
                    logged.clear_keys(device, stream, log_memory.address)
            words = [*self._extent_words, *(word for table in self.code.frames.tables for word in places[table])]

            def run(function: Function, setup: Setup) -> None:
                function.launch(stream, blocks, size, arguments, setup.packed(*words))

            last = setup._replace(buffers=scratch + frames.size)
            if detection:
                last = detection.enqueue(stream, scratch + buffers_end, last, partial(run, detector))
            run(function, last)

        alive = buffers, [buffer._grad for buffer in buffers], log_memory
        return GpuWork(enqueue, alive, buffers_end + (detection.size if detection else 0), self._reporters)

    def _shape(self, function: Function, scratch_size: int) -> tuple[int, int]:
        """Return the number of blocks and their size, given the bytes of scratch that a thread needs."""
        device = self.device
        needs = self.code.needs
        workers = 1 if self.code.variant.is_serial else self.threads * needs.team
        if scratch_size or self.code.variant.watched:  # A run that turns out to have nothing to do then costs little.
            affordable = int(device.total_memory * SHARE_FOR_SCRATCH) // max(scratch_size, 1)
            workers = max(1, min(workers, device.resident_threads, affordable))
        if needs.has_blocks:
            return min(max(workers // needs.team, 1), MOST_BLOCKS), needs.team
        # Smaller blocks spread a small launch over more of the multiprocessors.
        size = min(BLOCK_SIZE, function.largest_block, round_up(-(-workers // device.sm_count), WARP), workers)
        return min(-(-workers // size), MOST_BLOCKS), size

    def _padded(self, packed: bytes) -> bytes:
        """A signature's offsets start at `ARGUMENTS`."""
        return (bytes(ARGUMENTS) + packed).ljust(self.code.needs.arguments, b"\0")
