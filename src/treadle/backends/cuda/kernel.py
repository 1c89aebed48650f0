"""A kernel for a GPU: a loop that deals the threads of a launch out to those of the grid.

`kernel(args, setup)` takes the launch's block of arguments and its `Setup`. With a grid of one thread it runs the
launch in order, and an adjoint in reverse. Nothing recurses, so the driver knows the size of each kernel's stack.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from treadle.backends.cpu.emitter import Site
from treadle.backends.cuda.conflicts import ConflictTable, Verdict
from treadle.backends.cuda.frames import Frames
from treadle.backends.cuda.interface import RACE, REPORT_SIZE, TABLE_FULL, GpuVariant, Outcome, Report, Setup
from treadle.backends.cuda.memory import GpuMemory
from treadle.backends.cuda.text import GENERIC, GLOBAL, i32
from treadle.backends.cuda.thread import Thread
from treadle.backends.llvm.text import Reg, i64, stored_element
from treadle.ir import ops
from treadle.ir.calls import called
from treadle.ir.core import Block, Inst, Program, Value
from treadle.types.layout import round_up
from treadle.types.scalars import int64

MAX_BUFFERS_ON_STACK = 256
"""Bytes. The driver reserves a stack for every thread that the GPU can hold, so larger buffers go in the scratch."""


@dataclass
class Needs:
    """What a launch must give a kernel. Sizes are in bytes."""

    arguments: int = 0
    setup: int = 0
    buffers: int = 0
    """The scratch for one thread's buffers."""
    grain: int = 1
    """The bytes that one entry of the conflict table stands for."""
    has_blocks: bool = False
    team: int = 1
    """How many of the GPU's threads run each index of the launch."""
    shared: int = 0
    tiles_in_scratch: int = 0
    """The scratch for one block's tiles, where shared memory is too small for them."""


class Kernel(Thread):
    def __init__(self, program: Program, variant: GpuVariant, log: Sequence[ops.Slot]) -> None:
        super().__init__(variant.target, {f: f"function{k}" for k, f in enumerate(called(program.block))})
        out = self.out
        insts = list(program.block.walk())
        self.variant = variant
        self.device = GpuMemory(out, self.lanes, program, variant.ndim, variant.contested, variant.read_write)
        self.frame_layout = Frames([*log, *(inst.slot for inst in insts if inst.op is ops.SAVE)])
        count = len(Setup._fields)
        self.words = [
            out.argument("i64", "%setup", 8 * k)
            for k in range(count + variant.ndim + 2 * len(self.frame_layout.tables))
        ]
        self.setup = Setup(*self.words[:count])
        self.extents = self.words[count:][: variant.ndim]
        table_words = self.words[count + variant.ndim :]
        self.capacities, self.starts = (dict(zip(self.frame_layout.tables, table_words[k::2])) for k in (0, 1))

        self.block_size = out.special("ntid.x")
        self.lane = out.special("tid.x")
        self.worker = out.binary("add", out.binary("mul", out.special("ctaid.x"), self.block_size), self.lane)
        self.notes: dict[Outcome, list[Reg]] = {}
        """For each outcome that can arise, the variables of its report. A site of -1 means that it has not."""
        self.stop = out.fresh()
        self.ordered: list[Inst] = []
        """Each `foreach` that one thread runs alone."""
        self.may_spin = not variant.is_adjoint and any(i.op in (ops.EXCHANGE, ops.COMPARE_EXCHANGE) for i in insts)
        self.conflict_table = ConflictTable(self.device, program, variant.watched, variant.is_adjoint)
        self.needs = Needs(setup=8 * len(self.words), grain=self.conflict_table.grain)

    def emit(self, block: Block, offsets: Mapping[Value, int]) -> None:
        out = self.out
        params = Block((), block.body).free_values()
        for param in params:
            loaded = out.argument(stored_element(param.type), "%args", offsets[param])
            self.lanes.define([param], [self.lanes.loaded(loaded, param)])
        self.needs.arguments = round_up(max((offsets[param] + param.type._size_ for param in params), default=8), 8)
        self.place_buffers([inst.buffer for inst in block.walk() if inst.op is ops.BUFFER])
        self.run_launch(block)
        out.jump(self.stop)
        out.start(self.stop)
        for outcome, variables in self.notes.items():
            self.report(outcome, [out.load("i64", 0, variable) for variable in variables])
        out.do("ret void")

    def run_launch(self, block: Block) -> None:
        step = self.out.binary("mul", self.out.special("nctaid.x"), self.block_size)
        self.out.count(self.worker, self.setup.threads, step, lambda index: self.run_unit(block, index))

    def run_unit(self, block: Block, index: Reg) -> None:
        out = self.out
        self.unit = (
            out.binary("sub", out.binary("sub", self.setup.threads, 1), index) if self.variant.is_adjoint else index
        )
        position = out.unravel(self.unit, self.extents)
        self.thread = {axis: out.convert("trunc", index, "i32") for axis, index in enumerate(position)}
        self.block(block)

    def instruction(self, inst: Inst) -> None:
        if inst.op not in ops.MEMORY:
            return super().instruction(inst)
        address = self.device.address(inst)
        superseded = self.detect_races(inst, address) if inst in self.conflict_table.kinds else {}
        return self.lanes.define(inst.results, self.device.emit(inst, address, superseded))

    # Outcomes

    def note(self, outcome: Outcome, site: Site, value: Reg, size: Reg) -> None:
        """Keep an outcome in registers, to be reported as the thread ends. Of several warnings the first is kept."""
        out = self.out
        if outcome not in self.notes:
            self.notes[outcome] = [out.variable(i64(-1)) for _ in Report._fields[:-1]]
        variables = self.notes[outcome]

        def keep() -> None:
            for reg, variable in zip((i64(len(self.sites)), self.unit, value, size), variables):
                out.store(reg, variable)

        if site.fault.stops:
            keep()
        else:
            out.either(out.binary("icmp slt", out.load("i64", 0, variables[0]), 0), keep)
        self.sites.append(site)

    def report(self, outcome: Outcome, words: Sequence[Reg]) -> None:
        """Write a `Report` if this thread is the first with the outcome. `words` are its fields but the last."""
        out = self.out
        start = outcome * REPORT_SIZE

        def write() -> None:
            for position, word in enumerate([*words, self.setup.launch]):
                if position == len(words):
                    out.fence("sys")
                out.write(word, out.pointer(self.setup.reports, start + 8 * position), volatile=True)

        def write_if_first() -> None:
            earlier = out.atomic("xchg", out.pointer(self.setup.flags, 4 * outcome), i32(1))
            out.either(out.binary("icmp eq", earlier, 0), write)

        out.either(out.binary("icmp sge", words[0], 0), write_if_first, rare=True)

    def stop_if(self, condition: Reg, before: Callable[[], object] = tuple) -> None:
        out = self.out
        leaving, staying = out.fresh(), out.fresh()
        out.branch(condition, leaving, staying, rare=True)
        out.start(leaving)
        before()
        self.before_stopping()
        out.jump(self.stop)
        out.start(staying)

    def before_stopping(self) -> None:
        """A hook for kernels with tiles, in which a thread that stops must signal the rest of its block."""

    def fail_where(self, failed: Reg, inst: Inst, value: Value, size: Value | None = None) -> None:
        def note() -> None:
            numbers = [
                self.lanes.arithmetic.cast(self.lanes.scalar(x), x.type, int64) if x and x.type.kind in "iu" else i64(0)
                for x in (value, size)
            ]
            self.note(Outcome.STOPPED if inst.fault.stops else Outcome.WARNED, Site(inst.fault, inst.where), *numbers)

        if inst.fault.stops:
            self.stop_if(failed, note)
        else:
            self.out.either(failed, note, rare=True)

    def spend_fuel(self, work: Reg | int) -> None:
        """A thread that has stopped may hold the lock for which this loop waits."""
        if self.may_spin:
            flag = self.out.read("i32", self.out.pointer(self.setup.flags, 4 * Outcome.STOPPED), volatile=True)
            self.stop_if(self.out.binary("icmp ne", flag, 0))

    def detect_races(self, inst: Inst, address: Reg) -> dict[int, Reg]:
        """Record an op in the conflict table. Return, by their positions, whether to skip its scalars."""
        out = self.out
        site = Site(RACE, inst.where)
        verdicts = self.conflict_table.record(inst, address, self.unit, self.setup)

        def has_flag(verdict: Reg, flag: Verdict) -> Reg:
            return out.binary("icmp ne", out.binary("and", verdict, int(flag)), 0)

        def note_if(flag: Verdict, outcome: Outcome) -> None:
            out.either(has_flag(overall, flag), partial(self.note, outcome, site, i64(0), i64(0)), rare=True)

        overall = reduce(partial(out.binary, "or"), verdicts.values())
        note_if(Verdict.RACED, Outcome.RACED)
        if not self.conflict_table.is_priority_write(inst):
            return {}
        note_if(Verdict.CONTESTED, Outcome.CONTESTED)
        first = next(iter(verdicts.values()))  # The other fields of a struct go with its first float.
        return {k: has_flag(verdicts.get(k, first), Verdict.SUPERSEDED) for k in range(len(inst.field_offsets))}

    # Buffers and saved values

    def block_scratch(self) -> Reg:
        """Where the scratch of this block of the grid starts. Its tiles come first, and then each thread's buffers."""
        out = self.out
        needs = self.needs
        size = out.binary("add", out.binary("mul", self.block_size, needs.buffers), needs.tiles_in_scratch)
        return out.binary("add", self.setup.buffers, out.binary("mul", out.special("ctaid.x"), size))

    def place_buffers(self, buffers: Sequence[ops.Buffer]) -> None:
        out = self.out
        offsets = {}
        size = 0
        for buffer in dict.fromkeys(buffers):
            offsets[buffer] = size
            size += round_up(buffer.size, 8)
        if not offsets:
            return
        if is_on_stack := size <= MAX_BUFFERS_ON_STACK and not self.device.mixes_buffers:
            start = out.convert("ptrtoint", out.alloca(f"[{size} x i8]"), "i64")
        else:
            self.needs.buffers = size
            start = out.binary("add", self.block_scratch(), self.needs.tiles_in_scratch)
            start = out.binary("add", start, out.binary("mul", self.lane, size))
        space = GENERIC if is_on_stack else GLOBAL
        out.count(start, out.binary("add", start, size), 8, lambda at: out.write(i64(0), out.pointer(at, 0, space)))
        self.buffers = {buffer: out.binary("add", start, offset) for buffer, offset in offsets.items()}

    def emit_buffer(self, inst: Inst) -> list[Reg]:
        return [self.buffers[inst.buffer]]

    def emit_frame(self, inst: Inst) -> list[Reg]:
        out = self.out
        table = inst.table
        if not inst.operands:
            return [i64(0)]
        parent, iteration = map(self.lanes.scalar, inst.operands)
        capacity = self.capacities[table]
        site = Site(TABLE_FULL, inst.where)
        number = i64(self.frame_layout.tables.index(table))
        self.stop_if(
            out.binary("icmp uge", iteration, capacity), lambda: self.note(Outcome.STOPPED, site, number, iteration)
        )
        return [out.binary("add", out.binary("mul", parent, capacity), iteration)]

    def slot_pointer(self, inst: Inst) -> Reg:
        out = self.out
        setup = self.setup
        slot = inst.slot
        is_logged = slot.table.root is ops.LOG_ROOT
        memory, lanes = (setup.log, setup.log_lanes) if is_logged else (setup.scratch, setup.scratch_lanes)
        within = out.binary("add", self.starts.get(slot.table, i64(0)), self.frame_layout.offsets[slot])
        frame = out.binary("mul", self.lanes.scalar(inst.operands[0]), self.frame_layout.sizes[slot.table])
        row = out.binary("add", memory, out.binary("mul", out.binary("add", frame, within), lanes))
        own = out.binary("mul", self.copy_of_slot(slot.table), slot.type._size_)
        return out.pointer(out.binary("add", row, own))

    def copy_of_slot(self, table: ops.Table) -> Reg:
        """Which of the copies that lie side by side is this thread's."""
        return self.unit if table.root is ops.LOG_ROOT else self.worker

    def emit_save(self, inst: Inst) -> None:
        self.out.write(self.lanes.stored(self.lanes.scalar(inst.operands[1])), self.slot_pointer(inst))

    def emit_restore(self, inst: Inst) -> list[Reg]:
        [result] = inst.results
        return [self.lanes.loaded(self.out.read(stored_element(result.type), self.slot_pointer(inst)), result)]
