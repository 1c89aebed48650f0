"""Emit the instructions of a program for a vector of threads.

Uniform work and uniform branches stay scalar. Where lanes diverge, each side runs under a mask, and is skipped if no
lane takes it. `kernel` wraps this in the loops over a launch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from treadle.backends.cpu.blocks import Foreach
from treadle.backends.cpu.frames import FrameLayout
from treadle.backends.cpu.lanes import Lanes
from treadle.backends.cpu.lookahead import Lookahead
from treadle.backends.cpu.memory import AccessPattern, Memory
from treadle.backends.cpu.pool import WORKER, WORKER_BLOCKS
from treadle.backends.cpu.sums import BATCH
from treadle.backends.llvm.text import Reg, element_type, i64, integers, literal, stored_element
from treadle.errors import Position
from treadle.ir import ops
from treadle.ir.builder import zero
from treadle.ir.core import TRUE, Block, Effect, Inst, Value
from treadle.types.layout import round_up
from treadle.types.scalars import float64, int32, int64, uint32

MAX_UNMETERED_TRIPS = 1024
"""An innermost loop that is known to be this short spends no fuel."""
MAX_SPECULATED = 16
"""Instructions of an arm that run for every lane, where asking whether any takes it would cost as much."""


class Site(NamedTuple):
    """A check, as the runtime reports it when it fails."""

    fault: ops.Fault
    where: Position | None


class Emitter:
    def __init__(self, lanes: Lanes, frames: FrameLayout, is_adjoint: bool) -> None:
        self.lanes = lanes
        self.out = lanes.out
        self.variance = lanes.variance
        self.frames = frames
        self.memory = Memory(lanes, is_adjoint)
        self.offsets = self.memory.offsets
        self.sites: list[Site] = []
        self.thread: dict[int, Reg] = {}
        """The index of lane 0 along each axis."""
        self.unit = i64(0)
        """The number of the current vector within the launch."""
        self.lane = i64(0)
        """Which lane of that vector runs, while its threads run one at a time."""
        self.deferrable: Collection[Value] = ()
        self.sum_bases: dict[Value, Reg] = {}
        """Where this worker adds, for each pointer parameter."""
        self.root_frames: dict[ops.Table, Reg] = {}
        self.buffers: dict[ops.Buffer, Reg] = {}
        self.functions: Mapping[Block, str] = {}
        self.call_stack_slots: dict[int, Reg] = {}
        self.lookahead = Lookahead(lanes, Block())
        self.log = Reg("ptr", 0, "null")
        self.fuel = self.out.alloca("i64")
        self.fault_numbers = [self.out.alloca(f"[{max(lanes.width, frames.width)} x i64]") for _ in ("value", "size")]

    def block(self, block: Block, models: Sequence[Value] = ()) -> list[Reg]:
        with self.offsets.scope():
            sums: list[Inst] = []
            for inst in block.body:
                if self.is_deferrable_sum(inst):
                    sums.append(inst)
                else:
                    self.instruction(inst)
                if sums and (sum(len(add.field_offsets) for add in sums) % BATCH == 0 or inst is block.body[-1]):
                    self.add_across_lanes(sums)
                    sums = []
        return self.lanes.like(block.yields, models)

    def is_deferrable_sum(self, inst: Inst) -> bool:
        is_deferrable = inst.op is ops.ACCUMULATE and inst.operands[0] in self.deferrable
        return is_deferrable and self.memory.choose(inst) is AccessPattern.REDUCED

    def add_across_lanes(self, adds: Sequence[Inst]) -> None:
        memory = self.memory
        memory.patterns.update(dict.fromkeys(adds, AccessPattern.REDUCED))
        addresses = [memory.address(self.base_of(add), add.operands[2], False) for add in adds]
        terms = [list(map(self.lanes.vector, add.operands[3:])) for add in adds]
        memory.add_across_lanes(list(zip(adds, addresses, terms)))

    def instruction(self, inst: Inst) -> None:
        op = inst.op
        lanes = self.lanes
        self.out.limit_block()
        if op in ops.MEMORY:
            regs = self.memory.emit(inst, self.base_of(inst))
        else:
            regs = getattr(self, f"emit_{op.name}", self.emit_arithmetic)(inst)
        lanes.define(inst.results, regs or ())

    def base_of(self, access: Inst) -> Reg:
        base = access.operands[0]
        private = self.sum_bases.get(base) if access.op is ops.ACCUMULATE else None
        return private or self.lanes.get(base, not self.variance.uniform(base))

    def emit_arithmetic(self, inst: Inst) -> list[Reg]:
        arithmetic = self.lanes.arithmetic
        dtype = inst.operands[-1].type
        as_vector = self.variance[inst.results[0]] is None
        if as_vector and inst.op in (ops.DIV, ops.REM) and dtype in (int32, uint32):
            a, b = inst.operands
            if b.constant is None and self.variance.uniform(b):
                return [arithmetic.divide_by_scalar(inst.op, dtype, self.lanes.vector(a), self.lanes.scalar(b))]
        args = [self.lanes.get(operand, as_vector) for operand in inst.operands]
        if inst.op is ops.CAST:
            return [arithmetic.cast(args[0], dtype, inst.target_type)]
        if inst.op is ops.BITCAST:
            return [self.out.convert("bitcast", args[0], element_type(inst.target_type))]
        return [arithmetic.apply(inst.op, dtype, args)]

    def emit_tid(self, inst: Inst) -> list[Reg]:
        return [self.thread.get(inst.axis, literal("i32", 0, 0))]

    def emit_buffer(self, inst: Inst) -> list[Reg]:
        out = self.out
        width = self.lanes.width
        size = round_up(inst.buffer.size, 8)
        if inst.buffer not in self.buffers:
            self.buffers[inst.buffer] = stack_slot = out.alloca(f"[{width * size} x i8]")
            with out.at(out.entry):
                out.call(
                    "void",
                    0,
                    "llvm.memset.p0.i64",
                    stack_slot,
                    literal("i8", 0, 0),
                    i64(width * size),
                    literal("i1", 0, 0),
                )
        start = out.convert("ptrtoint", self.buffers[inst.buffer], "i64")
        if width == 1:
            return [start]
        return [out.binary("add", out.splat(start, width), integers("i64", [size * k for k in range(width)]))]

    def emit_call(self, inst: Inst) -> list[Reg]:
        """The mask, the arguments and then the results pass through one block of memory."""
        lanes = self.lanes
        out = self.out
        size = max(len(inst.operands) + 1, len(inst.results))
        if size not in self.call_stack_slots:
            self.call_stack_slots[size] = out.alloca(f"[{size * lanes.width} x i64]")
        stack_slot = self.call_stack_slots[size]
        lanes.pass_values(
            stack_slot, [*(lanes.get(operand, lanes.width > 1) for operand in inst.operands), lanes.bits(lanes.mask)]
        )
        out.do(f"call void @{self.functions[inst.function]}({stack_slot})")
        return lanes.passed_values(stack_slot, inst.results)

    def emit_product(self, inst: Inst) -> list[Reg]:
        return self.memory.matrices.multiply(inst)

    def emit_libm(self, inst: Inst) -> list[Reg]:
        element = element_type(inst.results[0].type)
        name = "fmod" if inst.library_op is ops.REM else inst.library_op.name
        if element == "float":
            name += "f"

        def call(*args: Reg) -> list[Reg]:
            return [self.out.call(element, 0, name, *args)]

        if self.variance.uniform(*inst.results):
            return call(*map(self.lanes.scalar, inst.operands))
        return self.lanes.map_lanes(list(map(self.lanes.vector, inst.operands)), [element], call)

    def emit_print(self, inst: Inst) -> None:
        lanes = self.lanes
        out = self.out
        args = []
        for value in inst.operands:
            promoted = float64 if value.type.kind == "f" else int32 if value.type.bits < 32 else value.type
            args.append(lanes.arithmetic.cast(lanes.get(value, lanes.width > 1), value.type, promoted))
        out.globals["printf"] = "declare i32 @printf(ptr, ...)"

        def call(*scalars: Reg) -> list[Reg]:
            out.do(f"call i32 (ptr, ...) @printf({', '.join(map(str, [out.string(inst.format), *scalars]))})")
            return []

        if lanes.width > 1:
            lanes.map_lanes(args, [], call)
        else:
            call(*args)
        out.call("void", 0, "treadle_printed")

    def emit_breakpoint(self, inst: Inst) -> None:
        lanes = self.lanes
        out = self.out
        words = out.alloca(f"[{len(inst.operands)} x i64]")
        function = out.convert("inttoptr", i64(inst.callback.address), "ptr")
        out.call("i32", 0, "fflush", Reg("ptr", 0, "null"))

        def call(*scalars: Reg) -> list[Reg]:
            for position, scalar in enumerate(scalars):
                stored = out.convert("zext", scalar, "i8") if scalar.element == "i1" else scalar
                out.store(stored, out.offset(words, 8 * position))
            failed = out.binary("icmp eq", out.let("i32", 0, f"call i32 {function.name}({words})"), 0)
            self.fail_where(failed, Inst(inst.op, (), (), inst.callback.fault, where=inst.where), zero(int32))
            return []

        args = [lanes.get(value, lanes.width > 1) for value in inst.operands]
        if lanes.width > 1:
            lanes.map_lanes(args, [], call)
        else:
            call(*args)

    # Checks

    def fail_where(self, failed: Reg, inst: Inst, value: Value, size: Value | None = None) -> None:
        """Report the first running lane in which `failed` holds."""
        lanes = self.lanes
        out = self.out
        bits = lanes.bits(lanes.among(failed)) if failed.lanes else failed

        def report() -> None:
            for shown, stack_slot in zip((value, size), self.fault_numbers):
                if shown and shown.type.kind in "iu":
                    number = lanes.arithmetic.cast(lanes.get(shown, lanes.width > 1), shown.type, int64)
                    out.store(number, out.offset(stack_slot, self.lane, "i64"))
            running = out.convert("zext", bits if failed.lanes else lanes.bits(lanes.mask), "i64")
            which = out.binary("shl", running, self.lane)
            site = i64(2 * len(self.sites) + inst.fault.stops)
            rank = out.binary("mul", self.unit, -1 if self.memory.is_adjoint else 1)
            out.call("void", 0, "treadle_fail", WORKER, site, self.unit, rank, which, *self.fault_numbers)

        if inst.fault.stops:
            self.leave_if(out.binary("icmp ne", bits, 0), report)
        else:
            out.either(out.binary("icmp ne", bits, 0), report, rare=True)
        self.sites.append(Site(inst.fault, inst.where))

    def leave_if(self, condition: Reg, before: Callable[[], object] = tuple) -> None:
        out = self.out
        leaving, staying = out.fresh(), out.fresh()
        out.branch(condition, leaving, staying, rare=True)
        out.start(leaving)
        before()
        out.do("ret void")
        out.start(staying)

    def emit_check(self, inst: Inst) -> list[Reg]:
        condition, *numbers = inst.operands
        holds = self.lanes.get(condition, not self.variance.uniform(condition))
        self.fail_where(self.out.binary("xor", holds, -1), inst, *numbers)
        return [self.lanes.get(numbers[-1], self.variance[inst.results[0]] is None)]

    emit_report = emit_check

    def emit_index(self, inst: Inst) -> list[Reg]:
        return self.offsets.emit(inst, lambda failed: self.fail_where(failed, inst, *inst.operands[1:3]))

    def spend_fuel(self, work: Reg | int) -> None:
        """Now and then, let Ctrl-C and the failures of other workers end the launch."""
        out = self.out
        left = out.binary("sub", out.load("i64", 0, self.fuel), work)
        out.store(left, self.fuel)

        def refuel() -> None:
            out.store(refill := out.call("i64", 0, "treadle_poll", WORKER), self.fuel)
            self.leave_if(out.binary("icmp eq", refill, 0))

        out.either(out.binary("icmp slt", left, 0), refuel, rare=True)

    # Regions

    def emit_if(self, inst: Inst) -> list[Reg]:
        lanes = self.lanes
        out = self.out
        then, otherwise = inst.blocks
        rare = inst.hint is ops.Hint.RARE
        if not self.variance.diverges(inst):
            condition = lanes.scalar(inst.operands[0])
            return out.either(
                condition, lambda: self.block(then, inst.results), lambda: self.block(otherwise, inst.results), rare
            )
        condition = lanes.vector(inst.operands[0])

        def side(arm: Block, taken: Reg, others: list[Reg] | None) -> list[Reg]:
            """Run an arm for the lanes that take it, and blend what it yields with what the others have."""

            def run() -> list[Reg]:
                was_rare = self.memory.is_rare
                self.memory.is_rare |= rare and arm is then
                own = self.block(arm, inst.results)
                self.memory.is_rare = was_rare
                return own if others is None else [out.select(taken, a, b) for a, b in zip(own, others)]

            if _is_cheap(arm):
                return run()
            mask = out.across_blocks(lanes.among(taken))
            skipped = others or [literal(element_type(result.type), lanes.width, 0) for result in inst.results]
            return out.either(lanes.any(mask), lambda: lanes.masked(mask, run), lambda: skipped, rare and arm is then)

        # The first arm runs first, unless the order cannot matter.
        if _is_cheap(otherwise):
            return side(then, condition, side(otherwise, condition, None))
        return side(otherwise, out.binary("xor", condition, -1), side(then, condition, None))

    def emit_loop(self, inst: Inst) -> list[Reg]:
        lanes = self.lanes
        out = self.out
        [body] = inst.blocks
        diverges = self.variance.diverges(inst)
        descending = inst.descending
        outer = lanes.mask
        limit = lanes.get(inst.operands[0], not self.variance.uniform(inst.operands[0]))
        most = limit
        if limit.lanes:
            most = out.call(
                "i64", 0, f"llvm.vector.reduce.smax.v{limit.lanes}i64", out.select(outer, limit, limit.like(0))
            )

        def reaching(iteration: Reg, mask: Reg) -> Reg:
            if not limit.lanes:
                return mask
            return out.binary("and", mask, out.binary("icmp slt", out.splat(iteration, limit.lanes), limit))

        def step(iteration: Reg, mask: Reg, trips: Reg, *carried: Reg) -> list[Reg]:
            lanes.define(body.params, [iteration, *carried])
            go_on, *following = lanes.masked(
                mask if diverges else outer, lambda: self.block(body, [body.yields[0], *body.params[1:]])
            )
            following.insert(0, out.binary("add", trips, 1))
            if diverges:
                following = [out.select(mask, new, old) for new, old in zip(following, (trips, *carried))]
            iteration = out.binary("add", iteration, -1 if descending else 1)
            again = out.binary("icmp ult", iteration, most)
            mask = reaching(iteration, outer if descending else mask)
            if go_on.lanes:
                mask = out.binary("and", mask, go_on)
                go_on = lanes.any(mask)
            is_short = inst.operands[0].constant is not None and inst.operands[0].constant <= MAX_UNMETERED_TRIPS
            if not is_short or any(inner.op is ops.LOOP for inner in body.walk()):
                self.spend_fuel(sum(1 for _ in body.walk()) + 1)
            return [again if body.yields[0] is TRUE else out.binary("and", again, go_on), iteration, mask, *following]

        first = out.binary("add", most, -1) if descending else i64(0)
        initial = [literal("i64", lanes.width if diverges else 0, 0), *lanes.like(inst.operands[1:], body.params[1:])]

        def run() -> list[Reg]:
            return out.repeat([first, reaching(first, outer), *initial], step)[2:]

        surely_runs = (inst.operands[0].constant or 0) > 0
        return run() if surely_runs else out.either(out.binary("icmp sgt", most, 0), run, lambda: initial)

    def emit_foreach(self, inst: Inst) -> list[Reg]:
        return Foreach(self, inst).emit()

    def emit_shared(self, inst: Inst) -> None:
        """The addresses are fixed before any code runs."""

    # Saved values

    def emit_frame(self, inst: Inst) -> list[Reg]:
        out = self.out
        table = inst.table
        if not inst.operands:
            return [self.root_frames[table]]
        parent, iteration = map(self.lanes.scalar, inst.operands)
        cell = self.memory.pointer(parent, self.frames.offsets[table])
        size = self.frames.sizes[table]
        owner = out.offset(WORKER, WORKER_BLOCKS) if table.root is ops.SCRATCH_ROOT else self.log

        def grow() -> None:
            grown = out.call("i64", 0, "treadle_grow", WORKER, owner, cell, iteration, i64(size))
            self.leave_if(out.binary("icmp eq", grown, 0))

        out.either(out.binary("icmp uge", iteration, out.load("i64", 0, out.offset(cell, 8))), grow, rare=True)
        return [out.binary("add", out.load("i64", 0, cell), out.binary("mul", iteration, size))]

    def slot_pointer(self, inst: Inst) -> Reg:
        slot = self.memory.pointer(self.lanes.scalar(inst.operands[0]), self.frames.offsets[inst.slot])
        return self.out.offset(slot, self.lane, stored_element(inst.slot.type))

    def emit_save(self, inst: Inst) -> None:
        # Whoever reads the log cannot know that a value was uniform.
        as_scalar = self.lanes.width == 1 or (
            inst.slot.table.root is ops.SCRATCH_ROOT and self.variance.uniform(inst.slot)
        )
        self.out.store(self.lanes.stored(self.lanes.get(inst.operands[1], not as_scalar)), self.slot_pointer(inst))

    def emit_restore(self, inst: Inst) -> list[Reg]:
        return [self.lanes.fetch(self.slot_pointer(inst), inst.results[0])]


def _is_cheap(arm: Block) -> bool:
    if len(arm.body) > MAX_SPECULATED:
        return False
    insts = list(arm.walk())
    return len(insts) <= MAX_SPECULATED and all(i.op.effect is Effect.NONE and i.op is not ops.LOOP for i in insts)
