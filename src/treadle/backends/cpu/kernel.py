"""The function that a worker calls to run part of a launch.

A launch is a sequence of units, each a vector of threads along one axis. Those of a row differ only along the last
axis. `kernel(args, sums, worker, first, last)` runs those from `first` up to `last`: `args` is the launch's block of
arguments, and `sums` a copy in which pointers may lead to this worker's private buffers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from treadle.backends.cpu import pool
from treadle.backends.cpu.blocks import prepare_blocks
from treadle.backends.cpu.collisions import Collisions, Marker
from treadle.backends.cpu.deferred import defer_adds
from treadle.backends.cpu.emitter import Emitter, Site
from treadle.backends.cpu.frames import LOG_HEADER_SIZE, FrameLayout
from treadle.backends.cpu.lanes import Lanes
from treadle.backends.cpu.lowering import Lowered, Variant, lower
from treadle.backends.cpu.memory import AccessPattern
from treadle.backends.cpu.pool import WORKER, WORKER_FUEL
from treadle.backends.cpu.target import Target
from treadle.backends.cpu.variance import analyse_variance
from treadle.backends.llvm.text import Reg, i64, integers
from treadle.ir import ops
from treadle.ir.calls import called
from treadle.ir.core import Block, Effect, Inst, Program, Value
from treadle.passes.interior import Interior


class Emitted(NamedTuple):
    text: str
    sites: list[Site]
    patterns: dict[Inst, AccessPattern]


def emit_kernel(
    program: Program, variant: Variant, target: Target, offsets: Mapping[Value, int], log: Sequence[ops.Slot] = ()
) -> Emitted:
    """`offsets` says where each parameter lies in the block of arguments."""
    lowered = lower(program, variant, target)
    program, interior, inspector, _ = lowered
    copies = [program.block]
    if interior:
        copies += [interior.bounds, interior.program.block]
    if inspector:
        copies += [inspector.block]
    whole = Program(program.name, Block((), [inst for block in copies for inst in block.body]))
    saved = [inst.slot for inst in program.block.walk() if inst.op is ops.SAVE]
    lanes = Lanes(target, variant.width, analyse_variance(whole, variant.lane_axis if variant.width > 1 else None))
    kernel = _Kernel(lanes, frame_layout([*log, *saved], variant, target), variant, lowered)
    kernel.functions = {function: f"function{number}" for number, function in enumerate(called(program.block))}
    functions = [_function_text(function, kernel) for function in kernel.functions]
    used = [*whole.block.free_values(), *(value for block in copies for value in block.yields)]
    kernel.load_arguments([value for value in dict.fromkeys(used) if value in offsets], offsets)
    prepare_blocks(kernel, program.name, program.block)
    kernel.run_rows()
    heading = "define void @kernel(ptr %args, ptr %sums, ptr %worker, i64 %first, i64 %last) nounwind"
    return Emitted("".join([lanes.out.finish(heading), *functions]), kernel.sites, kernel.memory.patterns)


def frame_layout(slots: Sequence[ops.Slot], variant: Variant, target: Target) -> FrameLayout:
    """A block runs as a unit of one lane, but each `foreach` in it saves vectors."""
    return FrameLayout(slots, target.width if variant.has_blocks else variant.width)


def _function_text(function: Block, caller: Emitter) -> str:
    """A function that stayed a call. All its arguments count as varying."""
    width = caller.lanes.width
    stack_slot = Reg("ptr", 0, "%stack_slot")
    variance = analyse_variance(Program("function", function), 0 if width > 1 else None, function.params)
    lanes = Lanes(caller.lanes.target, width, variance)
    emitter = Emitter(lanes, caller.frames, caller.memory.is_adjoint)
    out = lanes.out
    emitter.functions = caller.functions
    out.globals = caller.out.globals
    lanes.define(function.params, lanes.passed_values(stack_slot, function.params))
    if width > 1:
        bits = out.load(f"i{width}", 0, out.offset(stack_slot, 8 * width * len(function.params)))
        lanes.mask = out.let("i1", width, f"bitcast {bits} to <{width} x i1>")
    emitter.block(function)
    lanes.pass_values(stack_slot, [lanes.get(value, width > 1) for value in function.yields])
    out.do("ret void")
    return out.definition(f"define internal void @{caller.functions[function]}({stack_slot}) nounwind")


class _Kernel(Emitter):
    def __init__(self, lanes: Lanes, frames: FrameLayout, variant: Variant, lowered: Lowered) -> None:
        super().__init__(lanes, frames, variant.is_adjoint)
        self.variant = variant
        self.lowered = lowered
        self.deferrable = variant.deferrable
        self.memory.offsets_32_bit = variant.offsets_32_bit
        self.memory.read_write = variant.read_write
        self.extents: list[Reg] = []
        self.collisions: Collisions | None = None
        self.marker: Marker | None = None

    def load_arguments(self, params: Sequence[Value], offsets: Mapping[Value, int]) -> None:
        out = self.out
        lanes = self.lanes
        args = Reg("ptr", 0, "%args")
        sums = Reg("ptr", 0, "%sums")
        for param in params:
            lanes.define([param], [lanes.fetch(out.offset(args, offsets[param]), param)])
            if param.type.kind == "p":
                self.sum_bases[param] = out.load("i64", 0, out.offset(sums, offsets[param]))
        plan = out.load("ptr", 0, args)
        self.log = out.load("ptr", 0, out.offset(args, 8))
        self.extents = [
            out.load("i64", 0, out.offset(plan, pool.EXTENTS + axis, "i64")) for axis in range(self.variant.ndim)
        ]
        words = f"[{-(-self.frames.sizes[ops.SCRATCH_ROOT] // 8)} x i64]"
        out.do(f"store {words} zeroinitializer, {(scratch := out.alloca(words))}")
        self.root_frames[ops.SCRATCH_ROOT] = out.convert("ptrtoint", scratch, "i64")
        out.store(out.load("i64", 0, out.offset(WORKER, WORKER_FUEL)), self.fuel)

    def run_rows(self) -> None:
        """Run each row's share of the units. An adjoint goes through them from last to first."""
        out = self.out
        variant = self.variant
        block, interior = self.lowered.program.block, self.lowered.interior
        counts = list(self.extents)
        threads = out.binary("add", counts[variant.lane_axis], variant.skew + variant.width - 1)
        counts[variant.lane_axis] = out.binary("udiv", threads, variant.width)
        if variant.only_marks:
            self.marker = Marker(self.lanes, out.load("ptr", 0, Reg("ptr", 0, "%args")), Reg("i64", 0, "%first"))
            if not self.lowered.inspector:
                self.marker.fill(-1)
        elif self.lowered.inspector:
            self.collisions = Collisions(self.lanes, self.lowered.inspector.touches)

        def next_row(first: Reg, last: Reg) -> list[Reg]:
            self.unit = out.binary("add", last, -1) if variant.is_adjoint else first
            row = out.binary("udiv", self.unit, counts[-1]) if variant.ndim > 1 else first.like(0)
            origin = out.binary("mul", row, counts[-1])
            start = out.intrinsic("umax", first, origin)
            stop = out.intrinsic("umin", last, out.binary("add", origin, counts[-1]))
            for axis in reversed(range(variant.ndim - 1)):
                self.move_to(axis, out.binary("urem", row, counts[axis]) if axis else row, is_full=False)
                row = out.binary("udiv", row, counts[axis])
            if interior:
                start, stop = self.run_row(block, interior, origin, start, stop)
            else:
                self.run_span(block, origin, start, stop, is_full=False)
            self.spend_fuel(out.binary("mul", out.binary("sub", stop, start), sum(1 for _ in block.walk()) + 1))
            first, last = (first, start) if variant.is_adjoint else (stop, last)
            return [out.binary("icmp ult", first, last), first, last]

        out.repeat([Reg("i64", 0, "%first"), Reg("i64", 0, "%last")], next_row)
        out.store(out.load("i64", 0, self.fuel), out.offset(WORKER, WORKER_FUEL))
        out.do("ret void")

    def run_row(self, block: Block, interior: Interior, origin: Reg, start: Reg, stop: Reg) -> tuple[Reg, Reg]:
        """Run up to three spans: the units before the interior, those that lie wholly within it, and those after.

        Return the range that this has run. In a flat grid it is one segment.
        """
        out = self.out
        variant = self.variant

        def unit_of(thread: Reg, rounding: int, least: Reg, greatest: Reg) -> Reg:
            position = out.binary("sdiv", out.binary("add", thread, variant.skew + rounding), variant.width)
            return out.intrinsic("smin", out.intrinsic("smax", out.binary("add", origin, position), least), greatest)

        # A unit that straddles two segments goes with the one that runs later.
        lane = 0 if variant.is_adjoint else variant.width - 1
        position = out.binary("mul", out.binary("sub", self.unit, origin), variant.width)
        self.lanes.define(interior.bounds.params[-1:], [out.binary("add", position, lane - variant.skew)])
        first, last, *segment = self.block(interior.bounds, interior.bounds.yields)
        if segment and variant.is_adjoint:
            start = unit_of(segment[0], variant.width - 1, start, self.unit)
        elif segment:
            stop = unit_of(segment[1], 1, out.binary("add", start, 1), stop)
        end = out.intrinsic("smin", out.binary("add", last, 1), self.extents[-1])
        low = unit_of(first, variant.width - 1, start, stop)
        high = unit_of(end, 0, low, stop)
        begin, enter, leave, finish = (stop, high, low, start) if variant.is_adjoint else (start, low, high, stop)

        def next_span(at: Reg) -> list[Reg]:
            is_before = out.binary("icmp ugt" if variant.is_adjoint else "icmp ult", at, enter)
            is_inside = out.binary("and", out.binary("icmp eq", at, enter), out.binary("icmp ne", low, high))
            until = out.select(is_inside, leave, out.select(is_before, enter, finish))
            span = origin, *((until, at) if variant.is_adjoint else (at, until))
            out.either(
                is_inside,
                lambda: self.run_span(interior.program.block, *span, is_full=True),
                lambda: self.run_span(block, *span, is_full=False),
            )
            return [out.binary("icmp ne", until, finish), until]

        out.repeat([begin], next_span)
        return start, stop

    def run_span(self, block: Block, origin: Reg, start: Reg, stop: Reg, is_full: bool) -> None:
        """Run some units of a row, of which there is at least one. In those that are full, no lane is idle."""
        out = self.out
        lanes = self.lanes
        variant = self.variant
        hoisted, invariant = self.row_invariants(block)
        adds = [inst for inst in block.body if inst.op is ops.ACCUMULATE and inst.operands[0] in variant.deferrable]

        def in_lockstep() -> None:
            with self.offsets.scope():
                for inst in block.body:
                    if inst in deferred:
                        deferred[inst].add(inst)
                        self.memory.patterns[inst] = deferred[inst].pattern
                    elif inst not in hoisted:
                        self.instruction(inst)

        def run_unit(unit: Reg) -> list[Reg]:
            self.unit = unit
            self.move_to(variant.ndim - 1, out.binary("sub", unit, origin), is_full)
            position = out.binary("add", out.binary("mul", unit, self.frames.sizes[ops.LOG_ROOT]), LOG_HEADER_SIZE)
            self.root_frames[ops.LOG_ROOT] = out.binary("add", out.convert("ptrtoint", self.log, "i64"), position)
            self.run_threads(in_lockstep)
            if variant.is_adjoint:
                return [out.binary("icmp ne", unit, start), out.binary("add", unit, -1)]
            following = out.binary("add", unit, 1)
            return [out.binary("icmp ne", following, stop), following]

        with self.offsets.scope():
            self.unit = out.binary("add", stop, -1) if variant.is_adjoint else start
            for inst in hoisted:
                self.instruction(inst)
            adds = adds if variant.width > 1 else []
            deferred = defer_adds(self.memory, adds, self.sum_bases, invariant, variant.slides)
            out.repeat([self.unit], run_unit)
        lanes.mask = lanes.all_lanes
        for pending in dict.fromkeys(deferred.values()):
            pending.flush()

    def move_to(self, axis: int, position: Reg, is_full: bool) -> None:
        """Along the axis of the lanes, the position counts vectors."""
        out = self.out
        lanes = self.lanes
        has_lanes = axis == self.variant.lane_axis and lanes.width > 1
        first = (
            out.binary("sub", out.binary("mul", position, lanes.width), self.variant.skew) if has_lanes else position
        )
        self.thread[axis] = out.convert("trunc", first, "i32")
        if has_lanes and not is_full:
            threads = out.binary("add", out.splat(self.thread[axis], lanes.width), integers("i32", range(lanes.width)))
            extent = out.splat(out.convert("trunc", self.extents[axis], "i32"), lanes.width)
            lanes.mask = out.binary("icmp ult", threads, extent)

    def run_threads(self, in_lockstep: Callable[[], None]) -> None:
        """Run those of one unit."""
        inspector = self.lowered.inspector
        if inspector and self.marker:
            self.block(inspector.block)
            for touch in inspector.touches:
                self.marker.mark(touch)
        elif inspector and self.collisions:
            collide = self.collisions.may_happen(lambda: self.block(inspector.block))
            self.out.either(collide, self.run_in_order, in_lockstep)
        elif self.lowered.in_order:
            self.run_in_order()
        else:
            in_lockstep()

    def run_in_order(self) -> None:
        assert self.lowered.in_order is not None
        block = self.lowered.in_order.block
        axis = self.variant.lane_axis
        first = self.thread[axis]

        def one(lane: Reg) -> None:
            self.lane = lane
            self.thread[axis] = self.out.binary("add", first, self.out.convert("trunc", lane, "i32"))
            with self.lanes.widened(1):
                self.block(block)

        self.lanes.for_each_lane(one, backward=self.variant.is_adjoint)
        self.lane = i64(0)
        self.thread[axis] = first

    def row_invariants(self, block: Block) -> tuple[Collection[Inst], Collection[Value]]:
        """The instructions that can run once, before a row, and the values that they and the parameters give."""
        variant = self.variant
        hoisted = dict[Inst, None]()
        invariant = set(block.params)
        for inst in block.body:
            op = inst.op
            operands = inst.operands
            varies_along_row = op is ops.FRAME or (op is ops.TID and inst.axis == variant.ndim - 1)
            if inst.blocks or op.effect is Effect.WRITES or varies_along_row:
                continue
            is_invariant = op is not ops.LOAD or (operands[0].inst is None and operands[0] not in variant.read_write)
            if is_invariant and all(operand in invariant or operand.constant is not None for operand in operands):
                hoisted[inst] = None
                invariant.update(inst.results)
        return hoisted, invariant
