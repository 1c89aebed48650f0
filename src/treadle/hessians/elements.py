"""Number the elements of a thread, their unknowns and its outputs, in the order in which it comes to them.

A thread is one element. But if its loops only sum up their terms, each iteration is an element of its own, so that a
loop over `n` neighbours gives `n` small blocks, and not one of `n * n` that is nearly empty.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial as bind
from typing import NamedTuple

from treadle.autodiff.activity import find_active
from treadle.hessians.isolation import Isolated
from treadle.ir import ops
from treadle.ir.builder import Builder, Values, zero
from treadle.ir.core import NULL, Block, Inst, Value, const
from treadle.ir.expr import Expr
from treadle.ir.rewriter import Rewriter
from treadle.passes.flow import executed, links, reachable
from treadle.types.scalars import int32, int64, uint64

_LINEAR = (ops.ADD, ops.SUB, ops.NEG, ops.CAST, ops.SELECT, ops.CHECK, ops.MIN, ops.MAX, *ops.ROUNDING.values())
"""Piecewise, in all their operands together."""


class Structure:
    """Where an isolated program loads unknowns and writes outputs, and how its loops fall into elements."""

    def __init__(self, isolated: Isolated) -> None:
        self.program = isolated.program
        block = self.program.block
        self.active = find_active(block, lambda grad: grad is not NULL)
        accesses = [inst for inst in executed(block) if inst.op in ops.MEMORY]
        shared = [inst for inst in accesses if inst.operands[0] not in isolated.local]
        self.loads = {inst for inst in shared if not self.active.isdisjoint(inst.results)}
        self.writes = {inst for inst in shared if inst.op is not ops.LOAD}
        self.has_stores = any(inst.op is ops.STORE for inst in self.writes)
        self.loops = [inst for inst in executed(block) if inst.op is ops.LOOP and _holds(inst, self.loads)]
        """Those that load unknowns."""
        self.repeated: dict[Inst, list[Inst]] = {}
        """For each loop whose iterations are elements, the code before it that each must repeat to have its own."""
        local = {*accesses} - {*shared}
        keeps_unknowns = any(not self.active.isdisjoint(inst.operands) for inst in local)
        if self.loops and not keeps_unknowns and (sums := self._sums()) is not None:
            repeated = {loop: self._inputs_of(loop, sums) for loop in self.loops}
            if not any(_holds(inst, {*self.loops, *local}) for code in repeated.values() for inst in code):
                self.repeated = repeated

    def _sums(self) -> set[Value] | None:
        """The values that mix iterations, or None if any of them has a second derivative."""
        edges: dict[Value, list[Value]] = {value: [] for value in self.active}
        computing = []
        for inst in executed(self.program.block):
            if inst.op in (ops.IF, ops.LOOP):
                pairs = list(links(inst))
            else:
                pairs = [(operand, result) for operand in inst.operands for result in inst.results]
                computing += [] if self.active.isdisjoint(inst.results) else [inst]
            for source, target in pairs:
                if source in self.active and target in self.active:
                    edges[source].append(target)
        carried = self.active & {value for loop in self.loops for value in (*loop.blocks[0].params, *loop.results)}
        sums = reachable(carried, edges)
        return sums if all(self._is_linear_in(inst, sums) for inst in computing) else None

    def _is_linear_in(self, inst: Inst, sums: set[Value]) -> bool:
        if inst.op in _LINEAR or sums.isdisjoint(inst.operands):
            return True
        if inst.op is ops.MUL or inst.op is ops.FMA:
            return sums.isdisjoint(inst.operands[:2]) or not self.active.issuperset(inst.operands[:2])
        return inst.op is ops.DIV and inst.operands[1] not in self.active

    def _inputs_of(self, loop: Inst, sums: set[Value]) -> list[Inst]:
        found: set[Inst] = set()
        pending = loop.blocks[0].free_values()
        while pending:
            value = pending.pop()
            if value in self.active and value not in sums and value.inst is not None and value.inst not in found:
                found.add(value.inst)
                pending += Block((), [value.inst]).free_values()
        return [inst for inst in self.program.block.walk() if inst in found]


def _holds(region: Inst, insts: set[Inst]) -> bool:
    return not insts.isdisjoint(Block((), [region]).walk())


class Counts(NamedTuple):
    """Of one thread, so far."""

    elements: Value
    widest: Value
    """The most unknowns in any element."""
    outputs: Value
    unknowns: Value
    """Those of the current element."""


class Numbering(Rewriter):
    """Copies a program without its writes. Subclasses do something with each unknown and each output."""

    def __init__(self, structure: Structure, builder: Builder | None = None) -> None:
        super().__init__(builder)
        self.structure = structure
        self.counts = Counts(const(int32, 1), zero(int32), zero(int32), zero(int32))
        self.element = zero(int32)
        self._counted = structure.loads | structure.writes
        self._is_repeating = False

    def unknown(self, address: Expr, value: Value) -> Value:
        """Return what stands for the next unknown."""
        return value

    def output(self, address: Expr, value: Value | None, is_store: bool) -> None:
        """The `value` of the next output is None if it is constant."""

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst in self.structure.loads:
            return self._load(inst, operands)
        if inst in self.structure.writes:
            return () if self._is_repeating else self._write(inst, operands)
        if inst.op is ops.IF and _holds(inst, self._counted):
            then, otherwise = (bind(self._counting, block, self.counts) for block in inst.blocks)
            return self._without_counts(self.builder.branch(operands[0], then, otherwise, inst.hint))
        if inst.op is ops.LOOP and _holds(inst, self._counted):
            initial = [*operands[1:], *self.counts]
            return self._without_counts(
                self.builder.loop(operands[0], initial, bind(self._iteration, inst), inst.descending)
            )
        return super().rewrite(inst, operands)

    def _next(self, count: Value) -> Value:
        return self.builder.apply(ops.ADD, count, const(int32, 1))

    def _addresses(self, inst: Inst, operands: Values) -> Sequence[Expr]:
        start = Expr(self.builder, operands[0]).cast(uint64).cast(int64) + operands[2]
        return [start + at for at in inst.field_offsets]

    def _load(self, inst: Inst, operands: Values) -> Values:
        values = list(super().rewrite(inst, [operands[0], NULL, operands[2]]))
        for k, address in enumerate(self._addresses(inst, operands)):
            if inst.results[k] in self.structure.active:
                values[k] = self.unknown(address, values[k])
                self.counts = self.counts._replace(unknowns=self._next(self.counts.unknowns))
        self.counts = self.counts._replace(widest=self.builder.apply(ops.MAX, self.counts.widest, self.counts.unknowns))
        return values

    def _write(self, inst: Inst, operands: Values) -> Values:
        for address, original, value in zip(self._addresses(inst, operands), inst.operands[3:], operands[3:]):
            is_active = original in self.structure.active and operands[1] is not NULL
            if is_active or inst.op is ops.STORE:
                self.output(address, value if is_active else None, inst.op is ops.STORE)
                self.counts = self.counts._replace(outputs=self._next(self.counts.outputs))
        return ()

    def _counting(self, block: Block, counts: Counts, arguments: Values = ()) -> Values:
        self.counts = counts
        return [*self.inline(block, arguments), *self.counts]

    def _without_counts(self, values: Values) -> Values:
        self.counts = Counts(*values[-len(self.counts) :])
        return values[: -len(self.counts)]

    def _iteration(self, loop: Inst, *params: Value) -> Values:
        arguments = self._without_counts(params)
        if loop not in self.structure.repeated:
            return self._counting(loop.blocks[0], self.counts, arguments)
        repeated = self.structure.repeated[loop]
        outer = {result: self.copies[result] for inst in repeated for result in inst.results}
        element, unknowns = self.element, self.counts.unknowns
        self.element = self.counts.elements
        self.counts = self.counts._replace(elements=self._next(self.element), unknowns=zero(int32))
        self._is_repeating = True
        self.inline(Block((), repeated))
        self._is_repeating = False
        results = self.inline(loop.blocks[0], arguments)
        self.element = element
        self.copies.update(outer)
        return [*results, *self.counts._replace(unknowns=unknowns)]
