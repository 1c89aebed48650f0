"""Send the adds of 16-bit floats to accumulators of float32, in which each lies at twice its offset."""

from collections.abc import Mapping
from typing import NamedTuple

from treadle.ir import ops
from treadle.ir.builder import Values
from treadle.ir.core import NULL, Inst, Program, Value, const
from treadle.ir.rewriter import Rewriter
from treadle.passes.dead_code import remove_dead_code
from treadle.types.scalars import ScalarType, float32

Sum = tuple[Value, ScalarType]
"""A pointer parameter, and the type of the floats that are added through it."""


class Accumulator(NamedTuple):
    data: Value
    strides: Mapping[Value, Value]
    """For each stride of the array, the parameter that is twice that."""


def widen_sums(program: Program, accumulators: Mapping[Sum, Accumulator], keep_checks: bool) -> Program:
    widened = _Redirector(accumulators).run(program)
    added = [param for data, strides in accumulators.values() for param in (data, *strides.values())]
    widened.block.params = [*program.block.params, *added]
    return remove_dead_code(widened, keep_checks)


class _Redirector(Rewriter):
    def __init__(self, accumulators: Mapping[Sum, Accumulator]) -> None:
        super().__init__()
        self.accumulators = accumulators

    def rewrite(self, inst: Inst, operands: Values) -> Values:
        if inst.op is not ops.ACCUMULATE:
            return super().rewrite(inst, operands)
        root, grad, offset, *values = operands
        for dtype in dict.fromkeys(value.type for value in values):
            fields, terms = zip(*[(at, x) for at, x in zip(inst.field_offsets, values) if x.type is dtype])
            if accumulator := self.accumulators.get((root, dtype)):
                address = accumulator.data, NULL, self.doubled(offset, accumulator.strides)
                self.builder.effect(inst.op, [*address, *map(self.widened, terms)], tuple(2 * at for at in fields))
            else:
                self.builder.effect(inst.op, [root, grad, offset, *terms], fields)
        return ()

    def doubled(self, offset: Value, strides: Mapping[Value, Value]) -> Value:
        """It stays a chain of indices, which is what the analyses understand."""
        if (step := offset.made_by(ops.INDEX)) and step.operands[3] in strides:
            start, index, size, stride = step.operands
            start = self.doubled(start, strides)
            return self.builder.apply(ops.INDEX, start, index, size, strides[stride], attr=step.fault)
        return self.builder.apply(ops.MUL, offset, const(offset.type, 2))

    def widened(self, term: Value) -> Value:
        """A term that was narrowed only to be added keeps its range."""
        conversion = term.made_by(ops.CAST)
        return self.builder.cast(conversion.operands[0] if conversion else term, float32)
