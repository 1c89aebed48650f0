"""A kernel with tiles. A team of threads runs each block of the launch, and its tiles lie in shared memory.

Outside a `foreach` every thread computes the same values, and only the first has effects.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from treadle.backends.cpu.blocks import MAX_BLOCK_MEMORY
from treadle.backends.cpu.variance import Variance, analyse_foreach
from treadle.backends.cuda.addresses import WIDEST
from treadle.backends.cuda.coarsening import coarsen
from treadle.backends.cuda.frames import Frames
from treadle.backends.cuda.interface import GpuVariant
from treadle.backends.cuda.kernel import Kernel
from treadle.backends.cuda.races import conflicting_groups
from treadle.backends.cuda.target import LARGEST_TEAM, WARP
from treadle.backends.cuda.tensor_cores import use_tensor_cores, warp_product
from treadle.backends.cuda.text import SHARED, i32
from treadle.backends.cuda.warps import warp_total
from treadle.backends.llvm.text import Reg, element_type, i64, literal, stored_element
from treadle.errors import CompileError
from treadle.ir import ops
from treadle.ir.core import Block, Inst, Program, Value
from treadle.passes.accesses import LOCAL
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.flow import storage_of
from treadle.passes.storage import place_storage
from treadle.types.layout import round_up

_STOPPED, _MAILBOX = 0, 16
"""Shared memory starts with a flag, and then the words through which threads pass results."""


def lower_tiles(program: Program, variant: GpuVariant) -> Program:
    """Removing dead code must follow."""
    return coarsen(remove_dead_code(use_tensor_cores(program, variant.target), keep_checks=not variant.is_adjoint))


class BlockKernel(Kernel):
    has_blocks = True

    def __init__(self, program: Program, variant: GpuVariant, frames: Frames) -> None:
        super().__init__(program, variant, frames)
        insts = list(program.block.walk())
        needs = self.needs
        foreaches = [inst for inst in insts if inst.op is ops.FOREACH]
        # A log's layout depends on the team, and an adjoint may have lost the largest `foreach`.
        has_log = ops.LOG_ROOT in frames.tables
        largest = LARGEST_TEAM if has_log else max((math.prod(inst.space.shape) for inst in foreaches), default=1)
        needs.team = min(LARGEST_TEAM, round_up(largest, WARP))
        words = [len(inst.results) * needs.team // WARP for inst in foreaches]
        words += [len(inst.results) for inst in insts if inst.op in ops.MEMORY and self.is_done_once(inst)]
        needs.shared = self.tiles_start = round_up(_MAILBOX + 8 * max(words, default=0), 16)
        self.placement = place_storage(program.block, alignment=WIDEST)
        if (size := self.placement.size) > MAX_BLOCK_MEMORY:
            fact = (
                f"the tiles of `{program.name}` need {size:,} bytes at once, but a block may have {MAX_BLOCK_MEMORY:,}"
            )
            raise CompileError(fact, "Use smaller tiles.")
        if needs.shared + size <= variant.shared_memory:
            needs.shared += size
            self.device.tile_space = SHARED
        else:
            needs.tiles_in_scratch = size
        rounds = {inst.blocks[0].params[0] for inst in foreaches}
        self.round_tables = {
            inst.table for inst in insts if inst.op is ops.FRAME and not rounds.isdisjoint(inst.operands)
        }
        self.iteration: Reg | None = None
        """The number of the current iteration, within a `foreach`."""
        self.has_read = True
        """Whether, since the last barrier, some thread may have read memory that the block writes."""

    def run_launch(self, block: Block) -> None:
        out = self.out
        needs = self.needs
        out.declare_shared()
        start = self.block_scratch() if needs.tiles_in_scratch else i64(self.tiles_start)
        offsets = self.placement.offsets
        self.lanes.define(list(offsets), [out.binary("add", start, at) for at in offsets.values()])
        self.on_first_thread(lambda: out.write(i32(0), self.in_shared(i64(_STOPPED))))
        self.barrier()
        self.has_read = _all_threads_read(block)
        self.deal(block, out.special("ctaid.x"), out.special("nctaid.x"))

    def block(self, block: Block, models: Sequence[Value] = ()) -> list[Reg]:
        had_read = self.has_read
        results = super().block(block, models)
        self.has_read |= had_read  # The block may have been skipped.
        return results

    def emit_loop(self, inst: Inst) -> list[Reg]:
        self.has_read |= _all_threads_read(inst.blocks[0])
        return super().emit_loop(inst)

    def emit_if(self, inst: Inst) -> list[Reg]:
        if all(any(inner.op is ops.FOREACH for inner in arm.body) for arm in inst.blocks):
            self.wait_for_readers()  # Once here, and not in each arm and again after them.
        return super().emit_if(inst)

    def is_done_once(self, inst: Inst) -> bool:
        """Whether one thread does it for the block. Threads that each loaded what other blocks write could diverge."""
        if inst.op not in ops.MEMORY:
            return inst.op is ops.PRINT
        device = self.device
        roots = self.device.roots[inst]
        return not roots.isdisjoint(device.contested & device.read_write) if inst.op is ops.LOAD else roots != {LOCAL}

    def instruction(self, inst: Inst) -> None:
        if self.iteration is None and self.is_done_once(inst):
            self.run_once(inst)
            return
        super().instruction(inst)
        if inst.op is ops.LOAD:
            self.has_read |= bool(storage_of(inst) or self.device.roots[inst] & self.device.read_write)

    def emit_warp_product(self, inst: Inst) -> list[Reg]:
        return warp_product(self.out, inst.target_type, list(map(self.lanes.scalar, inst.operands)))

    def run_once(self, inst: Inst) -> None:
        """The first thread has the effect, and passes its results on."""
        out = self.out
        lanes = self.lanes

        def act() -> None:
            Kernel.instruction(self, inst)
            for position, result in enumerate(inst.results):
                out.write(lanes.stored(lanes.scalar(result)), self.mailbox(position))

        self.wait_for_readers()
        self.on_first_thread(act)
        self.barrier()
        elements = [stored_element(result.type) for result in inst.results]
        passed = [out.read(element, self.mailbox(position)) for position, element in enumerate(elements)]
        lanes.define(inst.results, list(map(lanes.loaded, passed, inst.results)))
        self.has_read = bool(passed)

    def emit_foreach(self, inst: Inst) -> list[Reg]:
        out = self.out
        [body] = inst.blocks
        shape = inst.space.shape
        team = self.needs.team
        count = math.prod(shape)
        sites = len(self.sites)
        in_order = self.choose_patterns(inst)
        sums = [out.variable(literal(element_type(term.type), 0, 0)) for term in body.yields]
        for term, total in zip(body.yields, sums):
            out.store(literal(element_type(term.type), 0, 0), total)

        def iterate(number: Reg) -> None:
            self.iteration = out.binary("sub", i64(count - 1), number) if in_order and inst.space.descending else number
            narrow = out.unravel(out.convert("trunc", self.iteration, "i32"), list(map(i32, shape)))
            indices = [out.convert("zext", index, "i64") for index in narrow]
            self.lanes.define(body.params, [out.binary("udiv", self.iteration, team), *indices])
            for term, value, total in zip(body.yields, self.block(body, body.yields), sums):
                out.store(self.add(term, out.load(value.element, 0, total), value), total)
            self.iteration = None

        self.wait_for_readers()
        if in_order:
            self.on_first_thread(lambda: out.count(i64(0), i64(count), 1, iterate))
        elif count <= team:
            out.either(out.binary("icmp ult", self.lane, count), lambda: iterate(self.lane))
        else:
            out.count(self.lane, i64(count), team, iterate)
        self.post_sums([out.load(element_type(term.type), 0, total) for term, total in zip(body.yields, sums)])
        self.barrier()
        if any(site.fault.stops for site in self.sites[sites:]) or self.may_spin:
            # The tiles now hold anything, on which the others must not go on.
            self.stop_if(out.binary("icmp ne", out.read("i32", self.in_shared(i64(_STOPPED)), volatile=True), 0))
        self.has_read = bool(sums)
        return [self.collect_sum(position, term) for position, term in enumerate(body.yields)]

    def choose_patterns(self, foreach: Inst) -> bool:
        """Return whether one thread must run all iterations, because a gradient depends on their order."""
        device = self.device
        [body] = foreach.blocks
        groups = list(conflicting_groups(foreach, device.roots, self.variant.aliased))
        racing = [group for group in groups if foreach.space.threads or not storage_of(group[0])]
        in_order = self.variant.keeps_order and any(map(_order_matters, racing))
        if in_order:
            self.ordered.append(foreach)
        conflicting = {
            inst for group in groups for inst in group if group in racing or inst.op not in (ops.LOAD, ops.STORE)
        }
        device.conflicting = () if in_order else conflicting
        device.in_warp = Variance()
        analyse_foreach(body, body.params[-1], device.in_warp)
        return in_order

    # Between threads

    def on_first_thread(self, act: Callable[[], None]) -> None:
        self.out.either(self.out.binary("icmp eq", self.lane, 0), act)

    def barrier(self) -> None:
        self.out.barrier()
        self.has_read = False

    def wait_for_readers(self) -> None:
        if self.has_read:
            self.barrier()

    def before_stopping(self) -> None:
        if self.iteration is not None:
            self.out.write(i32(1), self.in_shared(i64(_STOPPED)), volatile=True)
            self.out.fence()

    def in_shared(self, offset: Reg) -> Reg:
        return self.out.pointer(offset, 0, SHARED)

    def mailbox(self, position: int) -> Reg:
        return self.in_shared(i64(_MAILBOX + 8 * position))

    def add(self, term: Value, a: Reg, b: Reg) -> Reg:
        return self.lanes.arithmetic.apply(ops.ADD, term.type, [a, b])

    def post_sums(self, sums: Sequence[Reg]) -> None:
        out = self.out
        warps = self.needs.team // WARP
        if totals := [warp_total(out, own) for own in sums]:
            own = out.binary("mul", out.binary("udiv", self.lane, WARP), 8)

            def post() -> None:
                for position, total in enumerate(totals):
                    out.write(total, out.pointer(own, _MAILBOX + 8 * warps * position, SHARED))

            out.either(out.binary("icmp eq", out.binary("urem", self.lane, WARP), 0), post)

    def collect_sum(self, position: int, term: Value) -> Reg:
        warps = self.needs.team // WARP
        total, *others = (
            self.out.read(element_type(term.type), self.mailbox(warps * position + k)) for k in range(warps)
        )
        for other in others:
            total = self.add(term, total, other)
        return total

    def group_of(self, root: ops.Table) -> Reg:
        return self.unit if root is ops.LOG_ROOT else self.out.special("ctaid.x")

    def copy_of_slot(self, table: ops.Table) -> tuple[Reg, int]:
        """A slot for each round belongs to an iteration, whichever thread runs that. The log has the others once."""
        team = self.needs.team
        owner = table
        while owner.parent is not None and owner not in self.round_tables:
            owner = owner.parent
        if owner.parent is None or self.iteration is None:
            return i64(0) if table.root is ops.LOG_ROOT else self.lane, team
        return self.out.binary("urem", self.iteration, team), team


def _all_threads_read(block: Block) -> bool:
    """Whether a block reads memory outside every `foreach`, as it does to collect the sums of one."""
    return any(
        bool(inst.results) if inst.op in (*ops.MEMORY, ops.FOREACH) else any(map(_all_threads_read, inst.blocks))
        for inst in block.body
    )


def _order_matters(group: Sequence[Inst]) -> bool:
    has_floats = any(value.type.kind == "f" for inst in group for value in inst.results or inst.operands[3:])
    return has_floats and any(inst.op is not ops.ACCUMULATE for inst in group)
