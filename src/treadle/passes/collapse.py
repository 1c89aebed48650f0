"""Loop collapsing: give one axis to a `foreach` that uses its indices only to count elements, row by row.

Where rows are no whole vectors, this fills the lanes, and no load has to wait for a masked store to the row before.
"""

from __future__ import annotations

import math

from treadle.ir import ops
from treadle.ir.builder import Builder, zero
from treadle.ir.core import Inst, Program, Value
from treadle.ir.rewriter import Rewriter
from treadle.types.scalars import int64

WHOLE_ROW = 8
"""Rows of a multiple of this length stay, so that their loops can be fused with those that load and store tiles."""

Steps = tuple[int, ...]
"""How much a value grows with each index."""


def collapse_foreach(program: Program) -> Program:
    """Change `program` in place."""
    for inst in [inst for inst in program.block.walk() if inst.op is ops.FOREACH]:
        shape = inst.space.shape
        if len(shape) > 1 and shape[-1] % WHOLE_ROW and _only_counts(inst):
            _collapse(inst)
    return program


def _only_counts(foreach: Inst) -> bool:
    [body] = foreach.blocks
    shape = foreach.space.shape
    axes = range(len(shape))
    steps = {index: tuple(int(k == axis) for k in axes) for axis, index in enumerate(body.params[1:])}
    used = list(body.yields)
    for inst in body.walk():
        if found := _steps_of(inst, steps):
            steps[inst.results[0]] = found
        else:
            used += [*inst.operands, *(value for block in inst.blocks for value in block.yields)]
    pitches = {axis: math.prod(shape[axis + 1 :]) for axis in axes[:-1] if shape[axis] > 1}
    used_steps = (steps[value] for value in used if value in steps)
    return all(step[axis] == step[-1] * pitch for step in used_steps for axis, pitch in pitches.items())


def _steps_of(inst: Inst, steps: dict[Value, Steps]) -> Steps | None:
    known = [steps[operand] for operand in inst.operands if operand in steps]
    if known and inst.op is ops.ADD:
        return tuple(map(sum, zip(*known)))
    if known and inst.op is ops.MUL and (factor := inst.operands[1].constant) is not None:
        return tuple(step * factor for step in known[0])
    return None


def _collapse(foreach: Inst) -> None:
    """The last index counts all elements, and the others are zero."""
    [body] = foreach.blocks
    round_, *leading, last = body.params
    builder = Builder([round_, last])
    yields = Rewriter(builder).inline(body, [round_, *[zero(int64)] * len(leading), last])
    foreach.blocks = (builder.finish(yields),)
    foreach.attr = foreach.space._replace(shape=(math.prod(foreach.space.shape),))
