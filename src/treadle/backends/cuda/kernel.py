"""A kernel for a GPU, which runs one thread of the launch on each of its own, or deals them out in a loop.

`kernel(args, setup)` takes the launch's block of arguments and its `Setup`. With a grid of one thread the loop runs the
launch in order, and an adjoint in reverse. Nothing recurses, so the driver knows the size of each kernel's stack.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

from treadle.backends.cpu.emitter import Site
from treadle.backends.cuda.frames import Frames
from treadle.backends.cuda.interface import GpuVariant, Needs, Outcome, Place, Setup
from treadle.backends.cuda.memory import GpuMemory
from treadle.backends.cuda.outcomes import Outcomes
from treadle.backends.cuda.saving import Saving
from treadle.backends.cuda.target import WARP
from treadle.backends.cuda.text import GENERIC, GLOBAL
from treadle.backends.cuda.thread import Thread
from treadle.backends.cuda.watching import Watcher
from treadle.backends.llvm.text import Reg, i64, literal, stored_element
from treadle.ir import ops
from treadle.ir.builder import zero
from treadle.ir.calls import called
from treadle.ir.core import Block, Inst, Program, Value
from treadle.types.layout import round_up
from treadle.types.scalars import int32, int64

MAX_BUFFERS_ON_STACK = 256
"""Bytes. The driver reserves a stack for every thread that the GPU can hold, so larger buffers go in the scratch."""


class Kernel(Thread):
    has_blocks: ClassVar = False

    def __init__(self, program: Program, variant: GpuVariant, frames: Frames) -> None:
        super().__init__(variant.target, {f: f"function{k}" for k, f in enumerate(called(program.block))})
        out = self.out
        self.variant = variant
        self.needs = Needs(has_blocks=self.has_blocks)
        self.device = GpuMemory(out, self.lanes, program, variant)
        self.setup = Setup(*self._setup_words(len(Setup._fields)))
        self.extents = [self._setup_words(3) for _ in range(variant.ndim)]
        places = {table: Place(*self._setup_words(len(Place._fields))) for table in frames.tables}
        self.saving = Saving(out, frames, places)
        self.outcomes = Outcomes(out, self.setup, self.sites)
        self.watcher = Watcher(self.device, self.outcomes, program, variant, self.needs) if variant.watched else None

        self.counter = "i64" if variant.has_many_threads else "i32"
        """The type in which the threads of the launch are counted."""
        self.block_size = out.special("ntid.x")
        self.lane = out.special("tid.x")
        block, size, lane = (out.special(name, self.counter) for name in ("ctaid.x", "ntid.x", "tid.x"))
        self.worker = out.binary("add", out.binary("mul", block, size), lane)
        self.stop = out.fresh()
        self.ordered: list[Inst] = []
        """Each `foreach` that one thread runs alone."""
        swaps = any(inst.op in (ops.EXCHANGE, ops.COMPARE_EXCHANGE) for inst in program.block.walk())
        self.may_spin = swaps and not (variant.is_adjoint or variant.only_inspects)
        self._loops: list[Inst] = []

    def _setup_words(self, count: int) -> list[Reg]:
        start = self.needs.setup
        self.needs.setup += 8 * count
        return [self.out.argument("i64", "%setup", at) for at in range(start, self.needs.setup, 8)]

    def emit(self, block: Block, offsets: Mapping[Value, int]) -> None:
        out = self.out
        params = Block((), block.body).free_values()
        for param in params:
            loaded = out.argument(stored_element(param.type), "%args", offsets[param])
            self.lanes.define([param], [self.lanes.loaded(loaded, param)])
        self.needs.arguments = round_up(max((offsets[param] + param.type._size_ for param in params), default=8), 8)
        if not self.variant.only_inspects:
            self.place_buffers([inst.buffer for inst in block.walk() if inst.op is ops.BUFFER])
        self.run_launch(block)
        out.jump(self.stop)
        out.start(self.stop)
        self.outcomes.report_notes(self.counter)
        if self.watcher:
            self.watcher.finish(self.worker)
        out.do("ret void")

    def run_launch(self, block: Block) -> None:
        out = self.out
        variant = self.variant
        may_have_fewer_workers = self.needs.buffers or self.saving.frames.needs_scratch or variant.has_many_threads
        if may_have_fewer_workers or variant.is_serial or variant.watched:
            self.deal(block, self.worker, out.binary("mul", out.special("nctaid.x"), self.block_size))
        else:
            threads = out.convert("trunc", self.setup.threads, self.counter)
            out.either(out.binary("icmp ult", self.worker, threads), lambda: self.run_unit(block, self.worker))

    def deal(self, block: Block, own: Reg, step: Reg) -> None:
        """Run every unit whose number is `own` plus a multiple of `step`."""
        out = self.out
        own, step, threads = (out.convert("trunc", x, self.counter) for x in (own, step, self.setup.threads))
        if self.watcher:
            own, step = self.watcher.share(own, step, threads)

        def run(index: Reg) -> None:
            is_reversed = self.variant.is_adjoint and (self.variant.is_serial or self.watcher)
            self.run_unit(block, out.binary("sub", out.binary("sub", threads, 1), index) if is_reversed else index)

        out.count(own, threads, step, run)

    def run_unit(self, block: Block, unit: Reg) -> None:
        out = self.out
        self.unit = unit
        if self.variant.has_many_threads:
            position = out.unravel(unit, [extent for extent, _, _ in self.extents])
        else:
            position = out.unravel_by_multiplying(unit, self.extents)
        self.thread = {axis: out.convert("trunc", index, "i32") for axis, index in enumerate(position)}
        self.block(block)

    def instruction(self, inst: Inst) -> None:
        watcher = self.watcher
        addresses = self.device.addresses
        if watcher and watcher.leaves_out(inst):
            if inst in watcher.table.kinds:
                watcher.watch(inst, addresses.of(inst), self.unit)
            self.lanes.define(inst.results, [self.lanes.scalar(zero(x.type)) for x in inst.results])
        elif inst.op in ops.MEMORY:
            address = addresses.of(inst)
            superseded = watcher.watch(inst, address, self.unit) if watcher and inst in watcher.table.kinds else []
            self.lanes.define(inst.results, self.device.emit(inst, address, superseded))
        else:
            super().instruction(inst)
            addresses.note_sum(inst)

    def emit_index(self, inst: Inst) -> list[Reg]:
        position, _ = self.offsets.checked(inst, lambda failed: self.fail_where(failed, inst, *inst.operands[1:3]))
        return [self.device.addresses.index(inst, position)]

    # Outcomes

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
        shown = [x if x and x.type.kind in "iu" else None for x in (value, size)]
        dtype = int32 if all(x is None or x.type is int32 for x in shown) else int64

        def note() -> None:
            cast = self.lanes.arithmetic.cast
            numbers = [
                cast(self.lanes.scalar(x), x.type, dtype) if x else literal(f"i{dtype.bits}", 0, 0) for x in shown
            ]
            outcome = Outcome.STOPPED if inst.fault.stops else Outcome.WARNED
            self.outcomes.note(outcome, Site(inst.fault, inst.where), self.unit, *numbers)

        if inst.fault.stops:
            self.stop_if(failed, note)
        else:
            self.out.either(failed, note, rare=True)

    def emit_loop(self, inst: Inst) -> list[Reg]:
        self._loops.append(inst)
        results = super().emit_loop(inst)
        self._loops.pop()
        return results

    def spend_fuel(self, work: Reg | int) -> None:
        """A thread that has stopped may hold the lock for which this loop waits."""
        if self.may_spin and any(map(self.device.sees_other_threads, self._loops[-1].blocks[0].walk())):
            self.stop_if(self.outcomes.has_any_thread(Outcome.STOPPED))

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
        if not inst.operands:
            return [self.out.convert("zext", self.group_of(inst.table), "i64")]

        def note(outcome: Outcome, site: Site, value: Reg, size: Reg) -> None:
            self.outcomes.note(outcome, site, self.unit, value, size)

        parent, iteration = map(self.lanes.scalar, inst.operands)
        return [self.saving.frame(inst, parent, iteration, note, self.stop_if)]

    def group_of(self, root: ops.Table) -> Reg:
        return self.out.binary("udiv", self.unit if root is ops.LOG_ROOT else self.worker, WARP)

    def copy_of_slot(self, table: ops.Table) -> tuple[Reg, int]:
        """Which of the copies that lie side by side is this thread's, and how many there are."""
        return self.out.binary("urem", self.unit if table.root is ops.LOG_ROOT else self.worker, WARP), WARP

    def slot_pointer(self, inst: Inst) -> Reg:
        return self.saving.pointer(inst.slot, self.lanes.scalar(inst.operands[0]), *self.copy_of_slot(inst.slot.table))

    def emit_save(self, inst: Inst) -> None:
        self.out.write(self.lanes.stored(self.lanes.scalar(inst.operands[1])), self.slot_pointer(inst))

    def emit_restore(self, inst: Inst) -> list[Reg]:
        [result] = inst.results
        return [self.lanes.loaded(self.out.read(stored_element(result.type), self.slot_pointer(inst)), result)]
