"""The function that a worker calls to run part of a launch.

A launch is a sequence of units, each a vector of threads along one axis. The units of one row differ only along that
axis. `kernel(args, sums, worker, first, last)` runs those from `first` up to `last`: `args` is the launch's block of
arguments, and `sums` a copy in which pointers may lead to this worker's private buffers.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from treadle.backends.cpu import pool
from treadle.backends.cpu.blocks import prepare_blocks
from treadle.backends.cpu.deferred import defer_adds
from treadle.backends.cpu.emitter import WORKER, WORKER_FUEL, Emitter, Site
from treadle.backends.cpu.frames import LOG_HEADER_SIZE, FrameLayout
from treadle.backends.cpu.lanes import Lanes
from treadle.backends.cpu.memory import AccessPattern
from treadle.backends.cpu.target import Target
from treadle.backends.cpu.unswitch import unswitch
from treadle.backends.cpu.variance import analyse_variance
from treadle.backends.llvm.elementary import expand_elementary
from treadle.backends.llvm.text import Reg, integers
from treadle.ir import ops
from treadle.ir.calls import called, transform_called
from treadle.ir.core import Block, Effect, Inst, Program, Value
from treadle.passes.coalesce import coalesce
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.hoist import hoist
from treadle.passes.interior import Interior, find_interior
from treadle.passes.specialise import specialise

MAX_COPIED, MAX_COPIED_STENCIL = 250, 1500
_NOT_COPIED = (ops.LOOP, ops.CALL, ops.PRODUCT, ops.BUFFER)


@dataclass(frozen=True)
class Variant:
    """What the code of a kernel may assume about its launches."""

    width: int
    ndim: int
    lane_axis: int
    is_adjoint: bool = False
    constants: frozenset[tuple[Value, Value]] = frozenset()
    """Parameters whose values are known, such as the last stride of a contiguous array, or equal to another's."""
    read_write: frozenset[Value] = frozenset()
    deferrable: frozenset[Value] = frozenset()
    skew: int = 0
    """The idle lanes that come before the first thread of each row."""
    has_blocks: bool = False
    in_bounds: frozenset[Value] = frozenset()
    """The sizes of arrays that no index leaves."""
    offsets_32_bit: frozenset[Value] = frozenset()
    """The pointers to arrays within which offsets fit in 32 bits."""


class Emitted(NamedTuple):
    text: str
    sites: list[Site]
    patterns: dict[Inst, AccessPattern]


def lower(program: Program, variant: Variant, target: Target) -> Program:
    """The IR as the emitter takes it."""
    return _prepared(specialise(program, dict(variant.constants), variant.in_bounds), variant, target)


def _prepared(program: Program, variant: Variant, target: Target) -> Program:
    program = expand_elementary(program, target.has_fma)
    program = transform_called(program, lambda function: remove_dead_code(expand_elementary(function, target.has_fma)))
    program = coalesce(unswitch(program), variant.read_write, variant.deferrable)
    invariant = set(program.block.params) - variant.read_write
    return hoist(remove_dead_code(program, keep_checks=not variant.is_adjoint), invariant, variant.deferrable)


def _second_copy(program: Program, variant: Variant, target: Target) -> Interior | None:
    """In a short kernel that streams through memory, masks and boundary conditions are much of the work."""
    insts = list(program.block.walk())
    if variant.width == 1 or len(insts) > MAX_COPIED_STENCIL or any(inst.op in _NOT_COPIED for inst in insts):
        return None
    interior = find_interior(program, variant.lane_axis)
    if not interior.tests and sum(len(inst.results) + 1 for inst in insts) > MAX_COPIED:
        return None
    inner = _prepared(interior.program, variant, target)
    variance = analyse_variance(inner, variant.lane_axis)
    streams = all(variance[inst.operands[2]] is not None for inst in inner.block.walk() if inst.op in ops.MEMORY)
    return interior._replace(program=inner) if streams else None


def emit_kernel(
    program: Program, variant: Variant, target: Target, offsets: Mapping[Value, int], log: Sequence[ops.Slot] = ()
) -> Emitted:
    """`offsets` says where each parameter lies in the block of arguments."""
    special = specialise(program, dict(variant.constants), variant.in_bounds)
    program = _prepared(special, variant, target)
    interior = _second_copy(special, variant, target)
    copies = [program.block]
    if interior:
        copies += [interior.bounds, interior.program.block]
    whole = Program(program.name, Block((), [inst for block in copies for inst in block.body]))
    saved = [inst.slot for inst in program.block.walk() if inst.op is ops.SAVE]
    lanes = Lanes(target, variant.width, analyse_variance(whole, variant.lane_axis if variant.width > 1 else None))
    kernel = _Kernel(lanes, frame_layout([*log, *saved], variant, target), variant)
    kernel.functions = {function: f"function{number}" for number, function in enumerate(called(program.block))}
    functions = [_function_text(function, kernel) for function in kernel.functions]
    kernel.load_arguments(whole.block.free_values(), offsets)
    prepare_blocks(kernel, program.name, program.block)
    kernel.run_rows(program.block, interior)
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
    def __init__(self, lanes: Lanes, frames: FrameLayout, variant: Variant) -> None:
        super().__init__(lanes, frames, variant.is_adjoint)
        self.variant = variant
        self.memory.offsets_32_bit = variant.offsets_32_bit
        self.memory.read_write = variant.read_write
        self.extents: list[Reg] = []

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

    def run_rows(self, block: Block, interior: Interior | None) -> None:
        """Run each row's share of the units. An adjoint goes through them from last to first."""
        out = self.out
        variant = self.variant
        per_row = out.binary("udiv", out.binary("add", self.row_length(), variant.width - 1), variant.width)

        def next_row(first: Reg, last: Reg) -> list[Reg]:
            self.unit = out.binary("add", last, -1) if variant.is_adjoint else first
            row = out.binary("udiv", self.unit, per_row) if variant.ndim > 1 else first.like(0)
            origin = out.binary("mul", row, per_row)
            start, stop = (
                out.intrinsic("umax", first, origin),
                out.intrinsic("umin", last, out.binary("add", origin, per_row)),
            )
            others = [axis for axis in range(variant.ndim) if axis != variant.lane_axis]
            for axis in reversed(others):
                index = row if axis == others[0] else out.binary("urem", row, self.extents[axis])
                self.thread[axis] = out.convert("trunc", index, "i32")
                row = out.binary("udiv", row, self.extents[axis])
            if interior:
                self.run_row(block, interior, origin, start, stop)
            else:
                self.run_span(block, origin, start, stop, is_full=False)
            self.spend_fuel(out.binary("mul", out.binary("sub", stop, start), sum(1 for _ in block.walk()) + 1))
            first, last = (first, start) if variant.is_adjoint else (stop, last)
            return [out.binary("icmp ult", first, last), first, last]

        out.repeat([Reg("i64", 0, "%first"), Reg("i64", 0, "%last")], next_row)
        out.store(out.load("i64", 0, self.fuel), out.offset(WORKER, WORKER_FUEL))
        out.do("ret void")

    def run_row(self, block: Block, interior: Interior, origin: Reg, start: Reg, stop: Reg) -> None:
        """Run up to three spans: the units before the interior, those that lie wholly within it, and those after."""
        out = self.out
        variant = self.variant
        first, last = self.block(interior.bounds, interior.bounds.yields)
        end = out.intrinsic("smin", out.binary("add", last, 1), self.extents[variant.lane_axis])

        def unit_of(thread: Reg, rounding: int) -> Reg:
            position = out.binary("sdiv", out.binary("add", thread, variant.skew + rounding), variant.width)
            return out.intrinsic("smin", out.intrinsic("smax", out.binary("add", origin, position), start), stop)

        low = unit_of(first, variant.width - 1)
        high = out.intrinsic("smax", low, unit_of(end, 0))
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

    def run_span(self, block: Block, origin: Reg, start: Reg, stop: Reg, is_full: bool) -> None:
        """Run some units of a row, of which there is at least one. In those that are full, no lane is idle."""
        out = self.out
        lanes = self.lanes
        variant = self.variant
        hoisted, invariant = self.row_invariants(block)
        adds = [inst for inst in block.body if inst.op is ops.ACCUMULATE and inst.operands[0] in variant.deferrable]

        def run_unit(unit: Reg) -> list[Reg]:
            self.enter_unit(unit, origin, is_full)
            for inst in block.body:
                if inst in deferred:
                    deferred[inst].add(inst)
                    self.memory.patterns[inst] = deferred[inst].pattern
                elif inst not in hoisted:
                    self.instruction(inst)
            if variant.is_adjoint:
                return [out.binary("icmp ne", unit, start), out.binary("add", unit, -1)]
            following = out.binary("add", unit, 1)
            return [out.binary("icmp ne", following, stop), following]

        with self.offsets.scope():
            self.unit = out.binary("add", stop, -1) if variant.is_adjoint else start
            for inst in hoisted:
                self.instruction(inst)
            deferred = defer_adds(self.memory, adds if variant.width > 1 else [], self.sum_bases, invariant)
            out.repeat([self.unit], run_unit)
        lanes.mask = lanes.all_lanes
        for pending in dict.fromkeys(deferred.values()):
            pending.flush()

    def row_length(self) -> Reg:
        return self.out.binary("add", self.extents[self.variant.lane_axis], self.variant.skew)

    def enter_unit(self, unit: Reg, origin: Reg, is_full: bool) -> None:
        out = self.out
        lanes = self.lanes
        axis = self.variant.lane_axis
        self.unit = unit
        first = out.binary("sub", out.binary("mul", out.binary("sub", unit, origin), lanes.width), self.variant.skew)
        self.thread[axis] = out.convert("trunc", first, "i32")
        lanes.mask = lanes.all_lanes
        if not is_full and lanes.width > 1:
            threads = out.binary("add", out.splat(self.thread[axis], lanes.width), integers("i32", range(lanes.width)))
            lanes.mask = out.binary(
                "icmp ult", threads, out.splat(out.convert("trunc", self.extents[axis], "i32"), lanes.width)
            )
        position = out.binary("add", out.binary("mul", unit, self.frames.sizes[ops.LOG_ROOT]), LOG_HEADER_SIZE)
        self.root_frames[ops.LOG_ROOT] = out.binary("add", out.convert("ptrtoint", self.log, "i64"), position)

    def row_invariants(self, block: Block) -> tuple[Collection[Inst], Collection[Value]]:
        """The instructions that can run once, before a row, and the values that they and the parameters give."""
        variant = self.variant
        hoisted = dict[Inst, None]()
        invariant = set(block.params)
        for inst in block.body:
            op = inst.op
            operands = inst.operands
            varies_along_row = op is ops.FRAME or (op is ops.TID and inst.axis == variant.lane_axis)
            if inst.blocks or op.effect is Effect.WRITES or varies_along_row:
                continue
            is_invariant = op is not ops.LOAD or (operands[0].inst is None and operands[0] not in variant.read_write)
            if is_invariant and all(operand in invariant or operand.constant is not None for operand in operands):
                hoisted[inst] = None
                invariant.update(inst.results)
        return hoisted, invariant
