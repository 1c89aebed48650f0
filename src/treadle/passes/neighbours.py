"""Join the accesses to neighbouring elements, such as the `a[i, j]` and `a[i, j + 1]` of a bilinear sample.

A thread whose elements turn out not to be neighbours within bounds takes a rare branch, with the original accesses.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator

from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import NULL, TRUE, Block, Effect, Inst, Program, Value, const
from treadle.ir.expr import Expr
from treadle.ir.rewriter import Rewriter
from treadle.passes.flow import count_uses

MAX_ELEMENT = 3
"""Scalars. A longer element is as much as one instruction can move."""
MAX_JOINED = 4
"""Elements."""
_LIMITS = (ops.REM, ops.AND, ops.MIN, ops.MAX)
Run = list[Inst]
"""Accesses in the order of their elements."""


def join_neighbours(
    program: Program, invariant: Collection[Value], deferrable: Collection[Value], is_worth_it: Callable[[Inst], bool]
) -> Program:
    """Loads from `invariant` roots move up to their run's first, and adds to `deferrable` ones down to its last."""
    roots = {ops.LOAD: invariant, ops.ACCUMULATE: deferrable}
    joiner = _Joiner()
    for block in [program.block, *(block for inst in program.block.walk() for block in inst.blocks)]:
        accesses = [inst for inst in block.body if inst.op in roots and inst.operands[0] in roots[inst.op]]
        if len(accesses) > 1:
            for run in _runs([access for access in accesses if _fills_element(access) and is_worth_it(access)]):
                joiner.plan(run, block)
    if not joiner.runs:
        return program
    uses = count_uses(program.block)
    joiner.skipped.update(step for step, count in joiner.steps.items() if count == uses[step.results[0]])
    return joiner.run(program)


def _step(access: Inst) -> Inst:
    step = access.operands[2].inst
    assert step is not None
    return step


def _fills_element(access: Inst) -> bool:
    scalars = access.results or access.operands[3:]
    size = scalars[0].type._size_
    step = access.operands[2].made_by(ops.INDEX)
    if step is None or len(scalars) > MAX_ELEMENT or step.operands[3].constant != size * len(scalars):
        return False
    is_alike = all(value.type is scalars[0].type for value in scalars)
    return is_alike and step.operands[1].type is step.operands[2].type


def _runs(accesses: list[Inst]) -> Iterator[Run]:
    lines: dict[tuple[object, ...], dict[int, Inst]] = defaultdict(dict)
    for access in accesses:
        row, index, size, _ = _step(access).operands
        origin, shift = _origin(index)
        lines[access.op, access.operands[0], access.field_offsets, row, size, origin].setdefault(shift, access)
    for line in lines.values():
        while line:
            first = min(line)
            run: Run = []
            while first + len(run) in line and len(run) < MAX_JOINED:
                run.append(line.pop(first + len(run)))
            if run[1:]:
                yield run


def _origin(index: Value) -> tuple[Value, int]:
    """A value that an index follows, and at what distance, wherever no clamp or period changes it."""
    shift = 0
    while (inst := index.inst) and (inst.op is ops.ADD or inst.op in _LIMITS):
        a, b = inst.operands
        if inst.op is ops.ADD and b.constant is None:
            break
        shift += b.constant if inst.op is ops.ADD else 0
        index = b if inst.op is not ops.ADD and a.constant is not None else a
    return index, shift


class _Joiner(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self.runs: dict[Inst, tuple[Run, list[Inst]]] = {}
        """By the access in whose place it goes, each run and the instructions that must move up for its indices."""
        self.skipped: set[Inst] = set()
        self.steps: Counter[Inst] = Counter()
        """The uses by runs of each `index` beside them. A run does its own checks."""

    def plan(self, run: Run, block: Block) -> None:
        positions = {inst: position for position, inst in enumerate(block.body)}
        place = (min if run[0].op is ops.LOAD else max)(run, key=positions.__getitem__)
        needed = [_step(access).operands[1] for access in run]
        early = []
        for value in needed:
            if value.inst and positions.get(value.inst, -1) >= positions[place]:
                if value.inst.blocks or value.inst.op.effect is not Effect.NONE:
                    return
                early.append(value.inst)
                needed += value.inst.operands
        self.runs[place] = run, sorted(set(early), key=positions.__getitem__)
        self.skipped.update(run)
        self.steps.update(step for step in map(_step, run) if step in positions)

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst in self.runs:
            run, early = self.runs[inst]
            self.inline(Block((), early))
            self.copies.update(zip([result for access in run for result in access.results], self.join(run)))
        return self.current(inst.results) if inst in self.skipped else super().rewrite(inst, operands)

    def join(self, run: Run) -> Values:
        builder = self.builder
        steps = list(map(_step, run))
        row, first, size, stride = self.current(steps[0].operands)
        start = Expr(builder, first)
        holds = Expr(builder, TRUE)
        for distance, step in enumerate(steps):
            [index] = self.current(step.operands[1:2])
            if index is not (start + distance).value:
                holds &= (start + distance).apply(ops.EQ, index)
        if any(step.fault is not ops.PROVED for step in steps):
            holds &= (start >= 0) & (start < start.like(size) - const(size.type, len(run) - 1))

        def access(accesses: Run, offset: Value) -> Values:
            model = accesses[0]
            offsets = tuple(k * stride.constant + at for k, one in enumerate(accesses) for at in one.field_offsets)
            terms = [term for one in accesses for term in self.current(one.operands[3:])]
            types = [result.type for one in accesses for result in one.results]
            return builder.effect(model.op, (model.operands[0], NULL, offset, *terms), offsets, types)

        def apart() -> Values:
            results: list[Value] = []
            for one, step in zip(run, steps):
                builder.where = step.where
                results += access([one], builder.apply(ops.INDEX, *self.current(step.operands), attr=step.fault))
            return results

        def together() -> Values:
            return access(run, builder.apply(ops.INDEX, row, first, size, stride, attr=ops.PROVED))

        return builder.branch((~holds).value, apart, together, ops.Hint.RARE)
