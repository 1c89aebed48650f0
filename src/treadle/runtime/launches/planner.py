"""Plans: for a program and the layouts of its arguments, which code to run and how to spread it over the workers.

A plan is made with the least knowledge of the launch that gives a good one, so that it serves many launches.
"""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from treadle import config
from treadle.backends.cpu.kernel import Variant
from treadle.backends.cpu.pool import Private, worker_count
from treadle.backends.cpu.target import host
from treadle.ir import ops
from treadle.ir.core import Block, Value
from treadle.passes.accesses import INDIRECT
from treadle.passes.dependences import Dependences, Pass, Split
from treadle.passes.flow import describes_blocks
from treadle.passes.footprints import Box, Footprints, Outline, fill
from treadle.runtime.devices import CPU, Accelerator, Device, accelerators
from treadle.runtime.kernels.cache import thread_pool
from treadle.runtime.kernels.code import Code, LaunchLog
from treadle.runtime.launches.arguments import ArgumentError, Arrays
from treadle.runtime.launches.assumptions import Assumptions
from treadle.runtime.launches.effects import MemoryEffects, Specialisation
from treadle.runtime.launches.placement import device_for
from treadle.runtime.memory.spans import span

MAX_PLANS = 4096
MAX_BOXES = 65536
_UNKNOWN: Box = []

# Work is counted in instructions on one vector, of which a core gets through about three in a nanosecond.
WORK_FOR_A_WORKER = 4_000
WORK_IN_A_CHUNK = 100_000
WORK_TO_MERGE_A_BYTE = 0.5
ASSUMED_TRIPS = 32


class Grid(NamedTuple):
    """How the threads of a launch are grouped into vectors. A launch and its adjoint have the same."""

    extents: tuple[int, ...]
    width: int
    lane_axis: int
    skew: int = 0
    """Idle lanes at the start of each row, so that the vectors of `a[i + 1]` start where cache lines do."""
    has_blocks: bool = False
    """Whether the extents count blocks of threads. Each is a unit, with vectors of its own inside."""

    @property
    def outermost(self) -> int:
        return 1 if self.lane_axis == 0 and len(self.extents) > 1 else 0

    @property
    def units_in_a_row(self) -> int:
        return -(-(self.extents[self.lane_axis] + self.skew) // self.width)

    @property
    def units(self) -> int:
        return self.units_in_a_row * math.prod(n for axis, n in enumerate(self.extents) if axis != self.lane_axis)

    def thread(self, unit: int, lane: int) -> tuple[int, ...]:
        row, position = divmod(unit, self.units_in_a_row)
        index = [position * self.width + lane % self.width - self.skew] * len(self.extents)
        for axis in reversed(range(len(self.extents))):
            if axis != self.lane_axis:
                row, index[axis] = divmod(row, self.extents[axis])
        return tuple(index)


class Plan:
    device: Device
    run: Callable[[bytes], bytes | None]
    """Given a prefix and the arguments, it returns None or the report of a failure."""
    address: bytes
    prefix: bytes
    """What goes before the arguments of a launch that has no log. With one, it is `address` and the log's."""
    needs_arrays = False
    """Whether each launch needs the plan that `for_launch` returns."""

    def __init__(self, effects: MemoryEffects, grid: Grid, code: Code) -> None:
        self.effects, self.grid, self.code = effects, grid, code
        self.read_write = code.variant.read_write
        self.read, self.written = effects.positions(effects.read), effects.positions(effects.written)
        self.moves_arrays = effects.is_indirect or effects.stores_loaded_arrays or bool(effects.stored)
        self.index_arrays: dict[Value, Any] = {}
        """The bounds that the arrays of indices have in every launch of this plan, if it depends on them."""
        self.adjoint_plans: dict[Any, Plan] = {}
        self._boxes: dict[Any, Box | None] = {}
        self._outlines: dict[Any, Outline | None] = {}

    def box(self, effects: MemoryEffects, target: Any, arrays: Arrays, packed: bytes, writes: bool) -> Box | None:
        """The elements of `target` that this launch's program, or its adjoint, may write or else load."""
        subject, integers = (effects, writes, *[given is target for given in arrays]), effects.read_integers(packed)
        if (box := self._boxes.get((subject, integers), _UNKNOWN)) is not _UNKNOWN and not effects.is_indirect:
            return box
        if subject not in self._outlines:
            footprints = effects.footprints(Specialisation.SHAPES, self.grid.extents, arrays, packed, self.index_arrays)
            accesses = effects.accesses_to(footprints, target, arrays, writes)
            is_tight = not effects.is_indirect and footprints.keeps_all_symbols(accesses)
            self._outlines[subject] = footprints.outline(accesses, target.ndim) if is_tight else None
        if (outline := self._outlines[subject]) is not None:
            box = fill(outline, target.shape, dict(zip(effects.integers, integers)))
            box = box if all(low <= high for low, high in box) else None
        else:
            footprints = effects.footprints(
                Specialisation.INTEGERS, self.grid.extents, arrays, packed, self.index_arrays
            )
            box = effects.box(footprints, target, arrays, writes)
        if len(self._boxes) > MAX_BOXES:
            self._boxes.clear()
        self._boxes[subject, integers] = box
        return box

    def for_launch(self, arrays: Arrays) -> Plan:
        return self

    def new_log(self) -> Any:
        return LaunchLog(self.code, self.grid.units)

    def capture(self, graph: Any, block: bytes, arrays: Arrays) -> None:
        graph.add_block(block, self, arrays)


class PoolPlan(Plan):
    def __init__(self, effects: MemoryEffects, grid: Grid, code: Code, native: Any) -> None:
        super().__init__(effects, grid, code)
        self.device, self.native, self.run = CPU, native, thread_pool().run
        self.address = struct.pack("Q", ctypes.addressof(native))
        self.prefix = self.address + bytes(8)


class Planner:
    def __init__(
        self, effects: MemoryEffects, kind: Pass, code_for: Callable[[Variant], Code], is_serial: bool = False
    ) -> None:
        self.effects, self.kind, self.code_for = effects, kind, code_for
        self.is_serial = is_serial or config.serial
        self.assumptions = Assumptions(effects)
        self.work = _work(effects.program.block)
        self.has_blocks = describes_blocks(effects.program.block)
        self.plans: dict[Any, Plan] = {}
        """By the key that `Signature.pack` returns, where that is all that they depend on."""
        self._levels: dict[Any, Specialisation] = {}
        self._particular: dict[Any, Plan] = {}

    def find(
        self,
        key: Any,
        extents: tuple[int, ...],
        arrays: Arrays,
        packed: bytes,
        may_overlap: bool,
        grid: Grid | None = None,
        device: Device | None = None,
    ) -> Plan:
        """`grid` is given for an adjoint."""
        effects = self.effects
        may_overlap |= effects.is_indirect
        device = device_for(effects, arrays, packed, device) if accelerators else CPU
        if device is not CPU and not any(given.size for given in arrays):
            key = key, device  # Otherwise the arrays' layouts say where the launch runs.
        if key not in self._levels:
            effects.signature.check_arrays(arrays)
        overlaps = effects.overlaps(arrays) if may_overlap else ()
        if (level := self._levels.get((key, overlaps))) is not None:
            if plan := self._particular.get((key, overlaps, *effects.facts(level, arrays, packed).items())):
                return plan.for_launch(arrays)
        if len(self._particular) > MAX_PLANS:
            for table in (self.plans, self._levels, self._particular):
                table.clear()
        plan, reached = self._make(extents, arrays, packed, bool(overlaps), grid, device)
        level = max(reached, level or reached)
        self._levels[key] = self._levels[key, overlaps] = level
        facts = effects.facts(level, arrays, packed)
        plan.index_arrays = {root: facts[root] for root in effects.index_arrays if root in facts}
        self._particular[(key, overlaps, *facts.items())] = plan
        if level <= Specialisation.SHAPES and not may_overlap and not plan.needs_arrays:
            self.plans[key] = plan
        return plan.for_launch(arrays)

    def _make(
        self,
        extents: tuple[int, ...],
        arrays: Arrays,
        packed: bytes,
        overlaps: bool,
        given: Grid | None,
        device: Device,
    ) -> tuple[Plan, Specialisation]:
        effects = self.effects
        views = [(root, view) for root in effects.written - {INDIRECT} for view in effects.views(root, arrays)]
        for root, view in views:
            if not view._layout.is_writable:
                raise ArgumentError(
                    f"kernel `{effects.signature.name}` writes to `{root.name}`, whose memory is read-only"
                )
        levels = [Specialisation.NOTHING] * (
            not overlaps and not any(view._layout.overlaps_itself for _, view in views)
        )
        levels += [Specialisation.SHAPES] + [Specialisation.INTEGERS] * bool(effects.integers)
        if isinstance(device, Accelerator):
            return device.plan(self, levels, extents, arrays, packed)  # type: ignore[no-any-return]
        levels += [Specialisation.INDEX_ARRAYS] * bool(effects.index_arrays)
        in_order = Grid(extents, 1, len(extents) - 1, has_blocks=self.has_blocks)
        grid = given or (in_order if self.is_serial or self.has_blocks else _vector_grid(extents, self.assumptions))
        dependences, footprints, reached = Dependences(), None, levels[0]
        for level in levels:
            if level is Specialisation.INDEX_ARRAYS and not dependences.one_at_a_time:
                break
            dependences, footprints = effects.dependences(
                reached := level, self.kind, grid.outermost, extents, arrays, packed
            )
            is_small = (
                grid.units * self.work * -(-grid.width // host().width) < 2 * WORK_FOR_A_WORKER or worker_count() == 1
            )
            if not dependences.one_at_a_time and not (dependences.read_write and self.kind is Pass.RECORDED):
                if is_small or dependences.is_independent:
                    break
        if dependences.one_at_a_time and grid != in_order:
            grid = in_order
            dependences, footprints = effects.dependences(reached, self.kind, grid.outermost, extents, arrays, packed)

        in_bounds, equal = self.assumptions.about_sizes(extents, arrays)
        variant = Variant(
            grid.width,
            len(extents),
            grid.lane_axis,
            is_adjoint=self.kind is Pass.ADJOINT,
            constants=frozenset((dict(equal) | dict(effects.constants(arrays))).items()),
            read_write=frozenset(dependences.read_write),
            deferrable=frozenset(dependences.deferrable),
            skew=grid.skew,
            has_blocks=grid.has_blocks,
            in_bounds=in_bounds,
            offsets_32_bit=self.assumptions.roots_with_32_bit_offsets(arrays),
        )
        code = self.code_for(variant)
        return PoolPlan(effects, grid, code, self._schedule(code, grid, dependences, footprints, arrays)), reached

    def _schedule(
        self, code: Code, grid: Grid, dependences: Dependences, footprints: Footprints | None, arrays: Arrays
    ) -> Any:
        effects, units = self.effects, grid.units
        work = units * self.work * -(-grid.width // host().width)
        workers = max(1, min(worker_count(), units, work // WORK_FOR_A_WORKER))
        keeps_order = dependences.split is Split.NOWHERE or config.serial or config.deterministic
        if keeps_order or (dependences.private and footprints is None):
            workers = 1
        private = []
        for root, adds in dependences.private.items() if workers > 1 and footprints else ():
            target, dtype = arrays[effects.parameters[root][0]], adds[0].scalars[0].type
            box = footprints.box(adds, target.shape) if footprints else []
            if any(low > high for low, high in box) or any(stride % dtype._size_ for stride in target.strides):
                workers = 1
            else:
                low, high = span(target, box)
                private.append(Private(effects.signature.offsets[root], low - target.ptr, high - low, dtype))
        if sum(part.size for part in private) * WORK_TO_MERGE_A_BYTE > work * (1 - 1 / workers):
            workers = 1

        # Chunks that are not neighbours cannot meet, so the even ones run first and then the odd ones.
        phases = 2 if dependences.halo else 1
        is_flat = len(grid.extents) == 1
        grain = (
            1 if is_flat or dependences.split is Split.ANYWHERE else units // max(grid.extents[grid.outermost], 1) or 1
        )
        chunks = phases * workers * max(1, min(16, work // (WORK_IN_A_CHUNK * workers * phases)))
        grains = max(
            -(-units // (grain * chunks)), -(-dependences.halo // grid.width) if is_flat else dependences.halo, 1
        )
        size = effects.signature.size + 8 * len(arrays) * any(
            root is effects.parameters[root][1].retained for root in effects.written - {INDIRECT}
        )
        return thread_pool().plan(code.address, units, grain * grains, workers, phases, grid.extents, size, private)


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


def _work(block: Block, of_functions: dict[Block, int] | None = None) -> int:
    """Estimate one vector's work. `of_functions` remembers callees, since call paths can be exponentially many."""
    of_functions = {} if of_functions is None else of_functions
    total = 1
    for inst in block.body:
        nested = sum([_work(inner, of_functions) for inner in inst.blocks])  # A generator would use up the C stack.
        if inst.op is ops.LOOP:
            limit = inst.operands[0].constant
            total += nested * (limit if limit is not None and 0 <= limit < 2**31 else ASSUMED_TRIPS)
        elif inst.op is ops.PRODUCT:
            total += math.prod(inst.attr)
        elif inst.op is ops.FOREACH:
            total += nested * -(-math.prod(inst.attr.shape) // host().width)
        elif inst.op is ops.CALL:
            if inst.attr not in of_functions:
                of_functions[inst.attr] = _work(inst.attr, of_functions)
            total += of_functions[inst.attr]
        else:
            is_costly = inst.op in (ops.DIV, ops.SQRT, ops.EXP, ops.LOG, ops.SIN, ops.COS, ops.TANH, ops.POW)
            total += nested + (4 + 4 * len(inst.attr) if inst.op in ops.MEMORY else 10 if is_costly else 1)
    return min(total, 2**62)  # The scheduler multiplies this by floats, which must not overflow.
