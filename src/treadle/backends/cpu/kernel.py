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
from treadle.backends.cpu.emitter import WORKER, WORKER_FUEL, Emitter, Site
from treadle.backends.cpu.frames import LOG_HEADER_SIZE, FrameLayout
from treadle.backends.cpu.lanes import Lanes
from treadle.backends.cpu.target import Target
from treadle.backends.cpu.variance import analyse_variance
from treadle.backends.llvm.arithmetic import HALVES
from treadle.backends.llvm.elementary import expand_elementary
from treadle.backends.llvm.text import Reg, element_type, integers, literal
from treadle.ir import ops
from treadle.ir.core import Block, Effect, Inst, Program, Value
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.hoist import hoist


@dataclass(frozen=True)
class Variant:
    """What the code of a kernel may assume about its launches."""

    width: int
    ndim: int
    lane_axis: int
    is_adjoint: bool = False
    constants: frozenset[tuple[Value, Value]] = frozenset()
    """Parameters whose values are known, such as the last stride of a contiguous array."""
    unstable: frozenset[Value] = frozenset()
    deferrable: frozenset[Value] = frozenset()


class Emitted(NamedTuple):
    text: str
    sites: list[Site]


def lower(program: Program, variant: Variant, target: Target) -> Program:
    """The IR as the emitter takes it."""
    program = expand_elementary(program, target.has_fma, dict(variant.constants))
    return hoist(remove_dead_code(program, keep_checks=not variant.is_adjoint))


def emit_kernel(
    program: Program, variant: Variant, target: Target, offsets: Mapping[Value, int], log: Sequence[ops.Slot] = ()
) -> Emitted:
    """`offsets` says where each parameter lies in the block of arguments."""
    program = lower(program, variant, target)
    saved = [inst.attr for inst in program.block.walk() if inst.op is ops.SAVE]
    lanes = Lanes(target, variant.width, analyse_variance(program, variant.lane_axis if variant.width > 1 else None))
    kernel = _Kernel(lanes, FrameLayout([*log, *saved], variant.width), variant)
    kernel.load_arguments(program, offsets)
    kernel.run_rows(program.block)
    heading = "define void @kernel(ptr %args, ptr %sums, ptr %worker, i64 %first, i64 %last) nounwind"
    return Emitted(lanes.out.finish(heading), kernel.sites)


class _Kernel(Emitter):
    def __init__(self, lanes: Lanes, frames: FrameLayout, variant: Variant) -> None:
        super().__init__(lanes, frames, variant.is_adjoint)
        self.variant = variant
        self.extents: list[Reg] = []

    def load_arguments(self, program: Program, offsets: Mapping[Value, int]) -> None:
        out, lanes = self.out, self.lanes
        args, sums = Reg("ptr", 0, "%args"), Reg("ptr", 0, "%sums")
        for param in Block((), program.block.body).free_values():
            element = "i8" if param.type.kind == "b" else element_type(param.type)
            lanes.define([param], [lanes.loaded(out.load(element, 0, out.offset(args, offsets[param])), param)])
            if param.type.kind == "p":
                self.sum_bases[param] = out.load("i64", 0, out.offset(sums, offsets[param]))
        plan, self.log = out.load("ptr", 0, args), out.load("ptr", 0, out.offset(args, 8))
        self.extents = [
            out.load("i64", 0, out.offset(plan, pool.EXTENTS + axis, "i64")) for axis in range(self.variant.ndim)
        ]
        scratch = out.alloca(f"[{self.frames.sizes[ops.SCRATCH_ROOT]} x i8]")
        out.do(f"store [{self.frames.sizes[ops.SCRATCH_ROOT] // 8} x i64] zeroinitializer, {scratch}")
        self.root_frames[ops.SCRATCH_ROOT] = out.convert("ptrtoint", scratch, "i64")
        out.store(out.load("i64", 0, out.offset(WORKER, WORKER_FUEL)), self.fuel)

    def run_rows(self, block: Block) -> None:
        """Run each row's share of the units. An adjoint goes through them from last to first."""
        out, variant = self.out, self.variant
        per_row = out.binary(
            "udiv", out.binary("add", self.extents[variant.lane_axis], variant.width - 1), variant.width
        )

        def run_row(first: Reg, last: Reg) -> list[Reg]:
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
                self.thread[axis], row = out.convert("trunc", index, "i32"), out.binary("udiv", row, self.extents[axis])
            self.run_units(block, origin, start, stop)
            self.spend_fuel(out.binary("mul", out.binary("sub", stop, start), sum(1 for _ in block.walk()) + 1))
            first, last = (first, start) if variant.is_adjoint else (stop, last)
            return [out.binary("icmp ult", first, last), first, last]

        out.repeat([Reg("i64", 0, "%first"), Reg("i64", 0, "%last")], run_row)
        out.store(out.load("i64", 0, self.fuel), out.offset(WORKER, WORKER_FUEL))
        out.do("ret void")

    def run_units(self, block: Block, origin: Reg, start: Reg, stop: Reg) -> None:
        out, lanes, variant = self.out, self.lanes, self.variant
        once, sums = self.same_for_the_row(block)
        for inst in block.body:
            if inst in once:
                self.instruction(inst)
        totals = {
            inst: [lanes.spill(literal(element_type(x.type), lanes.width, 0)) for x in inst.operands[3:]]
            for inst in sums
        }

        def run_unit(unit: Reg) -> list[Reg]:
            self.enter_unit(unit, origin)
            for inst in block.body:
                if inst in totals:
                    self.add_to_totals(inst, totals[inst])
                elif inst not in once:
                    self.instruction(inst)
            if variant.is_adjoint:
                return [out.binary("icmp ne", unit, start), out.binary("add", unit, -1)]
            following = out.binary("add", unit, 1)
            return [out.binary("icmp ne", following, stop), following]

        out.repeat([out.binary("add", stop, -1) if variant.is_adjoint else start], run_unit)
        lanes.mask = lanes.everyone
        for inst, rooms in totals.items():
            values = [out.load(element_type(x.type), lanes.width, room) for x, room in zip(inst.operands[3:], rooms)]
            self.memory.add_across_lanes(
                inst, self.memory.address(self.sum_bases[inst.operands[0]], inst.operands[2], False), values
            )

    def enter_unit(self, unit: Reg, origin: Reg) -> None:
        out, lanes, axis = self.out, self.lanes, self.variant.lane_axis
        self.unit = unit
        self.thread[axis] = out.convert("trunc", out.binary("mul", out.binary("sub", unit, origin), lanes.width), "i32")
        left = out.binary("sub", out.convert("trunc", self.extents[axis], "i32"), self.thread[axis])
        lanes.mask = out.binary("icmp slt", integers("i32", range(lanes.width)), out.splat(left, lanes.width))
        position = out.binary("add", out.binary("mul", unit, self.frames.sizes[ops.LOG_ROOT]), LOG_HEADER_SIZE)
        self.root_frames[ops.LOG_ROOT] = out.binary("add", out.convert("ptrtoint", self.log, "i64"), position)

    def add_to_totals(self, inst: Inst, rooms: list[Reg]) -> None:
        out, lanes = self.out, self.lanes
        for value, room in zip(inst.operands[3:], rooms):
            old = out.load(element_type(value.type), lanes.width, room)
            out.store(
                out.select(lanes.mask, lanes.arithmetic.apply(ops.ADD, value.type, [old, lanes.vector(value)]), old),
                room,
            )

    def same_for_the_row(self, block: Block) -> tuple[Collection[Inst], list[Inst]]:
        """The instructions that can run once before a row, and the adds to one address that can wait for its end."""
        variant, once, sums = self.variant, set(), []
        same = set(block.params)
        for inst in block.body:
            op, known = inst.op, [x in same or x.constant is not None for x in inst.operands]
            if (
                op is ops.ACCUMULATE
                and known[2]
                and inst.operands[0] in variant.deferrable
                and inst.operands[0] in same
            ):
                if variant.width > 1 and not any(value.type in HALVES for value in inst.operands[3:]):
                    sums.append(inst)
            elif all(known) and not inst.blocks and op.effect is not Effect.WRITES and op is not ops.FRAME:
                is_steady = op is not ops.LOAD or (
                    inst.operands[0].inst is None and inst.operands[0] not in variant.unstable
                )
                if is_steady and not (op is ops.TID and inst.attr == variant.lane_axis):
                    once.add(inst)
                    same.update(inst.results)
        return once, sums
