"""Give a program the derivatives of its neighbours, in the threads whose decompositions have close values.

The thread's own code stays as it is. What depends on the factors is noted, until some of it *leaves*: for memory, or
for another decomposition. Then one rare branch evaluates the noted code at the neighbours, and what leaves borrows
their derivative. That is right only for a smooth function of the matrix. Any other keeps its own derivative, with a
warning if the gap is too small for that.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial as bind
from functools import reduce
from typing import NamedTuple

from treadle.autodiff.spectral.evaluation import Evaluator, unmoved
from treadle.autodiff.spectral.neighbours import Gaps, Nearby, Neighbourhood
from treadle.autodiff.spectral.rules import matrix_of
from treadle.autodiff.spectral.uses import Uses, is_unsplit
from treadle.ir import ops
from treadle.ir.builder import Values, zero
from treadle.ir.core import Block, Inst, Program, Value
from treadle.ir.expr import Expr
from treadle.ir.matmul import in_rows
from treadle.ir.rewriter import Rewriter
from treadle.passes.dead_code import remove_dead_code
from treadle.passes.flow import count_uses
from treadle.types.scalars import float64

_UNDERFLOW = 1e-30
_IMPURE = {
    *ops.MEMORY,
    *ops.OUTPUT,
    ops.SAVE,
    ops.RESTORE,
    ops.FRAME,
    ops.BUFFER,
    ops.FACTORS,
    ops.FOREACH,
    ops.GRADIENT,
}


def decomposes(block: Block) -> bool:
    return any(map(is_unsplit, block.walk()))


def split_close_values(program: Program, order: int) -> Program:
    """Return a program with the same values, whose derivatives up to `order` are right at close values."""
    splitter = _Splitter(Uses(program.block), order)
    params = program.block.params
    splitter.builder.block.params = params
    return remove_dead_code(Program(program.name, splitter.builder.finish(splitter.closed(program.block, params))))


class _Known(NamedTuple):
    """What a rare branch has left of a float."""

    nearby: Nearby = Nearby(*[zero(float64)] * len(Nearby._fields))
    gaps: Gaps = Gaps()


class _Splitter(Rewriter):
    def __init__(self, uses: Uses, order: int) -> None:
        super().__init__()
        self.verbatim = Rewriter(self.builder)
        self.verbatim.copies = self.copies
        self.uses = uses
        self.order = order
        self.has_vectors = any(map(uses.has_vectors, uses.factors))
        self.moved: set[Value] = set()
        """The floats that differ at the neighbours."""
        self.known: dict[Value, _Known] = {}
        self.noted: list[Inst] = []
        """What has been emitted for the thread, and not yet for its neighbours."""
        self.neighbourhoods: dict[Inst, Neighbourhood] = {}

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if is_unsplit(inst):
            return self.decomposition(inst, self.leave(inst.operands, is_read_back=True))
        used = Block((), [inst]).free_values() if inst.blocks else inst.operands
        is_moved = not self.moved.isdisjoint(used)
        if not (is_moved or any(map(decomposes, inst.blocks))):
            return self.verbatim.rewrite(inst, operands)
        if _IMPURE.isdisjoint(inner.op for inner in Block((), [inst]).walk()):
            if dependent := self.dependent(inst.results):
                self.moved.update(dependent)
                self.noted.append(inst)
            return self.verbatim.rewrite(inst, operands)
        if inst.op is ops.IF or inst.op is ops.LOOP:
            self.evaluate()
            operands = self.current(inst.operands)
            return self.branch(inst, operands) if inst.op is ops.IF else self.loop(inst, operands)
        left = self.leave(used, inst in self.uses.read_back or bool(inst.blocks))
        with self.scope():
            own = self.current(used)
            self.copies.update(zip(used, left))
            self.moved.difference_update(used)
            results = (
                self.foreach(inst) if inst.op is ops.FOREACH else super().rewrite(inst, self.current(inst.operands))
            )
            self.copies.update(zip(used, own))
        return results

    def dependent(self, values: Values) -> list[Value]:
        return [value for value in values if value in self.uses.dependent]

    def decomposition(self, inst: Inst, operands: Values) -> Values:
        # The values alone have a first derivative that divides by no gap.
        if self.order > 1 or self.uses.has_vectors(inst):
            self.neighbourhoods[inst] = Neighbourhood(self.builder, inst, operands, self.order, self.uses.usage(inst))
            self.moved.update(inst.results)
            self.noted.append(inst)
        results = [Value(result.type) for result in inst.results]
        return self.builder.append(inst.op, operands, results, inst.decomposition._replace(is_split=True))

    # The rare branch

    def leave(self, values: Values, is_read_back: bool = False) -> Values:
        """Return what stands for some values where neighbours cannot follow."""
        leaving = [value for value in dict.fromkeys(values) if value in self.moved]
        left = dict(zip(leaving, self.evaluate(leaving, is_read_back))) if leaving else {}
        return [left.get(value, own) for value, own in zip(values, self.current(values))]

    def evaluate(self, leaving: Values = (), is_read_back: bool = False) -> Values:
        """Evaluate what is noted at the neighbours, and return what stands for the values that are `leaving`."""
        builder = self.builder
        code = Block((), self.noted, leaving)
        self.noted = []
        if not (code.body or leaving):
            return ()
        inputs = {value: self.known[value] for value in code.free_values() if value in self.known}
        sources = {inst: self.neighbourhoods[inst] for inst in code.body if inst.op is ops.FACTORS}
        nears = {inst: neighbourhood.is_near() for inst, neighbourhood in sources.items()}
        found = dict.fromkeys([*(known.gaps for known in inputs.values()), *map(Gaps, nears.values())])
        gaps = reduce(lambda a, b: a.merged(builder, b), found, Gaps())
        defined = [result for inst in code.body for result in self.dependent(inst.results)]
        # Code may mix the factors with their matrix, which must then be the neighbour's too.
        matrices = [x for inst in sources for x in matrix_of(inst, inst.operands) if x.constant is None]
        matrices = [x for x in matrices if x not in self.moved]
        within = count_uses(code)
        kept = [value for value in dict.fromkeys([*defined, *matrices]) if self.uses.counts[value] > within[value]]
        finished = [value for value in kept if value in self.uses.finished and value in defined]
        kept = [value for value in kept if value not in finished]
        lent = [*leaving, *finished]

        def rare() -> Values:
            evaluator = Evaluator(builder, self.copies, self.uses.partners)
            evaluator.nearby = {value: self.recalled(value, known, gaps) for value, known in inputs.items()}
            whole = gaps
            where = builder.where
            for inst in code.body:
                builder.where = inst.where
                if inst in sources:
                    matrix, factors, own = sources[inst].emit(gaps.near)
                    evaluator.nearby.update(pair for pair in zip(inst.operands, matrix) if pair[0] in matrices)
                    evaluator.nearby.update(zip(inst.results, factors))
                    whole = whole.merged(builder, own)
                else:
                    evaluator.follow(inst)
            builder.where = where
            left = [self.borrowed(value, evaluator.at(value), whole, is_read_back) for value in lent]
            return [*whole[1:], *left, *evaluator.listed(kept)]

        def usual() -> Values:
            return [*gaps[1:], *self.current(lent), *_Known().nearby * len(kept)]

        close, lost, tolerance, *results = builder.branch(gaps.near, rare, usual, ops.Hint.RARE)
        for value, parts in zip(kept, in_rows(results[len(lent) :], len(Nearby._fields))):
            self.known[value] = _Known(Nearby(*parts), Gaps(gaps.near, close, lost, tolerance))
        self.copies.update(zip(finished, results[len(leaving) :]))
        self.moved.difference_update(finished)
        return results[: len(leaving)]

    def recalled(self, value: Value, known: _Known, gaps: Gaps) -> Nearby:
        """The branch that computed a value may have been skipped, if this one also serves another decomposition."""
        if known.gaps.near is gaps.near:
            return known.nearby
        own = unmoved(self.builder, self.copies.get(value, value))
        return Nearby(*(self.builder.apply(ops.SELECT, known.gaps.near, *pair) for pair in zip(known.nearby, own)))

    def borrowed(self, value: Value, nearby: Nearby, gaps: Gaps, is_read_back: bool) -> Value:
        own = Expr(self.builder, self.copies[value])
        above, below, probe, control, size = map(own.like, nearby)
        close, lost = own.like(gaps.close), own.like(gaps.lost)
        mean = 0.5 * above + 0.5 * below
        error = abs(probe - mean)
        if self.uses.partners:
            rounding = size * (16.0 * self.uses.epsilon) + _UNDERFLOW
            drift = abs(own.cast(float64) - mean) - rounding
            error = abs(probe - control).apply(ops.MAX, drift)
        is_rough = (error > size * gaps.tolerance) & close.apply(ops.NE, 0)
        # What comes back from memory has not moved, and may meet what has.
        is_mixed = is_read_back and self.has_vectors
        parted = self.uses.parted(value, counts_values=is_mixed or self.order > 1)
        is_parted = (close & parted).apply(ops.NE, 0)
        doubtful = close if is_mixed else lost
        is_lost = is_parted.where(doubtful & parted, doubtful).apply(ops.NE, 0)
        keeps_own = is_rough | is_parted
        doubted = (keeps_own & is_lost).apply(ops.DOUBT, own)
        return keeps_own.where(doubted, mean.cast(own.type).apply(ops.BORROW, own)).value

    # Regions with effects. They pass their own values, and then what is known of those that depend on factors.

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = self.moved, self.known, self.noted
        self.moved, self.known, self.noted = set(self.moved), dict(self.known), []
        yield
        self.moved, self.known, self.noted = outer

    def passed(self, values: Values, region: Inst) -> list[Value]:
        chosen = [value for value, result in zip(values, region.results) if result in self.uses.dependent]
        known = [self.known[value] if value in self.moved else _Known() for value in chosen]
        return [part for nearby, gaps in known for part in (*nearby, *gaps)]

    def split(self, own: Values, region: Inst, both: Values) -> Values:
        chosen = [value for value, result in zip(own, region.results) if result in self.uses.dependent]
        count = len(Nearby._fields)
        for value, parts in zip(chosen, in_rows(both[len(own) :], count + len(Gaps._fields))):
            self.known[value] = _Known(Nearby(*parts[:count]), Gaps(*parts[count:]))
            self.moved.add(value)
        return both[: len(own)]

    def inline_both(self, block: Block, region: Inst, *params: Value) -> Values:
        with self.scope():
            results = self.inline(block, self.split(block.params, region, params))
            self.evaluate()
            return [*results, *self.passed(block.yields, region)]

    def branch(self, inst: Inst, operands: Values) -> Values:
        then, otherwise = (bind(self.inline_both, block, inst) for block in inst.blocks)
        return self.split(inst.results, inst, self.builder.branch(operands[0], then, otherwise, inst.hint))

    def loop(self, inst: Inst, operands: Values) -> Values:
        initial = [*operands[1:], *self.passed(inst.operands, inst)]
        body = bind(self.inline_both, inst.blocks[0], inst)
        return self.split(inst.results, inst, self.builder.loop(operands[0], initial, body, inst.descending))

    # Other regions are closed: all that enters or leaves them has a derivative of its own.

    def closed(self, block: Block, arguments: Sequence[Value]) -> Values:
        with self.scope():
            self.inline(block, arguments)
            return self.leave(block.yields)

    def foreach(self, inst: Inst) -> Values:
        return self.builder.foreach(inst.space, lambda *params: self.closed(inst.blocks[0], params))

    def copy(self, block: Block) -> Block:
        self.builder.forget_memory()
        with self.builder.nested([Value(param.type) for param in block.params]) as copy:
            copy.yields = self.closed(block, copy.params)
        return copy
