"""Loop fission: split the threads' code at each barrier, and make each phase a `foreach` over the block's threads.

Uniform work stays outside, and runs once. A varying value that a later phase needs is rematerialised there if it is
index arithmetic, and otherwise goes through a spill: an allocation in the block's memory with an element per thread.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial as bind

from treadle.errors import CompileError
from treadle.ir import ops
from treadle.ir.builder import Builder, Values, zero
from treadle.ir.core import NULL, TRUE, Block, Inst, Op, Program, Value, const
from treadle.ir.expr import Expr
from treadle.ir.rewriter import Rewriter
from treadle.passes.flow import count_uses
from treadle.passes.uniformity import COLLECTIVE, Runner, Uniformity, is_index_arithmetic, may_spin, memory_of, within
from treadle.types.scalars import int64, pointer

MAX_REMATERIALISED_DEPTH = 24
"""The longest chain of instructions that is rematerialised."""

DIVERGED = ops.Fault(RuntimeError, "only some threads of the block reach this tile operation, which needs them all")

# Steps of the threads' code that exist only here. `_Splitter.spill_of` has the `(data, grad)` that each one uses.
_GET, _PUT, _ADD = Op("get"), Op("put"), Op("add_to")
_AGREE = Op("agree", attribute=ops.Fault)
"""Check that the operand equals the first thread's, which `_Splitter.expected` has, or report `fault`."""


def split_threads(
    program: Program, block_dim: int, private: Collection[Value], absent: Callable[[Builder], Value]
) -> Program:
    """`private` holds the memory that no two threads share. `absent` emits how many threads the block lacks."""
    return _Splitter(program, block_dim, private, absent).run(program)


class _Splitter(Rewriter):
    """As a rewriter, this copies what the block does once."""

    def __init__(
        self, program: Program, block_dim: int, private: Collection[Value], absent: Callable[[Builder], Value]
    ) -> None:
        super().__init__()
        self.block_dim = block_dim
        self.analysis = Uniformity(program.block, private)
        self.varying = self.analysis.varying
        self.uses = count_uses(Block((), program.block.body))
        self.present = (block_dim - Expr(self.builder, absent(self.builder))).value
        self.pending: list[Inst] = []
        """What every thread has to do before the next barrier."""
        self.pending_memory: dict[Value | None, bool] = {}
        """Whether that writes, for each tile that it touches and for None, which stands for all arrays."""
        self.spills: dict[Value, Values] = {}
        self.spill_of: dict[Inst, Values] = {}
        self.expected: dict[Inst, Value] = {}
        self.depths: dict[Value, int] = {}
        """For each value that is rematerialised, the length of its chain."""

    def run(self, program: Program) -> Program:
        self.builder.block.params = program.block.params
        self.split(program.block)
        self.flush()
        return Program(program.name, self.builder.finish())

    def split(self, block: Block) -> None:
        for inst in block.body:
            self.builder.where = inst.where
            runner = self.analysis.runners[inst]
            if runner is Runner.THREADS:
                self.defer(inst)
                continue
            if runner is Runner.TOGETHER or inst.op in (ops.FOREACH, ops.BARRIER) or self.must_wait(inst):
                self.flush()
            if runner is Runner.TOGETHER or inst.op in (ops.FOREACH, ops.SAME):
                self.copies.update(getattr(self, f"split_{inst.op.name}")(inst))
            elif inst.op is not ops.BARRIER:
                self.copies.update(zip(inst.results, self.rewrite(inst, self.current(inst.operands))))

    # The threads' code

    def must_wait(self, inst: Inst) -> bool:
        touched = memory_of(inst)
        pending = self.pending_memory
        return any(allocation in pending and (writes or pending[allocation]) for allocation, writes in touched.items())

    def defer(self, inst: Inst) -> None:
        written = {write.operands[0] for write in self.analysis.tile_writes(inst)}
        if written and may_spin(Block((), [*self.pending, inst])):
            written.clear()  # A barrier would separate a lock from its release.
        if not written.isdisjoint(self.pending_memory):
            self.flush()
        self.pending.append(inst)
        for allocation, writes in memory_of(inst).items():
            self.pending_memory[allocation] = writes or self.pending_memory.get(allocation, False)
        if is_index_arithmetic(inst):
            chain = [self.depths.get(operand, math.inf) for operand in inst.operands if operand in self.varying]
            if (depth := 1 + max(chain, default=0)) <= MAX_REMATERIALISED_DEPTH:
                self.depths[inst.results[0]] = int(depth)
        if written:
            self.flush()

    def flush(self) -> None:
        if not (insts := self.pending):
            return
        self.pending = []
        self.pending_memory = {}
        phase = Block((), insts)
        own_uses = count_uses(phase)
        for inst in list(insts):
            for value in inst.results:
                if self.uses[value] > own_uses[value] and value not in self.depths:
                    if value.type is pointer and any(inner.op is ops.BUFFER for inner in phase.walk()):
                        fact = "a local array that a branch chooses cannot be kept across a tile operation"
                        raise CompileError(fact, positions=[inst.where] if inst.where else [])
                    insts.append(self.transfer(_PUT, value, self.spills.setdefault(value, self.new_spill(value))))

        def body(_: Value, lane: Value) -> Values:
            is_present = TRUE if self.present.constant else self.builder.apply(ops.LT, lane, self.present)
            return self.builder.branch(is_present, lambda: _Thread(self, lane).perform(phase))

        self.builder.foreach(ops.IterationSpace((self.block_dim,), serial=may_spin(phase), threads=True), body)

    def new_spill(self, like: Value) -> Values:
        return self.builder.shared(ops.Storage(self.block_dim, like.type._size_, ((0, like.type),)))

    def transfer(self, op: Op, value: Value, spill: Values) -> Inst:
        inst = Inst(op, (), [value]) if op is _GET else Inst(op, [value], ())
        self.spill_of[inst] = spill
        return inst

    def move(self, op: Op, values: Iterable[Value], spills: Iterable[Values]) -> None:
        self.pending += [self.transfer(op, value, spill) for value, spill in zip(values, spills)]

    def checked_uniform(self, value: Value, fault: ops.Fault, region: Inst | None = None) -> Value:
        """The first thread's value, with a check that all others have the same. A failure points into the `region`."""
        if value not in self.varying:
            return self.current([value])[0]
        self.flush()
        first = _Thread(self, zero(int64)).fetch(value)
        culprits = [inner.where for inner in within(region) if inner.op in COLLECTIVE and inner.where] if region else []
        check = Inst(_AGREE, [value], (), fault, where=culprits[0] if culprits else self.builder.where)
        self.expected[check] = first
        self.pending.append(check)
        self.flush()
        return first

    # Collective instructions. Each method returns what stands for the uniform results.

    def split_same(self, inst: Inst) -> Iterable[tuple[Value, Value]]:
        return [(inst.results[0], self.checked_uniform(inst.operands[0], inst.fault))]

    def split_foreach(self, inst: Inst) -> Iterable[tuple[Value, Value]]:
        """Iteration `k`, counted row by row, sees the values of the thread `k % block_dim`."""
        [block] = inst.blocks
        shape = inst.space.shape
        if nested := next((inner for inner in block.walk() if inner.op in COLLECTIVE), None):
            positions = [where for where in (inst.where, nested.where) if where]
            raise CompileError("a function that is applied to elements cannot use tile operations", positions=positions)

        def body(*params: Value) -> Values:
            lane = Expr(self.builder, zero(int64))
            for index, extent in zip(params[1:], shape):
                lane = lane * extent + index
            lane = lane if math.prod(shape) <= self.block_dim else lane.apply(ops.REM, self.block_dim)
            lane = lane if self.present.constant else lane.apply(ops.REM, self.present)
            return _Thread(self, lane.value).perform(block, params)

        return zip(inst.results, self.builder.foreach(inst.space, body))

    def split_if(self, inst: Inst) -> Iterable[tuple[Value, Value]]:
        condition = self.checked_uniform(inst.operands[0], DIVERGED, inst)
        varying, uniform = self.partition(inst.results)
        spills = [self.spills.setdefault(inst.results[k], self.new_spill(inst.results[k])) for k in varying]
        then, otherwise = (bind(self.finish, arm, varying, spills, uniform) for arm in inst.blocks)
        return zip([inst.results[k] for k in uniform], self.builder.branch(condition, then, otherwise, inst.hint))

    def split_loop(self, inst: Inst) -> Iterable[tuple[Value, Value]]:
        limit = self.checked_uniform(inst.operands[0], DIVERGED, inst)
        [block] = inst.blocks
        varying, uniform = self.partition(block.params)
        spills = [self.spills.setdefault(inst.results[k], self.new_spill(inst.results[k])) for k in varying]
        self.move(_PUT, [inst.operands[k] for k in varying], spills)
        self.flush()

        def body(*params: Value) -> Values:
            self.copies.update(zip([block.params[k] for k in uniform], params))
            self.move(_GET, [block.params[k] for k in varying], spills)
            carried = self.finish(block, varying, spills, uniform[1:])
            return [self.checked_uniform(block.yields[0], DIVERGED, inst), *carried]

        results = self.builder.loop(limit, self.current([inst.operands[k] for k in uniform[1:]]), body, inst.descending)
        return zip([inst.results[k] for k in uniform], results)

    def split_custom(self, inst: Inst) -> Iterable[tuple[Value, Value]]:
        """Arguments and results pass through spills, and so the rule finds their adjoints in the spills' gradients."""
        inputs, outputs = list(map(self.new_spill, inst.operands)), list(map(self.new_spill, inst.results))
        self.spills.update(zip(inst.results, outputs))
        self.move(_PUT, inst.operands, inputs)
        self.flush()
        blocks = []
        for block in inst.blocks:
            self.builder.forget_memory()
            with self.builder.nested() as copy:
                if block is inst.blocks[2]:
                    seeds = [(grad, NULL) for (_, grad), y in zip(outputs, inst.results) if y.type.kind == "f"]
                    self.move(_GET, block.params, seeds)
                    self.split(block)
                    self.move(_ADD, block.yields, [(grad, NULL) for _, grad in inputs])
                    self.flush()
                else:
                    self.finish(block, range(len(block.yields)), outputs, ())
            blocks.append(copy)
        self.builder.where = inst.where
        self.builder.append(ops.CUSTOM, (), (), inst.rules, blocks)
        return ()

    def split_gradient(self, inst: Inst) -> Iterable[tuple[Value, Value]]:
        fact = "`grad` cannot take a function that uses tile operations"
        raise CompileError(fact, positions=[inst.where] if inst.where else [])

    def partition(self, values: Values) -> tuple[list[int], list[int]]:
        """The positions of the varying values, and of the uniform ones."""
        varying = [k for k, value in enumerate(values) if value in self.varying]
        return varying, [k for k in range(len(values)) if k not in varying]

    def finish(self, block: Block, varying: Sequence[int], spills: Sequence[Values], uniform: Sequence[int]) -> Values:
        """Emit a block, with some of its yields going to spills, and return the others."""
        self.split(block)
        self.move(_PUT, [block.yields[k] for k in varying], spills)
        self.flush()
        return self.current([block.yields[k] for k in uniform])


class _Thread(Rewriter):
    """Copies code as the thread at `lane` runs it."""

    def __init__(self, splitter: _Splitter, lane: Value) -> None:
        super().__init__(splitter.builder)
        self.splitter = splitter
        self.lane = lane

    def perform(self, block: Block, arguments: Values = ()) -> Values:
        for value in block.free_values():
            self.fetch(value)
        return self.inline(block, arguments)

    def fetch(self, value: Value) -> Value:
        """Make a value from earlier code available."""
        splitter = self.splitter
        if value in self.copies:
            pass
        elif value in splitter.depths and value.inst:
            [self.copies[value]] = self.rewrite(value.inst, list(map(self.fetch, value.inst.operands)))
        elif value in splitter.varying:
            [self.copies[value]] = self.access(ops.LOAD, splitter.spills[value], value)
        else:
            [self.copies[value]] = splitter.current([value])
        return self.copies[value]

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is ops.LANE:
            return [self.lane]
        if inst.op is _GET:
            return self.access(ops.LOAD, self.splitter.spill_of[inst], inst.results[0])
        if inst.op is _PUT or inst.op is _ADD:
            return self.access(
                ops.STORE if inst.op is _PUT else ops.ACCUMULATE, self.splitter.spill_of[inst], operands[0]
            )
        if inst.op is _AGREE:
            first = self.splitter.expected[inst]
            own = Expr(self.builder, operands[0])
            agrees = own.apply(ops.EQ, first)
            if inst.fault is DIVERGED and own.type is int64:  # No loop runs for a limit below 1.
                agrees = own.apply(ops.MAX, 0).apply(ops.EQ, own.like(first).apply(ops.MAX, 0))
            agrees.apply(ops.CHECK, TRUE, attr=inst.fault)
            return ()
        return super().rewrite(inst, operands)

    def access(self, op: Op, spill: Values, value: Value) -> Values:
        offset = self.builder.apply(ops.MUL, self.lane, const(int64, value.type._size_))
        if op is ops.LOAD:
            return self.builder.effect(op, (*spill, offset), (0,), [value.type])
        return self.builder.effect(op, (*spill, offset, value), (0,))
